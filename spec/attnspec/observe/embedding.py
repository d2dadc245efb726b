"""The bottom of a stack: how tokens' embeddings and positions are combined."""

import ast
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, combinations

import numpy as np
import torch
from torch import nn

from attnspec.observe.specimen import members
from attnspec.observe.wiring import Wiring
from attnspec.paper.oracle import Array
from attnspec.parts.embeddings import Embedding
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph, is_dense, same
from attnspec.trace.source import assignment, behind, methods
from attnspec.trace.tape import MOVES, Node


def observe_embeddings(wiring: Wiring, fixed_length: Callable[[], bool]) -> Iterator[Embedding]:
    graph = wiring.graph
    entries = [stack[0][0].entry for stack in wiring.stacks]
    firsts = [entry for entry in entries if not any(entry.follows(site.out) for site in wiring.run.sites)]
    if not wiring.run.sites and not wiring.networks and not any(is_dense(node) for node in graph.live):
        firsts = [wiring.run.output] if graph.axes(wiring.run.output) else []
    for entry in firsts:
        root = next((node for node in graph.starts if entry.follows(node)), None)
        if root and (embedding := _observe(wiring, root, entry, fixed_length)) is not None:
            yield embedding


def _observe(wiring: Wiring, root: Node, entry: Node, fixed_length: Callable[[], bool]) -> Embedding | None:
    graph = wiring.graph
    way = graph.between([root], [entry])
    glue = [node for node in way if node not in wiring.taken]
    sums = [node for node in glue if node.op in ("add", "sub", "cat") and any(c.real for c in node.constants)]
    if root.op == "input" and not sums:
        return None

    # A class token may join tokens that already have their positions.
    ends = [entry]
    joined_last = [node.op == "cat" for node in sums[-2:]] == [False, True]
    if joined_last and _is_longer(graph, sums[-1], sums[-1].live_parents[0]):
        ends += sums.pop().live_parents

    # The stretch around the last sum that holds no norm and no dense map.
    fences = [n.end for n in wiring.norms if entry.follows(n.end)] + [node for node in way if is_dense(node)]
    pivot = sums[-1] if sums else root
    base = max((node for node in (root, *fences) if pivot.follows(node)), key=lambda node: node.number)
    tops = [n.start for n in wiring.norms if entry.follows(n.end)] + [n.live_parents[0] for n in way if is_dense(n)]
    tops += [n.live_parents[0] for n in glue if n.op == "mul" and any(c.learned for c in n.constants) and sums]
    top = min((node for node in (*ends, *tops) if node.follows(pivot)), key=lambda node: node.number)
    joined = [node for node in sums if node.op == "cat" and graph.axes(node)]
    if joined and _is_longer(graph, joined[0], base):
        base = joined[0]  # a class token is put in front, which hides the embeddings' scale
    if not graph.axes(base) or not graph.axes(top) or graph.sequence(base).shape != graph.sequence(top).shape:
        raise Unreadable(f"the embeddings at {top.place.cited} are not laid out as the tokens are")

    addends = [c for node in sums if node.follows(base) and node is not base for c in node.constants if c.real]
    trained = [
        c for c in addends if any(c.follows(leaf) for leaf in graph.tape.nodes if leaf.tracked and not leaf.parents)
    ]

    def bottom(embedded: Array, without: list[Node]) -> Array:
        given = {node: torch.zeros_like(node.value) for node in without} | {base: graph.native(base, embedded)}
        return graph.sequence(top, graph.replay(given, [top])[0])

    noise = graph.random.standard_normal(graph.sequence(base).shape)
    table, fixed = bottom(0 * noise, []), bottom(0 * noise, trained)
    # Where the fixed part tells all positions apart and the learned part does not, that one holds segments.
    segments = _tells_apart(fixed[0]) and not _tells_apart((table - fixed)[0])
    learned = not segments and not same(table - fixed, np.broadcast_to((table - fixed)[:1, :1], table.shape))
    moved = bottom(noise, []) - table
    gain = float((moved * noise).sum() / (noise * noise).sum())
    stretch = np.linalg.norm(moved, axis=-1) / np.linalg.norm(noise, axis=-1)
    turned = same(stretch, np.full_like(stretch, stretch.mean())) and not same(moved, gain * noise)
    level = bottom(0 * noise + noise[0, 0], []) - table if turned else table
    if turned := turned and bool(wiring.stacks) and _tells_apart(level[0]):
        gain = float(stretch.mean())
    elif np.abs(moved - gain * noise).max() > 1e-4 * np.abs(moved).max() + 1e-5 * np.abs(table).max():
        if not wiring.stacks:
            return None  # a rotation, say, which is judged in the attention that uses it
        raise Unreadable(f"what is done to the embeddings up to {top.place.cited} is no scaling and sum")

    scalings = [n for n in graph.between([base], [top]) if n.op not in MOVES and n not in sums]
    norms = [norm for norm in wiring.norms if entry.follows(norm.end) and norm.start.follows(root)]
    readers = [stack[0][0].block.key for stack in wiring.stacks if stack[0][0].entry is entry]
    dropouts = [n for n in graph.between([pivot], readers) if n.rate and (n in way or graph.origin(n) is entry)]
    has_dropout = wiring.stacks and root.op != "input" and any(d.rate for d in wiring.run.tape.dropouts)
    scaling = (scalings or [root if root.op != "input" else pivot])[0]
    is_embedded = base is root and root.op != "input"
    shifts = [n for n in scalings if is_embedded and n.op in ("add", "sub") and len(n.parents) == 1]
    rest = bottom(0 * noise, addends) if shifts else np.zeros(1)
    shift = float(rest.mean()) if np.ptp(rest) < 1e-4 and abs(rest.mean()) > 1e-4 else 0.0
    fixed_gain = is_embedded and not any(c.learned for n in scalings if n.op == "mul" for c in n.constants)
    return Embedding(
        place=scaling.place,
        table_place=_table_line(wiring, pivot) if sums else _stack_line(wiring, root),
        sums=[site if (site := node.call.owner().site).file else node.place for node in sums],
        gain=gain if fixed_gain else None,
        shift=(shifts[0].place, shift) if shift else None,
        table=(table if learned else fixed) - shift,
        learned=learned,
        turned=turned,
        feeds_stack=bool(wiring.stacks),
        from_tokens=root.op != "input",
        norm=norms[0].key.place if norms else None,
        dropped=bool(dropouts) if has_dropout else None,
        has_table=bool(addends),
        loose=_loose(wiring, addends),
        fixed_length=fixed_length,
        behind=partial(_behind, wiring),
        # Embeddings that are added to themselves have no factor to look for.
        behind_gain=lambda pattern: scaling.place if scaling.op == "add" else behind(scaling.place, pattern),
    )


