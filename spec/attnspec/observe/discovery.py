"""Find each attention in a graph: two products of values that depend on the input, the first feeding the second."""

from collections.abc import Sequence

from torch import nn

from attnspec.observe.additions import head_mixing_matrix
from attnspec.observe.bypasses import Bypass, bypasses_before_w_o
from attnspec.observe.sites import Mix, Site
from attnspec.paper.tolerance import same
from attnspec.trace.errors import Mismatch, Unreadable
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import Graph, is_dense, is_product, on_source_side, upstream, with_bias
from attnspec.trace.products import contraction
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES, NORMS


def find_sites(graph: Graph, results: list[Node]) -> list[Site]:
    _refuse_maps_written_as_sums(graph)
    mixes = _find_mixes(graph, results)
    sites: list[Site] = []
    while mixes:
        heads, joining = _first_attention(graph, mixes)
        mixes = [mix for mix in mixes if all(mix is not head for head in heads)]
        if not mixes and _is_a_pointer(heads[0], sites):
            break
        _refuse_scores_in_two_parts(graph, heads[0])
        site = Site(graph, heads, joining, taken={dense for earlier in sites for dense in earlier.w_o})
        _refuse_other_designs(site, sites)
        _refuse_one_input_for_both_sides(site, sites)
        site.keys_are_stack_input = _keys_are_stack_input(site, sites)
        sites.append(site)
    return sites


def _refuse_maps_written_as_sums(graph: Graph) -> None:
    """`(x[..., None, :] * W).sum(-1)` is a linear map that would be taken for a missing one."""
    for node in graph.live:
        if node.op == "sum" and (product := node.live_parents[0]).op == "mul" and graph.axes(node):
            matrices = (c for c in product.constants if c.learned and c.value.squeeze().shape == product.shape[-2:])
            if any(matrices):
                raise Unreadable(f"the product at {node.place.cited} is no plain matrix product")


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
    crosses = [site for site in earlier if site.crosses and site.feeds[2].denses]
    values = crosses and crosses[-1].graph.origin(mix.form.right)
    elsewhere = all(site.mixes[0].place != mix.node.place for site in earlier)
    return bool(values) and values is crosses[-1].feeds[2].source and elsewhere


def _refuse_scores_in_two_parts(graph: Graph, mix: Mix) -> None:
    """Latent attention may add the product of its rotary features to that of its others."""
    for total in (node for node in graph.between(mix.products, [mix.node]) if node.op == "add"):
        terms = [product for product in mix.products if total.follows(product)]
        if len(terms) > 1 and len({contraction(term).in_left.shape[2] for term in terms}) > 1:
            raise Unreadable(f"the scores at {total.place.cited} are a sum of products of different widths")


def _refuse_other_designs(site: Site, earlier: list[Site]) -> None:
    """Refuse the designs that add to Eq. 1 in ways whose stages would be misread as mistakes."""
    attention = f"the attention at {site.mixes[0].place.cited}"
    if _has_learned_keys(site):
        raise Unreadable(f"{attention} has learned keys or scores beside those of its input")
    if _shares_with(site, earlier):
        raise Unreadable(f"{attention} shares its scores or values with an earlier one")
    if _has_a_side_softmax(site):
        raise Unreadable(f"{attention} changes its scores by another softmax of them")
    if _weighs_its_own_keys(site):
        raise Unreadable(f"{attention} weighs its own keys and has no W^V or W^O, so it is not multi-head attention")
    if _attends_to_its_latent(site):
        raise Unreadable(f"{attention} takes the latent of its values for its keys, so W^K lies elsewhere")
    if _has_further_maps(site):
        raise Unreadable(f"{attention} takes Q, K or V through further maps of its own")
    if any(node.op == "gumbel_softmax" for node in site.path):
        raise Unreadable(f"{attention} samples its weights")
    if _normalises_mixed_heads(site):
        raise Unreadable(f"{attention} normalises its weights or scores after mixing its heads")
    if _is_several_sublayers(site):
        raise Unreadable(f"{attention} is one of several side by side, each with a norm of its own")


def _normalises_mixed_heads(site: Site) -> bool:
    """Whether a norm follows talking heads, as in DeepViT's re-attention."""
    mixings = [step.node for step in site.added_steps if step.kind == "talking heads"]
    return any(node.op in NORMS and any(map(node.follows, mixings)) for node in site.path)


def _is_several_sublayers(site: Site) -> bool:
    """Whether its heads read different norms of one sequence. Without those, a sum of attentions is a wider one."""
    norms = [bypass for bypass in site.bypasses if bypass.kind == "norm" and bypass.start in site.sources]
    return len({frozenset(mix for mix in site.mixes if mix.follows(norm.end)) for norm in norms}) > 1


