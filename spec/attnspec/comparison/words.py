"""Say what A and B do where they part. Each sentence rests on a measurement, and the first that fits is used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from attnspec.comparison.alignment import Parting
from attnspec.comparison.building import Pair
from attnspec.comparison.difference import Difference
from attnspec.comparison.layouts import plain
from attnspec.comparison.loaded import misloaded
from attnspec.comparison.matching import Matching
from attnspec.comparison.places import Constants, first_step, places, tables_of
from attnspec.comparison.steps import behind, core, is_move, leaves, weights_of
from attnspec.result import Picture
from attnspec.trace.graph import is_dense, is_product
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import NORMS

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "ReLU": F.relu,
    "the exact GELU": F.gelu,
    "GELU's tanh approximation": partial(F.gelu, approximate="tanh"),
    "GELU's sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "the squared ReLU": lambda x: F.relu(x) ** 2,
    "leaky ReLU": F.leaky_relu,
    "ELU": F.elu,
    "Mish": F.mish,
    "tanh": torch.tanh,
    "the sigmoid": torch.sigmoid,
}
Said = tuple[str, str]  # a kind of difference, and the sentence


@dataclass
class Account:
    parting: Parting
    matching: Matching
    a: Constants
    b: Constants
    pair: Pair

    def difference(self) -> Difference:
        in_a, in_b = places(self.parting, self.matching, self.a, self.b)
        if found := misloaded(self.parting, self.matching, self.pair):
            return found
        if said := self._activation() or self._factor():
            return Difference(*said, in_a, in_b)
        if says := self._lone_weight():
            return Difference("weight-unpaired", says, in_a, in_b)
        if picture := self._mask():
            return Difference("other-mask", _about_masks(picture), in_a, in_b, picture)
        kind, says = self._steps()
        return Difference(kind, f"{says} {self._numbers()}", in_a, in_b)

    def _stages(self) -> Iterator[tuple[Node, Tensor, Tensor]]:
        """At the parting and after it: A's step, A's value and B's."""
        parting = self.parting
        for link, observed in [(parting.link, parting.observed), *parting.trail]:
            yield core(link.a), link.expected, observed

    def _activation(self) -> Said | None:
        parting = self.parting
        for _, expected, observed in self._stages():
            for x in (x for x in (parting.observed, *parting.inputs) if x.shape == expected.shape):
                if (in_a := _activation_of(x, expected)) and (in_b := _activation_of(x, observed)) and in_a != in_b:
                    return "other-activation", f"The activation is {in_a} in A and {in_b} in B."
        return None

    def _factor(self) -> Said | None:
        observed, expected = plain(self.parting.observed), plain(self.parting.link.expected)
        counts = observed != expected
        factor = float((observed * expected)[counts].sum() / expected[counts].square().sum())
        if counts.float().mean() < 0.2 or not self.matching.agree(observed[counts], factor * expected[counts]):
            return None
        softmaxes = [node for node in self.matching.a.nodes if node.op == "softmax"]
        scores = behind(softmaxes, lambda node: not is_dense(node))
        what = "scores are" if self.parting.link.a in scores and self.parting.link.a not in softmaxes else "value is"
        return "other-factor", f"From the same input, B's {what} {factor:.4g} times A's."

    def _lone_weight(self) -> str | None:
        """Unless the other side has several steps there, so that the weight is only part of the difference."""
        steps_a, steps_b = self.parting.steps_a, self.parting.steps_b
        for step, own, other, its_steps in ((self._step_b, self.b, "A", steps_a), (self._step_a, self.a, "B", steps_b)):
            if is_dense(step) and len([each for each in its_steps if not is_move(each)]) > 2:
                continue
            for leaf in (leaf for weight in weights_of(step) for leaf in leaves(weight)):
                if id(leaf.tensor) in self.pair.unpaired:
                    name = own.side.name_of(leaf.tensor)
                    return f"{own.side.letter} has the weight `{name}` here, and {other} has none for that job."
        return None

    def _mask(self) -> Picture | None:
        """The first grid of weights that are 0 in other cells."""
        readers = self.parting.readers
        stages = [(e, o) for step, e, o in self._stages() if step.op == "softmax" and _has_keys_last(e)]
        if not stages or not readers or self.parting.kind == "rearranged":
            return None
        if self.parting.observed.numel() != stages[0][0].numel():  # it lies before the scores, so before any mask
            return None
        in_a, in_b = ((weights > 0).reshape(-1, *weights.shape[-2:]) for weights in stages[0])
        grids = ((one, other) for one, other in zip(in_a, in_b, strict=True) if not one.equal(other))
        if not (tables_of(self._step_a) or tables_of(self._step_b)) or not (found := next(grids, None)):
            return None
        return Picture("The keys that each query sees", "mask", *(grid.float().tolist() for grid in found))

    @property
    def _step_a(self) -> Node:
        return first_step(self.parting.steps_a, core(self.parting.link.a))

    @property
    def _step_b(self) -> Node:
        return first_step(self.parting.steps_b, core(self.parting.link.b))

    def _steps(self) -> Said:
        parting, a, b = self.parting, self._step_a, self._step_b
        reader = f"before {self._named(parting.readers[1], self.b)}" if parting.readers else "in the output"
        if parting.kind == "rearranged":
            return "other-order", f"B has A's numbers in other places {reader}."
        if parting.is_repeated:
            return "step-added", f"B applies {self._named(b, self.b)} twice, and A once."
        if parting.kind == "taken" and parting.steps_a:
            return "step-missing", f"A applies {self._listed(parting.steps_a, self.a)} {reader}, and B does not."
        if parting.kind == "taken":
            theirs, ours = self._named(core(parting.link.a), self.a), self._named(core(parting.link.b), self.b)
            return "other-input", f"A takes {theirs} {reader}, and B takes {ours}."
        if not parting.steps_a:
            return "step-added", f"B applies {self._listed(parting.steps_b, self.b)} {reader}, and A does not."
        if a.op == b.op and self.a.tables_of(a) and self.b.tables_of(b):
            return "other-constant", f"The table or mask that goes into `{b.op}` at {b.place.cited} is not A's."
        theirs, ours = self._listed(parting.steps_a, self.a), self._listed(parting.steps_b, self.b)
        if theirs == ours:
            return "other-step", f"Both apply {ours.rstrip(',')}, but in different ways."
        return "other-step", f"A applies {theirs.rstrip(',')}, and B applies {ours.rstrip(',')}."

    def _listed(self, steps: list[Node], constants: Constants) -> str:
        names = list(dict.fromkeys(self._named(step, constants) for step in steps if not is_move(step)))
        if len(names) > 3:
            return f"several steps, from {names[0]} to {names[-1]},"
        return " and ".join(names) or "a rearrangement"

    @staticmethod
    def _named(step: Node, constants: Constants) -> str:
        if step.op == "input":
            return f"the input `{min(step.roots, default='')}`"
        names = (constants.side.name_of(leaf.tensor) for weight in weights_of(step) for leaf in leaves(weight))
        name = next(filter(None, names), None)
        what = "the product" if is_product(step) or is_dense(step) else f"`{step.op}`"
        what = "the norm" if step.op in NORMS else what
        return f"{what} with `{name}`" if name else what

    def _numbers(self) -> str:
        observed, expected = self.parting.observed.flatten(), self.parting.link.expected.flatten()
        worst = (plain(observed) - plain(expected)).abs().argmax()
        in_a, in_b = expected[worst].item(), observed[worst].item()
        return f"From the same input, one number is {in_a:.5g} in A and {in_b:.5g} in B."


def _activation_of(x: Tensor, y: Tensor) -> str | None:
    if not x.is_floating_point() or x.dtype != y.dtype:
        return None
    return next((name for name, f in _ACTIVATIONS.items() if torch.allclose(f(x), y, rtol=1e-5, atol=2e-6)), None)


def _has_keys_last(weights: Tensor) -> bool:
    return weights.dim() > 1 and bool((weights.sum(-1) - 1).abs().nanmedian() < 1e-3)


def _about_masks(picture: Picture) -> str:
    in_a, in_b = np.array(picture.expected), np.array(picture.observed)
    query, key = np.argwhere(in_a != in_b)[0]
    sees, does_not = "AB" if in_a[query, key] else "BA"
    return f"In {sees} the query at position {query} sees the key at position {key}, and in {does_not} it does not."
