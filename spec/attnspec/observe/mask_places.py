"""The lines that make, apply or lose one attention's mask."""

import ast
from functools import cached_property
from itertools import permutations

import torch

from attnspec.observe.given_masks import padding_inputs
from attnspec.observe.scores import Scores
from attnspec.observe.specimen import Pass
from attnspec.parts.masks import MaskKind, MaskLostAt, MaskPlaces
from attnspec.subject import Place
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import on_source_side
from attnspec.trace.origins import origin, triangle_behind
from attnspec.trace.source import is_optional
from attnspec.trace.syntax import written_at
from attnspec.trace.tape import Node, tensors_in
from attnspec.trace.vocabulary import MOVES


class MaskTrail:
    """Follows one attention's mask back to where it is made.

    `steps` apply it to the scores or the weights, `making` are the steps that make it, and `blamed` is the one to cite.
    """

    def __init__(self, run: Pass, scores: Scores, steps: list[Node], blamed: Node) -> None:
        self.run, self.site, self.scores, self.blamed = run, scores.site, scores, blamed
        masks = [constant for step in steps for constant in step.constants]
        constants = (node for node in run.tape.nodes if not node.roots and not node.learned)
        self.making = [node for node in constants if any(mask.follows(node) for mask in masks)]

    def places(self) -> MaskPlaces:
        applied = self.blamed.place
        tests = (node for node in reversed(self.making) if node.op in ("eq", "ne") and node.parents[0].ids)
        return MaskPlaces(
            applied=applied,
            padding_test=next(tests, self.blamed).place,
            spread=self._last_line_with("repeat", "cat")
            or self._last_line_with("view", "reshape", "getitem", "expand")
            or applied,
            made_for_it_alone=self._made_for_it_alone(),
            built=self._built,
            fill_set=self._fill_set,
            fill_goes_by_type=lambda: _tests_a_dtype(self._fill_set()),
            lost=self._lost,
            swapped=self._swapped,
        )

    @property
    def is_made_from_target(self) -> bool:
        return any(self.run.tape.inputs.get(name) in self.making for name in ("tokens", "mask", "causal", "keep"))

    @property
    def is_handed_over(self) -> bool:
        """Whether the mask is made of an argument of the attention's module."""
        arguments = {id(tensor) for tensor in tensors_in(list(self.site.call.owner().arguments.values()))}
        return any(id(node.tensor) in arguments for node in self.making)

    @property
    def pads_queries(self) -> bool:
        """Whether padding reaches the mask as a column of queries and never as a row of keys."""
        token_inputs = [node for node in self.run.tape.inputs.values() if node.ids]
        from_tokens = (node for node in self.making if any(map(node.follows, token_inputs)))
        vectors = [node.shape[-2:] for node in from_tokens if len(node.shape) > 2 and 1 in node.shape[-2:]]
        return bool(vectors) and vectors[-1][1] == 1 and vectors[-1][0] > 1

    @property
    def drops_triangle(self) -> bool:
        """Whether the code masks these scores with a triangle and drops the result, or makes one and never uses it."""
        for node in (node for node in self.run.tape.nodes if not self.run.output.follows(node)):
            if self._reads_scores(node):
                if any(self._is_mask(constant, "causal") for constant in node.constants):
                    return True
            elif node.op in ("tril", "triu") and self._is_mask(node, "causal"):
                is_returned = any(result.follows(node) for result in self.run.results)
                return not is_returned and not is_optional(node.place)
        return False

    def _reads_scores(self, node: Node) -> bool:
        return bool(node.live_parents) and node.live_parents[0] in (*self.site.products, *self.site.path)

    def _last_line_with(self, *ops: str) -> Place | None:
        return next((node.place for node in reversed(self.making) if node.op in ops and node.place.file), None)

    def _built(self) -> Place:
        triangle = self._last_line_with("tril", "triu", "tril_indices", "triu_indices", "le", "lt", "ge")
        if place := triangle or self._made_a_column_at:
            return place
        stored = [node.place for node in self.making if node.op == "leaf" and node.value.numel() > 1]
        triangles = filter(None, map(triangle_behind, (*stored, self.blamed.place)))
        return next(triangles, self._last_line_with("eq", "ne") or self.blamed.place)

    def _fill_set(self) -> Place:
        """Where the value for hidden cells is chosen.

        If the mask is added to the scores, that value comes from one of the steps that make the mask.
        """
        fills = [node for node in self.making if node.real and node.op in ("masked_fill", "where", "mul", "setitem")]
        adds = self.blamed.op in ("add", "sub") and fills and fills[-1].place.file
        return origin(fills[-1] if adds else self.blamed)

    def _made_for_it_alone(self) -> Place | None:
        """The line, in a module around a cross-attention, that makes a mask of the target's ids for it alone."""
        target = self.run.tape.inputs.get("tokens")
        test = next((node for node in self.making if target and node.op in ("eq", "ne") and node.follows(target)), None)
        steps = (node for other in self.run.sites if not other.crosses for node in other.path)
        if not test or any(constant.follows(test) for node in steps for constant in node.constants):
            return None
        return test.call.line_in(common(test.call, self.site.call), test.place)

    @cached_property
    def _made_a_column_at(self) -> Place | None:
        """Where the only mask becomes a column. Added to the scores, it shifts whole rows, which a softmax undoes."""
        maskings, length = self.scores.maskings, self.site.L
        if [node.op for node in maskings] not in (["add"], ["sub"]) or length == 1:
            return None
        given = (node for node in self.making if any(map(node.follows, self.run.tape.inputs.values())))
        columns = [node for node in given if node.shape[-2:] == (length, 1)]
        if not any(constant in columns for constant in maskings[0].constants):
            return None
        return next((node.place for node in columns if node.place.file), None)

    def _swapped(self) -> Place | None:
        made_of = {id(node.tensor) for node in self.making}
        calls = (call for call in self.site.call.chain() if call.made_at.file)
        return next((call.made_at for call in calls if not made_of.isdisjoint(map(id, _swapped_values(call)))), None)

    def _is_mask(self, node: Node, kind: MaskKind) -> bool:
        if node.roots or node.learned or node.ids or not node.shape:
            return False
        if kind == "causal":
            is_square = node.shape[-2:] == (self.site.S, self.site.S)
            return is_square and bool((node.value[..., 0, -1] != node.value[..., -1, 0]).all())
        names = padding_inputs(on_source_side(self.site.feeds[1].source))
        return any(node.follows(given) for name, given in self.run.tape.inputs.items() if name in names)

    def _lost(self, kind: MaskKind) -> MaskLostAt:
        """Follow a mask that had no effect, to the line that lets go of it."""
        if place := self._dropped_result() or self._made_a_column_at:
            return MaskLostAt(place, inside=True)
        masks = [node for node in self.run.tape.nodes[: self.site.out.number] if self._is_mask(node, kind)]
        if place := self._lost_in_the_making(kind, masks):
            return MaskLostAt(place, inside=False)
        return self._lost_in_a_call(masks) or MaskLostAt(self._never_passed(kind), inside=False)

    def _dropped_result(self) -> Place | None:
        """Where the scores are masked, or those to hide are picked out, and the result goes nowhere."""
        for node in filter(self._reads_scores, self.run.graph.live):
            is_used = any(weights.follows(node) for weights in self.site.weights.nodes)
            is_pick = node.op == "getitem" and any(parent.value.dtype == torch.bool for parent in node.parents)
            if (node.op in ("masked_fill", "where", "add") and not is_used) or (is_pick and not node.children):
                return node.place
        return None

    def _lost_in_the_making(self, kind: MaskKind, masks: list[Node]) -> Place | None:
        """The line that makes the mask wrongly, for an attention that does apply the mask that it is given."""
        joins = [node for node in self.making if len(node.parents) > 1 and any(m in node.parents for m in masks)]
        if kind == "causal" and joins:
            return joins[-1].place
        owner = self.site.call.owner()
        outside = [n for n in self.making if n.place.file and owner not in n.call.chain() and n.op not in MOVES]
        is_made_wrongly = not masks if kind == "causal" else any(mask in self.making for mask in masks)
        return outside[-1].place if outside and is_made_wrongly else None

    def _lost_in_a_call(self, masks: list[Node]) -> MaskLostAt | None:
        """From the softmax outwards: the first call that has the mask, and its line that does not pass the mask on."""
        softmax, owner = self.scores.first_step, self.site.call.owner()
        tensors, line = {id(mask.tensor) for mask in masks}, softmax.place
        for call in softmax.call.chain():
            if any(id(tensor) in tensors for tensor in tensors_in(list(call.arguments.values()))):
                return MaskLostAt(line, inside=call is owner or call not in owner.chain())
            if any(common(mask.call, softmax.call) is call for mask in masks if mask.op != "input"):
                unused = [m for m in masks if m.place.file and not self.run.output.follows(m) and m.call is not call]
                return MaskLostAt(unused[-1].place if unused and self.making else line, inside=False)
            line = call.made_at if call.made_at.file else line
        return None

    def _never_passed(self, kind: MaskKind) -> Place:
        owner = self.site.call.owner()
        takes_a_mask = owner.made_at.file and any("mask" in name for name in owner.arguments)
        return owner.made_at if takes_a_mask and (not self.making or kind == "causal") else self.scores.first_step.place


def _tests_a_dtype(place: Place) -> bool:
    """Whether the function around this place chooses a branch by a dtype. In float32 the other branch never runs."""
    function = (written := written_at(place)) and written.function
    tests = (node.test for node in ast.walk(function or ast.Pass()) if isinstance(node, ast.If | ast.IfExp))
    return any(getattr(node, "attr", "") in ("float16", "half", "float32") for test in tests for node in ast.walk(test))


def _swapped_values(call: Call) -> list[object]:
    """The values of a call's parameters `a` and `b`, if its caller passes its own `b` for `a` and `a` for `b`."""
    ours = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    theirs = call.caller.frame.f_locals if call.caller else {}
    pairs = ((a, b) for a, b in permutations(ours, 2) if ours[a] is not ours[b])
    return [ours[a] for a, b in pairs if theirs.get(b) is ours[a] and theirs.get(a) is ours[b]]
