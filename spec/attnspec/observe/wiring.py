"""How the sub-layers are joined into layers and stacks. A layer is read against its own children's values."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, takewhile
from typing import Literal

from attnspec.observe.blocks import Block, attention_block, find_feed_forwards, find_mixtures, find_norms, run_of
from attnspec.observe.sites import Feed
from attnspec.observe.specimen import Pass, made_twice
from attnspec.paper.oracle import Array
from attnspec.parts.layers import Joint, Layer, Stack, Sublayer
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, common, is_users
from attnspec.trace.graph import Graph, is_dense, on_source_side, same
from attnspec.trace.tape import MOVES, Node, tensors_in


@dataclass(eq=False)
class Step:
    """A sub-layer, with the norms and the sum that belong to it."""

    block: Block
    memory: Node | None = None
    before: Block | None = None
    on_branch: Block | None = None
    after: Block | None = None
    join: Node | None = None
    skip: Node | None = None
    again: Node | None = None  # a further sum that adds the skip once more

    @property
    def result(self) -> Node:
        return self.after.end if self.after else self.again or self.join or self.block.end

    @property
    def entry(self) -> Node:
        return self.before.start if self.before else self.block.start


class Wiring:
    def __init__(self, run: Pass, root: object) -> None:
        self.run, self.root = run, root
        self.graph: Graph = run.graph
        self.equal = run.graph.equal
        steps = [Step(attention_block(site), _memory(site.feeds)) for site in run.sites]
        taken = {node for step in steps for node in step.block.inside}
        widths = {site.d_model for site in run.sites}  # a norm of another width is inside a feed-forward
        self.norms = [n for n in find_norms(self.graph, taken) if not widths or self.value(n.start).shape[2] in widths]
        taken |= {node for norm in self.norms for node in norm.inside}
        networks = [*find_feed_forwards(self.graph, taken), *find_mixtures(self.graph)]
        self.taken = taken | {node for network in networks for node in network.inside}

        steps = sorted(steps + [Step(network) for network in networks], key=lambda step: step.block.key.number)
        for step in steps:
            self._find_sum(step, [other.block for other in steps if other is not step])
        # A network is a sub-layer if it follows an attention. Others are heads, or lie before the stack.
        sides = [[s for s in steps if on_source_side(s.block.start) is side] for side in (True, False)]
        sides = [[s for last, s in zip([None, *side], side, strict=False) if _belongs(last, s)] for side in sides]
        self.networks = [s.block for side in sides for s in side if s.block.kind != "attention"]
        if not run.sites:
            self.networks = [n for n in networks if n.start.op == "input" or any(n.start is m.end for m in self.norms)]
        self.stacks = [stack for side in sides for stack in _stacks(list(map(self._in_use, _layers(side))))]
        self.alone = len(run.sites) == 1 and not self.networks and not run.tape.lookups
        if self.alone and not steps[0].join and not any(norm.start.follows(run.sites[0].out) for norm in self.norms):
            self.stacks = []  # with neither a sum nor a norm after it, it is no sub-layer
        for stack in self.stacks:
            for layer in stack:
                self._assign_norms(layer, [step for layer in stack for step in layer])

    def _in_use(self, layer: list[Step]) -> list[Step]:
        """A sub-layer whose result is dropped is as good as not called. A whole layer's is its stack's mistake."""
        used = [step for step in layer if self.run.output.follows(step.block.end)]
        return used or layer

    def value(self, node: Node) -> Array:
        return self.graph.sequence(node)

    def _find_sum(self, step: Step, others: list[Block]) -> None:
        out = step.block.end
        later = [block.end for block in others if block.end.follows(out)]
        later += [node for node in self.graph.live if is_dense(node) and node not in self.taken and node.follows(out)]
        for node in self.graph.live[self.graph.live.index(out) + 1 :]:
            joins = (
                len(node.live_parents) > 1 and node not in self.taken and node.op in ("add", "sub", "lerp", "addcmul")
            )
            if joins and node.follows(out) and not any(map(node.follows, later)) and self.graph.axes(node):
                step.join = node
                step.skip = next((p for p in node.live_parents if not p.follows(out)), node.live_parents[0])
                step.on_branch = next((n for n in self.norms if n.start.follows(out) and node.follows(n.end)), None)
                step.again = self._adds_again(node, step.skip)
                return

    def _adds_again(self, total: Node, skip: Node) -> Node | None:
        normed = next((norm.end for norm in self.norms if norm.start is total), total)
        match run_of(normed, MOVES).children:
            case [node] if node.op == "add" and any(self.equal(parent, skip) for parent in node.live_parents):
                return node
        return None

    def _assign_norms(self, layer: list[Step], stack: list[Step]) -> None:
        scope = _scope(layer)
        free = [norm for norm in self.norms if scope in norm.call.chain() or len(layer) == 1]
        free = [norm for norm in free if all(norm is not step.after for step in stack) and not self._is_dropped(norm)]

        def follower(step: Step) -> Block | None:
            end = step.again or step.join or step.block.end
            later = [s.block.end for s in stack[stack.index(step) + 1 :]]
            fitting = (n for n in free if n.start.follows(end) and not any(map(n.start.follows, later)))
            return next(fitting, None)

        closes_with_norm = follower(layer[-1]) is not None
        for step, following in zip(layer, [*layer[1:], None], strict=True):
            start = step.block.start
            step.before = next((n for n in reversed(free) if start.follows(n.end) and self.equal(n.end, start)), None)
            bypassed = step.before and step.skip and not self.equal(step.skip, start)
            after = follower(step)
            leads_on = after and following and self.equal(after.end, following.block.start)
            if after and not bypassed and (not leads_on or closes_with_norm or self._is_skip(after, following, step)):
                step.after, step.before = after, None
                free = [norm for norm in free if not (norm.start is after.start and self.equal(norm.end, after.end))]

    def _is_dropped(self, norm: Block) -> bool:
        """Whether the code goes on from the norm's input, and nothing reads its result."""
        readers = (*self.run.results, *(site.out for site in self.run.sites), *(block.end for block in self.networks))
        return self.run.output.follows(norm.start) and not any(reader.follows(norm.end) for reader in readers)

    def _is_skip(self, norm: Block, following: Step | None, step: Step) -> bool:
        skip = following.skip if following else None
        if following and skip and skip.follows(following.block.end):
            skip = None  # a sum of the output with itself says nothing of where the stream runs
        return step.before is None and (skip is None or self.equal(skip, norm.end))

    def _norm_between(self, start: Node, end: Node) -> Block | None:
        return next((n for n in self.norms if self.equal(n.start, start) and end.follows(n.end)), None)

    def joint(self, result: Node, entry: Node) -> Joint:
        """How one step's result becomes the next one's input."""
        if self.equal(result, entry):
            return "direct"
        if (norm := self._norm_between(result, entry)) and self.equal(norm.end, entry):
            return "norm"
        way = self.graph.between([result], [entry])
        self._refuse_stray_maps(way)
        if any(len(node.live_parents) > 1 for node in way):
            return "weighted" if any(c.learned for node in way if node.op == "mul" for c in node.constants) else "added"
        feeds_decoder = (
            on_source_side(result) and not on_source_side(self.run.output) and self.run.output.follows(result)
        )
        return "changed" if way else "aside" if feeds_decoder else "broken"

    def _refuse_stray_maps(self, way: list[Node]) -> None:
        if unknown := [node for node in way if is_dense(node) and node not in self.taken]:
            raise Unreadable(f"the linear map at {unknown[0].place.cited} is part of no attention or feed-forward")

    def observe(self, stack: list[list[Step]]) -> Stack:
        layers = [self._layer(layer) for layer in stack]
        last, output = stack[-1][-1].result, self.run.output
        joints = [self.joint(a[-1].result, b[0].entry) for a, b in pairwise(stack)]
        joints.append("direct" if output.follows(last) or self._feeds_nothing(last) else "broken")
        places = [
            _changed_at(self.graph, a[-1].result, b[0].entry) or layer.place
            for (a, b), layer in zip(pairwise(stack), layers[1:], strict=True)
        ]
        final = self._norm_between(last, output)
        encoders = [other[-1][-1].result for other in self.stacks if on_source_side(other[0][0].block.start)]
        two = bool({"source", "memory"} & set(self.run.tensors))
        return Stack(
            place=layers[0].place,
            layers=layers,
            joints=list(zip(joints, [*places, layers[-1].place], strict=True)),
            final_norm=_called_at(final.call, common(final.call, stack[-1][-1].block.call), final.key.place)
            if final
            else None,
            needs_memory=two and not on_source_side(last) and not self.alone,
            memory=[
                (self._passed_at(step.memory, step.block.call, _scope(layer)), self._reads(step.memory, encoders))
                for layer in stack
                for step in layer
                if step.memory
            ],
        )

    def _passed_at(self, node: Node, call: Call, scope: Call) -> Place:
        """The outermost line that hands a value on toward a call."""
        passing = (
            c
            for c in call.chain()
            if c.site.file and any(t is node.tensor for t in tensors_in(list(c.arguments.values())))
        )
        return [_called_at(call, scope), *(c.site for c in passing)][-1]

    def _feeds_nothing(self, last: Node) -> bool:
        """An encoder that the decoder ignores is the cross-attention's fault."""
        return on_source_side(last) and len(self.stacks) > 1

    def _reads(self, memory: Node, encoders: list[Node]) -> bool:
        return on_source_side(memory) and (not encoders or any(map(memory.follows, encoders)))

    def _layer(self, layer: list[Step]) -> Layer:
        scope, x = _scope(layer), layer[0].entry
        sublayers, extra = [], [step.on_branch.key.place for step in layer if step.on_branch and step.before]
        for last, step in zip([None, *layer], layer, strict=False):
            if last and self.joint(x, step.entry) == "norm":
                extra.append(step.entry.place)
                x = step.entry
            sublayers.append(
                self._sublayer(step, x, common(last.block.call, step.block.call) if last else scope, scope)
            )
            x = step.result
        place = scope.owner().site if scope.owner().site.file else sublayers[0].place
        parallel = len(layer) == 2 and all(s.before and self.equal(s.entry, layer[0].entry) for s in layer)
        whole = self.value(layer[0].entry) + sum(sublayer.output for sublayer in sublayers if parallel)
        joins = (node for node in self.graph.live if node.op == "add" and node.follows(layer[-1].block.end))
        parallel = parallel and any(self.graph.axes(node) and same(self.value(node), whole) for node in joins)
        has_dropout = any(dropout.rate for dropout in self.run.tape.dropouts)
        return Layer(
            place,
            scope.owner().name,
            sum(_scope(other).owner() is scope.owner() for stack in self.stacks for other in stack) > 1,
            sublayers,
            parallel,
            extra,
            has_dropout,
        )

    def _sublayer(self, step: Step, x: Node, near: Call, scope: Call) -> Sublayer:
        """`near` holds it and the sub-layer before it; `scope` holds the whole layer."""
        block, graph = step.block, self.graph
        if not step.join:  # its sum may lie beyond a map that belongs to nothing
            sums = (node for node in x.children if node.op == "add" and node.follows(block.end))
            self._refuse_stray_maps(graph.between([block.end], sums))
        elif step.skip:  # or a gate may be computed from its input
            gates = (n for n in graph.between([block.end], [step.join]) if n.op == "mul" and n not in self.taken)
            self._refuse_stray_maps(graph.between([block.start], [p for n in gates for p in n.live_parents]))
        total = step.after.start if step.after and step.join else step.again or step.join
        branch = graph.between([block.end], [step.join]) if step.join else []
        beyond = [
            *(step.result.children if step.after else ()),
            *(graph.between([step.join], [total]) if step.join and total else ()),
        ]
        dropped: list[Literal["branch", "stream"]] = ["branch"] * any(node.rate for node in branch)
        dropped += ["stream"] * any(node.rate for node in beyond)
        kind: Literal["self-attention", "cross-attention", "feed-forward"] = (
            "feed-forward" if block.kind != "attention" else "cross-attention" if step.memory else "self-attention"
        )
        place = _called_at(block.call, scope, block.key.place)
        norms = [norm for norm in (step.before, step.after) if norm]
        owner = block.call.owner()
        bare = owner is scope.owner() and owner.site.file and not norms and self._is_whole_layer(step)
        idle = (n for end in (step.result, x) for n in self.norms if self.equal(n.start, end) and self._is_dropped(n))
        return Sublayer(
            kind=kind,
            place=_called_at(block.call, near, block.key.place),
            place_in_layer=replace(place, component=scope.owner().name),
            extra_terms=total is not step.join
            and any(len(n.live_parents) > 1 for n in graph.between([step.join or x], [total or x])),
            skip_twice=step.again is not None,
            entangled=step.entry.follows(x),
            sum_place=total.place
            if total
            else step.after.key.place
            if step.after
            else _wrapped_at(block.call, scope) or (owner.site if bare else place),
            x=self.value(x),
            normed_from=self.value(step.before.start) if step.before else None,
            input=self.value(block.start),
            output=self.value(block.end),
            normed_output=self.value(step.on_branch.end) if step.on_branch else None,
            sum=self.value(total) if total else None,
            skip=self.value(step.skip) if step.skip and graph.axes(step.skip) else None,
            routed=block.kind == "mixture",
            gated=any(
                c.learned
                for n in (*branch, *([step.skip] if step.skip else []))
                if n.op == "mul" and n not in self.taken
                for c in n.constants
            ),
            norm_after=step.after is not None,
            dropped_norm=next((_called_at(norm.call, scope, norm.key.place) for norm in idle), None),
            dropped=dropped,
            dropped_at=next((node.place for node in beyond if node.rate), replace(place, component=scope.owner().name)),
            weights=block.identity,
            made_at=partial(made_twice, block.call),
            norms=[(norm.identity, partial(self._reused_at, norm, scope)) for norm in norms],
        )

    def _is_whole_layer(self, step: Step) -> bool:
        """An attention with no layer around it: the sum is its caller's to make."""
        return any(layer == [step] for stack in self.stacks for layer in stack)

    def _reused_at(self, norm: Block, scope: Call) -> Place:
        """A line of the innermost module that uses this norm twice, be it a layer or a part of one."""
        earlier = [n for n in self.norms if n.key.number < norm.key.number and n.identity == norm.identity]
        inner = common(earlier[-1].call, norm.call) if earlier else scope
        return made_twice(norm.call, _called_at(norm.call, inner if scope in inner.chain() else scope, norm.key.place))


