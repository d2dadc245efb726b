"""From an adapter's recipe to the subject that the clauses see."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from attnspec.observe.dependence import observe_dependence
from attnspec.observe.embedding import observe_embeddings
from attnspec.observe.feed_forwards import observe_feed_forward
from attnspec.observe.inventory import inventory
from attnspec.observe.learning import observe_logits
from attnspec.observe.masking import is_padded
from attnspec.observe.miscalls import mask_passed_at, swapped_at
from attnspec.observe.model import observe_model
from attnspec.observe.norms import observe_norm
from attnspec.observe.observation import Observation
from attnspec.observe.sizes import observe_resizable
from attnspec.observe.specimen import Recipe
from attnspec.observe.stacks import observe_stack
from attnspec.paper import oracle
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding
from attnspec.parts.model import Event, Resizable, Run
from attnspec.result import Component, Options, Picture, ShapeTable
from attnspec.rules import Unchecked
from attnspec.subject import Part, Subject
from attnspec.trace.errors import Mismatch, Unreadable, describe, is_obstacle, may_lack_an_argument
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import on_source_side

Parts = Iterator[tuple[str, Part]]


def observe(recipe: Recipe, assumed: str | None, options: Options) -> Subject:
    """Never raises for what the user's code does: that is a crash, or a reason why it was not checked."""
    try:
        observation = Observation(recipe, recipe.sizes)
        subject = Subject(inventory(observation.wiring, recipe.name))
        resizable = observe_resizable(observation)
    except Exception as error:
        return _stopped(recipe, assumed, error)
    subject.components[0].assumed = None if recipe.partial else assumed

    # A part taken out of a model is run for what the model cannot show of it.
    readers: list[Callable[[Observation, Resizable], Parts]] = [_attentions, _embeddings, _whole]
    for read in readers if recipe.partial else [*readers, _blocks, _stacks, _dependence]:
        try:
            subject.parts += read(observation, resizable)
        except Exception as error:
            subject.components += _stopped(replace(recipe, certain=False), assumed, error).components
    if recipe.partial:
        subject.parts = [(kind, part) for kind, part in subject.parts if kind != "embedding"]
    if (options.dtype or options.device != "cpu") and observation.wiring.alone:
        from attnspec.observe.kernels import observe_kernel  # seldom wanted

        subject.parts += [("kernel", kernel) for kernel in observe_kernel(observation, options)]
    if observation.sizes.B == 1 and observation.attentions and not recipe.partial:
        subject.notes.append(f"{recipe.name} was run on one sample at a time, so padding was not checked.")
    stop = observation.training.error or observation.masked_training.error
    if stop and may_lack_an_argument(stop) and not recipe.partial:
        subject.notes.append(f"{recipe.name} did not run to its end in training mode: {describe(stop).rstrip('.')}.")
    with suppress(Unchecked):  # the clauses will say so
        _illustrate(subject)
    return subject


def _stopped(recipe: Recipe, assumed: str | None, error: Exception) -> Subject:
    place = error.place if isinstance(error, Mismatch) else raised_at(error, recipe.name)
    checked = [Component(recipe.name, "unknown", True, None, assumed)]
    if isinstance(error, Mismatch):
        return Subject(checked, [("run", Run(place, mismatch=Event(place, str(error)), mismatch_cause=error.cause))])
    if recipe.certain and place.file and not is_obstacle(error):
        crash = Event(place, describe(error))
        if passed := mask_passed_at(error) or swapped_at(error):
            crash = Event(passed[0], f"it passes {passed[1]}. At {place.cited}, {crash.text}")
        return Subject(checked, [("run", Run(crash.place, crash))])
    where = f" at {place.cited}, in {place.component}" if place.line else ""
    reason = f"It ran, but {error}." if isinstance(error, Unreadable) else f"{describe(error).rstrip('.')}{where}."
    reason = str(error) if isinstance(error, Unchecked) else reason
    return Subject(
        [] if recipe.partial and not recipe.flag else [Component(recipe.name, "unknown", False, reason, assumed)]
    )


def _attentions(observation: Observation, resizable: Resizable) -> Parts:
    yield from (("attention", attention) for attention in observation.attentions)
    # Again with d_k ≠ d_v, where the code allows it and takes them as the widths of one head.
    for sizes in observation.sizes.unequal_widths() if resizable.takes_widths else ():
        found = [a for a in resizable.attentions(sizes) if (a.sizes.d_k, a.sizes.d_v) == (sizes.d_k, sizes.d_v)]
        yield from (("attention", attention) for attention in found)
        if found:
            break


