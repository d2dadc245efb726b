"""From an adapter's recipe to the subject that the clauses see."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from attnspec.errors import describe
from attnspec.observe.components import components_of
from attnspec.observe.dependence import observe_dependence, refuse_convolutions_that_do_not_leak
from attnspec.observe.embedding import observe_embeddings
from attnspec.observe.feed_forwards import find_mixtures, observe_feed_forward
from attnspec.observe.illustrations import illustrate
from attnspec.observe.logits import observe_logits
from attnspec.observe.mixtures import Experts
from attnspec.observe.model import observe_model, observe_run
from attnspec.observe.norms import observe_norm
from attnspec.observe.observation import Observation
from attnspec.observe.other_sizes import observe_resizable
from attnspec.observe.patches import observe_patches
from attnspec.observe.sightings import observe_sightings
from attnspec.observe.specimen import Recipe
from attnspec.observe.stacks import observe_stack
from attnspec.observe.stops import stopped_subject, unchecked_part
from attnspec.parts.attention import Attention
from attnspec.parts.model import Resizable
from attnspec.result import Options
from attnspec.rules import Unchecked
from attnspec.subject import Part, Subject, joined
from attnspec.trace.errors import may_lack_an_argument

Parts = Iterator[tuple[str, Part]]
Reader = Callable[[Observation, Resizable], Parts]


def observe(recipe: Recipe, assumed: str | None, options: Options) -> Subject:
    """The parts of one component. An error becomes a crash to judge, or a reason why it was not checked."""
    try:
        observation = Observation(recipe, recipe.sizes)
        refuse_convolutions_that_do_not_leak(observation)
        subject = Subject(components_of(observation.wiring, recipe.name))
        resizable = observe_resizable(observation)
    except Exception as error:
        return stopped_subject(recipe, assumed, error)
    subject.components[0].assumed = None if recipe.partial else assumed

    for read in _readers(recipe, options):
        try:
            subject.parts += read(observation, resizable)
        except Exception as error:  # the other readers' parts are still worth judging
            subject = joined([subject, unchecked_part(recipe, assumed, error)])
    attentions = [part for part in subject.of("attention") if isinstance(part, Attention)]
    with suppress(Unchecked):  # masks that cannot be read, which the clauses report
        subject.notes += _notes(observation, attentions)
    if options.require and not recipe.flag:
        subject.parts += [("sighting", sighting) for sighting in observe_sightings(observation, subject)]
    illustrate(subject)
    return subject


def _readers(recipe: Recipe, options: Options) -> list[Reader]:
    """The readers to run. Those that would repeat the work are left out for a component that a model also holds."""
    readers: list[Reader] = [_attentions, _embeddings_and_logits, _model_and_run]
    if not recipe.partial:
        readers += [_blocks, _mixtures, _patches, _stacks, _dependence]
    if options.dtype or options.device != "cpu":
        readers.append(partial(_kernels, options))
    return readers


def _attentions(observation: Observation, resizable: Resizable) -> Parts:
    yield from (("attention", attention) for attention in observation.attentions)
    yield from (("rotary", a) for a in observation.attentions if any(projection.turn for projection in a.projections))
    if not resizable.takes_widths:
        return
    # Observe it again with d_k ≠ d_v. That counts only if its heads then really have those widths.
    for sizes in observation.sizes.unequal_widths():
        if found := [a for a in resizable.attentions(sizes) if (a.sizes.d_k, a.sizes.d_v) == (sizes.d_k, sizes.d_v)]:
            yield from (("attention", attention) for attention in found)
            return


def _embeddings_and_logits(observation: Observation, resizable: Resizable) -> Parts:
    def has_fixed_length() -> bool:
        return bool(resizable.failure(observation.sizes.other_length()))

    for embedding in observe_embeddings(observation.wiring, has_fixed_length):
        embedding.attentions = observation.attentions
        embedding.from_tokens &= observation.recipe.positions
        resizable.is_table = bool(embedding.table.any()) and not embedding.learned and not observation.attentions
        if not observation.recipe.partial:
            yield "embedding", embedding
    if logits := observe_logits(observation.wiring):
        yield "logits", logits


def _model_and_run(observation: Observation, resizable: Resizable) -> Parts:
    yield "model", observe_model(observation)
    yield "resizable", resizable
    yield "run", observe_run(observation)


def _blocks(observation: Observation, _: Resizable) -> Parts:
    wiring = observation.wiring
    yield from (("norm", observe_norm(wiring.run, block)) for block in wiring.norms)
    networks = (block for block in wiring.networks if block.kind != "mixture")
    yield from (("feed_forward", observe_feed_forward(wiring.run, block)) for block in networks)


def _mixtures(observation: Observation, _: Resizable) -> Parts:
    for experts in (Experts(block) for block in observation.wiring.networks if block.kind == "mixture"):
        yield "mixture", experts.mixture()
        yield from (("feed_forward", network) for network in experts.networks(observation.open))
    if observation.open.graph.routers and (training := observation.other_pass_in_training) and not training.error:
        yield from (("mixture", Experts(block).mixture()) for block in find_mixtures(training.graph))


def _patches(observation: Observation, _: Resizable) -> Parts:
    for patches in observe_patches(observation.wiring, observation.attentions):
        patches.positions = patches.positions if observation.recipe.positions else None
        yield "patches", patches


def _stacks(observation: Observation, _: Resizable) -> Parts:
    for stack in (observe_stack(observation.wiring, traced) for traced in observation.wiring.stacks):
        yield from (("layer", layer) for layer in stack.layers)
        yield "stack", stack


def _dependence(observation: Observation, _: Resizable) -> Parts:
    applies = observation.attentions and not observation.wiring.alone and observation.recipe.masks
    if applies and (dependence := observe_dependence(observation)):
        yield "dependence", dependence


def _kernels(options: Options, observation: Observation, _: Resizable) -> Parts:
    from attnspec.observe.kernels import observe_kernel  # few checks need what it imports

    if observation.wiring.alone:
        yield from (("kernel", kernel) for kernel in observe_kernel(observation, options))


def _notes(observation: Observation, attentions: list[Attention]) -> Iterator[str]:
    """Sentences on what the clauses cannot know of this component."""
    if not observation.recipe.partial:
        yield from _notes_on_the_run(observation, attentions)
    for attention in attentions:
        biases = attention.bias[attention.visible]
        if biases.size and biases.max() - biases.min() > 1e-5:
            yield f"{attention.place.component} adds a bias to its scores. Its values were not checked."
    of_one_sequence = [attention for attention in attentions if attention.role == "stack" and attention.from_tokens]
    decoding_vectors = [
        attention for attention in attentions if attention.role == "decoder" and not attention.from_tokens
    ]
    yield from _notes_on_causality(observation.recipe, of_one_sequence + decoding_vectors)


def _notes_on_the_run(observation: Observation, attentions: list[Attention]) -> Iterator[str]:
    name, error = observation.recipe.name, observation.training_error
    if observation.sizes.B == 1 and attentions:
        yield f"{name} was run on one sample at a time, so padding was not checked."
    if error and may_lack_an_argument(error):
        yield f"{name} did not run to its end in training mode: {describe(error).rstrip('.')}."
    if attentions and observation.replaces_tokens_in_training:
        yield f"{name} replaces tokens in training mode, so its masks were not checked there."


def _notes_on_causality(recipe: Recipe, attentions: list[Attention]) -> Iterator[str]:
    """Looking ahead is no fault in a model of one sequence, which may be an encoder, or in a decoder of vectors."""
    undecided = "Whether it should be causal was not checked."
    windowed = (a for a in attentions if a.predicts_tokens and not a.must_be_causal and not a.visible.all())
    if any(a.has_window and a.looks_both_ways for a in windowed):
        yield f"{recipe.name} has a window on both sides of each position. {undecided}"
    unmasked = [a for a in attentions if not a.meant_causal and a.visible.all()]
    if unmasked and recipe.masks and all(a.masking("masked").sees[0].all() for a in unmasked):
        yield f"{recipe.name} lets every position see every other. {undecided}"
