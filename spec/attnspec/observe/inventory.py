"""Which of the user's classes and functions a forward pass went through, and what each of them is."""

from collections import defaultdict

from attnspec.observe.wiring import Wiring
from attnspec.result import Component
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, is_users
from attnspec.trace.graph import is_dense


def inventory(wiring: Wiring, name: str) -> list[Component]:
    """The component itself comes first."""
    run, root = wiring.run, wiring.run.tape.stack.root
    holds: dict[Call, list[str]] = defaultdict(list)

    def note(call: Call, what: str) -> None:
        for holder in call.chain():
            holds[holder].append(what)

    for site in run.sites:
        note(site.call, "multi-head" if site.h > 1 and site.feeds[0].denses else "attention")
        for mix in site.mixes[:1]:
            note(mix.call, "core")
    for block in (*wiring.norms, *wiring.networks):
        note(block.call, block.kind.replace("mixture", "feed-forward"))
    for lookup in run.tape.lookups:
        note(lookup.call, "embedding")
    if not any(is_dense(node) for node in run.graph.live) or wiring.stacks:
        early = (
            n
            for n in run.graph.live
            if n not in wiring.taken and not any(n.follows(s.out) for s in run.sites if s.out.roots == n.roots)
        )
        for node in early:
            if node.op == "add" and any(c.real and c.value.numel() > node.shape[-1] for c in node.constants):
                note(node.call, "positions")
    if not holds:
        raise Unreadable("it holds no attention, feed-forward, norm, embedding or positional encoding")

    # A class is named for the most that any of its calls holds. A wrapper around one part is a sub-layer.
    owners = {holder.owner() for holder in (*(site.call for site in run.sites), *(b.call for b in wiring.networks))}
    kinds = {name: _kind(holds[root])}
    for call in sorted(holds, key=lambda call: -len(holds[call])):
        if call is not root and is_users(call.code.co_filename):
            kind = _kind(holds[call])
            wraps = kind in ("multi-head", "feed-forward") and call.owner() not in owners
            kinds.setdefault(call.name, "sub-layer" if wraps else kind)
    return [Component(component, kind, True) for component, kind in kinds.items()]


def _kind(held: list[str]) -> str:
    attentions = held.count("multi-head") + held.count("attention")
    if attentions and "embedding" in held:
        return "model"
    if held.count("feed-forward") > 1 or attentions > 2:
        return "stack"
    if attentions > 1 or (attentions and "feed-forward" in held):
        return "layer"
    order = ("multi-head", "attention", "core", "feed-forward", "embedding", "positions", "norm")
    return next(kind for kind in order if kind in held).replace("core", "attention")
