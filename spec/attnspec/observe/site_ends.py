"""Where an attention begins and ends: the sequences that feed it, and its output."""

from dataclasses import dataclass

from attnspec.observe.bypasses import norms_among
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call
from attnspec.trace.graph import Graph, dominator, is_dense, is_product, upstream, with_bias
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES, SCALINGS


@dataclass
class Feed:
    """How Q, K or V comes from a sequence."""

    source: Node
    linear_maps: list[Node]  # none if it is not projected
    gain: float = 1.0  # a constant factor between the sequence and the maps


def find_feeds(graph: Graph, operands: list[list[Node]], taken: set[Node], mix: Node) -> list[Feed]:
    """The feeds of Q, K and V. `taken` are the maps that belong to earlier attentions."""
    feeds = [_feed(graph, nodes, taken, mix.place) for nodes in operands]
    if len({feed.source for feed in feeds}) > 1 and all(feed.linear_maps for feed in feeds):
        for feed in feeds:
            feed.source = _before_a_latent(graph, feed.source, mix.call.owner())
    if len({feed.source for feed in feeds}) > 1:
        _extend_backwards(graph, feeds, [node for nodes in operands for node in nodes], taken)
    return feeds


def _extend_backwards(graph: Graph, feeds: list[Feed], operands: list[Node], taken: set[Node]) -> None:
    """Make a map or a factor before a projection part of it, if nothing but this attention reads its result."""
    sources = {feed.source for feed in feeds}
    inside = set(graph.between(sources, operands))
    factors = [constant for feed in feeds for dense in feed.linear_maps for constant in dense.constants]
    weights = [leaf for leaf in graph.tape.nodes if leaf.op == "leaf" and any(c.follows(leaf) for c in factors)]
    for feed in feeds:
        if feed.linear_maps and inside.issuperset(feed.source.children):
            feed.source = _before_an_earlier_map(graph, feed.source, taken, weights)
            _move_factor_into_feed(graph, feed, sources)


def _before_a_latent(graph: Graph, source: Node, owner: Call) -> Node:
    """What `source` is made from, if the attention's own module makes it by a linear map and a norm."""
    down, *others = upstream([source], is_dense)
    if others or not is_dense(down) or owner not in down.call.chain():
        return source
    own = [node for node in graph.live if owner in node.call.chain()]
    if not all(node.live_parents for node in own) or sum(node.op == "softmax" for node in own) > 1:
        return source  # the module is a model or a layer
    steps = graph.between([with_bias(down)], [source])
    in_a_norm = {node for norm in norms_among(graph, steps) for node in norm.inside}
    rest = (node for node in steps if node not in in_a_norm)
    if in_a_norm and all(node.op in MOVES | SCALINGS and len(node.live_parents) == 1 for node in rest):
        return graph.origin(down.live_parents[0]) or source
    return source


def _move_factor_into_feed(graph: Graph, feed: Feed, sources: set[Node]) -> None:
    """In `w_q(x * scale)` the factor is the projection's own, if x is an input or another projection reads it."""
    scaled = feed.source
    if scaled.op not in ("mul", "div") or len(scaled.live_parents) != 1:
        return
    if any(constant.learned or constant.value.numel() > 1 for constant in scaled.constants):
        return
    plain = scaled.live_parents[0]
    start = graph.origin(plain)
    if start and (start in sources or start.op == "input"):
        feed.source, feed.gain = start, float(scaled.value.norm() / plain.value.norm())


def _feed(graph: Graph, operands: list[Node], taken: set[Node], place: Place) -> Feed:
    reached = upstream(operands, lambda node: is_dense(node) or is_product(node))
    linear_maps = reached if all(is_dense(node) and node not in taken for node in reached) else []
    if linear_maps:
        node = dominator(dense.live_parents[0] for dense in linear_maps)
    else:
        _refuse_a_blend(graph, reached, operands)
        node = reached[0] if [each.op for each in reached] == ["input"] else dominator(operands)
    while node and not graph.origin(node):
        node = dominator(node.live_parents)
    source = node and graph.origin(node)
    if not source:
        raise Unreadable(f"the input of the attention at {place.cited} is no batch of sequences")
    return Feed(source, _without_low_rank_terms(graph, source, linear_maps, operands))


