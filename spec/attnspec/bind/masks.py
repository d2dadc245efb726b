"""Give each mask parameter of a call that runs the form in which it hides what it should."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial

from torch import Tensor

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.failed_steps import operands
from attnspec.bind.mask_fit import Fit, fit_of, follows_mark, grids, marked
from attnspec.bind.mask_forms import Attempt, Form, tried_forms
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import Evidence
from attnspec.bind.trials import Trial
from attnspec.paper.cases import SOURCE_SIDE, Scenario
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable, is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.vocabulary import FILLS


@dataclass
class Masks:
    """What was found out about the mask parameters of one call."""

    plan: Plan
    forms: dict[Argument, Form] = field(default_factory=dict)
    unexplained: list[Argument] = field(default_factory=list)  # they have an effect that no form explains
    switches: list[Argument] = field(default_factory=list)  # they only turn on a mask of the code's own
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by name, for the forms that are no guess
    idle: bool = False  # a mask is passed that has no effect

    @property
    def hides(self) -> bool:
        return bool(self.forms) and not self.idle

    def take(self, argument: Argument, form: Form) -> None:
        self.plan, self.forms[argument] = self.plan.given(argument, form.text), form


@dataclass
class MaskSearch:
    usual: Trial  # how the call ran with nothing hidden
    attempt: Attempt
    alone: bool  # the component is one attention

    def find(self, plan: Plan) -> Masks:
        masks = Masks(plan)
        misfits: dict[Argument, dict[Form, Fit]] = {}
        for argument in (*plan.masks, *plan.spare):
            if (before := self._seen_so_far(plan, masks)) is None:
                break
            if argument in plan.masks and self._is_a_switch(masks.plan, argument):
                masks.plan = masks.plan.given(argument, "True")
                masks.switches.append(argument)
                continue
            fits = _up_to_first_exact(self.fits(masks.plan, argument, before))
            if not masks.forms and (shared := self._form_for_all(masks.plan, argument, fits, before)):
                for each in plan.masks:
                    masks.take(each, shared)
                break
            best = _best(fits)
            if best and self._is_not_a_mask_after_all(plan, argument):
                continue
            if best:
                masks.take(argument, best)
            elif names.is_a_mask(argument.name) or self._is_put_on_scores(masks.plan, argument, fits):
                misfits[argument] = fits
        fitting = list(masks.forms.values())
        for argument, fits in misfits.items():
            self._judge_misfit(masks, argument, fits, fitting)
        return masks

    def _is_not_a_mask_after_all(self, plan: Plan, argument: Argument) -> bool:
        """Whether to leave out an optional parameter that is not named a mask, when another parameter is.

        It is left out unless it works as an exact mask on its own.
        """
        named = [each for each in plan.masks if names.is_a_mask(each.name) or each.passed_as]
        if argument.required or argument in named or not named:
            return False
        before = self._seen_so_far(plan, Masks(plan))
        return before is not None and all(fit is not Fit.EXACT for _, fit in self.fits(plan, argument, before))

    def _seen_so_far(self, plan: Plan, masks: Masks) -> list[Array] | None:
        """What each attention sees under the masks found so far. None if the attentions cannot be read with them."""
        is_masked = masks.forms or plan.passes_masks or (self.usual.run and self.usual.run.padding())
        seen, sites = self.masked_grids(masks.plan) if is_masked else grids(self.usual), self.usual.sites
        return seen if sites and [grid.shape[-1] for grid in seen] == [site.S for site in sites] else None

    def _form_for_all(self, plan: Plan, first: Argument, fits: dict[Form, Fit], before: list[Array]) -> Form | None:
        """The form that is exact only when every mask is given it, as where each mask is for some of the heads."""
        others = [argument for argument in plan.masks if argument is not first]
        form = next((form for near in (Fit.MISPLACED, Fit.OTHER) for form, fit in fits.items() if fit is near), None)
        if not self.alone or not form or not others or Fit.EXACT in fits.values():
            return None

        def is_exact(plan: Plan, argument: Argument) -> bool:
            return next((fit for each, fit in self.fits(plan, argument, before) if each == form), None) is Fit.EXACT

        if any(is_exact(plan, other) for other in others):  # that one works alone, and would cover up for the first
            return None
        return form if is_exact(plan.pinned(dict.fromkeys(others, form.text)), first) else None

    def masked_grids(self, plan: Plan) -> list[Array]:
        return grids(self.attempt(plan, "masked")) or grids(self.usual)

    def fits(self, plan: Plan, argument: Argument, before: list[Array]) -> Iterator[tuple[Form, Fit]]:
        """Each form of this mask with its fit. `before` is what the attentions see without the mask."""

        def run(form: Form, scenario: Scenario = "masked") -> Trial:
            return self.attempt(plan.given(argument, marked(form)), scenario)

        def opened(form: Form) -> list[Array]:
            return grids(run(form, "open"))

        fits: dict[Form, Fit] = {}
        for form, tried in tried_forms(argument, self.usual, self.alone, run, is_worth_trying=partial(_may_fit, fits)):
            # If the plan passes these lengths already, `before` shows their effect, and a slice such as `[:length]`
            # leaves no mark on the tape. So compare with the run in which nothing is hidden.
            without = grids(self.usual) if form.is_lengths and form.text == plan.values[argument] else before
            try:
                fits[form] = fit_of(form, tried, self.usual.sites or [], without, cache(partial(opened, form)))
            except Unreadable:
                fits[form] = Fit.RAISES
            yield form, fits[form]

    def _is_a_switch(self, plan: Plan, argument: Argument) -> bool:
        """Whether plain True makes it hide something that None does not. If False hides everything, it is a mask."""

        def seen(value: str) -> list[Array]:
            return grids(self.attempt(plan.given(argument, value), "open"))

        on = seen("True")
        off = seen("None") if on and all(grid.any() for grid in seen("False")) else []
        return any(a.shape == b.shape and a.any() and (b & ~a).any() for a, b in zip(on, off, strict=False))

    def _is_put_on_scores(self, plan: Plan, argument: Argument, fits: dict[Form, Fit]) -> bool:
        """Whether the code uses it to pick cells of an attention's scores, even if it then drops the result."""
        form = next((form for form, fit in fits.items() if fit is not Fit.RAISES), None)
        if not form or names.masks_something_else(argument.name):
            return False
        trial = self.attempt(plan.given(argument, marked(form)), "masked")
        if not trial.run or not trial.sites:
            return False
        scores = {node for site in trial.sites for node in (*site.products, *site.path)}
        fills = [n for n in trial.run.graph.live if n.op in FILLS and scores & set(n.live_parents)]
        return follows_mark(fills, trial.run)

    def _judge_misfit(self, masks: Masks, argument: Argument, fits: dict[Form, Fit], fitting: list[Form]) -> None:
        """Deal with a mask that no form makes work. If it is clear how it is meant, pass it so, to show its fault."""
        wrong = [form for form, fit in fits.items() if fit is Fit.OTHER]
        idle = [form for form, fit in fits.items() if fit is Fit.NO_EFFECT and (form.by_name or not form.is_lengths)]
        is_one_sample = self.usual.guess.sizes.B == 1  # a lone sample has no padding to hide
        if twins := [form for form in wrong if any(_is_twin(form, other) for other in fitting)]:
            masks.take(argument, twins[0])
        elif wrong or not idle or is_one_sample or self._expects_an_untried_form(masks.plan, argument, idle[0], fits):
            masks.unexplained.append(argument)
        elif self.alone or all(other.is_for_source != idle[0].is_for_source for other in fitting):
            masks.idle = True
            masks.take(argument, self._as_padding(masks.plan, argument, idle[0]) or idle[0])

    def _expects_an_untried_form(self, plan: Plan, argument: Argument, idle: Form, fits: dict[Form, Fit]) -> bool:
        """Whether another form raises on a line that the form without effect never reaches.

        Then the code does use the mask, but expects it in a form that was not tried.
        """
        run = self.attempt(plan.given(argument, idle.text), "masked").run
        lines = {(node.place.file, node.place.line) for node in (run.tape.nodes if run else ())}
        for form in {form.shape: form for form, fit in fits.items() if fit is Fit.RAISES}.values():
            error = self.attempt(plan.given(argument, form.text), "masked").error
            if error and any(isinstance(value, Tensor) and value.requires_grad for value in operands(error)):
                place = raised_at(error, "")
                if (place.file, place.line) not in lines and not is_refusal(error):
                    return True
        return False

    def _as_padding(self, plan: Plan, argument: Argument, form: Form) -> Form | None:
        """The form as a mask of padding, if the component is an encoder.

        Otherwise an encoder that ignores its mask would also be blamed for not being causal.
        """
        may_decode = self.alone or SOURCE_SIDE & set(self.usual.guess.inputs) or names.side(argument.name) == "target"
        if form.content != "mask" or may_decode:
            return None
        padding = Form("keep", "keep[:, None, None]", form.polarity)
        return padding if self.attempt(plan.given(argument, padding.text), "masked").sites else None


