"""What a loss does with its logits, read from its gradient. How the loss is spelt plays no part."""

import numpy as np
import torch
from torch import Tensor

from attnspec.paper.oracle import Array
from attnspec.parts.watched import Labels
from attnspec.trace.errors import Unreadable
from attnspec.trace.vocabulary import MOVES, RESHAPES
from attnspec.watch.replay import replay
from attnspec.watch.values import Value, ancestors, descendants, is_dense, mixes_positions, table_of, token_lookups

_SURE = 12.0  # the logit of a class that the model is sure of, when the others have 0
_LOGARITHMS = frozenset({"log", "log2", "log10", "log1p", "xlogy", "binary_cross_entropy"})
_TAKE_LOG_PROBABILITIES = frozenset({"nll_loss", "kl_div"})


def heads_of(end: Value) -> list[Value]:
    """The widest of the last linear maps before a loss or a choice, in order."""
    near = ancestors([end], lambda value: is_dense(value) or mixes_positions(value) or not value.is_live)
    maps = list(filter(is_dense, near))
    return [head for head in maps if head.shape[-1] == max(each.shape[-1] for each in maps)]


def is_vocabulary(head: Value, lookups: list[Value]) -> bool:
    """Whether it has a class for each token of one of these tables, but for a few special ones."""
    return any(0 <= table_of(lookup).shape[0] - head.shape[-1] <= 4 for lookup in lookups) and head.shape[-1] > 2


class Scoring:
    """A loss as a function of its logits."""

    def __init__(self, loss: Value, head: Value) -> None:
        self._loss, self._head = loss, head
        self.steps = descendants(head, ancestors([loss]))
        weight = next(value.tensor for value in ancestors(head.parents) if value.held is not None)
        self._device, self._classes = weight.device, head.shape[-1]

        # For a model that is sure of nothing, the gradient is lowest at the label.
        gradient = self._gradient(self._zeros())
        lowest, labels = gradient.min(-1)
        is_scored = lowest < 1e-6 * lowest.min()
        self._lowest = lowest[is_scored]
        self._sums_to_zero = bool((gradient.sum(-1).abs() <= 0.01 * -lowest.min()).all())
        has_one_label = (gradient < 0.5 * lowest[:, None]).sum(-1)[is_scored] == 1
        self.has_labels = bool(is_scored.any() and has_one_label.all())
        self.labels: Array = torch.where(is_scored, labels, -1).cpu().numpy()  # for each row of the logits, or −1

    def _zeros(self) -> Tensor:
        return torch.zeros(self._head.shape, device=self._device).view(-1, self._classes)

    def _gradient(self, logits: Tensor) -> Tensor:
        logits.requires_grad_()
        loss = replay(self._loss, given={self._head: logits.view(self._head.shape)})
        if not loss.requires_grad:
            raise Unreadable("no gradient leads from the loss to the logits")
        return torch.autograd.grad(loss.sum(), logits)[0]

    def observe(self) -> Labels | None:
        """None for a loss that gives no row one class, such as a regression."""
        last = next((step for step in self.steps if step.op not in MOVES and _takes_labels(step)), self._loss)
        labels = Labels(last.place, scored=int((self.labels >= 0).sum()))
        is_over_tokens = is_vocabulary(self._head, token_lookups(ancestors([self._head])))
        if is_over_tokens and (step := next(filter(self._mixes_rows, self.steps), None)):
            labels.mixes_rows_at = step.place
            labels.mixes_rows_by = "reshape" if step.op in RESHAPES else "softmax"
            self.has_labels = False
        if self.has_labels:
            labels.pull = self._pull()
            labels.softmax_at = next((step.place for step in self.steps if self._stays_a_probability(step)), None)
            is_meant_for_classes = is_over_tokens or any(step.op in _TAKE_LOG_PROBABILITIES for step in self.steps)
            labels.is_linear = is_meant_for_classes and self._is_linear and not self._sums_to_zero
        return labels if self.has_labels or labels.mixes_rows_at else None

    def _pull(self) -> float:
        """Make the model sure of a wrong class in every row."""
        rows = np.flatnonzero(self.labels >= 0)
        right, logits = self.labels[rows], self._zeros()
        wrong = (right + 1) % self._classes
        logits[rows, wrong] = _SURE + float(np.log(self._classes))
        gradient = self._gradient(logits)
        pulls = gradient[rows, right] / self._lowest
        self._is_linear = bool(((pulls - 1).abs() < 1e-5).all() and (gradient[rows, wrong] <= 0).all())
        return float(pulls.median())

    def _stays_a_probability(self, step: Value) -> bool:
        return step.op == "softmax" and not any(later.op in _LOGARITHMS for later in descendants(step, self.steps))

    def _mixes_rows(self, step: Value) -> bool:
        if step.op in RESHAPES:
            is_moved = self._classes in step.shape[:-1] and step.shape[-1] not in (1, self._classes)
            return step.parents[0].shape[-1] == self._classes and is_moved and not self._sums_to_zero
        axis = step.argument(1, "dim") if step.op in ("softmax", "log_softmax") else None
        return isinstance(axis, int) and self._classes in step.shape and step.shape[axis] != self._classes


def _takes_labels(step: Value) -> bool:
    """Whether whole numbers, or a target that is no single number, meet the logits here."""
    others = [parent for parent in step.parents if parent.is_constant and parent.shape]
    return step.op in _TAKE_LOG_PROBABILITIES or bool(others)