def _refuse_a_blend(graph: Graph, reached: list[Node], operands: list[Node]) -> None:
    """Refuse a learned blend, as of a layer's values with the first layer's. It would pass for a missing projection."""
    makers = {node.call.owner().caller for node in reached if is_dense(node)}
    for node in (node for node in graph.between(reached, operands) if node.op == "add" and node.call in makers):
        factors = (c for term in node.live_parents if term.op == "mul" for c in term.constants)
        if len(node.live_parents) == 2 and any(c.learned and c.value.numel() == 1 for c in factors):
            raise Unreadable(f"the sum at {node.place.cited} is a learned blend of a projection and something else")


def _without_low_rank_terms(graph: Graph, source: Node, linear_maps: list[Node], operands: list[Node]) -> list[Node]:
    """Wx + BAx is one linear map. A factor on BAx is part of that map, so factors are measured from Wx alone."""

    def sums(maps: list[Node]) -> list[Node]:
        adds = (node for node in graph.between(maps, operands) if node.op in ("add", "sub"))
        made_of = {node: {frozenset(filter(p.follows, maps)) for p in node.live_parents} for node in adds}
        return [node for node, terms in made_of.items() if sum(map(bool, terms)) > 1]

    if not (found := sums(linear_maps)):
        return linear_maps
    direct = [dense for dense in linear_maps if not any(map(is_dense, graph.between([source], dense.live_parents)))]
    terms = [p for node in found for p in node.live_parents if not any(map(p.follows, direct))]
    linear = all(
        is_dense(node) or node.op in MOVES or (node.op in ("mul", "div", "add") and len(node.live_parents) == 1)
        for node in graph.between([source], terms)
    )
    if not direct or sums(direct) or not linear:
        raise Unreadable(f"the projection at {found[0].place.cited} is a sum of maps that it cannot read as one")
    return direct


def _before_an_earlier_map(graph: Graph, source: Node, taken: set[Node], weights: list[Node]) -> Node:
    """Two linear maps in a row are one projection, if the first has other weights than those of Q, K and V."""
    maps = (node for node in (source, *source.live_parents) if is_dense(node) and node not in taken)
    maps = (node for node in maps if not any(c.follows(weight) for c in node.constants for weight in weights))
    first = next((node for node in maps if with_bias(node) is source), None)
    start = first and graph.origin(first.live_parents[0])
    if not first or not start:
        return source
    forks = len({*start.children, *first.live_parents[0].children} - {*first.live_parents}) > 1
    ends_a_feed_forward = not forks and start.shape != first.shape
    return source if ends_a_feed_forward else start


def find_output(graph: Graph, mixes: list[Node], joining: list[Node]) -> Node:
    """The attention's output. `joining` is what is made of the heads alone, with at most one linear map."""
    w_o = [node for node in joining if is_dense(node)]
    ends = [*mixes, *map(with_bias, w_o)]
    whole = [node for node in joining if all(map(node.follows, ends))]
    if not w_o:  # leave out the slices that hold only some of the heads' numbers
        count = sum(mix.value.numel() for mix in mixes)
        whole = [node for node in whole if node.value.numel() == count or node.op not in MOVES] or whole
    if not whole:
        raise Unreadable(f"the heads at {mixes[0].place.cited} are never joined")
    out = _with_activation(graph, with_bias(next((node for node in whole if graph.axes(node)), whole[-1])))
    out = graph.origin(out) or out
    if not w_o and (_is_gated(out) or _has_a_late_w_o(graph, mixes[0], out)):
        raise Unreadable(f"the heads at {out.place.cited} go through more than a concatenation and W^O")
    return out


def _with_activation(graph: Graph, out: Node) -> Node:
    """An activation that takes the result straight away still belongs to the attention."""
    node = out
    while len(node.children) == 1 and (node := node.children[0]).op in MOVES | ACTIVATIONS:
        if node.op in ACTIVATIONS and graph.axes(node):
            out = node
    return out


def _is_gated(out: Node) -> bool:
    """Whether it is multiplied or divided by another live value: a gate, or the sum of a softmax that ends late."""
    products = (node for node in out.children if node.op in ("mul", "div"))
    return any(not factor.follows(out) for node in products for factor in node.live_parents)


def _has_a_late_w_o(graph: Graph, mix: Node, out: Node) -> bool:
    """Whether a W^O comes after something else, such as a norm, with no residual sum on the way."""
    if not graph.axes(out) and any(map(is_dense, graph.between([out], graph.live[-1:]))):
        return True
    maps = [
        node for node in graph.live if is_dense(node) and node.follows(out) and mix.call.owner() in node.call.chain()
    ]
    has_no_skip = all(parent.follows(out) for node in graph.between([out], maps) for parent in node.live_parents)
    return [node.shape for node in maps] == [out.shape] and has_no_skip
