"""Find each attention in a graph: two products of live values, the first feeding the second."""

from torch import nn

from attnspec.observe.sites import Mix, Site
from attnspec.trace.errors import Mismatch, Unreadable
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import Graph, is_dense, is_product, on_source_side, settled, upstream
from attnspec.trace.products import contraction
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES


def find_sites(graph: Graph, results: list[Node]) -> list[Site]:
    for node in (node for node in graph.live if node.op == "sum" and node.live_parents[0].op == "mul"):
        factors = node.live_parents[0].constants
        if any(c.learned and c.shape == node.live_parents[0].shape[-2:] for c in factors) and graph.axes(node):
            raise Unreadable(f"the product at {node.place.cited} is no plain matrix product")
    mixes: list[Mix] = []
    every = [node for node in graph.live if is_product(node) and not graph.is_routed(node)]
    for node in every:
        form = contraction(node)
        for oriented in (form, form.swapped()):
            reached = upstream([oriented.left], lambda n: is_product(n) or is_dense(n))
            if products := [n for n in reached if is_product(n) and all(n is not mix.node for mix in mixes)]:
                mixes.append(Mix(node, oriented, products))
                break
    used = {node for mix in mixes for node in (mix.node, *mix.products)}
    # Scores that are computed and dropped belong to no mix either; only a product that is used can hide an attention.
    stray = (node for node in every if node not in used and any(result.follows(node) for result in results))
    if hiding := [node for node in stray if not _is_in_head(graph, node, mixes)]:
        raise Unreadable(f"the product at {hiding[0].place.cited} is not part of softmax(QKᵀ)V")

    sites: list[Site] = []
    while mixes:
        cone = _cone(graph, [mix.node for mix in mixes if not any(_after(mix, other) for other in mixes)])
        joined = [node for node in cone if node.follows(mixes[0].node)]
        heads = [mix for mix in mixes if any(node.follows(mix.node) for node in joined)]
        mixes = [mix for mix in mixes if all(mix is not head for head in heads)]
        if not mixes and _is_a_pointer(heads[0], sites):
            break
        sites.append(Site(graph, heads, joined, {dense for site in sites for dense in site.w_o}))
        _refuse_additions(sites[-1], sites[:-1])
        _tell_sides_apart(sites[-1], sites[:-1])
        sites[-1].recalls = _recalls(sites[-1], sites[:-1])
    return sites


def _is_a_pointer(mix: Mix, earlier: list[Site]) -> bool:
    """Whether it follows a decoder's last layer, and weighs the very memory that the cross-attentions project."""
    crosses = [site for site in earlier if site.crosses and site.feeds[2].denses]
    values = crosses and crosses[-1].graph.origin(mix.form.right)
    elsewhere = all(site.mixes[0].place != mix.node.place for site in earlier)
    return bool(values) and values is crosses[-1].feeds[2].source and elsewhere


def _refuse_additions(site: Site, earlier: list[Site]) -> None:
    """Designs that add to Eq. 1, whose stages would be misread as mistakes."""
    graph, cited, owner = site.graph, site.mixes[0].place.cited, site.mixes[0].call.owner()
    operands = [node for vectors in site.vectors for node in vectors.nodes]
    steps = [*graph.between(site.sources, operands), *site.path]
    if any(node.op == "cat" and any(constant.learned for constant in node.constants) for node in steps):
        raise Unreadable(f"the attention at {cited} has learned keys or scores beside those of its input")
    theirs = {node for other in earlier for node in (*other.products, *other.feeds[2].denses)}
    # The memory may be projected once for all layers.
    if not theirs.isdisjoint(site.products if site.crosses else (*site.products, *site.feeds[2].denses)):
        raise Unreadable(f"the attention at {cited} shares its scores or values with an earlier one")
    weights = {c.tensor.data_ptr() for feed in site.feeds for dense in feed.denses for c in dense.constants}
    for source in site.sources if len(site.sources) > 1 and all(feed.denses for feed in site.feeds) else ():
        maps = [node for node in upstream([source], is_dense) if is_dense(node) and owner in node.call.chain()]
        own = all(c.tensor.data_ptr() not in weights for node in maps for c in node.constants)
        if maps and (own or source not in map(settled, maps)) and _is_only_attention(site, owner):
            raise Unreadable(f"the attention at {cited} takes Q, K or V through further maps of its own")


