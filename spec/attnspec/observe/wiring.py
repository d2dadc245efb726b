"""Sort the blocks of a recorded pass into sub-layers, layers and stacks, by where the values flow."""

from dataclasses import dataclass, field
from itertools import pairwise

from attnspec.observe.blocks import Block, attention_block, end_of_run, is_linear_step
from attnspec.observe.feed_forwards import find_feed_forwards, find_mixtures
from attnspec.observe.norms import find_norms
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.observe.state import refuse_leftovers
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import is_dense, on_source_side, upstream
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, SUMS

_RESIDUAL_SUMS = SUMS | {"lerp", "addcmul"}


@dataclass(eq=False)
class Step:
    """A sub-layer's block, with the norms and the residual sum that belong to it."""

    block: Block
    memory: Node | None = None  # what a cross-attention reads of the source's side
    norm_before: Block | None = None
    norm_on_branch: Block | None = None
    norm_after: Block | None = None
    sum: Node | None = None
    skip: Node | None = None  # the sum's other term
    second_sum: Node | None = None  # one that adds the skip once more
    beside: list["Step"] = field(default_factory=list)  # the sub-layers that read its input and share its sum
    adapter: "Step | None" = None  # a network with a residual of its own, between its block and its sum

    @property
    def output(self) -> Node:
        return self.adapter.result if self.adapter else self.block.end

    @property
    def entry(self) -> Node:
        return self.norm_before.start if self.norm_before else self.block.start

    @property
    def result(self) -> Node:
        return self.norm_after.end if self.norm_after else self.second_sum or self.sum or self.block.end

    @property
    def is_attention(self) -> bool:
        return self.block.kind == "attention"


LayerSteps = list[Step]
StackSteps = list[LayerSteps]


