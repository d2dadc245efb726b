"""A component as a whole: how its first pass went, and its parameters, state and two modes."""

from functools import cache, partial

import torch

from attnspec.observe import gradients, parameters, state
from attnspec.observe.observation import Observation, built
from attnspec.observe.plain_runs import PlainCall, backward_failure, confirmed
from attnspec.observe.specimen import UnrecordedCall
from attnspec.parts.model import SAME_SEED, Failure, Model, Run
from attnspec.subject import Place
from attnspec.trace.errors import may_lack_an_argument
from attnspec.trace.remedies import Dropout
from attnspec.trace.vocabulary import RANDOM


def observe_run(observation: Observation) -> Run:
    run = observation.open
    recorders = (observation.specimen.building, run.tape, observation.record("masked").tape)
    views = {node.place: True for node in run.tape.nodes if node.op == "view"}
    views |= {place: False for recorder in recorders for place in recorder.views}
    # With a GPU at hand, code that asks for one only if there is one looks like code that always does.
    gpus = None if torch.accelerator.is_available() else [place for recorder in recorders for place in recorder.devices]
    return Run(run.place(), has_attention=bool(run.sites), views=views, gpus=gpus)


def observe_model(observation: Observation) -> Model:
    specimen, run, recipe = observation.specimen, observation.open, observation.recipe

    @cache
    def later_call(seed: int) -> UnrecordedCall:
        return UnrecordedCall(specimen, recipe.call, padding=observation.padding, seed=seed)

    draws = [node for node in run.tape.nodes if node.op in RANDOM]  # some may not reach the output
    return Model(
        place=run.place(),
        has_weights=bool(parameters.weights_read(run)),
        trains=observation.training_error is None,
        training_crash=_training_crash(observation),
        weights=cache(partial(parameters.observe_weights, run)),
        members=cache(lambda: list(parameters.Usage(run).members())),
        gradient_errors=cache(partial(_gradient_errors, observation)),
        overwrite_before_backward=cache(partial(_overwrite_before_backward, observation)),
        input_writes=partial(_input_writes, observation),
        repeats=cache(lambda seed: state.gives_same_output(run, later_call(seed))),
        later_call_moves=lambda: state.output_difference(run, later_call(SAME_SEED)),
        keeps_activations=lambda: state.keeps_activations(specimen.record(recipe.call, "open", observation.padding)),
        resets_state=partial(state.resetting_method, run),
        state_changed_at=partial(state.state_changed_at, run),
        output_at=lambda: run.output.place,
        random_at=cache(lambda: [*filter(run.output.follows, draws), *draws, run.output][0].place),
        dropout_in_evaluation=_rates(run.tape.dropouts),
        dropout_in_training=_rates(observation.first_training.mode.dropouts),
        dropout_in_later_training=cache(partial(_dropout_in_later_training, observation)),
    )


def _input_writes(observation: Observation) -> dict[str, Place]:
    """A part that is taken out of a model may overwrite its input, which there is a temporary."""
    return {} if observation.recipe.partial else state.input_writes(observation.record("masked"))


def _overwrite_before_backward(observation: Observation) -> Failure | None:
    """A later call may have written to what the first one saved, so a failure is tried again on a new instance."""
    recipe, sizes, padding = observation.recipe, observation.sizes, observation.padding
    if gradients.backward_runs(observation.first_training.results):
        return None
    if not (witness := backward_failure(recipe, PlainCall(sizes, padding=padding, training=True, backward=True))):
        return None
    record = partial(built(recipe, sizes).record, recipe.call, "open", padding, training=True)
    place = gradients.overwrite_before_backward(record)
    says = "an operation in place overwrites a value that the backward pass needs."
    return Failure(place, says, witness) if place else None


def _gradient_errors(observation: Observation) -> dict[Place, float]:
    """A line that runs only in evaluation mode, such as a faster way through experts, needs no gradient."""
    errors = gradients.gradient_errors(observation.open)
    if not errors or observation.training_error:
        return errors
    trained = {node.place for node in observation.training_pass.tape.nodes}
    return {place: error for place, error in errors.items() if place in trained}


def _dropout_in_later_training(observation: Observation) -> dict[Place, float]:
    later = UnrecordedCall(observation.specimen, observation.recipe.call, training=True)
    return _rates((observation.first_training if later.error else later).mode.dropouts)


def _training_crash(observation: Observation) -> Failure | None:
    error, recipe = observation.training_error, observation.recipe
    if error is None or not recipe.trains or may_lack_an_argument(error):
        return None
    sizes = observation.sizes
    steps = (
        PlainCall(sizes, training=True),
        PlainCall(sizes),
        PlainCall(sizes, "masked", observation.padding, training=True),
    )
    crash = confirmed(recipe, error, *steps)
    return crash.failure if crash else None


def _rates(dropouts: list[Dropout]) -> dict[Place, float]:
    """A line that drops out in any of its calls counts as dropping."""
    configured = {dropout.place: 0.0 for dropout in dropouts if dropout.rate}
    return configured | {dropout.place: dropout.rate for dropout in dropouts if dropout.rate and dropout.active}
