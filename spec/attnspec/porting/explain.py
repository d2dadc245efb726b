"""Name causes from outputs alone: find the fewest deviations with which the oracle gives the subject's numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, product

import numpy as np

from attnspec.causes import causes
from attnspec.causes.cause import Deviation, Family
from attnspec.causes.deviations import applied
from attnspec.paper.oracle import Array, Steps
from attnspec.paper.tolerance import error, row_errors
from attnspec.rules import Diagnosis
from attnspec.subject import Place

Theory = tuple[Deviation, ...]
Predict = Callable[[Steps], Array]
FAR_CLOSER = 100  # float64 tells a fill of −1e-9 from a fill of 0, though both are within the tolerance


@dataclass(frozen=True)
class Witness:
    """One input: what the oracle makes of it under any steps, and what the subject made of it."""

    name: str
    predict: Predict
    observed: Array

    def misfit(self, steps: Steps) -> float:
        expected = predicted(self.predict, steps)
        return np.inf if expected is None else error(self.observed, expected)

    def difference(self, steps: Steps) -> str:
        expected = self.predict(steps)
        if self.observed.shape != expected.shape:
            return f"on {self.name}, out.shape={self.observed.shape}, but should be {expected.shape}"
        row = np.unravel_index(row_errors(self.observed, expected).argmax(), expected.shape[:-1])
        cell = (*row, np.abs(self.observed[row] - expected[row]).argmax())
        index = ", ".join(map(str, cell))
        return f"on {self.name}, out[{index}]={self.observed[cell]:.6g}, but should be {expected[cell]:.6g}"


def predicted(predict: Predict, steps: Steps) -> Array | None:
    """None where code with these steps would raise, because its shapes do not fit."""
    try:
        with np.errstate(all="ignore"):
            return predict(steps)
    except ValueError:
        return None


def is_fault(deviation: Deviation) -> bool:
    return deviation.cause is not None and causes()[deviation.cause].level == "fault"


def _compatible(theory: Theory) -> bool:
    steps = [step for deviation in theory for step in deviation.steps]
    return len(steps) == len(set(steps))


def _tiers(
    deviations: Sequence[Deviation], families: Sequence[Family], wrong: Witness, heavy: bool
) -> Iterator[list[Theory]]:
    """Theories in groups of equal weight, lightest first. The paper's open choices weigh least."""
    faults = [d for d in deviations if is_fault(d)]
    variants = [d for d in deviations if d.cause and not is_fault(d)]
    choices = [(d,) for d in deviations if not d.cause]
    for n_faults, n_variants in (*product([0], range(5)), *product([1], range(3)), (2, 0)):
        if n_faults and n_variants and not heavy:
            return
        if n_faults == 2:  # one measured fault is lighter than any two
            yield from ([_measured(family, wrong)] for family in families)
        named = [a + b for a in combinations(faults, n_faults) for b in combinations(variants, n_variants)]
        yield [*filter(_compatible, named)]
        yield [*filter(_compatible, (theory + choice for theory in named for choice in choices))]


def _measured(family: Family, witness: Witness) -> Theory:
    low, high = family.low, family.high
    for points in (49, 9, 9, 9, 9, 9, 9, 9, 9):
        grid = np.geomspace(low, high, points)
        best = int(np.argmin([witness.misfit(applied([family.member(value)])) for value in grid]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, points - 1)]
    return (family.member(grid[best]),)


def explain(
    witnesses: Sequence[Witness],
    deviations: Sequence[Deviation],
    families: Sequence[Family],
    tolerance: float,
    inherited: Theory | None = (),
) -> list[Theory]:
    """The lightest theories that fit every witness. More than one are rivals, which differ in their causes.

    `inherited` is what was found in the functions that the subject may be built from, and is tried first. It is None
    if one of them is unexplained; the heavy theories, which are many, are then not worth trying.
    """
    misfits = [witness.misfit(applied(())) for witness in witnesses]
    wrong = [witness for witness, misfit in zip(witnesses, misfits, strict=True) if misfit > tolerance]
    if not wrong:
        return [()]
    # Rounding that just passes the tolerance must not be taken for a deviation that is just within it.
    limit = min(tolerance, max(misfits) / 2)

    def fit(theory: Theory) -> float:
        steps, worst = applied(theory), 0.0
        for witness in (wrong[0], *witnesses):
            if (worst := max(worst, witness.misfit(steps))) > limit:
                return np.inf
        return worst if any(np.isfinite(witness.predict(steps)).any() for witness in wrong) else np.inf

    first = [inherited] if inherited and _compatible(inherited) else []
    for tier in chain([first], _tiers(deviations, families, wrong[0], heavy=inherited is not None)):
        fits = {theory: fit(theory) for theory in tier}
        if (best := min(fits.values(), default=np.inf)) <= limit:
            rivals: dict[frozenset[str | None], Theory] = {}
            for theory, misfit in fits.items():
                if misfit <= FAR_CLOSER * max(best, 1e-14):
                    rivals.setdefault(frozenset(deviation.cause for deviation in theory), theory)
            return list(rivals.values())
    return []


def diagnoses(theories: Sequence[Theory], place: Place, difference: str) -> list[Diagnosis]:
    """`difference` shows the subject to be wrong, for when no one theory says why."""
    name = place.component
    if len(theories) == 1:
        return [Diagnosis(d.cause, f"{name} {d.says}.", place) for d in theories[0] if d.cause]
    message = f"{name} differs from the paper: {difference}."
    if theories:
        if not any(is_fault(deviation) for deviation in theories[0]):  # whichever it is, it is no fault
            return diagnoses(theories[:1], place, difference)
        rivals = (" and ".join(f"{d.says} ({d.cause})" for d in theory if d.cause) for theory in theories[:3])
        message += f" Its outputs do not show whether it {' or '.join(rivals)}."
    return [Diagnosis("unexplained", message, place)]