def _tells_apart(rows: Array) -> bool:
    return not any(same(*pair) for pair in combinations(rows, 2))


def _is_longer(graph: Graph, joined: Node, before: Node) -> bool:
    return all(map(graph.axes, (before, joined))) and graph.sequence(joined).shape[1] > graph.sequence(before).shape[1]


def _behind(wiring: Wiring, place: Place, pattern: str) -> Place:
    """The table may be made in another class or file than the one that adds it, so look from its sines too."""
    calls = (call for call in wiring.graph.tape.stack.calls if "sin" in call.code.co_names)
    ran = (Place(call.name, call.code.co_filename, call.code.co_firstlineno) for call in calls)
    modules = wiring.root.modules() if isinstance(wiring.root, nn.Module) else ()
    written = (
        Place(type(module).__name__, file, node.lineno)
        for module in modules
        for file, method in methods(module)
        for node in ast.walk(method)
        if isinstance(node, ast.Attribute) and node.attr == "sin"
    )
    found = ((start, behind(start, pattern)) for start in chain([place], written, ran))
    return next((end for start, end in found if end is not start), place)


def _table_line(wiring: Wiring, total: Node) -> Place:
    """The sum's line; or, if the adapter does the sum, the line that made the table."""
    made = (node for node in reversed(wiring.graph.tape.nodes) if total.follows(node) and node.place.file)
    return total.place if total.place.file else next((node.place for node in made), wiring.run.place())


def _stack_line(wiring: Wiring, root: Node) -> Place:
    """Where positions were computed and dropped; else the embedding's line in the module that runs the stack."""
    dead = (n for n in wiring.graph.live if n.op == "add" and n.follows(root) and not wiring.run.output.follows(n))
    node = next(dead, root)
    holders = {call.module for site in wiring.run.sites for call in site.call.chain()}
    place = node.place
    for call in node.call.chain():
        if call.module in holders or node is not root:
            break
        place = call.site if call.site.file else place
    return place


def _loose(wiring: Wiring, addends: list[Node]) -> Place | None:
    """A table kept as a plain attribute stays behind when the model moves to another device."""
    nodes = [node for node in wiring.graph.tape.nodes if any(addend.follows(node) for addend in addends)]
    if any(node.op in ("to", "type_as", "cuda") for node in nodes):
        return None
    for owner, name, member in members(wiring.root):
        if name in vars(owner) and (node := next((n for n in nodes if n.tensor is member and n.real), None)):
            return assignment(owner, name, node.place)
    return None
