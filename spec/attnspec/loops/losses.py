"""A subject's loss, run on a scripted model; and the recipes, right and wrong, that could give its values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.callbacks import call
from attnspec.paper.oracle import Array, softmax
from attnspec.rules import Diagnosis, Unchecked
from attnspec.subject import Place

VOCABULARY = 11
SIGNATURE = "loss(model, source, target) -> one number, with one call of model(source, decoder_input)"
BATCHES = ((7, 4, 5), (3, 8), (6, 6, 3, 5))  # the rows' lengths, with the start and end tokens
WIDEST = 16


class Run(NamedTuple):
    target: Array  # (B, T)
    offset: int  # the decoder's input at position i was target[:, i + offset]
    logits: Array  # (B, L, V)
    value: float


class Scripted(nn.Module):
    """Random logits by row and position; or, given `ahead`, confidence in the token that many places further on."""

    def __init__(self, target: Tensor, ahead: int | None) -> None:
        super().__init__()
        self.target, self.ahead = target, ahead
        table = np.random.default_rng(len(target)).normal(0, 2, (len(target), WIDEST, VOCABULARY))
        self.table = nn.Parameter(torch.tensor(table, dtype=torch.float32))
        self.calls: list[tuple[int, Array]] = []

    def forward(self, source: Tensor, decoder_input: Tensor, *masks: object, **more: object) -> Tensor:
        offset = self.target[0].tolist().index(int(decoder_input[0, 1])) - 1
        logits = self.table[:, : decoder_input.size(1)].clone()
        if self.ahead is not None:
            places = (torch.arange(logits.size(1)) + offset + self.ahead).clamp(0, self.target.size(1) - 1)
            logits = 0 * logits + 4 * nn.functional.one_hot(self.target[:, places], VOCABULARY)
        self.calls.append((offset, logits.detach().double().numpy()))
        return logits


@dataclass
class Loss:
    place: Place
    function: Callable[[Any, Tensor, Tensor], Any]
    pad_id: int
    smoothing: float

    def run(self, lengths: tuple[int, ...] = BATCHES[0], padding: int = 0, ahead: int | None = None) -> Run:
        """`padding` more columns of padding follow the longest row. No row has a token twice."""
        start, end, *words = (token for token in range(VOCABULARY) if token != self.pad_id)
        target = torch.full((len(lengths), max(lengths) + padding), self.pad_id)
        for row, length in enumerate(lengths):
            sentence = np.random.default_rng(row).permutation(words)[: length - 2]
            target[row, :length] = torch.tensor([start, *sentence, end])
        model, source = Scripted(target, ahead), torch.tensor([words[:3]] * len(lengths))
        value = call(SIGNATURE, lambda: torch.as_tensor(self.function(model, source, target.clone())).item())
        if len(model.calls) != 1:
            raise Unchecked(f"it called the model {len(model.calls)} times. The adapter should give {SIGNATURE}.")
        return Run(target.numpy(), *model.calls[0], value)

    @cached_property
    def runs(self) -> list[Run]:
        return [self.run(lengths, padding) for padding, lengths in enumerate(BATCHES)]

    def follows(self, recipe: "Recipe") -> bool:
        return all(same(run.value, recipe.value(run, self.pad_id)) for run in self.runs)

    @cached_property
    def fits(self) -> list["Recipe"]:
        """The recipes with the fewest deviations, two at most, that give the subject's values."""
        levels = (list(filter(self.follows, recipes(self.smoothing, deviations))) for deviations in range(3))
        return next(filter(None, levels), [])


def same(a: float, b: float) -> bool:
    return abs(a - b) <= 2e-5 * abs(b)


class Choice(NamedTuple):
    """One way to take one step. A deviation has a cause, and words for what it does."""

    how: Any
    cause: str = ""
    words: str = ""


def _log_softmax(logits: Array) -> Array:
    log_p: Array = np.log(softmax(logits))
    return log_p


SHIFTS = (
    Choice(1),
    Choice(0, "target-shift", "scores each position on its own input token, so the model learns to copy"),
    Choice(2, "target-shift", "scores each position on the token two places on: the target is shifted twice"),
)
READINGS = (
    Choice(_log_softmax),
    Choice(lambda z: _log_softmax(softmax(z)), "softmax-before-loss", "takes the softmax of the logits twice"),
    Choice(softmax, "softmax-before-loss", "uses probabilities where their logarithms belong"),
    Choice(lambda z: z, "takes-log-probabilities"),
)
SHARES: dict[str, Callable[[float], float]] = {
    "ε/V": lambda e: e / VOCABULARY,
    "ε/(V−1)": lambda e: e / (VOCABULARY - 1),
    "ε/(V−2)": lambda e: e / (VOCABULARY - 2),
    "ε": lambda e: e,
    "nothing": lambda e: 0,
}


