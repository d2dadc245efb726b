"""Find each attention in a graph: two products of values that depend on the input, the first feeding the second."""

from collections.abc import Sequence

from torch import nn

from attnspec.observe import refused_attentions
from attnspec.observe.additions import head_mixing_matrix
from attnspec.observe.bypasses import Bypass, bypasses_before_w_o
from attnspec.observe.sites import Mix, Site
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import common
from attnspec.trace.graph import Graph, is_dense, is_product, on_source_side, upstream
from attnspec.trace.products import contraction
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES


def find_sites(graph: Graph, results: list[Node]) -> list[Site]:
    refused_attentions.refuse_maps_written_as_sums(graph)
    mixes = _find_mixes(graph, results)
    sites: list[Site] = []
    while mixes:
        heads, joining = _first_attention(graph, mixes)
        mixes = [mix for mix in mixes if all(mix is not head for head in heads)]
        if not mixes and _is_a_pointer(heads[0], sites):
            break
        refused_attentions.refuse_scores_in_two_parts(graph, heads[0])
        site = Site(graph, heads, joining, taken={dense for earlier in sites for dense in earlier.w_o})
        refused_attentions.refuse_other_designs(site, sites)
        refused_attentions.refuse_one_input_for_both_sides(site, sites)
        site.keys_are_stack_input = _keys_are_stack_input(site, sites)
        sites.append(site)
    in_use = [site for site in sites if any(result.follows(site.out) for result in results)]
    return [site for site in sites if site in in_use or not _is_repeated_for_show(site, in_use)]


def _is_repeated_for_show(site: Site, in_use: list[Site]) -> bool:
    """Whether it is a further call of an attention in use, whose output nothing reads. Its weights are for a plot."""
    if not site.weight_addresses or all(other.weight_addresses != site.weight_addresses for other in in_use):
        return False
    later = (node for node in site.graph.live if node is not site.out and node.follows(site.out))
    return all(node.op in MOVES or node.op == "dropout" for node in later)


def _find_mixes(graph: Graph, results: list[Node]) -> list[Mix]:
    """Each weights · V. Any other product of live values that reaches a result may be an attention in disguise."""
    products = [node for node in graph.live if is_product(node) and not graph.is_routed(node)]
    mixes: list[Mix] = []
    for node in products:
        if not all(factor.value.numel() for factor in node.live_parents):
            raise Unreadable(f"a factor of the product at {node.place.cited} is empty")
        if mix := as_mix(node, earlier={mix.node for mix in mixes}):
            mixes.append(mix)
    used = {node for mix in mixes for node in (mix.node, *mix.products)}
    for node in products:
        if node not in used and any(r.follows(node) for r in results) and not _is_after_the_layers(graph, node, mixes):
            raise Unreadable(f"the product at {node.place.cited} is not part of softmax(QKᵀ)V")
    return mixes


def as_mix(node: Node, earlier: set[Node]) -> Mix | None:
    """This product as weights · V, if one of its factors comes from scores.

    No linear map may lie on the way from the scores, except one that mixes their heads.
    """
    form = contraction(node)
    for oriented in (form, form.swapped()):
        reached = upstream(
            [oriented.left], lambda other: is_product(other) or (is_dense(other) and not head_mixing_matrix(other))
        )
        if scores := [other for other in reached if is_product(other) and other not in earlier]:
            return Mix(node, oriented, scores)
    return None


def _first_attention(graph: Graph, mixes: list[Mix]) -> tuple[list[Mix], list[Node]]:
    """The heads that are joined with the first of these, and the steps that join them."""
    nodes = [mix.node for mix in mixes]
    side_by_side = [node for node in nodes if not any(node is not other and node.follows(other) for other in nodes)]
    joining = [node for node in _made_of(graph, side_by_side) if node.follows(nodes[0])]
    if not any(map(is_dense, joining)):
        joining = _through_gates_and_norms(graph, mixes[0], side_by_side) or joining
    return [mix for mix in mixes if any(node.follows(mix.node) for node in joining)], joining


