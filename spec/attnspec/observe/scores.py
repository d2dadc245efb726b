"""What happens between QKᵀ and the weights, measured cell by cell by replaying it with chosen products."""

from functools import cached_property

import numpy as np
import torch

from attnspec.observe.sites import Site
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import is_shift
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, PRODUCTS, SOFTMAXES

HIDDEN = -50.0  # a score this far below the others has a weight under 1e-21


class Scores:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.softmaxes = [node for node in site.path if node.op in SOFTMAXES and node not in site.left_out]
        self.first_step = (self.softmaxes or site.mixes)[0]  # the step that takes the finished scores
        firsts, lasts = self._ends_of_the_softmax()
        self.logits = site.cells([_before_shift(node.live_parents[0]) for node in firsts]) if firsts else site.weights
        self.softmax = site.cells(lasts) if lasts else site.weights
        self.before = site.graph.between(site.products, self.logits.nodes)  # the steps before the softmax
        self.without_key_terms = self._zeros_for_key_terms()

        # With every q·k at 0 the logits are the bias, and with every q·k at 1 they are the bias and the factor.
        (self.bias,) = site.read(self._operands_for_products_of(0), self.logits)
        at_one, self.weights_at_equal_scores = site.read(self._operands_for_products_of(1), self.logits, site.weights)
        with np.errstate(invalid="ignore"):
            self.factor = np.nan_to_num(at_one - self.bias, nan=0, posinf=0, neginf=0)
        weights = self.weights_at_equal_scores
        if not self.softmaxes and close(weights.sum(-1), 1) and (weights >= 0).all():
            raise Unreadable(f"the weights at {site.mixes[0].place.cited} come from no softmax that it knows")

    def _ends_of_the_softmax(self) -> tuple[list[Node], list[Node]]:
        """The softmax's first steps and last steps.

        A softmax that is written by hand ends with a division. Each head may have its own softmax.
        """
        steps = self.softmaxes + [node for node in self.site.path if self._is_quotient(node)]
        firsts = [n for n in self.softmaxes if not any(n.follows(m) and n is not m for m in self.softmaxes)]
        return firsts, [n for n in steps if not any(m.follows(n) and n is not m for m in steps)]

    def _is_quotient(self, node: Node) -> bool:
        """Whether it divides the exponentials by something that is made of them."""
        operands = [parent for parent in node.live_parents if any(map(parent.follows, self.softmaxes))]
        return len(operands) == {"div": 2, "mul": 2, "normalize": 1}.get(node.op)

    def _zeros_for_key_terms(self) -> dict[Node, torch.Tensor]:
        """DeBERTa adds the products of the queries, and of the keys, with vectors for the distance between them.

        The queries' term is measured as the bias. The keys' would pass for a part of q·k, so it is left out.
        """
        site = self.site

        def terms(starts: list[Node]) -> list[Node]:
            steps = site.graph.between(starts, self.logits.nodes)
            return [node for node in steps if node.op in PRODUCTS and not any(map(node.follows, site.products))]

        of_keys = terms(site.rows[1].nodes)
        of_queries = set(terms([*site.rows[0].nodes, *site.feeds[0].linear_maps])) - set(of_keys) if of_keys else None
        return {node: torch.zeros_like(node.value) for node in of_keys} if of_queries else {}

    def _operands_for_products_of(self, value: float) -> dict[Node, torch.Tensor]:
        """Operands that make every q·k equal `value`."""
        queries, keys, _ = self.site.rows
        given = {node: torch.ones_like(node.value) for node in queries.nodes} | self.without_key_terms
        return given | {node: torch.full_like(node.value, value / keys.index.shape[-1]) for node in keys.nodes}

    @cached_property
    def maskings(self) -> list[Node]:
        """The steps that bring a constant of more than one number to the scores or the weights."""
        steps = [node for node in (*self.site.products, *self.site.path) if node not in self.site.added_nodes]
        return [n for n in steps if (n.op not in MOVES or n.op in ("setitem", "overwrite")) and _has_pattern(n)]

    @cached_property
    def looks_like_a_mask(self) -> bool:
        """Whether the bias has the look of a mask, and not of a position bias."""
        bias = self.bias[self.bias > HIDDEN]
        learned = any(c.learned for node in self.maskings for c in node.constants)
        return len(np.unique(bias)) <= 2 and not learned

    @cached_property
    def marked(self) -> Array:
        """The cells that the code singles out before the softmax, whether or not that hides them."""
        bias = self.bias
        replaced = (self.factor == 0) & (self.factor.any() or not any(map(_may_cancel, self.before)))
        marked: Array = (bias <= HIDDEN) | (bias >= -HIDDEN) | replaced
        if self.looks_like_a_mask and not marked.any():
            marked = bias != bias[0, 0, -1, 0]  # the last query may always see the first key
        return marked & ~np.isnan(bias) if self.softmaxes else bias <= HIDDEN

    @cached_property
    def cleared(self) -> Array:
        """The cells whose weight is taken away after the softmax."""
        weights_are_positive = any(node.op != "log_softmax" for node in self.softmaxes)
        has_huge_score = (self.bias >= -HIDDEN).any(-1, keepdims=True)
        cleared: Array = (
            (self.weights_at_equal_scores <= (1e-7 if self.looks_like_a_mask else 0))
            & ~self.marked
            & ~has_huge_score
            & weights_are_positive
        )
        return cleared

    @cached_property
    def sees(self) -> Array:
        sees: Array = ~(self.marked | self.cleared)
        return sees

    @cached_property
    def hides_properly(self) -> bool:
        return bool((self.bias[self.marked] <= HIDDEN).all())


def _may_cancel(node: Node) -> bool:
    """Whether it may give 0 for equal products, with no mask at work."""
    return is_shift(node) or "floor" in node.op


def _before_shift(node: Node) -> Node:
    """The scores, before their maximum is subtracted."""
    return node.live_parents[0] if is_shift(node) else node


def _has_pattern(node: Node) -> bool:
    return node.op in ("setitem", "overwrite", "tril", "triu") or any(c.value.numel() > 1 for c in node.constants)
