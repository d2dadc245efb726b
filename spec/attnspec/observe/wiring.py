"""Sort the blocks of a recorded pass into sub-layers, layers and stacks, by where the values flow."""

from itertools import pairwise

from attnspec.observe.blocks import Block, attention_block, norm_that_gives
from attnspec.observe.feed_forwards import find_feed_forwards, find_mixtures
from attnspec.observe.norms import find_norms
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.observe.sublayers import Sums, TracedLayer, TracedStack, TracedSublayer
from attnspec.paper.cases import SOURCES
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import is_dense, on_source_side
from attnspec.trace.tape import Node


class Wiring:
    """The blocks of one pass, and the stacks that they form.

    `taken` holds every step that is inside a block. `alone` says that the pass is one attention, with no feed-forward
    network and no embedding.
    """

    def __init__(self, run: Pass, root: object) -> None:
        self.run, self.root, self.graph = run, root, run.graph
        for site in run.sites:
            _refuse_other_projections(site)
        attentions = [TracedSublayer(attention_block(site), _memory(site)) for site in run.sites]
        self.in_blocks = {node for sublayer in attentions for node in sublayer.block.inside}
        self.norms = [norm for norm in find_norms(self.graph, self.in_blocks) if not self._is_on_hidden_units(norm)]
        self.in_blocks |= {node for norm in self.norms for node in norm.inside}
        networks = [*find_feed_forwards(self.graph, self.in_blocks), *find_mixtures(self.graph)]
        self.in_blocks |= {node for network in networks for node in network.inside}
        self._arrange([*attentions, *map(TracedSublayer, networks)], networks)

    def _arrange(self, sublayers: list[TracedSublayer], networks: list[Block]) -> None:
        """Find each sub-layer's sum and norm, and group the sub-layers into layers and stacks."""
        run, sums = self.run, Sums(self.graph, self.norms, self.in_blocks)
        sublayers = sorted(sublayers, key=lambda sublayer: sublayer.block.key.number)
        for sublayer in sublayers:
            sums.find_sum(sublayer, sublayers)
        sublayers = sums.attentions_first(sums.without_adapters(sublayers))
        _refuse_side_branches(sublayers)
        sides = [_on_one_side(sublayers, source_side) for source_side in (True, False)]
        if run.sites:
            self.networks = [sublayer.block for side in sides for sublayer in side if not sublayer.is_attention]
        else:
            self.networks = list(filter(self._reads_the_input, networks))
        self.alone = len(run.sites) == 1 and not self.networks and not run.tape.lookups
        self.stacks: list[TracedStack] = []
        if not self.alone or self._has_sum_or_norm(sublayers[0]):
            self.stacks = [stack for side in sides for stack in _stacks(list(map(self._in_use, _layers(side))))]
        for stack in self.stacks:
            for layer in stack:
                sums.join_side_by_side(layer)
                self._assign_norms(layer, [sublayer for layer in stack for sublayer in layer])

    def is_unused(self, norm: Block) -> bool:
        """Whether the code goes on from the norm's input, and nothing reads its result."""
        readers = (*self.run.results, *(site.out for site in self.run.sites), *(block.end for block in self.networks))
        return self.run.output.follows(norm.start) and not any(reader.follows(norm.end) for reader in readers)

    def _is_on_hidden_units(self, norm: Block) -> bool:
        """A norm of another width than the model's, after a linear map, is part of a feed-forward network."""
        widths = {site.d_model for site in self.run.sites}
        has_other_width = bool(widths) and self.graph.sequence(norm.start).shape[2] not in widths
        return has_other_width and any(is_dense(node) and norm.start.follows(node) for node in self.graph.live)

    def _reads_the_input(self, network: Block) -> bool:
        return network.start.op == "input" or any(network.start is norm.end for norm in self.norms)

    def _has_sum_or_norm(self, sublayer: TracedSublayer) -> bool:
        """A lone attention with neither after it is no sub-layer."""
        return sublayer.sum is not None or any(norm.start.follows(self.run.sites[0].out) for norm in self.norms)

    def _in_use(self, layer: TracedLayer) -> TracedLayer:
        """Leave out the sub-layers whose result is dropped. If that is all of them, the stack is at fault."""
        return [sublayer for sublayer in layer if self.run.output.follows(sublayer.block.end)] or layer

    def _assign_norms(self, layer: TracedLayer, stack: list[TracedSublayer]) -> None:
        """Give each sub-layer its norm. One that stands between two sub-layers could belong to either."""
        equal, scope = self.graph.equal, scope_of(layer)
        owned = [sublayer.norm_after for sublayer in stack]
        in_scope = (norm for norm in self.norms if len(layer) == 1 or scope in norm.call.chain())
        unowned = [norm for norm in in_scope if norm not in owned and not self.is_unused(norm)]
        ends_in_norm = _next_norm(layer[-1], stack, unowned) is not None
        for sublayer, following in zip(layer, [*layer[1:], None], strict=True):
            sublayer.norm_before = norm_that_gives(sublayer.block.start, unowned)
            after = _next_norm(sublayer, stack, unowned)
            if after and self._is_post_norm(after, sublayer, following, ends_in_norm):
                sublayer.norm_before, sublayer.norm_after = None, after
                unowned = [n for n in unowned if not (n.start is after.start and equal(n.end, after.end))]
                for other in sublayer.beside:
                    other.norm_before, other.norm_after = None, after

    def _is_post_norm(
        self, norm: Block, sublayer: TracedSublayer, following: TracedSublayer | None, layer_ends_in_norm: bool
    ) -> bool:
        """Whether the norm after a sub-layer is its own, and not the pre-norm of the following one."""
        equal = self.graph.equal
        if sublayer.norm_before and sublayer.skip and not equal(sublayer.skip, sublayer.block.start):
            return False  # its skip goes around a norm, so it has a pre-norm already
        if layer_ends_in_norm or not following or not equal(norm.end, following.block.start):
            return True
        if sublayer.norm_before:
            return False
        # The following skip decides, if there is one: it goes around a pre-norm, and starts after a post-norm.
        skip = following.skip
        return skip is None or skip.follows(following.block.end) or equal(skip, norm.end)


