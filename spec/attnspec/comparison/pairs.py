"""Compare one component of A with one of B."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from attnspec.comparison import caches, loaded
from attnspec.comparison.alignment import Alignment, Link, Parting
from attnspec.comparison.building import Pair
from attnspec.comparison.choices import other_choice
from attnspec.comparison.difference import Difference
from attnspec.comparison.layouts import laid_out
from attnspec.comparison.matching import Matching
from attnspec.comparison.norms import epsilons
from attnspec.comparison.outputs import Outputs
from attnspec.comparison.places import Constants
from attnspec.comparison.stages import stage_errors
from attnspec.comparison.trials import LARGE, Trial
from attnspec.comparison.weights import shapes
from attnspec.comparison.words import Account
from attnspec.errors import describe
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import SOURCES
from attnspec.paper.tolerance import bound
from attnspec.result import StageError, Witness
from attnspec.trace.errors import Unreadable, is_obstacle, is_refusal
from attnspec.trace.frames import raised_at

_MEASURED = (
    "other-factor",
    "other-activation",
    "weight-transposed",
    "weight-misplaced",
    "weight-differs",
    "weight-unpaired",
)
_PILED_UP = 64  # how many times a stage's tolerance rounding may reach in the output


@dataclass
class Outcome:
    differences: list[Difference] = field(default_factory=list)
    obstacle: str | None = None  # what was not compared, and why
    notes: list[str] = field(default_factory=list)
    errors: list[StageError] = field(default_factory=list)
    ran: dict[str, set[str]] = field(default_factory=dict)  # the classes and functions of A and of B


class Comparison:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.a, self.b = pair, pair.a, pair.b
        self.tolerance = bound(pair.precision)
        self.outcome = Outcome()
        self._used: set[int] = set()  # the tensors that some run has read

    def run(self) -> Outcome:
        pair, outcome = self.pair, self.outcome
        try:
            with torch.no_grad():
                self._run()
        except Unreadable as error:
            outcome.obstacle = sentence(error)
        outcome.differences = loaded.told_once(outcome.differences)
        outcome.notes += pair.notes
        if pair.precision != "float32":
            limit = f"Weights are in {pair.precision}, so a stage differs only if it is off by {self.tolerance:.1g}."
            outcome.notes.append(f"{limit} With the same float32 weights in both, smaller differences show.")
        return outcome

    def _run(self) -> None:
        pair, outcome = self.pair, self.outcome
        if self._has_raised(self.a.first, self.b.first, None):
            self._look_past_the_error()
            return
        outcome.differences += pair.share_weights(self._agree)
        if any(difference.kind == "weight-shape" for difference in outcome.differences):
            return
        outcome.notes += pair.trials.notes()
        for number, trial in enumerate(pair.trials):
            if not (outcome.differences and trial.is_optional and pair.count > LARGE):
                self._try(trial, *self._record(trial), is_first=not number)
        if not outcome.differences:  # or they would be found again
            self._try_caches()
        if self.a.is_trained and self.b.is_trained:
            self._find_swaps()
            self._compare_what_was_not_read()
        if any(each.kind != "weight-shared" for each in outcome.differences):
            self._try_reordering()

    def _look_past_the_error(self) -> None:
        """A mask or a sequence that is passed in the place of another fits at equal lengths, and is then found."""
        if self.a.told.isdisjoint(SOURCES) or shapes(self.a) != shapes(self.b):
            return
        self.pair.share_weights(self._agree)
        trial = self.pair.trials.at_equal_lengths()
        a, b = self._record(trial)
        if not a.error and not b.error:
            (raised,), self.outcome.differences = self.outcome.differences, []
            with suppress(Unreadable):
                self._try(trial, a, b)
            found = [replace(each, says=f"{raised.says}\n{each.says}") for each in self.outcome.differences[:1]]
            self.outcome.differences = found or [raised]

    def _record(self, trial: Trial) -> tuple[Pass, Pass]:
        a, b = self.a, self.b
        return a.record(trial.inputs_for(a, b), trial.sizes), b.record(trial.inputs_for(b, a), trial.sizes)

    def _agree(self) -> bool:
        """On every trial that both take, with the weights as they are now."""
        for trial in self.pair.trials:
            runs = self._record(trial)
            if not any(run.error for run in runs):
                outputs = Outputs(trial, *runs, self.pair.is_drop_in)
                if not (trial.may_hide_all and outputs.with_nan) and outputs.error() > self.tolerance:
                    return False
            elif not trial.is_optional:
                return False
        return True

    def _has_raised(self, a: Pass, b: Pass, trial: Trial | None) -> bool:
        """Only code that is called just as A is can be blamed for an error."""
        side, error = (self.a, a.error) if a.error else (self.b, b.error)
        if not error:
            return False
        place, when = raised_at(error, side.name), f" {trial.words}" if trial and trial.words else ""
        raised = f"{side.letter}'s {side.name} raised {describe(error).rstrip('.')}{when}"
        is_optional = trial is not None and trial.is_optional
        if self.pair.is_drop_in and not a.error and not is_obstacle(error) and not (is_optional and is_refusal(error)):
            self._add(Difference("raises", f"{raised}, and A's did not.", a.place(), place))
        elif is_optional:
            self.outcome.notes.append(f"They were not compared{when}, which {side.letter}'s {side.name} does not take.")
        else:
            raise Unreadable(str(error) if isinstance(error, Unreadable) else f"{raised}, at {place.cited}")
        return True

    def _try_caches(self) -> None:
        if sides := caches.stepping(self.a, self.b):
            trial = self.pair.trials.for_decoding(caches.LENGTH)
            self._try(trial, sides[0].record(trial.inputs, trial.sizes), sides[1].record(trial.inputs, trial.sizes))
            return
        for side in (side for side in (self.a, self.b) if side.entry.decoder):
            self.outcome.notes.append(f"A cache was found only in {side.letter}'s {side.name}, and was not compared.")

    def _try(self, trial: Trial, a: Pass, b: Pass, is_first: bool = False) -> None:
        if self._has_raised(a, b, trial):
            return
        self._used |= {id(node.tensor) for run in (a, b) for node in run.tape.nodes if node.learned}
        for letter, run in (("A", a), ("B", b)):
            self.outcome.ran.setdefault(letter, set()).update(call.name for call in run.tape.stack.calls)
        try:
            outputs = Outputs(trial, a, b, self.pair.is_drop_in)
        except Unreadable as mismatch:
            if not self.pair.is_drop_in:
                raise
            self._add(Difference("other-output", f"{mismatch}.", a.place(), b.place()))
            return
        with_nan = outputs.with_nan
        if is_first and "A" in with_nan:
            raise Unreadable(f"A's {self.a.name} gives NaN, so there is nothing to compare with")
        if with_nan and trial.may_hide_all:
            self.outcome.notes.append(f"They were not compared {trial.words}, where {with_nan[0]} gives NaN.")
            return
        if is_first:
            self.outcome.notes += outputs.notes
            self._compare_dropout(a, b)
        if is_first or outputs.error() > self.tolerance:
            self._align(outputs, a, b)

    def _compare_dropout(self, a: Pass, b: Pass) -> None:
        """A tape drops nothing, but knows where the code would."""
        in_a, in_b = ([each for each in run.tape.dropouts if each.active and each.rate] for run in (a, b))
        if bool(in_a) != bool(in_b):
            says = "In evaluation mode {} drops numbers at random, and {} does not.".format(*("AB" if in_a else "BA"))
            at_a, at_b = (own[0].place if own else run.place() for own, run in ((in_a, a), (in_b, b)))
            self._add(Difference("other-dropout", says, at_a, at_b))

    def _align(self, outputs: Outputs, a: Pass, b: Pass) -> None:
        trial, links, error = outputs.trial, outputs.links, outputs.error()
        matching = Matching(a.tape, b.tape, self.tolerance)
        alignment = Alignment(matching, links)
        partings = alignment.partings if error > self.tolerance else []
        if not self.outcome.errors or (partings and not any(each.differs for each in self.outcome.errors)):
            self.outcome.errors = stage_errors(alignment, self.b)
        if trial.words:
            partings = [p for p in partings if p.error > self.tolerance and not self._is_explained(p)]
        else:
            partings = self._add_epsilons(a, b, matching, partings)
        self._add_those_that_matter(list(self._told(partings, outputs, a, b, matching)), trial)
        self._account_for_the_output(alignment, links[0], error)

    def _add_epsilons(self, a: Pass, b: Pass, matching: Matching, partings: list[Parting]) -> list[Parting]:
        """Add each difference between two norms' epsilons, and return the partings that those do not explain."""
        for difference, explained in epsilons(a.graph, b.graph, matching, partings):
            self._add(difference)
            partings = [parting for parting in partings if not any(parting is each for each in explained)]
        return partings

    def _add_those_that_matter(self, found: list[Difference], trial: Trial) -> None:
        """Add those that move the output. If none does and nothing else is known, add the first."""
        moving = [each for each in found if each.witness and (each.witness.moved or 0) > self.tolerance / 8]
        moving = moving[:1] if trial.is_stepped else moving
        for difference in moving or ([] if self.outcome.differences else found[:1]):
            self._add(difference)

    def _account_for_the_output(self, alignment: Alignment, link: Link, error: float) -> None:
        """Say so if the alignment stopped early, or if the outputs differ and no step does."""
        if alignment.stopped and self.outcome.differences:
            self.outcome.notes.append(f"There may be more differences: {alignment.stopped}.")
        elif error > _PILED_UP * self.tolerance and not self.outcome.differences:
            says = f"The outputs are {error:.2g} of their size apart, but {alignment.stopped or 'no step differs'}."
            if self.a.has_experts and not alignment.stopped:  # rounding may have tipped the choice of an expert
                raise Unreadable(says)
            self._add(Difference("other-output", says, link.a.place, link.b.place))

    def _is_explained(self, parting: Parting) -> bool:
        """By an epsilon, which only the first trial measures."""
        return parting.error < 0.05 and any(each.kind == "other-epsilon" for each in self.outcome.differences)

    def _told(
        self, partings: list[Parting], outputs: Outputs, a: Pass, b: Pass, matching: Matching
    ) -> Iterator[Difference]:
        """Each in words, with how far it alone moves A's output. The same line in a later layer is not told again."""
        trial, constants = outputs.trial, (Constants(self.a, a.tape), Constants(self.b, b.tape))
        told = {each.identity for each in self.outcome.differences}
        earlier = {(each.kind, each.a) for each in self.outcome.differences if not each.weight}  # in another trial
        grids = [each.picture for each in self.outcome.differences if each.picture]
        for parting in partings:
            difference = Account(parting, matching, *constants, self.pair).difference()
            if difference.identity in told or (difference.kind, difference.a) in earlier or difference.picture in grids:
                continue
            moved = _moved(parting, a, outputs)
            if moved > self.tolerance / 8:
                told.add(difference.identity)
            if difference.kind not in _MEASURED and (
                choice := other_choice(parting, difference.kind, (self.a, a), (self.b, b))
            ):
                difference = replace(
                    difference, says=choice, kind="other-mask" if difference.picture else "other-design"
                )
            experiment = f"With B's value in its place, A's output moves by {moved:.2g} of its size."
            says = f"{trial.words.capitalize()}: {difference.says}" if trial.words else difference.says
            yield replace(difference, says=f"{says} {experiment}", witness=Witness(experiment, moved))

    def _add(self, difference: Difference) -> None:
        if difference.identity not in (each.identity for each in self.outcome.differences):
            self.outcome.differences.append(difference)

    def _find_swaps(self) -> None:
        """Where two weights have changed places, B has all of A's values, and only the steps after them seem wrong."""
        differences = self.outcome.differences
        steps = [each for each in differences if not each.weight and each.kind != "other-epsilon"]
        with suppress(Unreadable):
            if steps and (swapped := list(loaded.in_other_roles(self.pair))):
                differences[:] = [each for each in differences if each not in steps]
                for difference in swapped:
                    self._add(difference)
                self.outcome.notes.append("There may be more differences: load the weights rightly, and compare again.")

    def _compare_what_was_not_read(self) -> None:
        a, b = self.a, self.b
        if not any(each.kind.startswith("weight") for each in self.outcome.differences):
            self.outcome.differences += loaded.unseen_rows(a, b, (a.first.tape, b.first.tape), self.tolerance)
        theirs, ours = loaded.unused(a, self._used), loaded.unused(b, self._used)
        lone = [name for name, weight in ours.items() if not loaded.has_twin(weight, theirs, self.pair.precision)]
        if theirs and lone:
            raise Unreadable(f"no run read B's `{lone[0]}`, and A has no such weight among those that it left unread")

    def _try_reordering(self) -> None:
        """Say so if the weights, moved to where their roles put them, make the two agree."""
        if self.pair.is_by_role or self.pair.count > LARGE:
            return
        differences = self.outcome.differences
        if any(
            each.kind.startswith("weight") or each.kind in ("other-epsilon", "other-dropout") for each in differences
        ):
            return
        with suppress(Unreadable):
            conversion = self.pair.conversion(self.a, self.b)
            changes = conversion.changes(self.a, self.b)
            if changes and not conversion.apply() and self._agree():
                says = f"They are the same if, in every layer, {'; '.join(changes)}."
                differences[:] = [replace(differences[0], kind="weight-order", says=f"{differences[0].says}\n{says}")]


def sentence(error: Exception) -> str:
    return f"{str(error)[:1].upper()}{str(error)[1:].rstrip('.')}."


def _moved(parting: Parting, a: Pass, outputs: Outputs) -> float:
    node, layout, links = parting.link.a, parting.link.layout, outputs.links
    changed = node.value.flatten().clone()
    changed[layout] = parting.observed.to(changed.dtype)
    results = a.tape.replay({node: changed.view(node.shape)}, [link.a for link in links])
    pairs = zip(links, results, strict=True)
    return outputs.error([laid_out(result, link.layout).to(link.b.value.dtype) for link, result in pairs])
