"""Measure how images or frames become a sequence, and what becomes of the samples after that."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch

from attnspec.observe.embedding import missing_at
from attnspec.observe.members import stored_at
from attnspec.observe.specimen import Pass
from attnspec.observe.wiring import Wiring
from attnspec.parts.attention import Attention
from attnspec.parts.patches import Cut, Patches, Positions
from attnspec.subject import Place
from attnspec.trace.graph import Graph, array, is_dense, is_spatial, upstream
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import CONVOLUTIONS, MOVES, PICKS, RESHAPES


def observe_patches(wiring: Wiring, attentions: list[Attention]) -> Iterator[Patches]:
    for signal, start in wiring.graph.signal_starts.items():
        if start is signal:  # a feature map, or frames that are as wide as the model
            continue
        front = wiring.graph.between([signal], [start])
        has_other_positions = any(attention.has_positions for attention in attentions) or any(map(_overlaps, front))
        needs_table = len(signal.shape) == 4 and not has_other_positions
        yield Patches(
            place=start.place,
            cuts=list(_cuts(wiring.graph, front)),
            positions=_positions(wiring, signal, start) if needs_table else None,
            by_other_samples=cache(partial(_by_other_samples, wiring.run, signal)),
        )


def _overlaps(node: Node) -> bool:
    """Whether neighbouring results share pixels. The padding at the edges then gives positions, with no table."""
    if node.op not in CONVOLUTIONS:
        return is_spatial(node) or (node.op == "unfold" and node.value.numel() > node.parents[0].value.numel())
    given, weight = node.parents[:2]
    return any(
        cells * side > had for cells, side, had in zip(node.shape[2:], weight.shape[2:], given.shape[2:], strict=True)
    )


def _has_channels_first(node: Node) -> bool:
    return node.op in CONVOLUTIONS or is_spatial(node) or (node.op == "input" and len(node.shape) == 4)


def _cuts(graph: Graph, front: list[Node]) -> Iterator[Cut]:
    """How the image is cut into the rows that each linear map reads, and into the sequence that the front ends with."""
    readers = [node.live_parents[0] for node in front if is_dense(node) and node.op not in CONVOLUTIONS]
    for rows in dict.fromkeys([*readers, front[-1]]):
        source, *others = upstream([rows], lambda node: _has_channels_first(node) or is_dense(node))
        if others or source is rows or not _has_channels_first(source) or source.shape[0] != graph.sizes.B:
            continue
        labels = graph.carry({source: np.arange(source.value.numel())}, [rows]).get(rows)
        if labels is None or labels.min() < 0 or len(np.unique(labels)) < labels.size:
            continue  # patches that overlap may have any shape
        if rows is front[-1]:
            labels = graph.sequence(rows, torch.from_numpy(labels)).astype(int)
        elif rows.shape[0] != graph.sizes.B:  # it is time-first, or flat: sort its rows by sample
            labels = labels.reshape(-1, rows.shape[-1])
            labels = labels[np.argsort(labels[:, 0])]
        if labels.size // labels.shape[-1] % graph.sizes.B == 0:
            origins = np.unravel_index(labels.reshape(graph.sizes.B, -1, labels.shape[-1]), source.shape)
            yield Cut(_cut_at(graph.between([source], [rows])), source.shape, np.stack(origins, -1))


def _cut_at(steps: list[Node]) -> Place:
    """The line to blame for a cut: where the axes are reordered, or else split, or else merged."""
    moves = [node for node in steps if node.op in MOVES and node.op != "dropout"]
    reshapes = [node for node in moves if node.op in RESHAPES]
    most_axes = max((len(node.shape) for node in moves), default=0)
    reorders = [node for node in moves if node.op == "transpose" and len(node.shape) == most_axes > 3]
    splits = [node for node in reshapes if len(node.shape) == most_axes > 4]
    return (reorders or splits or reshapes or steps)[-1].place


def _positions(wiring: Wiring, image: Node, start: Node) -> Positions | None:
    graph = wiring.graph
    entry = next((stack[0][0].entry for stack in wiring.stacks if stack[0][0].entry.roots == image.roots), None)
    if not entry:
        return None
    blank, spoiled = (
        graph.sequence(entry, graph.replay({image: torch.full_like(image.value, fill)}, [entry])[0])
        for fill in (0, np.nan)
    )
    table = blank[:, np.isnan(spoiled).any((0, 2))]
    if table.shape[1] < 2 or not np.isfinite(table).all():
        return None
    last_map = next(filter(_is_a_map_or_convolution, reversed(graph.between([image], [start]))), image)
    joined = _constants_brought_in(wiring, last_map, entry)
    added = [(node, constant) for node, constant in joined if node.op == "add"]
    if not added:
        place = missing_at(wiring, last_map)
        return Positions(blank, table, place, False, lambda: place)
    largest = max(added, key=lambda pair: pair[1].value.numel())
    by_sample = (pair for pair in joined if _differs_by_sample(pair[1], graph.sizes.B))
    return Positions(blank, table, largest[0].place, True, partial(_made_at, wiring, *next(by_sample, largest)))


def _constants_brought_in(wiring: Wiring, start: Node, end: Node) -> list[tuple[Node, Node]]:
    """Each step that adds a constant or joins one on, with that constant."""
    steps = (node for node in wiring.graph.between([start], [end]) if node not in wiring.in_blocks)
    return [(node, c) for node in steps if node.op in ("add", "cat") for c in node.constants if c.real]


def _differs_by_sample(constant: Node, batch: int) -> bool:
    return len(constant.shape) > 2 and constant.shape[0] == batch and not constant.value[0].equal(constant.value[-1])


def _is_a_map_or_convolution(node: Node) -> bool:
    return is_dense(node) or node.op in CONVOLUTIONS


def _made_at(wiring: Wiring, total: Node, table: Node) -> Place:
    """The line that picks the table's rows, or else the one that makes the stored tensor."""
    while table.op in MOVES | {"embedding", "add"} and table.parents and table.op not in ("cat", "stack"):
        if table.op in PICKS | {"embedding"} and table.value.numel() != max(p.value.numel() for p in table.parents):
            return table.place
        table = max(table.parents, key=lambda node: len(node.shape) if node.real else -1)
    return stored_at(wiring.root, table.tensor, total.place) or (table.place if table.parents else total.place)


