"""Attentions that no rule covers. Read as the paper's, their steps would pass for mistakes."""

from torch import nn

from attnspec.observe.sites import Mix, Site
from attnspec.paper.tolerance import same
from attnspec.trace.errors import Mismatch, Unreadable
from attnspec.trace.frames import Call
from attnspec.trace.graph import Graph, is_dense, on_source_side, upstream, with_bias
from attnspec.trace.products import contraction
from attnspec.trace.vocabulary import MOVES, NORMS


def refuse_maps_written_as_sums(graph: Graph) -> None:
    """`(x[..., None, :] * W).sum(-1)` is a linear map that would be taken for a missing one."""
    for node in graph.live:
        if node.op == "sum" and (product := node.live_parents[0]).op == "mul" and graph.axes(node):
            matrices = (c for c in product.constants if c.learned and c.value.squeeze().shape == product.shape[-2:])
            if any(matrices):
                raise Unreadable(f"the product at {node.place.cited} is no plain matrix product")


def refuse_scores_in_two_parts(graph: Graph, mix: Mix) -> None:
    """Latent attention may add the product of its rotary features to that of its others."""
    for total in (node for node in graph.between(mix.products, [mix.node]) if node.op == "add"):
        terms = [product for product in mix.products if total.follows(product)]
        if len(terms) > 1 and len({contraction(term).in_left.shape[2] for term in terms}) > 1:
            raise Unreadable(f"the scores at {total.place.cited} are a sum of products of different widths")


def refuse_other_designs(site: Site, earlier: list[Site]) -> None:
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
    if site.picks[1].shape[-1] == 1 < site.S:
        raise Unreadable(f"{attention} gives each query one key, as if each row were a sequence of its own")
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
    to_weights = (node for node in site.path if node not in site.added_nodes)
    steps = [*site.graph.between(site.sources, site.operand_nodes), *to_weights]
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
    theirs = {node for other in earlier for node in (*other.products, *other.feeds[2].linear_maps)}
    return not theirs.isdisjoint(site.products if site.crosses else (*site.products, *site.feeds[2].linear_maps))


def _weighs_its_own_keys(site: Site) -> bool:
    """Whether its values are its projected keys, and its module has no matrix but those of Q and K."""
    queries, keys, values = (feed.linear_maps for feed in site.feeds)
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
    return is_one_for_all and bool(site.feeds[1].linear_maps) and all(v.follows(keys) for v in site.vectors[2].nodes)


def _has_further_maps(site: Site) -> bool:
    """Whether its own module has a linear map before a projection, with more than a norm between the two."""
    if len(site.sources) == 1 or not all(feed.linear_maps for feed in site.feeds):
        return False
    owner = site.mixes[0].call.owner()
    weights = site.weight_addresses
    for source in site.sources:
        maps = [node for node in upstream([source], is_dense) if is_dense(node) and owner in node.call.chain()]
        has_other_weights = all(c.tensor.data_ptr() not in weights for node in maps for c in node.constants)
        inputs = (dense.live_parents[0] for feed in site.feeds if feed.source is source for dense in feed.linear_maps)
        reads_a_part = all(each.value.numel() < source.value.numel() for each in inputs)  # as of a latent and a key
        if maps and (has_other_weights or reads_a_part or source not in map(with_bias, maps)):
            return _is_only_attention(site, owner)
    return False


def _is_only_attention(site: Site, owner: Call) -> bool:
    """Whether a module's call holds no other softmax and no embedding, as a layer's or a model's may."""
    inside = [node for node in site.graph.live if owner in node.call.chain()]
    return all(node.live_parents and (node.op != "softmax" or node in site.path) for node in inside)


def refuse_one_input_for_both_sides(site: Site, earlier: list[Site]) -> None:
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
    raise one_sequence_error(site)


def one_sequence_error(site: Site) -> Unreadable:
    return Unreadable(f"its decoder and its encoder, which meet at {site.mixes[0].place.cited}, read the same sequence")