class Wiring:
    """The blocks of one pass, and the stacks that they form.

    `taken` holds every step that is inside a block. `alone` says that the pass is one attention, with no feed-forward
    network and no embedding.
    """

    def __init__(self, run: Pass, root: object) -> None:
        refuse_leftovers(run)
        self.run, self.root, self.graph = run, root, run.graph
        attentions = [Step(attention_block(site), _memory(site)) for site in run.sites]
        self.taken = {node for step in attentions for node in step.block.inside}
        self.norms = [norm for norm in find_norms(self.graph, self.taken) if not self._is_on_hidden_units(norm)]
        self.taken |= {node for norm in self.norms for node in norm.inside}
        networks = [*find_feed_forwards(self.graph, self.taken), *find_mixtures(self.graph)]
        self.taken |= {node for network in networks for node in network.inside}

        steps = sorted([*attentions, *map(Step, networks)], key=lambda step: step.block.key.number)
        for step in steps:
            self._find_sum(step, steps)
        steps = self._attentions_first(self._without_adapters(steps))
        sides = [_sublayers(steps, source_side) for source_side in (True, False)]
        if run.sites:
            self.networks = [step.block for side in sides for step in side if not step.is_attention]
        else:
            self.networks = list(filter(self._reads_the_input, networks))
        self.alone = len(run.sites) == 1 and not self.networks and not run.tape.lookups
        self.stacks: list[StackSteps] = []
        if not self.alone or self._has_sum_or_norm(steps[0]):
            self.stacks = [stack for side in sides for stack in _stacks(list(map(self._in_use, _layers(side))))]
        for stack in self.stacks:
            for layer in stack:
                self._join_side_by_side(layer)
                self._assign_norms(layer, [step for layer in stack for step in layer])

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

    def _has_sum_or_norm(self, step: Step) -> bool:
        """A lone attention with neither after it is no sub-layer."""
        return step.sum is not None or any(norm.start.follows(self.run.sites[0].out) for norm in self.norms)

    def _in_use(self, layer: LayerSteps) -> LayerSteps:
        """Leave out the sub-layers whose result is dropped. If that is all of them, the stack is at fault."""
        return [step for step in layer if self.run.output.follows(step.block.end)] or layer

    def _find_sum(self, step: Step, steps: list[Step]) -> None:
        """The first sum that the block's output reaches without passing another block or linear map."""
        out = step.output
        onward = [node for node in self.graph.live if node.follows(out) and node not in self.taken]
        barriers = [other.block.end for other in steps if other is not step and other.block.end.follows(out)]
        barriers += filter(is_dense, onward)
        sums = (node for node in onward if node is not out and node.op in _RESIDUAL_SUMS and len(node.live_parents) > 1)
        total = next((node for node in sums if self.graph.axes(node) and not any(map(node.follows, barriers))), None)
        if total:
            step.sum = total
            step.skip = next((term for term in total.live_parents if not term.follows(out)), total.live_parents[0])
            step.norm_on_branch = next((n for n in self.norms if n.start.follows(out) and total.follows(n.end)), None)
            step.second_sum = self._second_sum(total, step.skip)

    def _without_adapters(self, steps: list[Step]) -> list[Step]:
        """Make each adapter a part of the sub-layer whose output it changes."""
        networks = [step for step in steps if not step.is_attention]
        for step in steps:
            if step.sum or not (adapter := next((n for n in networks if self._adapts(n, step)), None)):
                continue
            step.adapter = adapter
            self._find_sum(step, steps)
            # With no sum after it, or no other network, this is a feed-forward sub-layer after a missing residual.
            goes_around = step.skip and step.block.start.follows(self.graph.origin(step.skip) or step.skip)
            if not goes_around or len(networks) == 1:
                step.adapter = step.sum = step.skip = step.second_sum = step.norm_on_branch = None
        return [step for step in steps if all(step is not other.adapter for other in steps)]

    def _adapts(self, network: Step, step: Step) -> bool:
        """Whether a network reads a block's output, and adds its own to that."""
        out = step.block.end
        return network.skip is not None and network.block.start.follows(out) and self.graph.equal(network.skip, out)

    def _attentions_first(self, steps: list[Step]) -> list[Step]:
        """A layer begins with its attention, even if a network beside it happens to run first."""
        ordered = list(steps)
        for at, (first, second) in enumerate(pairwise(steps)):
            is_pair = second.is_attention and not first.is_attention and self._read_one_input(first, second)
            if is_pair and self._shared_sum([first, second]):
                ordered[at : at + 2] = second, first
        return ordered

    def _join_side_by_side(self, layer: LayerSteps) -> None:
        """Give one sum to sub-layers that read the same input, in whatever order the code adds up its terms.

        They are a whole layer, or networks alone. Any other pair is more likely to have been given a stale tensor.
        """
        for group in (layer, [step for step in layer if not step.is_attention]):
            if len(group) < 2 or not all(self._read_one_input(*pair) for pair in pairwise(group)):
                continue
            if total := self._shared_sum(group):
                skip = self._skip_into(total, group, self._input_before_norm(group[0]))
                for step in group:
                    step.beside = [other for other in group if other is not step]
                    step.sum, step.skip, step.second_sum = total, skip, None
                return

    def _skip_into(self, total: Node, group: list[Step], x: Node) -> Node | None:
        """The term of their sum that is none of these sub-layers' outputs."""
        terms = upstream([total], lambda node: not is_linear_step(node) or self.graph.equal(node, x))
        return next((term for term in terms if not any(term.follows(step.block.key) for step in group)), None)

    def _read_one_input(self, first: Step, second: Step) -> bool:
        is_chained = second.block.start.follows(first.block.end)
        return not is_chained and self.graph.equal(self._input_before_norm(first), self._input_before_norm(second))

    def _input_before_norm(self, step: Step) -> Node:
        start = step.block.start
        norm = next((n for n in reversed(self.norms) if start.follows(n.end) and self.graph.equal(n.end, start)), None)
        return norm.start if norm else start

    def _shared_sum(self, group: list[Step]) -> Node | None:
        """The last of the sums that bring these sub-layers' outputs together, with no further use of the result."""
        reached = {step.norm_on_branch.end if step.norm_on_branch else step.output for step in group}
        for node in self.graph.live:
            if node not in self.taken and is_linear_step(node) and not reached.isdisjoint(node.live_parents):
                reached.add(node)
                if all(node.follows(step.output) for step in group):
                    return self._last_sum_from(node)
        return None

    def _last_sum_from(self, total: Node) -> Node:
        node = total
        while len(node.children) == 1 and (node := node.children[0]) not in self.taken and is_linear_step(node):
            total = node if node.op == "add" else total
        return total

    def _second_sum(self, total: Node, skip: Node) -> Node | None:
        normed = next((norm.end for norm in self.norms if norm.start is total), total)
        match end_of_run(normed, MOVES).children:
            case [node] if node.op == "add" and any(self.graph.equal(term, skip) for term in node.live_parents):
                return node
        return None

    def _assign_norms(self, layer: LayerSteps, stack: list[Step]) -> None:
        """Give each sub-layer its norm. One that stands between two sub-layers could belong to either."""
        equal, scope = self.graph.equal, scope_of(layer)
        free = [norm for norm in self.norms if len(layer) == 1 or scope in norm.call.chain()]
        free = [n for n in free if all(n is not step.norm_after for step in stack) and not self.is_unused(n)]
        ends_in_norm = _next_norm(layer[-1], stack, free) is not None
        for step, following in zip(layer, [*layer[1:], None], strict=True):
            start = step.block.start
            step.norm_before = next((n for n in reversed(free) if start.follows(n.end) and equal(n.end, start)), None)
            after = _next_norm(step, stack, free)
            if after and self._closes(after, step, following, ends_in_norm):
                step.norm_before, step.norm_after = None, after
                free = [norm for norm in free if not (norm.start is after.start and equal(norm.end, after.end))]
                for other in step.beside:
                    other.norm_before, other.norm_after = None, after

    def _closes(self, norm: Block, step: Step, following: Step | None, layer_ends_in_norm: bool) -> bool:
        """Whether the norm after a sub-layer is its own, and not the pre-norm of the following one."""
        equal = self.graph.equal
        if step.norm_before and step.skip and not equal(step.skip, step.block.start):
            return False  # its skip goes around a norm, so it has a pre-norm already
        if layer_ends_in_norm or not following or not equal(norm.end, following.block.start):
            return True
        if step.norm_before:
            return False
        # The following skip decides, if there is one: it goes around a pre-norm, and starts after a post-norm.
        skip = following.skip
        return skip is None or skip.follows(following.block.end) or equal(skip, norm.end)


