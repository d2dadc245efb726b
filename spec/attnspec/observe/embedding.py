"""The start of a stack: how the tokens' embeddings and their positions are combined."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import torch

from attnspec.observe.blocks import has_learned_factor
from attnspec.observe.constructor_lines import factor_set_at, layout_set_at
from attnspec.observe.members import members
from attnspec.observe.replacing import replaceable
from attnspec.observe.wiring import Wiring
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import same
from attnspec.parts.embeddings import Embedding
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph, is_dense, is_of_vectors
from attnspec.trace.origins import Formula
from attnspec.trace.settings import setting_of_factor
from attnspec.trace.source import assignment
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, SUMS


@dataclass
class EmbeddingStage:
    """The stretch in which positions are added. It holds no norm and no linear map, and can be run on other values."""

    graph: Graph
    tokens: Node  # their embeddings, or the input if it is vectors already
    sums: list[Node]  # the steps that add a table, or join one on
    start: Node
    end: Node

    @property
    def has_lookup(self) -> bool:
        return not is_of_vectors(self.tokens)

    @property
    def starts_at_lookup(self) -> bool:
        return self.has_lookup and self.start is self.tokens

    @property
    def last_sum(self) -> Node:
        return self.sums[-1] if self.sums else self.tokens

    @cached_property
    def tables(self) -> list[Node]:
        within = (node for node in self.sums if node.follows(self.start) and node is not self.start)
        return [constant for node in within for constant in node.constants if constant.real]

    @cached_property
    def other_steps(self) -> list[Node]:
        """The steps besides the sums. As a rule that is the multiplication by √d_model."""
        return [n for n in self.graph.between([self.start], [self.end]) if n.op not in MOVES and n not in self.sums]

    @cached_property
    def added(self) -> Array:
        """All that is added to the embeddings."""
        return self.run(0)

    def run(self, embedded: Array | float, without: Sequence[Node] = ()) -> Array:
        """The stage's result for other embeddings, with the tables in `without` set to 0."""
        graph = self.graph
        given = {table: torch.zeros_like(table.value) for table in without}
        given[self.start] = graph.native(self.start, np.broadcast_to(embedded, graph.sequence(self.start).shape))
        return graph.sequence(self.end, graph.replay(given, [self.end])[0])


def observe_embeddings(wiring: Wiring, has_fixed_length: Callable[[], bool]) -> Iterator[Embedding]:
    for entry in _entries(wiring):
        if not (stage := _find_stage(wiring, entry)):
            continue
        if gain := _measure_gain(stage, may_rotate=bool(wiring.stacks)):
            yield _embedding(wiring, stage, entry, *gain, has_fixed_length)
        elif wiring.stacks:  # with no stack it may be a rotation, which is judged in the attention that uses it
            raise Unreadable(f"what is done to the embeddings up to {stage.end.place.cited} is no scaling and sum")


def _entries(wiring: Wiring) -> list[Node]:
    """The input of each stack that follows no attention; or the output, if there is nothing but embeddings."""
    run = wiring.run
    if not run.sites and not wiring.networks and not any(map(is_dense, run.graph.live)):
        return [run.output] if run.graph.axes(run.output) else []
    entries = (stack[0][0].entry for stack in wiring.stacks)
    return [entry for entry in entries if not any(entry.follows(site.out) for site in run.sites)]


def _find_stage(wiring: Wiring, entry: Node) -> EmbeddingStage | None:
    """The stage in which the sequence that enters a stack here gets its positions."""
    graph = wiring.graph
    if not (tokens := next(filter(entry.follows, graph.starts), None)):
        return None
    way = graph.between([tokens], [entry])
    outside_blocks = [node for node in way if node not in wiring.in_blocks]
    sums = list(filter(_brings_in_a_table, outside_blocks))
    if is_of_vectors(tokens) and not sums:
        return None
    results, operands = _maps_and_norms(wiring, way, entry)
    starts, ends = [tokens, *results], [entry, *operands]
    if sums:
        ends += [node.live_parents[0] for node in filter(has_learned_factor, outside_blocks)]
    if len(sums) > 1 and sums[-2].op != "cat" and _adds_class_token(graph, sums[-1], sums[-1].live_parents[0]):
        ends += sums.pop().live_parents  # the tokens have their positions before the class token joins them
    last_sum = sums[-1] if sums else tokens
    last_start = max(filter(last_sum.follows, starts), key=lambda node: node.number)
    start = _after_class_token(graph, last_start, sums, outside_blocks)
    end = _first_end(graph, tokens, last_sum, ends)
    if not graph.axes(start) or not graph.axes(end) or graph.sequence(start).shape != graph.sequence(end).shape:
        raise Unreadable(f"the embeddings at {end.place.cited} are not laid out as the tokens are")
    return EmbeddingStage(graph, tokens, sums, start, end)


