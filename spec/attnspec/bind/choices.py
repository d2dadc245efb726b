"""The choices behind a binding: which of them the code settled, and what else runs in the place of each.

Nothing here runs until it is asked for, so a check that passes pays nothing for it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from attnspec.bind import names
from attnspec.bind.binding import Binding
from attnspec.bind.call_search import plans_like, try_plan
from attnspec.bind.calls import Plan, layouts, names_settle_order
from attnspec.bind.mask_fit import Fit
from attnspec.bind.masks import Masks, MaskSearch
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import Evidence, Picks, Slot
from attnspec.bind.trials import OutOfBudget, Trial
from attnspec.bind.uses import binding_for, find_masks
from attnspec.subject import ChoiceKind


class Alternative(NamedTuple):
    """A binding that differs from another in one choice, and runs."""

    value: str  # of that choice
    binding: Binding
    merit: tuple[object, ...]  # higher is better
    is_as_good: bool  # it reads as well as the binding that it differs from


@dataclass
class Choice:
    """One decision in a binding, such as the value of an argument or the layout."""

    kind: ChoiceKind
    name: str
    value: str
    evidence: Evidence | None  # why the value is no guess, or None if it is one
    _vary: Callable[[], Iterator[Alternative]]

    @cached_property
    def alternatives(self) -> list[Alternative]:
        """The bindings that differ in this choice and run, the best first. A settled choice may have some too."""
        found: list[Alternative] = []
        with suppress(OutOfBudget):
            found.extend(self._vary())
        return sorted(found, key=lambda alternative: alternative.merit, reverse=True)


def alternatives(
    binding: Binding, wanted: Callable[[Choice], bool] = lambda _: True
) -> Iterator[tuple[Choice, Alternative]]:
    """The alternatives to the binding's guesses. Those as good as it come first, and then the best of the others."""
    worse = []
    for choice in (choice for choice in choices(binding) if not choice.evidence and wanted(choice)):
        yield from ((choice, each) for each in choice.alternatives if each.is_as_good)
        worse += [(choice, each) for each in choice.alternatives if not each.is_as_good]
    yield from sorted(worse, key=lambda pair: pair[1].merit, reverse=True)


def choices(binding: Binding) -> Iterator[Choice]:
    """The binding's choices, those most often guessed wrongly first. A binding that shows a crash has none."""
    if not (binding.search and binding.plan and binding.masks):
        return
    plan, picks = binding.plan, binding.picks
    vary = _Variations(binding, binding.search.restarted(), plan, binding.masks)
    for slot in sorted(binding.search.slots, key=lambda slot: slot.meaning != "flag"):
        if slot.others(picks):
            evidence = slot.evidence if slot.text(picks) == slot.text({}) else None
            yield Choice("constructor", slot.name, _shown(slot.text(picks)), evidence, partial(vary.slot, slot))
    for argument, options in plan.options.items():
        evidence = Evidence.DEFAULT if not argument.required and plan.values[argument] == options[0] else None
        yield Choice("argument", argument.name, _shown(plan.values[argument]), evidence, partial(vary.value, argument))
    if len(plan.sequences) > 1:
        evidence = Evidence.NAME if names_settle_order(list(plan.sequences)) else binding.evidence.get("inputs")
        yield Choice("inputs", "inputs", _order(plan), evidence, vary.inputs)
    yield Choice("layout", "layout", plan.layout, binding.evidence.get("layout"), vary.layout)
    for argument, form in binding.masks.forms.items():
        yield Choice(
            "mask", argument.name, form.text, binding.evidence.get(argument.name), partial(vary.mask, argument)
        )


def _shown(value: str | None) -> str:
    return value or "left out"


def _order(plan: Plan) -> str:
    return ", ".join(f"{argument.name}={name}" for argument, name in plan.sequences.items())


