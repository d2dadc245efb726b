"""End to end: which inputs move which outputs."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
import torch

from attnspec.observe.convolutions import inner_convolutions, refuse_convolutions
from attnspec.observe.given_masks import asked, is_padded
from attnspec.observe.observation import Observation, lookups_of_made_ids
from attnspec.observe.replacing import BANNED_LOGIT
from attnspec.observe.specimen import Pass
from attnspec.observe.wiring import Wiring
from attnspec.paper.cases import Scenario
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.parts.model import NOTHING, Dependence, Mode, Side
from attnspec.rules import Unchecked
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import is_of_vectors, is_product, on_source_side
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import PICKS, POOLS

_MOST_POSITIONS = 8  # only so many are tried, since the code may fix a long sequence

Choice = Callable[[Side, Array, Array], Array]  # from a side, and grids of samples and positions, to the chosen cells


def _side(node: Node) -> Side:
    return "source" if on_source_side(node) else "target"


class Probe:
    """The way from a pass's input sequences to its output sequence, replayed on other inputs."""

    def __init__(self, run: Pass, starts: dict[Node, Side], end: Node) -> None:
        self.run, self.graph, self.starts, self.end = run, run.graph, starts, end

    def output(self, change: Callable[[Side, Array], Array]) -> Array:
        """The output as (B, length, width), once `change` has been applied to each input sequence."""
        graph = self.graph
        given = {node: graph.native(node, change(side, graph.sequence(node))) for node, side in self.starts.items()}
        torch.default_generator.manual_seed(0)  # so that any noise is the same in each replay
        values = graph.sequence(self.end, graph.replay(given, [self.end])[0])
        return np.where((values < BANNED_LOGIT).all((0, 1)), 0, values)

    @cached_property
    def usual(self) -> Array:
        return self.output(lambda _, x: x)

    def moved(self, chosen: Choice) -> Array:
        """(B, length): how far each output moves when noise is added to the chosen inputs."""

        def add_noise(side: Side, x: Array) -> Array:
            is_chosen = chosen(side, *np.indices(x.shape[:2]))[..., None]
            noisy: Array = x + is_chosen * self.graph.random.normal(size=x.shape)
            return noisy

        distance: Array = np.abs(self.output(add_noise) - self.usual).max(-1) / np.nanmax(np.abs(self.usual))
        return distance

    def reach(self, side: Side) -> Array:
        """[i, j]: how far output i moves with input j, in the first sample, which has no padding."""
        lengths = [self.graph.sequence(node).shape[1] for node in self.starts if self.starts[node] == side]

        def column(j: int) -> Array:
            moved = self.moved(lambda other, sample, position: (other == side) & (sample == 0) & (position == j))
            return moved[0, :_MOST_POSITIONS]

        return np.array([column(j) for j in range(min(min(lengths, default=0), _MOST_POSITIONS))]).T

    def by_order(self) -> float:
        """How far the output moves when the source's positions are rotated.

        If there is no source, the only sequence is rotated, and its outputs are rotated back.
        """
        rotated: Side = "source" if "source" in self.starts.values() else "target"
        output = self.output(lambda side, x: np.roll(x, 1, 1) if side == rotated else x)
        if rotated == "target":
            output = np.roll(output, -1, 1)
        return float(np.abs(output - self.usual).max() / np.abs(self.usual).max())

    def first_nan_at(self) -> Place:
        return next((node for node in self.graph.live if node.value.isnan().any()), self.end).place

    def looks_ahead_at(self) -> Place:
        """The first value of the target's shape, on the way to the output, that moves with a later position."""
        shapes = {node.shape for node, side in self.starts.items() if side == "target"}
        for node in self.graph.between(self.starts, [self.end]):
            if node.shape in shapes and self._looks_ahead(node):
                return node.place
        return self.end.place

    def convolves_ahead_at(self) -> Place | None:
        """The first convolution among the target's layers that moves with a later position, if the output does."""
        if not self.graph.axes(self.run.output):  # an output for the last position alone has no future to see
            return None
        of_target = (node for node in inner_convolutions(self.graph) if not on_source_side(node))
        ahead = next((node for node in of_target if self.graph.axes(node) and self._looks_ahead(node)), None)
        return ahead.place if ahead and self._looks_ahead(self.end) else None

    def _looks_ahead(self, node: Node) -> bool:
        return bool(np.triu(Probe(self.run, self.starts, node).reach("target"), 1).max() > NOTHING)


def _probe(run: Pass) -> Probe | None:
    end = _output_sequence(run)
    return Probe(run, {node: _side(node) for node in run.graph.starts}, end) if end and run.graph.starts else None


def _output_sequence(run: Pass) -> Node | None:
    """The output as a sequence; or the last layer's, if what follows it pools, picks or points at positions."""
    graph, end = run.graph, run.graph.last_sequence(run.output)
    if not end or not run.sites:
        return end
    head = [node for node in graph.between([run.sites[-1].out], [run.output]) if not graph.is_routed(node)]
    picks = any(is_product(node) or (node.op in PICKS and node.constants) for node in head)
    crops = any(node.op == "getitem" for node in head) and graph.sequence(end).shape[1] < run.sites[-1].L
    pools = any(node.op in POOLS for node in graph.between([end], [run.output]))
    if not (picks or crops or pools):
        return end
    results = (layer[-1].result for stack in Wiring(run, run.module).stacks for layer in stack)
    sequences = (node for node in results if end.follows(node) and graph.axes(node))
    return max(sequences, key=lambda node: node.number, default=end)