def _spread(keeps: str, share: str, shared_by_label: bool, shared_by_pad: bool) -> Choice:
    """From ε: the target's mass on the label, on each other class, and on the padding class."""

    def masses(e: float) -> tuple[float, float, float]:
        other = SHARES[share](1 - e if keeps == "ε" else e)
        return {"1−ε": 1 - e, "1": 1, "ε": e}[keeps] + shared_by_label * other, other, shared_by_pad * other

    label, other, pad = masses(0.1)
    total = label + pad + (VOCABULARY - 2) * other
    if keeps == "ε":
        return Choice(masses, "smoothing-mass", "has ε and 1−ε swapped")
    words = (
        f"gives the label {keeps}{f' + {share}' * shared_by_label} and each other class {share}"
        f"{', but padding nothing' * (other != pad)}. With ε=0.1 and V={VOCABULARY} that sums to {total:.4g}"
    )
    return Choice(masses) if same(total, 1) else Choice(masses, "smoothing-mass", words)


SPREADS = (
    *(_spread("1−ε", share, *sharers) for share in list(SHARES)[:-1] for sharers in product((True, False), repeat=2)),
    _spread("1−ε", "nothing", False, False),
    *(_spread("1", share, True, True) for share in ("ε/V", "ε")),
    _spread("ε", "ε/V", True, True),
    _spread("ε", "ε/(V−1)", False, True),
    _spread("ε", "ε/(V−2)", False, False),
)
# From which labels and which inputs are real: the positions that are summed.
SUMS = (
    Choice(lambda labels, inputs: labels),
    Choice(lambda labels, inputs: np.ones_like(labels), "padding-in-loss", "scores the padding too"),
    Choice(lambda labels, inputs: inputs, "padding-in-loss", "masks by the input, so it scores each row's first pad"),
)
# From the positions' losses and the mask of those summed: one number.
REDUCTIONS = (
    Choice(lambda losses, summed: losses.sum() / summed.sum()),
    Choice(lambda losses, summed: losses.sum()),
    Choice(lambda losses, summed: losses.sum() / len(losses)),
    Choice(lambda losses, summed: (losses.sum(1) / summed.sum(1)).mean()),
    Choice(lambda losses, summed: losses.mean(), "padding-in-loss", "divides by a count that includes the padding"),
)


class Recipe(NamedTuple):
    shift: Choice
    reading: Choice
    epsilon: Choice
    spread: Choice
    divergence: Choice  # Kullback–Leibler: cross-entropy less the target's entropy, with the same gradient
    summed: Choice
    reduction: Choice

    @property
    def causes(self) -> frozenset[str]:
        return frozenset(choice.cause for choice in self if choice.cause)

    def value(self, run: Run, pad_id: int) -> float:
        places = np.arange(run.logits.shape[1]) + run.offset
        scored = (places + self.shift.how >= 0) & (places + self.shift.how < run.target.shape[1])
        labels, inputs = run.target[:, places[scored] + self.shift.how], run.target[:, places[scored].clip(0)]
        right, other, pad = self.spread.how(self.epsilon.how)
        classes = np.arange(VOCABULARY)
        q = np.where(classes == labels[..., None], right, other) * ((classes != pad_id) | (pad == other))
        losses = -(q * self.reading.how(run.logits[:, scored])).sum(-1)
        if self.divergence.how:
            losses += (q * np.log(np.where(q > 0, q, 1))).sum(-1)
        summed = self.summed.how(labels != pad_id, inputs != pad_id)
        return float(self.reduction.how(losses * summed, summed))


def recipes(smoothing: float, deviations: int = 0) -> Iterator[Recipe]:
    """Every way to compute the loss that deviates in just that many steps."""
    others = (
        Choice(e, "smoothing-amount", f"smooths the labels by ε={e}, not by {smoothing}")
        for e in (0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.3)
        if e != smoothing
    )
    steps = SHIFTS, READINGS, (Choice(smoothing), *others), SPREADS, (Choice(False), Choice(True)), SUMS, REDUCTIONS
    for deviating in product((False, True), repeat=len(steps)):
        if sum(deviating) == deviations:
            choices = (
                [c for c in step if bool(c.cause) == wrong] for step, wrong in zip(steps, deviating, strict=True)
            )
            yield from map(Recipe._make, product(*choices))


def why_loss(loss: Loss) -> Iterator[Diagnosis]:
    name, causes = loss.place.component, {recipe.causes for recipe in loss.fits}
    if causes == {frozenset({"takes-log-probabilities"})}:
        raise Unchecked("it takes log-probabilities. If your model ends in log_softmax, apply that in the adapter.")
    if len(causes) == 1:
        named = (choice for choice in loss.fits[0] if choice.words)
        yield from (Diagnosis(choice.cause, f"{name} {choice.words}.", loss.place) for choice in named)
        return
    # No one recipe gives its values, but these two faults can be seen directly.
    values = {shift.how: loss.run(ahead=shift.how).value for shift in SHIFTS}
    for shift in SHIFTS[1:]:
        if all(0 < 2 * values[shift.how] < value for ahead, value in values.items() if ahead != shift.how):
            yield Diagnosis(shift.cause, f"{name} {shift.words}.", loss.place)
    less, more = loss.run(padding=2).value, loss.run(padding=5).value
    if np.isfinite(more + less) and not same(more, less):
        message = f"{name} goes from {less:.5g} to {more:.5g} when three more columns of padding are added."
        yield Diagnosis("padding-in-loss", message, loss.place)
