"""Give `src_mask` the source's mask and `tgt_mask` the target's, even if the code works only with them swapped."""

from dataclasses import replace

from attnspec.bind import names
from attnspec.bind.mask_forms import Form
from attnspec.bind.masks import Masks
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import Evidence

# The content and the shape of each side's mask: with an axis for the heads, without it, and of the keys alone.
_SHAPES = (
    {"source": ("source_keep", "source_keep[:, None, None]"), "target": ("mask", "mask[:, None]")},
    {"source": ("source_keep", "source_keep[:, None]"), "target": ("mask", "mask")},
    {"source": ("source_keep", "source_keep"), "target": ("keep", "keep")},
)


def as_named(search: Search, tried: TriedCall, masks: Masks) -> Masks | None:
    """The masks as their names ask, if one works only for the other sequence. The clauses then show the fault.

    The form that works still shows the polarity. This also changes `tried`, to the lengths at which the new masks run.
    """
    sides = {argument: side for argument in masks.plan.masks if (side := _side(argument))}
    crossed = [form for a, form in masks.forms.items() if a in sides and (sides[a] == "source") != form.is_for_source]
    if not crossed or set(sides.values()) != {"source", "target"} or not tried.trial.run:
        return None
    named = replace(masks, forms=dict(masks.forms), unexplained=[a for a in masks.unexplained if a not in sides])
    named.evidence = masks.evidence | {argument.name: Evidence.NAME for argument in sides}
    guess, padding = tried.trial.guess, tried.trial.run.padding()
    for shapes in _SHAPES:
        for argument, side in sides.items():
            named.take(argument, Form(*shapes[side], crossed[0].polarity))
        for sized in (guess, guess.resized(S=guess.sizes.L)):
            if search.attempt(sized, named.plan, "masked", padding).sites:
                tried.trial = search.attempt(sized, named.plan, "open", padding)
                return named
    return None


def _side(argument: Argument) -> str | None:
    """The sequence that a mask is named for, or None if its name leaves a doubt."""
    if names.is_plainly_a_source_mask(argument.name):
        return "source"
    return "target" if names.is_plainly_a_target_mask(argument.name) else None
