"""A component as a whole: its parameters and state, and how it fares at other sizes."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cache, partial
from types import FunctionType

from attnspec.cases import Sizes
from attnspec.observe import learning, state
from attnspec.observe.frames import raised_at
from attnspec.observe.graph import Mismatch, Unreadable
from attnspec.observe.observation import Observation, describe, is_refusal
from attnspec.observe.specimen import Rehearsal, Specimen
from attnspec.parts import Attention, Event, Model, Resizable
from attnspec.subject import Place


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
        """A cache that is kept for decoding need not be differentiable."""
        event = learning.backward_error(run)
        fresh = event and Rehearsal(Specimen(observation.recipe, specimen.sizes), call, training=True)
        return event if fresh and learning.fails_backward(fresh.results) else None

    def idle_in_training() -> Iterator[Event]:
        return state.idle_dropouts(specimen, run, observation.training, Rehearsal(specimen, call, training=True))

    return Model(
        place=run.place(),
        unregistered=cache(lambda: list(learning.unregistered(run, specimen.module))),
        unused=cache(lambda: list(learning.unused(run, specimen.module))),
        cuts=cache(lambda: list(learning.cuts(run))),
        backward_error=cache(backward_error),
        mutations=cache(lambda: list(mutations())),
        random_in_eval=cache(lambda: list(random_in_eval())),
        idle_in_training=cache(lambda: list(idle_in_training())),
    )


def observe_resizable(observation: Observation) -> Resizable:
    free = observation.asked_for & {field.name for field in fields(Sizes)}
    if isinstance(observation.specimen.module, FunctionType):
        free |= {"d_model"}  # it goes by its input
    return Resizable(
        place=observation.open.place(),
        sizes=observation.sizes,
        free=frozenset(free),
        two_sequences=bool({"memory", "source", "k"} & set(observation.open.tensors))
        and not observation.recipe.partial,
        is_table=False,
        takes_widths=observation.wiring.alone and {"d_k", "d_v"} <= free,
        failure=cache(partial(_failure, observation)),
        attentions=cache(partial(_attentions, observation)),
    )


def _failure(observation: Observation, sizes: Sizes) -> Event | None:
    recipe = observation.recipe
    same_build = all(getattr(sizes, name) == getattr(observation.sizes, name) for name in observation.asked_for)
    try:
        specimen = observation.specimen.resized(sizes) if same_build else Specimen(recipe, sizes)
        error = Rehearsal(specimen, recipe.call, padding=observation.padding).error
        if not error and sizes.d_k != sizes.d_v:
            specimen.record(recipe.call, "open", observation.padding).sites  # noqa: B018 (reading them may raise)
    except Mismatch as mismatch:
        return Event(mismatch.place, str(mismatch))
    except Unreadable:
        return None
    except Exception as raised:
        error = raised
    if not error or is_refusal(error):
        return None
    place = raised_at(error, recipe.name)
    in_adapter = place.component == getattr(recipe.call, "__name__", None)
    return Event(Place(recipe.name) if in_adapter else place, describe(error))


def _attentions(observation: Observation, sizes: Sizes) -> list[Attention]:
    try:
        return Observation(observation.recipe, sizes).attentions
    except Exception:
        return []