def _may_fit(fits: dict[Form, Fit], form: Form) -> bool:
    """Whether this form could be exact, given how those before it fit.

    Once some shape has hidden the right cells, other shapes are tried only in the polarities that were exact in it,
    since the polarity does not depend on the shape. And a mask that has no effect in three shapes has none in any.
    """
    of_other_shapes = {each: fit for each, fit in fits.items() if each.shape != form.shape}
    if any(fit >= Fit.LEAKY for fit in of_other_shapes.values()):
        return any(fit is Fit.EXACT and each.polarity == form.polarity for each, fit in of_other_shapes.items())
    ran = {(each.shape, fit) for each, fit in fits.items() if fit is not Fit.RAISES}
    return len(ran) < 3 or any(fit is not Fit.NO_EFFECT for _, fit in ran)


def _up_to_first_exact(tried: Iterator[tuple[Form, Fit]]) -> dict[Form, Fit]:
    """The fits up to the first form that is exact."""
    fits: dict[Form, Fit] = {}
    for form, fit in tried:
        fits[form] = fit
        if fit is Fit.EXACT:
            break
    return fits


def _best(fits: dict[Form, Fit]) -> Form | None:
    """The form that fits best.

    A mask for each sample is preferred to one for all samples, which could not show that a head gets another sample's
    mask.
    """
    ranked = sorted((form for form in fits if fits[form] >= Fit.MISPLACED), key=lambda form: -fits[form])
    misplaced = [form for form in ranked if fits[form] is Fit.MISPLACED and form.content != "causal"]
    return misplaced[0] if misplaced and ranked[0].content == "causal" else next(iter(ranked), None)


def _is_twin(form: Form, other: Form) -> bool:
    """Whether they are the same form, one for each sequence. The mask that works then shows how the other is meant."""
    shapes = {each.shape.replace("source_", "").replace("memory_", "") for each in (form, other)}
    return form.polarity == other.polarity and form.is_for_source != other.is_for_source and len(shapes) == 1