def _embeddings(observation: Observation, resizable: Resizable) -> Parts:
    def has_fixed_length() -> bool:
        return bool(resizable.failure(observation.sizes.other_length()))

    for embedding in observe_embeddings(observation.wiring, has_fixed_length):
        embedding.attentions = observation.attentions
        embedding.from_tokens &= observation.recipe.positions
        resizable.is_table = bool(embedding.table.any()) and not embedding.learned and not observation.attentions
        yield "embedding", embedding
    if logits := observe_logits(observation.wiring):
        yield "logits", logits


def _whole(observation: Observation, resizable: Resizable) -> Parts:
    yield "model", observe_model(observation)
    yield "resizable", resizable
    modes = (observation.specimen.building, observation.open.tape, observation.record("masked").tape)
    # With a GPU at hand, code that asks for one only if there is one looks the same.
    devices = None if torch.accelerator.is_available() else [place for mode in modes for place in mode.devices]
    views = [place for mode in modes for place in mode.views]
    calls_view = bool(views) or any(node.op == "view" for node in observation.open.tape.nodes)
    yield "run", Run(resizable.place, None, bool(observation.open.sites), calls_view, views, devices)


def _blocks(observation: Observation, _: Resizable) -> Parts:
    wiring = observation.wiring
    yield from (("norm", observe_norm(block)) for block in wiring.norms)
    yield from (("feed_forward", observe_feed_forward(block)) for block in wiring.networks if block.kind != "mixture")


def _stacks(observation: Observation, _: Resizable) -> Parts:
    for stack in (observe_stack(observation.wiring, steps) for steps in observation.wiring.stacks):
        yield from (("layer", layer) for layer in stack.layers)
        yield "stack", stack


def _dependence(observation: Observation, resizable: Resizable) -> Parts:
    if not observation.attentions or observation.wiring.alone or not observation.recipe.masks:
        return
    own = [a for a in observation.attentions if a.role in ("decoder", "stack") and a.visible.shape[-1] == a.sizes.S]
    causal = bool(own) and not any(np.triu(a.masking("masked").sees, 1).any() for a in own)
    sites = observation.open.sites
    padded = {on_source_side(site.feeds[1].source) for site in sites if is_padded(site, observation.names)}
    if not causal and any(attention.is_causal_in_training() for attention in own[:1] if attention.role == "decoder"):
        padded -= {False}  # in training the causal mask hides it
    if found := observe_dependence(observation.open, observation.record("masked"), resizable.place, causal, padded):
        found.from_tokens &= observation.recipe.positions
        yield "dependence", found


def _illustrate(subject: Subject) -> None:
    """The shape table, the heat maps, and what could not be known."""
    attentions = [part for part in subject.of("attention") if isinstance(part, Attention)]
    for attention in attentions[:1]:
        name = attention.place.component
        subject.shapes.append(ShapeTable(name, attention.shapes))
        if attention.k.shape[2] == attention.visible.shape[3]:
            expected = oracle.softmax(oracle.hide(oracle.scores(attention.q, attention.k), attention.visible))
            grids = (np.nan_to_num(weights[0, 0, :16, :16]).tolist() for weights in (expected, attention.weights))
            subject.pictures.append(Picture(f"{name}: the first head's weights", "attention", *grids))
    for embedding in subject.of("embedding")[:1]:
        if isinstance(embedding, Embedding) and not embedding.learned and embedding.table.any():
            tables = (oracle.sinusoids(*embedding.table.shape[1:]), np.nan_to_num(embedding.table[0]))
            title = f"{embedding.table_place.component}: positions by column"
            subject.pictures.append(Picture(title, "positions", *(table[:16, :32].tolist() for table in tables)))
    for attention in attentions:
        if attention.visible.any() and np.ptp(attention.bias[attention.visible]) > 1e-5:
            subject.notes.append(f"{attention.place.component} adds a bias to its scores. Its values were not checked.")
    undecided = [
        a for a in attentions if a.role == "stack" and a.from_tokens and not a.meant_causal and a.visible.all()
    ]
    if undecided and undecided[0].masks_known and all(a.masking("masked").sees[0].all() for a in undecided):
        name = subject.components[0].name
        subject.notes.append(
            f"{name} lets every position see every other. Whether it should be causal was not checked."
        )