@dataclass
class _Variations:
    """Runs one binding with one thing changed."""

    binding: Binding
    search: Search
    plan: Plan
    masks: Masks

    @cached_property
    def _usual(self) -> Trial:
        return self.search.attempt(self.binding.guess, self.plan)

    def slot(self, slot: Slot) -> Iterator[Alternative]:
        for option in slot.others(self.binding.picks):
            picks = {**self.binding.picks, slot: option}
            yield from self._with_value(slot.name, _shown(slot.text(picks)), picks, self.plan)

    def value(self, argument: Argument) -> Iterator[Alternative]:
        for option in dict.fromkeys(self.plan.options[argument]):
            if option != self.plan.values[argument]:
                plan = self.plan.given(argument, option)
                yield from self._with_value(argument.name, _shown(option), self.binding.picks, plan)

    def inputs(self) -> Iterator[Alternative]:
        for plan in self._plans(self.plan.layout):
            same_inputs = sorted(plan.sequences.values()) == sorted(self.plan.sequences.values())
            if same_inputs and plan.sequences != self.plan.sequences:
                yield from self._with_call(_order(plan), plan)

    def layout(self) -> Iterator[Alternative]:
        guess = self.binding.guess
        for layout in layouts(self.search.bench.specimen(guess).module, guess.sizes):
            for plan in self._plans(layout) if layout != self.plan.layout else ():
                if plan.sequences == self.plan.sequences:
                    yield from self._with_call(layout, plan)

    def mask(self, argument: Argument) -> Iterator[Alternative]:
        usual = self._usual
        attempt = self.search.attempts_of(usual.guess, usual.run.padding() if usual.run else {})
        trying = MaskSearch(usual, attempt, usual.is_one_attention)
        without = self.plan.given(argument, "None")
        others = {form.content for other, form in self.masks.forms.items() if other != argument}
        for form, fit in trying.fits(without, argument, trying.masked_grids(without)):
            if form.content in (others | {"causal"}) - {self.masks.forms[argument].content}:
                # Another mask already hides those cells, or this is the causal mask. That one is the same for
                # all samples, so it could not show that a sample gets another's mask.
                continue
            if fit is not Fit.RAISES and form.text != self.masks.forms[argument].text:
                masks = replace(self.masks, forms=dict(self.masks.forms))
                masks.take(argument, form)
                yield self._alternative(form.text, TriedCall(masks.plan, usual, self.binding.picks), masks, fit)

    def _plans(self, layout: str) -> Iterator[Plan]:
        return plans_like(self.search, self.binding.guess, self.plan, layout)

    def _with_value(self, name: str, value: str, picks: Picks, plan: Plan) -> Iterator[Alternative]:
        trial = self.search.attempt(self.search.rebuilt(self.binding.guess, picks), plan)
        if self._runs(trial):
            alternative = self._alternative(value, TriedCall(plan, trial, picks), replace(self.masks, plan=plan))
            if names.switches_causality(name):
                alternative.binding.options["causal"] = names.says_causal(name) and value == "True"
            yield alternative

    def _with_call(self, value: str, plan: Plan) -> Iterator[Alternative]:
        """The binding with this call, for which the masks are found anew.

        There is none if one of the masks stops working, since that could hide a fault.
        """
        tried = try_plan(self.search, self.binding.picks, self.binding.guess, plan)
        if self._runs(tried.trial):
            masks = find_masks(self.search, tried, tried.trial.is_one_attention)
            masks.plan = replace(masks.plan, options=self.plan.options)
            if set(masks.unexplained) <= set(self.masks.unexplained):
                yield self._alternative(value, tried, masks)

    def _runs(self, trial: Trial) -> bool:
        """Whether the trial ran, and still has as many attentions to be judged."""
        return trial.sites is not None and len(trial.sites) >= len(self._usual.sites or ())

    def _alternative(self, value: str, tried: TriedCall, masks: Masks, fit: Fit = Fit.EXACT) -> Alternative:
        binding = replace(binding_for(self.search, tried, masks), options=dict(self.binding.options))
        merit = (tried.trial.rank, fit)
        return Alternative(value, binding, merit, merit >= (self._usual.rank, Fit.EXACT))