def _through_gates_and_norms(graph: Graph, mix: Mix, side_by_side: list[Node]) -> list[Node]:
    """The steps that join the heads, if the only map that follows them in their module lies behind a gate or a norm."""
    owner = common(mix.node.call, *(node.call for node in upstream([mix.form.right], is_dense))).owner()
    maps = [node for node in graph.live if is_dense(node) and node.follows(mix.node) and owner in node.call.chain()]
    if len(maps) != 1:
        return []
    bypasses = bypasses_before_w_o(graph, side_by_side, mix.products, maps)
    joining = [node for node in _made_of(graph, side_by_side, bypasses) if node.follows(mix.node)]
    return joining if maps[0] in joining else []


def _is_a_pointer(mix: Mix, earlier: list[Site]) -> bool:
    """Whether this last product belongs to a pointer network: its values are the memory itself, with no W^V."""
    crosses = [site for site in earlier if site.crosses and site.feeds[2].linear_maps]
    values = crosses and crosses[-1].graph.origin(mix.form.right)
    elsewhere = all(site.mixes[0].place != mix.node.place for site in earlier)
    return bool(values) and values is crosses[-1].feeds[2].source and elsewhere


def _is_after_the_layers(graph: Graph, product: Node, mixes: list[Mix]) -> bool:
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


def _keys_are_stack_input(site: Site, earlier: list[Site]) -> bool:
    """Whether it stands where a decoder layer has its cross-attention, and has the stack's own input for a memory."""
    graph, (queries, keys, values) = site.graph, (feed.source for feed in site.feeds)
    if not earlier or not graph.equal(keys, values) or keys.follows(earlier[-1].out):
        return False
    last = earlier[-1]
    lines = [[call.made_at for call in each.call.chain()] for each in (last, site)]
    is_in_torchs_layer = isinstance(common(last.call, site.call).module, nn.TransformerDecoderLayer)
    is_called_elsewhere = lines[0] != lines[1] or is_in_torchs_layer
    is_next = queries.follows(last.out) and not any(map(is_dense, graph.between([last.out], [queries])))
    if not (is_next and is_called_elsewhere and all(graph.equal(last.sources[0], other) for other in last.sources)):
        return False
    is_encoded = any(keys.follows(other.out) for other in earlier)
    if is_encoded and not any(map(on_source_side, graph.live)):
        raise refused_attentions.one_sequence_error(site)
    return not is_encoded


def _made_of(graph: Graph, mixes: list[Node], bypasses: Sequence[Bypass] = ()) -> list[Node]:
    """The values that are made of these results alone, by rearranging, adding and at most one linear map."""
    maps_so_far = dict.fromkeys(mixes, 0)
    starts = {bypass.end: bypass.start for bypass in bypasses}
    for node in graph.live:
        if node in starts and starts[node] in maps_so_far:
            maps_so_far[node] = maps_so_far[starts[node]]
        elif node.live_parents and all(parent in maps_so_far for parent in node.live_parents):
            maps = max(maps_so_far[parent] for parent in node.live_parents) + is_dense(node)
            if maps <= 1 and _may_join_heads(graph, node):
                maps_so_far[node] = maps
    return list(maps_so_far)


def _may_join_heads(graph: Graph, node: Node) -> bool:
    if is_dense(node):
        gives_a_vector_for_each_sample = len(node.shape) == 2 and node.shape[0] == graph.sizes.B > 1
        return not gives_a_vector_for_each_sample
    if node.op in ("sum", "mean"):  # over the heads, and not over a finished sequence
        return not graph.axes(node.live_parents[0])
    if node.op in ("mul", "div", "masked_fill", "where"):
        return len(node.live_parents) == 1
    return node.op in MOVES | ACTIVATIONS | {"add"}