def _is_only_attention(site: Site, owner: Call) -> bool:
    """Whether a module's call holds no other softmax and no embedding, as a layer's or a model's may."""
    inside = [node for node in site.graph.live if owner in node.call.chain()]
    return all(node.live_parents and (node.op != "softmax" or node in site.path) for node in inside)


def _is_in_head(graph: Graph, product: Node, mixes: list[Mix]) -> bool:
    """Whether a product follows the last layer, as pooling or a pointer does.

    A layer's attention would be followed by a sequence as wide as those that the other attentions read.
    """
    if not mixes or not product.follows(mixes[-1].node):
        return False
    maps = upstream((mix.form.right for mix in mixes), is_dense)
    read = (graph.origin(node.live_parents[0] if node.live_parents else node) for node in maps)
    widths = {graph.sequence(node).shape[2] for node in read if node}
    later = (node for node in graph.live[graph.live.index(product) :] if node.op not in MOVES)
    sequences = (sequence for node in later if (sequence := graph.as_sequence(node)))
    return bool(widths) and all(graph.sequence(node).shape[2] not in widths for node in sequences)


def _tell_sides_apart(site: Site, earlier: list[Site]) -> None:
    """An encoder and a decoder are known by their inputs, so they cannot be read if both start from the same one."""
    tape, (queries, keys, _) = site.graph.tape, (feed.source for feed in site.feeds)
    ways = {(queries.follows(other.out), keys.follows(other.out)) for other in earlier}
    if queries.roots != keys.roots or not {(True, False), (False, True)} <= ways:
        return
    own = [node for node in tape.lookups if queries.follows(node) and not keys.follows(node)]
    # An input that is never embedded is the target, and no labels, if a mask that this decoder uses is made of it.
    target = tape.inputs.get("tokens")
    if own and target and queries.follows(target) and on_source_side(queries):
        raise Mismatch(own[0].place, "the decoder embeds the source, and the target is never embedded")
    raise Unreadable(f"its decoder and its encoder, which meet at {site.mixes[0].place.cited}, read the same sequence")


def _recalls(site: Site, earlier: list[Site]) -> bool:
    """Whether it stands where a decoder layer has its cross-attention, and has the stack's own input for a memory."""
    graph, (queries, keys, values) = site.graph, (feed.source for feed in site.feeds)
    if not earlier or not graph.equal(keys, values) or any(keys.follows(other.out) for other in earlier):
        return False
    last = earlier[-1]
    lines = [[call.site for call in each.call.chain()] for each in (last, site)]
    apart = lines[0] != lines[1] or isinstance(common(last.call, site.call).module, nn.TransformerDecoderLayer)
    is_next = queries.follows(last.out) and not any(map(is_dense, graph.between([last.out], [queries])))
    return is_next and apart and all(graph.equal(last.sources[0], other) for other in last.sources)


def _after(mix: Mix, other: Mix) -> bool:
    return mix is not other and mix.node.follows(other.node)


def _cone(graph: Graph, mixes: list[Node]) -> list[Node]:
    """What is made of these results alone, by rearranging, adding and at most one dense map."""
    depth = dict.fromkeys(mixes, 0)
    for node in graph.live:
        if node.live_parents and all(parent in depth for parent in node.live_parents):
            denses = max(depth[parent] for parent in node.live_parents) + is_dense(node)
            joins = node.op in ("add", "sum", "mean") and (node.op == "add" or not graph.axes(node.live_parents[0]))
            scales = node.op in ("mul", "div", "masked_fill", "where") and len(node.live_parents) == 1
            pools = is_dense(node) and len(node.shape) == 2 and node.shape[0] == graph.sizes.B > 1
            if denses <= 1 and not pools and (node.op in MOVES | ACTIVATIONS or joins or scales or is_dense(node)):
                depth[node] = denses
    return list(depth)
