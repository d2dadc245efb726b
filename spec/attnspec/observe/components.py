"""Which of the user's classes and functions a forward pass went through, and what each of them is."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from attnspec.observe.wiring import Wiring
from attnspec.result import Component
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, is_users
from attnspec.trace.graph import is_dense
from attnspec.trace.tape import Node


def components_of(wiring: Wiring, name: str) -> list[Component]:
    """Every class and function that the pass went through. The first is the component itself, under this name."""
    contents: dict[Call, Counter[str]] = defaultdict(Counter)
    for call, part in _parts(wiring):
        for holder in call.chain():
            contents[holder][part] += 1
    if not contents:
        raise Unreadable("it holds no attention, feed-forward, norm, embedding or positional encoding")

    # A class gets its kind from the call that holds the most parts. A wrapper around one part is a sub-layer.
    root = wiring.run.tape.stack.root
    owners = {site.call.owner() for site in wiring.run.sites} | {block.call.owner() for block in wiring.networks}
    kinds = {name: _kind(contents[root])}
    for call in sorted(contents, key=lambda call: -contents[call].total()):
        if call is not root and is_users(call.code.co_filename):
            kind = _kind(contents[call])
            is_wrapper = kind in ("multi-head", "feed-forward") and call.owner() not in owners
            kinds.setdefault(call.name, "sub-layer" if is_wrapper else kind)
    return [Component(component, kind, True) for component, kind in kinds.items()]


def _parts(wiring: Wiring) -> Iterator[tuple[Call, str]]:
    """Each of the paper's parts in the pass, with the call that computes it."""
    run = wiring.run
    for site in run.sites:
        yield site.call, "multi-head" if site.h > 1 and site.feeds[0].linear_maps else "attention"
        yield from ((mix.call, "equation 1") for mix in site.mixes[:1])
    for block in (*wiring.norms, *wiring.networks):
        yield block.call, "feed-forward" if block.kind == "mixture" else block.kind
    yield from ((lookup.call, "embedding") for lookup in run.tape.lookups)
    yield from ((start.call, "embedding") for start in run.graph.signal_starts.values() if start.op != "input")
    if wiring.stacks or not any(map(is_dense, run.graph.live)):
        yield from ((node.call, "positions") for node in run.graph.live if _adds_positions(node, wiring))


def _adds_positions(node: Node, wiring: Wiring) -> bool:
    """Whether it adds a table of several rows to a sequence that no attention has read yet."""
    if node.op != "add" or not node.shape or node in wiring.in_blocks:
        return False
    is_table = any(constant.real and constant.value.numel() > node.shape[-1] for constant in node.constants)
    return is_table and not any(node.follows(site.out) for site in wiring.run.sites if site.out.roots == node.roots)


def _kind(parts: Counter[str]) -> str:
    attentions = parts["multi-head"] + parts["attention"]
    if attentions and parts["embedding"]:
        return "model"
    if parts["feed-forward"] > 1 or attentions > 2:
        return "stack"
    if attentions > 1 or (attentions and parts["feed-forward"]):
        return "layer"
    if parts["multi-head"]:
        return "multi-head"
    if attentions or parts["equation 1"]:
        return "attention"
    return next(kind for kind in ("feed-forward", "embedding", "positions", "norm") if parts[kind])
