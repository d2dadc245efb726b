"""Compare the norms' epsilons, which ordinary values are too large to show."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isclose

import torch
from torch import Tensor

from attnspec.comparison.alignment import Parting
from attnspec.comparison.difference import Difference
from attnspec.comparison.layouts import ranked
from attnspec.comparison.matching import Matching
from attnspec.comparison.steps import core
from attnspec.observe.constructor_lines import module_built_at
from attnspec.observe.norms import norm_input
from attnspec.subject import Place
from attnspec.trace.graph import Graph
from attnspec.trace.origins import origin
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import SCALINGS

_LEAST = 1e-10  # no value that a model meets shows a smaller epsilon


@dataclass
class Norm:
    tape: Tape
    start: Node
    key: Node  # the step that divides

    @cached_property
    def epsilon(self) -> float:
        """From how much smaller its result is when its input's mean square is t²: by √(t² / (t² + ε))."""
        x = torch.tensor([1.0, -1.0]).repeat(self.start.value.numel())[: self.start.value.numel()]
        x = x.view(self.start.shape).to(self.start.value.dtype)
        full = self._size(x * 1e3)
        for t in (1e-3, 1e-6):
            ratio = self._size(x * t) / full if full else 1.0
            if 0 < ratio < 0.995:
                return t * t * (1 / ratio**2 - 1)
        return 0.0

    def _size(self, x: Tensor) -> float:
        """Of the result, less its bias."""
        plus, minus = (self.tape.replay({self.start: each}, [self.key])[0] for each in (x, -x))
        return float((plus - minus).double().norm())

    @property
    def steps(self) -> list[Node]:
        return self.tape.between([self.start], [self.key])

    @property
    def place(self) -> Place:
        """Where the epsilon is given."""
        sums = (step for step in self.steps if step.op == "add" and len(step.live_parents) == 1)
        if step := next(sums, None):
            return origin(step)
        is_torchs_module = type(self.key.call.module).__module__.startswith("torch.")
        return module_built_at(self.key.call, self.key.place) if is_torchs_module else origin(self.key)


def _norms(graph: Graph) -> list[Norm]:
    keys = (node for node in graph.live if node.op in SCALINGS | {"layer_norm", "rms_norm"})
    return [Norm(graph.tape, start, node) for node in keys if (start := norm_input(graph, node))]


def epsilons(
    in_a: Graph, in_b: Graph, matching: Matching, partings: list[Parting]
) -> Iterator[tuple[Difference, list[Parting]]]:
    """For each two norms of one value that differ in nothing else, with the partings that this explains."""
    unpaired = _norms(in_a)
    for b in _norms(in_b):
        value = matching.value(b.start)
        alike = (a for a in unpaired if any(e <= matching.tolerance for e, _ in ranked(a.start.value, value)[:1]))
        if not (a := next(alike, None)):
            continue
        unpaired.remove(a)
        if isclose(a.epsilon, b.epsilon, rel_tol=0.1, abs_tol=_LEAST):
            continue
        inside = [p for p in partings if not {*p.steps_b, core(p.link.b)}.isdisjoint(b.steps)]
        most = abs(a.epsilon - b.epsilon) / float(value.var(-1, correction=0).min() + min(a.epsilon, b.epsilon))
        if all(parting.error <= 2 * most for parting in inside):
            says = f"The norm's epsilon is {_rounded(a.epsilon)} in A and {_rounded(b.epsilon)} in B."
            yield Difference("other-epsilon", says, a.place, b.place), inside


def _rounded(epsilon: float) -> str:
    return f"{float(f'{epsilon:.2g}'):g}"