def _refuse_other_projections(site: Site) -> None:
    """Refuse projections that a router chooses, and keys that go through a bottleneck.

    Both designs have maps of their own, so neither is a slip, but the rules on projections would misjudge them.
    """
    graph, (_, keys, values) = site.graph, (feed.source for feed in site.feeds)
    for dense in (dense for feed in site.feeds for dense in feed.linear_maps):
        if graph.is_routed(dense):
            raise Unreadable(f"a router chooses the attention's projection at {dense.place.cited}")
    is_narrowed = keys.follows(values) and keys.value.numel() < values.value.numel()
    if is_narrowed and site.feeds[1].linear_maps and any(map(is_dense, graph.between([values], [keys]))):
        raise Unreadable(f"the attention's keys go through a bottleneck at {keys.place.cited}, and its values do not")


def _refuse_side_branches(sublayers: list[TracedSublayer]) -> None:
    """Refuse an attention that runs beside a whole layer and ends in its last sum, as a task's adapter may."""
    attentions = [sublayer.block for sublayer in sublayers if sublayer.is_attention]
    for network in (sublayer for sublayer in sublayers if not sublayer.is_attention):
        before = [attention for attention in attentions if network.block.start.follows(attention.end)]
        for attention in (each for each in attentions if each not in before):
            goes_around_the_layer = before and not attention.end.follows(before[-1].end)
            if goes_around_the_layer and network.sum and network.sum.follows(attention.end):
                at = attention.key.place.cited
                raise Unreadable(f"the attention at {at} runs beside a layer, and joins the sum of its feed-forward")


def refuse_two_towers(wiring: Wiring) -> None:
    """Refuse a stack for each of two inputs, if both are in what is returned and neither reads the other."""
    results = [stack[-1][-1].result for stack in wiring.stacks]
    in_use = [result for result in results if any(returned.follows(result) for returned in wiring.run.results)]
    are_apart = all(len(result.roots) == 1 for result in results) and not any(site.crosses for site in wiring.run.sites)
    if are_apart and len(set(map(on_source_side, in_use))) == 2:
        raise Unreadable("it runs each of two inputs through a stack of its own, and neither reads the other")


