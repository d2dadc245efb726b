"""A crash is the user's only if plain torch raises too. This builds and calls the code again, unrecorded, to see."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from attnspec.errors import describe
from attnspec.observe.specimen import Modes, Recipe, as_tensors, overridden, wanted_by
from attnspec.paper.cases import SIGNALS, Scenario, Sizes, case
from attnspec.parts.model import Failure
from attnspec.subject import Place
from attnspec.trace.errors import is_obstacle
from attnspec.trace.frames import raised_at
from attnspec.trace.remedies import Portable
from attnspec.trace.stand_ins import stand_ins
from attnspec.trace.tape import tensors_in


@dataclass(frozen=True)
class PlainCall:
    """One call of the component."""

    sizes: Sizes
    scenario: Scenario = "open"
    padding: Mapping[str, int] = field(default_factory=dict)
    training: bool = False
    backward: bool = False


@dataclass
class Crash:
    failure: Failure
    views_before: list[Place]  # the calls of `view` that raise first, and so hide it


def confirmed(recipe: Recipe, error: Exception, *steps: PlainCall) -> Crash | None:
    """The crash, if a new instance, taken through these steps, raises the same kind of error at the same expression.

    Plain torch may stop sooner, at a GPU that is not there or at a `view`. Then it runs again with just those remedied.
    """
    if is_obstacle(error):  # a run without the recorder is confined too, so it could not tell
        return None
    place = raised_at(error, recipe.name)
    for remedies, step, other in _errors(recipe, steps):
        at = raised_at(other, recipe.name)
        if (type(other), at, at.span) == (type(error), place, place.span):
            witness = f"{_described(recipe, step, remedies)}, it raises {describe(other)}"
            return Crash(Failure(place, describe(error), witness), remedies.views if remedies else [])
    return None


def backward_failure(recipe: Recipe, step: PlainCall) -> str | None:
    """The witness, if plain torch refuses the backward pass of this step."""
    for remedies, _, error in _errors(recipe, (step,)):
        if isinstance(error, _BackwardError):
            return f"{_described(recipe, step, remedies)}, its backward pass raises {describe(error.args[0])}"
    return None


class _BackwardError(Exception):
    """Holds the error of a backward pass."""


def _errors(
    recipe: Recipe, steps: tuple[PlainCall, ...]
) -> Iterator[tuple[Portable | None, PlainCall | None, Exception]]:
    """The errors in plain torch. Then, if there were any, those that are left with the remedies."""
    plain = list(_run(recipe, steps, nullcontext(), stands_in=False))
    yield from ((None, step, error) for step, error in plain)
    if plain:
        remedies = Portable(recipe.name).start(recipe.call)
        remedied = list(_run(recipe, steps, remedies, stands_in=True))
        yield from ((remedies, step, error) for step, error in remedied)


def _run(
    recipe: Recipe, steps: tuple[PlainCall, ...], mode: AbstractContextManager[object], stands_in: bool
) -> Iterator[tuple[PlainCall | None, Exception]]:
    """Each error with its step. The constructor's step is None, and it is given the sizes of the first step."""

    def conditions(sizes: Sizes) -> AbstractContextManager[None]:
        return overridden([*(stand_ins() if stands_in else ()), *recipe.overrides(sizes)])

    try:
        with conditions(steps[0].sizes), mode:
            module = recipe.build(steps[0].sizes)
    except Exception as error:  # the user's code may raise anything
        yield None, error
        return
    for step in steps:
        inputs = as_tensors(case(step.sizes, step.scenario, dict(step.padding)), wanted_by(recipe.call))
        inputs |= {name: inputs[name].detach() for name in SIGNALS if name in inputs}  # real data has no gradient
        try:
            with conditions(step.sizes), mode:
                Modes(module).set(step.training)
                returned = recipe.call(module, **inputs)
                if step.backward:
                    _go_backward(returned)
        except Exception as error:
            yield step, error


def _go_backward(returned: object) -> None:
    try:
        torch.autograd.backward([result.sum() for result in tensors_in(returned) if result.requires_grad])
    except RuntimeError as error:
        raise _BackwardError(error) from error


def _described(recipe: Recipe, step: PlainCall | None, remedies: Portable | None) -> str:
    how = "in plain torch"
    if remedies:
        how += ", but for the CPU, float32 and `reshape` where an earlier line needs them"
    if step is None:
        return f"Built again {how}"
    inputs = case(step.sizes, step.scenario, dict(step.padding))
    shapes = ", ".join(f"{name} {inputs[name].shape}" for name in wanted_by(recipe.call))
    return f"Called on {shapes} in {'training' if step.training else 'evaluation'} mode, {how}"