def _brings_in_a_table(step: Node) -> bool:
    return step.op in ("add", "sub", "cat") and any(constant.real for constant in step.constants)


def _maps_and_norms(wiring: Wiring, way: list[Node], entry: Node) -> tuple[list[Node], list[Node]]:
    """The results, and the inputs, of the linear maps and norms before a stack. The stage lies between two of them."""
    norms, maps = [norm for norm in wiring.norms if entry.follows(norm.end)], list(filter(is_dense, way))
    results = [*maps, *(norm.end for norm in norms)]
    return results, [*(node.live_parents[0] for node in maps), *(norm.start for norm in norms)]


def _after_class_token(graph: Graph, start: Node, sums: list[Node], steps: list[Node]) -> Node:
    """The sequence once a class token has joined it, which it may do for each sample in turn. Otherwise `start`."""
    joins = [node for node in sums if node.op == "cat"]
    joined = next((n for n in steps if n.op in ("cat", "stack") and graph.axes(n) and any(map(n.follows, joins))), None)
    return joined if joined and _adds_class_token(graph, joined, start) else start


def _first_end(graph: Graph, tokens: Node, last_sum: Node, ends: list[Node]) -> Node:
    """The first of these after the last sum; or that sum, if several series are interleaved right after it."""
    end = min((node for node in ends if node.follows(last_sum)), key=lambda node: node.number)
    interleaves = any(node.op == "stack" and len(node.live_parents) > 1 for node in graph.between([last_sum], [end]))
    return last_sum if tokens.op == "input" and interleaves else end


def _adds_class_token(graph: Graph, step: Node, before: Node) -> bool:
    if step.op not in ("cat", "stack") or not graph.axes(step) or not graph.axes(before):
        return False
    return len(graph.sequence(step)[0]) > len(graph.sequence(before)[0])


def _measure_gain(stage: EmbeddingStage, may_rotate: bool) -> tuple[float, bool] | None:
    """The factor on the embeddings, and whether they are also rotated by position. None if more is done to them."""
    embedded = stage.graph.random.standard_normal(stage.added.shape)
    result = stage.run(embedded) - stage.added
    gain = float((result * embedded).sum() / (embedded * embedded).sum())
    growth = np.linalg.norm(result, axis=-1) / np.linalg.norm(embedded, axis=-1)
    only_turns = same(growth, np.full_like(growth, growth.mean())) and not same(result, gain * embedded)
    if may_rotate and only_turns and _all_differ((stage.run(embedded[0, 0]) - stage.added)[0]):
        return float(growth.mean()), True
    rounding = 1e-4 * np.abs(result).max() + 1e-5 * np.abs(stage.added).max()
    return None if np.abs(result - gain * embedded).max() > rounding else (gain, False)


def _learned_weights(graph: Graph) -> list[Node]:
    """The weights that are learned, or that were before the model was frozen.

    A frozen model tracks no gradients. There, a table whose largest number is about 1 is taken for sinusoids.
    """
    weights = [node for node in graph.tape.nodes if not node.parents and (node.tracked or node.learned)]
    lookups = graph.tape.lookups
    is_frozen = bool(lookups) and not any(table.tracked for table in lookups[0].parents)
    return [node for node in weights if node.tracked or (is_frozen and not 0.99 < node.value.abs().max() <= 1)]


def _measure_table(stage: EmbeddingStage) -> tuple[Array, bool]:
    """The positions' table, and whether it is learned. A learned table of segments is left out."""
    parameters = _learned_weights(stage.graph)
    fixed = stage.run(0, without=[table for table in stage.tables if any(map(table.follows, parameters))])
    learned = stage.added - fixed
    holds_segments = _all_differ(fixed[0]) and not _all_differ(learned[0])
    if holds_segments or same(learned, np.broadcast_to(learned[:1, :1], learned.shape)):
        return fixed, False
    return stage.added, True