def scope_of(layer: LayerSteps) -> Call:
    """The innermost call that holds a whole layer."""
    return common(*(step.block.call for step in layer), *(step.sum.call for step in layer if step.sum))


def _next_norm(step: Step, stack: list[Step], norms: list[Block]) -> Block | None:
    """The first norm that follows this sub-layer and no later one."""
    later = [other.block.end for other in stack[stack.index(step) + 1 :]]
    return next((n for n in norms if n.start.follows(step.result) and not any(map(n.start.follows, later))), None)


def _memory(site: Site) -> Node | None:
    sources = [feed.source for feed in site.feeds]
    return None if all(map(on_source_side, sources)) else next(filter(on_source_side, sources), None)


def _sublayers(steps: list[Step], source_side: bool) -> list[Step]:
    """One side's steps, without the networks that are heads or lie before the stack."""
    side = [step for step in steps if on_source_side(step.block.start) is source_side]
    return [
        step
        for previous, step in zip([None, *side], side, strict=False)
        if step.is_attention or (previous and (previous.is_attention or step.sum))
    ]


def _layers(steps: list[Step]) -> list[LayerSteps]:
    """A new layer begins with the attention after a feed-forward network, or where the same lines run again."""
    layers: list[LayerSteps] = []
    for step in steps:
        layer = layers[-1] if layers else []
        if not layer or (step.is_attention and not layer[-1].is_attention) or any(_repeats(step, s) for s in layer):
            layers.append([])
        layers[-1].append(step)
    return layers


def _repeats(step: Step, earlier: Step) -> bool:
    """Whether the same lines of the user's run both, in the same role."""
    lines, earlier_lines = (
        [key.place, *(call.site for call in key.call.chain())] for key in (step.block.key, earlier.block.key)
    )
    if not step.is_attention and [line.span for line in lines] != [line.span for line in earlier_lines]:
        return False  # two networks that are called on one line
    return bool(lines[0].file) and lines == earlier_lines and (step.memory is None) == (earlier.memory is None)


def _stacks(layers: list[LayerSteps]) -> list[StackSteps]:
    """Layers are of one stack if one module calls them, or has them all written out in its own method."""
    owners = [scope_of(layer).owner() for layer in layers]
    stacks: dict[Call, StackSteps] = {}
    for layer, owner in zip(layers, owners, strict=True):
        stack = owner.caller.owner() if owner.caller and owners.count(owner) == 1 else owner
        stacks.setdefault(stack, []).append(layer)
    return list(stacks.values())