def _has_learned_keys(site: Site) -> bool:
    operands = [node for vectors in site.vectors for node in vectors.nodes]
    added = [step.node for step in site.added_steps]
    steps = [*site.graph.between(site.sources, operands), *(node for node in site.path if node not in added)]
    return any(node.op == "cat" and any(constant.learned for constant in node.constants) for node in steps)


def _has_a_side_softmax(site: Site) -> bool:
    """Whether the scores reach the last softmax both through an earlier one and around it."""
    softmaxes = [node for node in site.path if node.op == "softmax"]
    if len(softmaxes) < 2:
        return False
    reached = upstream(softmaxes[-1].live_parents, lambda node: node in softmaxes or node in site.products)
    return any(node in softmaxes for node in reached) and any(node in site.products for node in reached)


def _shares_with(site: Site, earlier: list[Site]) -> bool:
    """Whether it shares its scores or values with an earlier attention.

    A cross-attention's values do not count, since the memory may be projected once for all layers.
    """
    theirs = {node for other in earlier for node in (*other.products, *other.feeds[2].denses)}
    return not theirs.isdisjoint(site.products if site.crosses else (*site.products, *site.feeds[2].denses))


def _weighs_its_own_keys(site: Site) -> bool:
    """Whether its values are its projected keys, and its module has no matrix but those of Q and K."""
    queries, keys, values = (feed.denses for feed in site.feeds)
    module = site.call.owner().module
    if site.w_o or not keys or keys != values or queries == keys or not isinstance(module, nn.Module):
        return False
    used = {constant.tensor.data_ptr() for dense in (*queries, *keys) for constant in dense.constants}
    has_other_matrices = any(weight.dim() > 1 and weight.data_ptr() not in used for weight in module.parameters())
    k, v = (rows(node.value for node in rows.nodes) for rows in site.rows[1:])
    return not has_other_matrices and same(k, v)


def _attends_to_its_latent(site: Site) -> bool:
    """Whether all heads share one projected sequence as their keys, of which the values are made too."""
    keys = site.vectors[1].nodes[0]
    while keys.op in MOVES and [parent.value.numel() for parent in keys.live_parents] == [keys.value.numel()]:
        keys = keys.live_parents[0]
    is_one_for_all = site.h > 1 and keys.value.numel() == site.B * site.S * site.rows[1].index.shape[-1]
    return is_one_for_all and bool(site.feeds[1].denses) and all(v.follows(keys) for v in site.vectors[2].nodes)


def _has_further_maps(site: Site) -> bool:
    """Whether its own module has a linear map before a projection, with more than a norm between the two."""
    if len(site.sources) == 1 or not all(feed.denses for feed in site.feeds):
        return False
    owner = site.mixes[0].call.owner()
    weights = {c.tensor.data_ptr() for feed in site.feeds for dense in feed.denses for c in dense.constants}
    for source in site.sources:
        maps = [node for node in upstream([source], is_dense) if is_dense(node) and owner in node.call.chain()]
        has_other_weights = all(c.tensor.data_ptr() not in weights for node in maps for c in node.constants)
        inputs = (dense.live_parents[0] for feed in site.feeds if feed.source is source for dense in feed.denses)
        reads_a_part = all(each.value.numel() < source.value.numel() for each in inputs)  # as of a latent and a key
        if maps and (has_other_weights or reads_a_part or source not in map(with_bias, maps)):
            return _is_only_attention(site, owner)
    return False


def _is_only_attention(site: Site, owner: Call) -> bool:
    """Whether a module's call holds no other softmax and no embedding, as a layer's or a model's may."""
    inside = [node for node in site.graph.live if owner in node.call.chain()]
    return all(node.live_parents and (node.op != "softmax" or node in site.path) for node in inside)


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


def _refuse_one_input_for_both_sides(site: Site, earlier: list[Site]) -> None:
    """Refuse an encoder and a decoder that start from the same input, since their inputs are what tells them apart."""
    tape, (queries, keys, _) = site.graph.tape, (feed.source for feed in site.feeds)
    follows_pairs = {(queries.follows(other.out), keys.follows(other.out)) for other in earlier}
    if queries.roots != keys.roots or not {(True, False), (False, True)} <= follows_pairs:
        return
    own = [node for node in tape.lookups if queries.follows(node) and not keys.follows(node)]
    # If the decoder's mask is made from the input that is never embedded, that input is the target.
    target = tape.inputs.get("tokens")
    if own and target and queries.follows(target) and on_source_side(queries):
        raise Mismatch(own[0].place, "the decoder embeds the source, and the target is never embedded")
    raise _one_sequence_error(site)


def _one_sequence_error(site: Site) -> Unreadable:
    return Unreadable(f"its decoder and its encoder, which meet at {site.mixes[0].place.cited}, read the same sequence")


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
        raise _one_sequence_error(site)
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