def _measure_shift(stage: EmbeddingStage) -> tuple[float, Node | None]:
    """A Python number that is added to every feature of the embeddings, and the step that adds it."""
    steps = [node for node in stage.other_steps if node.op in SUMS and len(node.parents) == 1]
    if steps and stage.starts_at_lookup:
        rest = stage.run(0, without=stage.tables)
        if np.ptp(rest) < 1e-4 < abs(rest.mean()):
            return float(rest.mean()), steps[0]
    return 0.0, None


def _all_differ(rows: Array) -> bool:
    return not any(same(*pair) for pair in combinations(rows, 2))


def _embedding(
    wiring: Wiring,
    stage: EmbeddingStage,
    entry: Node,
    gain: float,
    rotated: bool,
    has_fixed_length: Callable[[], bool],
) -> Embedding:
    (table, learned), (shift, shifting) = _measure_table(stage), _measure_shift(stage)
    scaling = next(iter(stage.other_steps), stage.tokens if stage.has_lookup else stage.last_sum)
    has_fixed_gain = stage.starts_at_lookup and not any(map(has_learned_factor, stage.other_steps))
    table_place = _added_at(wiring, stage.last_sum) if stage.sums else missing_at(wiring, stage.tokens)
    norms = (norm for norm in wiring.norms if entry.follows(norm.end) and norm.start.follows(stage.tokens))
    return Embedding(
        place=(shifting or scaling).place,
        gain=gain if has_fixed_gain else None,
        gain_at=lambda: scaling.place if scaling.op == "add" else factor_set_at(scaling),  # x + x has no factor
        gain_setting=lambda: setting_of_factor(scaling.place),
        shift=shift,
        table=table - shift,
        table_place=table_place,
        sums=[line if (line := node.call.owner().made_at).file else node.place for node in stage.sums],
        formula=Formula(table_place, wiring.root, wiring.run.tape.stack.calls),
        has_table=bool(stage.tables),
        learned=learned,
        rotated=rotated,
        plain_attribute=_plain_attribute_at(wiring, stage.tables),
        norm=next((norm.key.place for norm in norms), None),
        dropped=_is_dropped_out(wiring, stage, entry),
        feeds_stack=bool(wiring.stacks),
        from_tokens=stage.has_lookup,
        has_fixed_length=has_fixed_length,
        attention_at=lambda: next((layout_set_at(site) for site in wiring.run.sites if site.out.follows(entry)), None),
        embedded=wiring.graph.sequence(stage.start),
        total=replaceable(wiring.run, stage.end),
    )


def _is_dropped_out(wiring: Wiring, stage: EmbeddingStage, entry: Node) -> bool | None:
    """Whether dropout follows the sum. None if there is no stack, no lookup or no dropout anywhere."""
    if not (wiring.stacks and stage.has_lookup and any(dropout.rate for dropout in wiring.run.tape.dropouts)):
        return None
    readers = [stack[0][0].block.key for stack in wiring.stacks if stack[0][0].entry is entry]
    dropouts = (node for node in wiring.graph.between([stage.last_sum], readers) if node.rate)
    return any(entry.follows(node) or wiring.graph.origin(node) is entry for node in dropouts)


def _added_at(wiring: Wiring, total: Node) -> Place:
    """The sum's line; or, if the adapter makes the sum, the line that made the table."""
    places = (node.place for node in reversed(wiring.graph.tape.nodes) if total.follows(node) and node.place.file)
    return next(places, None) or wiring.run.place()


def missing_at(wiring: Wiring, tokens: Node) -> Place:
    """Where positions should be added: at a sum whose result is dropped, or else where the tokens are embedded."""
    for node in wiring.graph.live:
        if node.op == "add" and node.follows(tokens) and not wiring.run.output.follows(node):
            return node.place
    around_attentions = {call.module for site in wiring.run.sites for call in site.call.chain()}
    place = tokens.place
    for call in tokens.call.chain():
        if call.module in around_attentions:
            break
        place = call.made_at if call.made_at.file else place
    return place


def _plain_attribute_at(wiring: Wiring, tables: list[Node]) -> Place | None:
    """Where a table is stored as neither buffer nor parameter, unless the forward pass moves it to its device."""
    nodes = [node for node in wiring.graph.tape.nodes if any(table.follows(node) for table in tables)]
    if any(node.op == "to" for node in nodes):
        return None
    for owner, name, member in members(wiring.root):
        if name in vars(owner) and (node := next((n for n in nodes if n.tensor is member and n.real), None)):
            return assignment(owner, name, node.place)
    return None
