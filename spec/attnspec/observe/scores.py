"""What happens between QKᵀ and the weights, measured cell by cell by replaying it with chosen products."""

from functools import cached_property

import numpy as np
import torch

from attnspec.observe.sites import Site
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import is_shift
from attnspec.trace.tape import MOVES, Node

HIDDEN = -50.0  # a score this far below the others has a weight under 1e-21
_SOFTMAXES = ("softmax", "log_softmax", "exp")


class Scores:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.anchors = [node for node in site.path if node.op in _SOFTMAXES]
        quotients = [node for node in site.path if self._is_quotient(node)]
        steps = self.anchors + quotients
        firsts = [n for n in self.anchors if not any(n.follows(m) and n is not m for m in self.anchors)]
        lasts = [n for n in steps if not any(m.follows(n) and n is not m for m in steps)]
        self.logits = site.cells([_before_shift(node.live_parents[0]) for node in firsts]) if firsts else site.weights
        self.softmax = site.cells(lasts) if lasts else site.weights
        self.before = site.graph.between(site.products, self.logits.nodes)

        (self.bias,) = site.read(self._products(0), self.logits)
        ones, self.level = site.read(self._products(1), self.logits, site.weights)
        if not self.anchors and np.allclose(self.level.sum(-1), 1) and (self.level >= 0).all():
            raise Unreadable(f"the weights at {site.mixes[0].place.cited} come from no softmax that it knows")
        with np.errstate(invalid="ignore"):
            self.factor = np.nan_to_num(ones - self.bias, nan=0, posinf=0, neginf=0)

    def _is_quotient(self, node: Node) -> bool:
        """Whether it divides the exponentials by something that is made of them."""
        operands = [parent for parent in node.live_parents if any(map(parent.follows, self.anchors))]
        return len(operands) == {"div": 2, "mul": 2, "normalize": 1}.get(node.op)

    def _products(self, value: float) -> dict[Node, torch.Tensor]:
        """Operands that make every q·k equal `value`."""
        queries, keys, _ = self.site.rows
        given = {node: torch.ones_like(node.value) for node in queries.nodes}
        return given | {node: torch.full_like(node.value, value / keys.index.shape[-1]) for node in keys.nodes}

    @cached_property
    def maskings(self) -> list[Node]:
        """The steps that bring a constant of more than one number to the scores or the weights."""
        steps = [*self.site.products, *self.site.path]
        return [n for n in steps if (n.op not in MOVES or n.op in ("setitem", "overwrite")) and _has_pattern(n)]

    @cached_property
    def two_valued(self) -> bool:
        """Whether the bias has the look of a mask, and not of a position bias."""
        bias = self.bias[self.bias > HIDDEN]
        learned = any(c.learned for node in self.maskings for c in node.constants)
        return len(np.unique(bias)) <= 2 and not learned

    @cached_property
    def marked(self) -> Array:
        """The cells that the code singles out before the softmax, whether or not that hides them."""
        bias = self.bias
        replaced = (self.factor == 0) & (self.factor.any() or not any(map(_levels, self.before)))
        marked: Array = (bias <= HIDDEN) | (bias >= -HIDDEN) | replaced
        if self.two_valued and not marked.any():
            marked = bias != bias[0, 0, -1, 0]  # the last query may always see the first key
        return marked & ~np.isnan(bias) if self.anchors else bias <= HIDDEN

    @cached_property
    def cleared(self) -> Array:
        """The cells whose weight is taken away after the softmax."""
        positive = any(node.op != "log_softmax" for node in self.anchors)
        upset = (self.bias >= -HIDDEN).any(-1, keepdims=True)
        cleared: Array = (self.level <= (1e-7 if self.two_valued else 0)) & ~self.marked & ~upset & positive
        return cleared

    @cached_property
    def sees(self) -> Array:
        sees: Array = ~(self.marked | self.cleared)
        return sees

    @cached_property
    def hides_properly(self) -> bool:
        return bool((self.bias[self.marked] <= HIDDEN).all())


def _levels(node: Node) -> bool:
    """Whether it may give 0 for equal products, with no mask at work."""
    return is_shift(node) or "floor" in node.op


def _before_shift(node: Node) -> Node:
    """The scores, before their maximum is subtracted."""
    return node.live_parents[0] if is_shift(node) else node


def _has_pattern(node: Node) -> bool:
    return node.op in ("setitem", "overwrite", "tril", "triu") or any(c.value.numel() > 1 for c in node.constants)