def _memory(feeds: list[Feed]) -> Node | None:
    sides = {on_source_side(feed.source): feed.source for feed in reversed(feeds)}
    return sides[True] if len(sides) == 2 else None


def _belongs(last: Step | None, step: Step) -> bool:
    if step.block.kind == "attention":
        return True
    return last is not None and (last.block.kind == "attention" or step.join is not None)


def _scope(layer: list[Step]) -> Call:
    return common(*(step.block.call for step in layer), *(step.join.call for step in layer if step.join))


def _called_at(call: Call, scope: Call, otherwise: Place | None = None) -> Place:
    """The innermost line of `scope`'s own module that leads to `call`."""
    module = scope.owner().module
    if call.owner().module is module:
        return otherwise or call.site
    return next((c.site for c in call.chain() if c.caller and c.caller.module is module), otherwise or call.site)


def _wrapped_at(call: Call, scope: Call) -> Place | None:
    """The line of a module that stands between a layer and its sub-layer, as a residual wrapper does."""
    ends = (call.owner().module, scope.owner().module, None)
    sites = (
        c.site
        for c in takewhile(lambda c: c is not scope, call.chain())
        if c.caller and c.caller.module not in ends and is_users(c.caller.code.co_filename)
    )
    return next(sites, None)


def _route(step: Step) -> tuple[Place, ...]:
    return (step.block.key.place, Place(str(step.memory is None)), *(call.site for call in step.block.key.call.chain()))


def _layers(steps: list[Step]) -> list[list[Step]]:
    """A layer ends with its feed-forward, or where the same lines run again."""
    layers: list[list[Step]] = []
    for step in steps:
        ended = not layers or (layers[-1][-1].block.kind != "attention" and step.block.kind == "attention")
        if ended or any(_route(step) == _route(other) and _route(step)[0].file for other in layers[-1]):
            layers.append([])
        layers[-1].append(step)
    return layers


def _stacks(layers: list[list[Step]]) -> list[list[list[Step]]]:
    """Layers are of one stack if one module calls them."""
    stacks: dict[object, list[list[Step]]] = {}
    for layer in layers:
        scope = _scope(layer).owner()
        flat = sum(_scope(other).owner() is scope for other in layers) > 1
        stacks.setdefault(scope if flat or not scope.caller else scope.caller.owner(), []).append(layer)
    return list(stacks.values())


def _changed_at(graph: Graph, start: Node, end: Node) -> Place | None:
    return next((node.place for node in graph.between([start], [end]) if node.op not in MOVES), None)
