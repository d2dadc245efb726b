"""A component as a whole: its parameters, its state, and its two modes."""

from collections.abc import Iterator
from functools import cache

import torch

from attnspec.observe import learning, state
from attnspec.observe.observation import Observation
from attnspec.observe.specimen import Rehearsal, Specimen
from attnspec.parts.model import Event, Model
from attnspec.trace.errors import describe, may_lack_an_argument
from attnspec.trace.frames import raised_at


def observe_model(observation: Observation) -> Model:
    specimen, run, call = observation.specimen, observation.open, observation.recipe.call

    @cache
    def repeats(seed: int) -> bool:
        return state.repeats(run, Rehearsal(specimen, call, padding=observation.padding, seed=seed))

    def mutations() -> Iterator[Event]:
        if not observation.recipe.partial:  # inside a model, its input is a temporary
            yield from state.changed_inputs(observation.record("masked"))
        if not repeats(1) and not repeats(0):
            place = state.lasting_change(run, specimen.module, run.output.place)
            yield Event(place, "gives another output when it is called again on the same input")

    def random_in_eval() -> Iterator[Event]:
        yield from (Event(d.place, f"{d.rate:g}") for d in run.tape.dropouts if d.active and d.rate)
        if not repeats(1) and repeats(0):
            yield Event(state.random_step(run))

    def backward_error() -> Event | None:
        """A later call may have written to what the first one saved, so a failure is tried again on a new instance."""
        with torch.enable_grad():
            if not learning.fails_backward(observation.training.results):
                return None
            fresh = Specimen(observation.recipe, specimen.sizes)
            return learning.backward_error(fresh.record(call, "open", observation.padding, training=True))

    def idle_in_training() -> Iterator[Event]:
        return state.idle_dropouts(specimen, run, observation.training, Rehearsal(specimen, call, training=True))

    error = observation.training.error or observation.masked_training.error
    crashes = error is not None and observation.recipe.trains and not may_lack_an_argument(error)
    return Model(
        place=run.place(),
        has_weights=learning.has_weights(run),
        has_dropout=any(dropout.rate for dropout in (*run.tape.dropouts, *observation.training.mode.dropouts)),
        trains=error is None,
        training_crash=Event(raised_at(error, specimen.name), describe(error)) if error and crashes else None,
        unregistered=cache(lambda: list(learning.unregistered(run, specimen.module))),
        unused=cache(lambda: list(learning.unused(run, specimen.module))),
        cuts=cache(lambda: list(learning.cuts(run))),
        backward_error=cache(backward_error),
        mutations=cache(lambda: list(mutations())),
        random_in_eval=cache(lambda: list(random_in_eval())),
        idle_in_training=cache(lambda: list(idle_in_training())),
    )