def _probe_in_training(observation: Observation, usual: Probe) -> Probe | None:
    """The probe for training mode. None if that computes the same as evaluation, or its output cannot be found."""
    run = observation.other_pass_in_training
    if run is None or run.error:
        return None
    if not observation.replaces_tokens_in_training:
        try:
            return _probe(run)
        except Unreadable:  # the clause on masks in training mode reports that
            return None
    # Start from the embeddings of the replaced tokens, and end at the step that gives the output in evaluation mode.
    starts = {node: _side(node) for node in run.graph.starts}
    target = run.tape.inputs.get("tokens")
    starts |= {node: "target" for node in lookups_of_made_ids(run) if target and node.follows(target)}
    starts = {node: side for node, side in starts.items() if run.graph.axes(node)}
    ends = [n for n in run.tape.nodes if (n.place, n.op, n.shape) == (usual.end.place, usual.end.op, usual.end.shape)]
    return Probe(run, starts, ends[-1]) if ends and "target" in starts.values() else None


def _self_attentions(observation: Observation) -> list[Attention]:
    """The target's self-attentions that run over all its positions."""
    of_target = (attention for attention in observation.attentions if attention.role in ("decoder", "stack"))
    return [attention for attention in of_target if attention.visible.shape[-1] == attention.sizes.S]


def _causality(attentions: list[Attention]) -> tuple[bool, bool]:
    """Whether these self-attentions are causal in evaluation mode, and whether they are so in training mode alone."""
    if attentions and not any(np.triu(attention.masking("masked").sees, 1).any() for attention in attentions):
        return True, False
    decoder = [attention for attention in attentions if attention.role == "decoder"]
    return False, bool(decoder) and all(attention.is_causal_in_training() for attention in decoder)


def _real_positions(run: Pass, names: set[str]) -> tuple[dict[str, Array], set[Side]]:
    """For each side, which positions are not padding; and the sides for which that cannot be told."""
    keep, unknown = {"target": run.inputs["keep"], "source": run.inputs["source_keep"]}, set[Side]()
    for start in run.graph.signal_starts.values():  # images and frames have the positions that the attentions have
        site = next((site for site in run.sites if site.feeds[1].source.roots == start.roots), None)
        if site:
            keep[_side(start)] = asked(site, run.inputs, names - {"causal"})[0][:, 0, -1]
        if not site or run.graph.sequence(start).shape[1] != site.S:
            unknown.add(_side(start))
    return keep, unknown


def observe_dependence(observation: Observation) -> Dependence | None:
    is_causal, only_in_training = _causality(_self_attentions(observation))

    # The sides whose padding must be hidden. The target is left out if only training has a causal mask to hide it.
    padded = {_side(site.feeds[1].source) for site in observation.open.sites if is_padded(site, observation.names)}
    if only_in_training:
        padded.discard("target")

    unmasked, masked = _probe(observation.open), _probe(observation.record("masked"))
    if not unmasked or not masked:
        return None
    keep, unknown = _real_positions(masked.run, observation.names)
    padded -= unknown
    real = keep["target"][:, : masked.usual.shape[1]] | ("target" not in padded)
    if real.shape != masked.usual.shape[:2]:
        return None
    in_training = cache(lambda: _probe_in_training(observation, masked))

    def causal_modes() -> list[Mode]:
        modes: list[Mode] = ["evaluation"] if is_causal else []
        if (is_causal or only_in_training) and in_training():
            modes.append("training")
        return modes

    def probe(mode: Mode) -> Probe:
        return (in_training() or masked) if mode == "training" else masked

    def is_padding(side: Side, sample: Array, position: Array) -> Array:
        return ~keep[side][sample, position] if side in padded else np.zeros(sample.shape, bool)

    def real_outputs(scenario: Scenario) -> Array:
        return unmasked.usual if scenario == "open" else masked.usual[real]

    return Dependence(
        place=observation.open.place(),
        from_tokens=observation.recipe.positions and not any(map(is_of_vectors, unmasked.starts)),
        causal_modes=causal_modes,
        reach=cache(lambda side, mode: probe(mode).reach(side)),
        looks_ahead_in_training_at=lambda: probe("training").looks_ahead_at(),
        convolves_ahead_at=masked.convolves_ahead_at,
        by_padding=lambda: float(masked.moved(is_padding)[real].max()) if padded else None,
        by_other_samples=lambda: float(masked.moved(lambda side, sample, position: sample > 0)[0].max()),
        by_order=unmasked.by_order,
        real_outputs=real_outputs,
        first_nan_at=lambda scenario: (unmasked if scenario == "open" else masked).first_nan_at(),
    )


def refuse_convolutions_that_do_not_leak(observation: Observation) -> None:
    """The only rule that covers a convolution among the layers is that it must not undo a causal mask."""
    if not inner_convolutions(observation.open.graph):
        return
    with suppress(Unreadable, Unchecked):
        dependence = observe_dependence(observation) if observation.recipe.masks else None
        if dependence and dependence.causal_modes() and dependence.convolves_ahead_at():
            return
    refuse_convolutions(observation.open.graph)
