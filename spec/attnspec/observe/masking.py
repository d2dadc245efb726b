"""Measure what one attention hides, and how it hides it."""

from functools import partial
from typing import Literal

import numpy as np

from attnspec.observe.experiments import moved_by_keys
from attnspec.observe.given_masks import asked
from attnspec.observe.mask_places import MaskTrail
from attnspec.observe.scores import HIDDEN, Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.parts.masks import Masking
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import FILLS

How = Literal["none", "fill", "product", "after the softmax"]


def observe_masking(run: Pass, site: Site, names: set[str]) -> Masking:
    scores = Scores(site)
    if scores.sees.shape[-1] != site.S:
        raise Unreadable("its queries do not meet every key")
    _refuse_a_ranking_of_hidden_keys(site, scores)
    given, real = asked(site, run.inputs, names)
    early = [node for node in scores.maskings if node in scores.before]
    how, steps, blamed = _how_it_hides(scores, early)
    trail = MaskTrail(run, scores, steps, blamed)
    return Masking(
        places=trail.places(),
        given=np.broadcast_to(given, scores.sees.shape),
        real=real,
        sees=scores.sees,
        weights=scores.weights_at_equal_scores,
        bias=scores.bias,
        how=how,
        fill=_lowest_fill(early),
        padding_axis="queries" if trail.pads_queries else "keys",
        is_made_from_target=trail.is_made_from_target,
        drops_triangle=trail.drops_triangle,
        is_handed_over=trail.is_handed_over,
        only_blanks_inputs=partial(_only_blanks_inputs, run, site, names),
        moved_by=partial(moved_by_keys, site),
    )


def _only_blanks_inputs(run: Pass, site: Site, names: set[str]) -> bool:
    masks = [node for name, node in run.tape.inputs.items() if name in names and not node.roots and not node.ids]
    masked = [node for node in run.graph.live if any(c.follows(mask) for c in node.constants for mask in masks)]
    blanks_its_input = any(node.op in FILLS | {"mul"} and site.feeds[1].source.follows(node) for node in masked)
    reaches_scores = any(node in other.path or node in other.products for other in run.sites for node in masked)
    return blanks_its_input and not reaches_scores


def _refuse_a_ranking_of_hidden_keys(site: Site, scores: Scores) -> None:
    """Replays leave a top-k out, so they would miss that a hidden key can take a visible one's place in it."""
    for step in (step for step in site.added_steps if step.kind == "top-k"):
        ranked = step.node.live_parents[0]
        values = site.cells([ranked])([ranked.value])
        lowest_seen = np.where(scores.sees, values, np.inf).min(-1, keepdims=True)
        if (~scores.sees & (values > lowest_seen)).any():
            raise Unreadable(f"hidden keys compete with visible ones in the ranking at {step.node.place.cited}")


def _how_it_hides(scores: Scores, early: list[Node]) -> tuple[How, list[Node], Node]:
    """How keys are hidden, the steps that do it, and the one to cite. `early` are the steps before the softmax."""
    if not scores.maskings:
        return "none", [], scores.first_step
    if (scores.cleared & scores.sees.any(-1, keepdims=True)).any():  # a whole row may be cleared at no cost
        steps = [node for node in scores.maskings if node not in early] or early
        return "after the softmax", steps, steps[-1]
    steps = early or scores.maskings
    still_counted = scores.bias[scores.marked & (scores.bias > HIDDEN)]
    products = [node for node in early if node.op == "mul"]
    if products and still_counted.size and not still_counted.any():
        return "product", steps, products[-1]
    return "fill", steps, steps[-1]


def _lowest_fill(steps: list[Node]) -> float:
    values = [value for node in steps if node.op in ("masked_fill", "setitem") for value in node.args[1:]]
    values += [node.kwargs.get("value") for node in steps]
    return min((float(value) for value in values if isinstance(value, int | float)), default=0.0)