def _by_other_samples(run: Pass, signal: Node) -> tuple[Place, float] | None:
    """Where, and how far, the first sample's output moves with the other samples.

    None if it cannot be told which rows of the output are the first sample's.
    """
    graph, output, batch = run.graph, run.output, run.graph.sizes.B
    if batch == 1 or output.roots != signal.roots:  # two inputs may be compared all against all
        return None
    steps = graph.between([signal], [output])

    def with_noise_in(samples: slice) -> list[torch.Tensor]:
        changed = signal.value.clone()
        changed[samples] += graph.noise(signal)[samples]
        return graph.replay({signal: changed}, steps)

    by_others = dict(zip(steps, with_noise_in(slice(1, None)), strict=True))
    if graph.axes(output):
        usual, changed = (graph.sequence(output, value)[0] for value in (output.value, by_others[output]))
    elif output.shape[0] == batch:
        usual, changed = array(output.value)[0], array(by_others[output])[0]
    elif output.shape[0] > 1 and output.shape[0] in graph.lengths:  # a row for each position, and none for each sample
        return _loses_batch_at(graph, steps), np.inf
    else:
        return None
    moved = float(np.abs(changed - usual).max() / np.abs(usual).max())
    if not moved:
        return output.place, moved
    by_first = with_noise_in(slice(1))
    mixes = (n for n, own in zip(steps, by_first, strict=True) if ((own != n.value) & (by_others[n] != n.value)).any())
    return next(mixes, output).place, moved


def _loses_batch_at(graph: Graph, steps: list[Node]) -> Place:
    last = next(node for node in reversed(steps) if graph.axes(node))
    return next(node for node in steps if last in node.live_parents).place