def refuse_fused_inputs(wiring: Wiring) -> None:
    """Refuse a single stack whose input is made of two inputs, by a sum or a bare attention. It is no decoder."""
    sublayers = [sublayer for stack in wiring.stacks for layer in stack for sublayer in layer]
    fusions = [sublayer for sublayer in sublayers[:1] if sublayer.memory and not sublayer.sum and not sublayer.norm]
    rest = sublayers[len(fusions) :]
    if not any(sublayer.is_attention for sublayer in rest) or any(sublayer.memory for sublayer in rest):
        return
    start = rest[0].block.start
    if start.roots & SOURCES and not on_source_side(start):
        raise Unreadable(f"it fuses two inputs before its first layer, at {rest[0].block.key.place.cited}")


def scope_of(layer: TracedLayer) -> Call:
    """The innermost call that holds a whole layer."""
    return common(*(each.block.call for each in layer), *(each.sum.call for each in layer if each.sum))


def _next_norm(sublayer: TracedSublayer, stack: list[TracedSublayer], norms: list[Block]) -> Block | None:
    """The first norm that follows this sub-layer and no later one."""
    later = [other.block.end for other in stack[stack.index(sublayer) + 1 :]]
    return next((n for n in norms if n.start.follows(sublayer.result) and not any(map(n.start.follows, later))), None)


def _memory(site: Site) -> Node | None:
    sources = [feed.source for feed in site.feeds]
    return None if all(map(on_source_side, sources)) else next(filter(on_source_side, sources), None)


def _on_one_side(sublayers: list[TracedSublayer], source_side: bool) -> list[TracedSublayer]:
    """One side's sub-layers, without the networks that are heads or lie before the stack."""
    side = [sublayer for sublayer in sublayers if on_source_side(sublayer.block.start) is source_side]
    return [
        sublayer
        for previous, sublayer in zip([None, *side], side, strict=False)
        if sublayer.is_attention or (previous and (previous.is_attention or sublayer.sum))
    ]


def _layers(sublayers: list[TracedSublayer]) -> list[TracedLayer]:
    """A new layer begins with the attention after a feed-forward network, or where the same lines run again."""
    layers: list[TracedLayer] = []
    for sublayer in sublayers:
        layer = layers[-1] if layers else []
        is_beside = bool(layer) and not sublayer.is_attention and not sublayer.block.start.follows(layer[-1].block.end)
        runs_again = not is_beside and any(_runs_the_same_lines(sublayer, earlier) for earlier in layer)
        if not layer or (sublayer.is_attention and not layer[-1].is_attention) or runs_again:
            layers.append([])
        layers[-1].append(sublayer)
    return layers


def _runs_the_same_lines(sublayer: TracedSublayer, earlier: TracedSublayer) -> bool:
    """Whether the same lines of the user's run both, in the same role."""
    lines, earlier_lines = (
        [key.place, *(call.made_at for call in key.call.chain())] for key in (sublayer.block.key, earlier.block.key)
    )
    if not sublayer.is_attention and [line.span for line in lines] != [line.span for line in earlier_lines]:
        return False  # two networks that are called on one line
    role, earlier_role = ((each.is_attention, each.memory is None) for each in (sublayer, earlier))
    return bool(lines[0].file) and lines == earlier_lines and role == earlier_role


def _stacks(layers: list[TracedLayer]) -> list[TracedStack]:
    """Layers are of one stack if one module calls them, or has them all written out in its own method."""
    owners = [scope_of(layer).owner() for layer in layers]
    stacks: dict[Call, TracedStack] = {}
    for layer, owner in zip(layers, owners, strict=True):
        stack = owner.caller.owner() if owner.caller and owners.count(owner) == 1 else owner
        stacks.setdefault(stack, []).append(layer)
    return _joined_in_loops(stacks)


def _joined_in_loops(stacks: dict[Call, TracedStack]) -> list[TracedStack]:
    """A loop may call a wrapper around each layer. Such layers are one stack, if each reads the one before."""
    joined = list(stacks.values())[:1]
    for (earlier, before), (call, stack) in pairwise(stacks.items()):
        is_in_a_loop = call.caller and (earlier.caller, earlier.made_at) == (call.caller, call.made_at)
        if is_in_a_loop and len(before) == len(stack) == 1 and stack[0][0].block.start.follows(before[0][-1].result):
            joined[-1] = joined[-1] + stack
        else:
            joined.append(stack)
    return joined
