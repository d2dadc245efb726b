"""Find the deviations under which the oracle gives a subject's outputs.

A *theory* is a set of deviations. It is preferred to another if it has fewer faults, then fewer variants, then fewer
of the choices that the paper leaves open.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from attnspec.causes import causes
from attnspec.causes.cause import Deviation, Diagnosis, Family, Sign
from attnspec.causes.deviations import applied
from attnspec.paper.oracle import PAPER, Array, Steps
from attnspec.paper.tolerance import difference, error

Theory = tuple[Deviation, ...]
Predict = Callable[[Steps], Array]
# A theory that fits this many times better beats its rivals. That is how a fill of −1e-9 is told from one of 0.
FAR_CLOSER = 100


@dataclass(frozen=True)
class Comparison:
    """One input: what the oracle makes of it under any steps, and what the subject made of it."""

    name: str
    predict: Predict
    observed: Array

    def misfit(self, steps: Steps = PAPER) -> float:
        """How far the subject's output is from the oracle's under these steps."""
        expected = predicted(self.predict, steps)
        return np.inf if expected is None else error(self.observed, expected)

    @property
    def difference(self) -> str:
        return f"on {self.name}, {difference(self.observed, self.predict(PAPER), 'out')}"


def predicted(predict: Predict, steps: Steps) -> Array | None:
    """The output under these steps. None where code with these steps would raise, because its shapes do not fit."""
    try:
        with np.errstate(all="ignore"):
            return predict(steps)
    except ValueError:
        return None


def best_theories(
    comparisons: Sequence[Comparison],
    deviations: Sequence[Deviation],
    families: Sequence[Family],
    tolerance: float,
    inherited: Theory | None = (),
) -> list[Theory]:
    """The preferred theories among those that give every output. More than one are rivals, with different causes.

    `inherited` is what was found in the functions that the subject may be built from, and is tried first. It is None
    if one of them is unexplained; the theories with both faults and variants, which are many, are then not tried.
    """
    misfits = [comparison.misfit() for comparison in comparisons]
    wrong = [comparison for comparison, misfit in zip(comparisons, misfits, strict=True) if misfit > tolerance]
    if not wrong:
        return [()]
    # A theory must at least halve the error, or rounding a little above the tolerance could pass for a deviation.
    limit = min(tolerance, max(misfits) / 2)

    first = [inherited] if inherited and replaces_no_step_twice(inherited) else []
    for tier in chain([first], _tiers(deviations, families, wrong[0], thorough=inherited is not None)):
        fits = {theory: _worst_misfit(theory, comparisons, wrong, limit) for theory in tier}
        if min(fits.values(), default=np.inf) <= limit:
            return _closest(fits)
    return []


def _worst_misfit(theory: Theory, comparisons: Sequence[Comparison], wrong: list[Comparison], limit: float) -> float:
    """It is infinite if it passes the limit, or if the theory leaves every wrong output open."""
    steps, worst = applied(theory), 0.0
    for comparison in (wrong[0], *comparisons):  # a wrong one rules out most theories at once
        worst = max(worst, comparison.misfit(steps))
        if worst > limit:
            return np.inf
    predicts_something = any(np.isfinite(comparison.predict(steps)).any() for comparison in wrong)
    return worst if predicts_something else np.inf


def replaces_no_step_twice(theory: Theory) -> bool:
    steps = [step for deviation in theory for step in deviation.steps]
    return len(steps) == len(set(steps))


def has_fault(theory: Theory) -> bool:
    return any(deviation.cause and causes()[deviation.cause].level == "fault" for deviation in theory)


def _tiers(
    deviations: Sequence[Deviation], families: Sequence[Family], wrong: Comparison, thorough: bool
) -> Iterator[list[Theory]]:
    """Theories in order of preference. Those that are equally preferred come together."""
    faults = [d for d in deviations if has_fault((d,))]
    variants = [d for d in deviations if d.cause and d not in faults]
    choices = [d for d in deviations if not d.cause]

    def with_counts(n_faults: int, n_variants: int) -> Iterator[list[Theory]]:
        theories = [a + b for a in combinations(faults, n_faults) for b in combinations(variants, n_variants)]
        yield list(filter(replaces_no_step_twice, theories))
        yield list(filter(replaces_no_step_twice, ((*theory, choice) for theory in theories for choice in choices)))

    for n_variants in range(5):
        yield from with_counts(0, n_variants)
    yield from with_counts(1, 0)
    if thorough:
        yield from with_counts(1, 1)
        yield from with_counts(1, 2)
        for family in families:
            yield [(_nearest_member(family, wrong),)]
        yield from with_counts(2, 0)


def _nearest_member(family: Family, comparison: Comparison) -> Deviation:
    """Search a coarse grid, then ever finer ones around the best point."""
    low, high = family.low, family.high
    for points in (49, 9, 9, 9, 9, 9, 9, 9, 9):
        grid = np.geomspace(low, high, points)
        best = int(np.argmin([comparison.misfit(applied([family.member(value)])) for value in grid]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, points - 1)]
    return family.member(grid[best])


def _closest(misfits: dict[Theory, float]) -> list[Theory]:
    """One theory for each set of causes, leaving out those that another fits far more closely."""
    limit = FAR_CLOSER * max(min(misfits.values()), 1e-14)
    return one_for_each_set_of_causes([theory for theory, misfit in misfits.items() if misfit <= limit])


def one_for_each_set_of_causes(theories: Sequence[Theory]) -> list[Theory]:
    rivals: dict[frozenset[str | None], Theory] = {}
    for theory in theories:
        rivals.setdefault(frozenset(deviation.cause for deviation in theory), theory)
    return list(rivals.values())


def diagnoses_of(theories: Sequence[Theory], sign: Callable[[str], Sign]) -> list[Diagnosis]:
    """The causes of the first theory. There are none if it has rivals and would accuse the code of a fault."""
    if not theories or (len(theories) > 1 and has_fault(theories[0])):
        return []
    return [Diagnosis(causes()[d.cause], sign(d.says)) for d in theories[0] if d.cause]


def undecided_words(wrong: Comparison, rivals: Sequence[Theory]) -> str:
    """What can be said when no one theory gives the outputs."""
    says = f"differs from the paper: {wrong.difference}"
    if not rivals:
        return says
    either = (" and ".join(f"{d.says} ({d.cause})" for d in theory if d.cause) for theory in rivals[:3])
    return f"{says}. Its outputs do not show whether it {' or '.join(either)}"
