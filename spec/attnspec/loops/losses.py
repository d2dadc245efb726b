"""The `loss` part: a subject's loss, run on a scripted model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.callables import call
from attnspec.paper.oracle import Array
from attnspec.paper.training import Batch, V
from attnspec.rules import Unchecked
from attnspec.subject import Place

SIGNATURE = "loss(model, source, target) -> one number, with one call of model(source, decoder_input)"
BATCHES = ((7, 4, 5), (3, 8), (6, 6, 3, 5))  # the rows' lengths, with the start and end tokens
WIDEST = 16


class Run(NamedTuple):
    batch: Batch
    value: float


class Scripted(nn.Module):
    """Random logits by row and position; or, given `ahead`, confidence in the token that many places further on."""

    def __init__(self, target: Tensor, ahead: int | None) -> None:
        super().__init__()
        self.target, self.ahead = target, ahead
        table = np.random.default_rng(len(target)).normal(0, 2, (len(target), WIDEST, V))
        self.table = nn.Parameter(torch.tensor(table, dtype=torch.float32))
        self.calls: list[tuple[int, Array]] = []

    def forward(self, source: Tensor, decoder_input: Tensor, *masks: object, **more: object) -> Tensor:
        offset = self.target[0].tolist().index(int(decoder_input[0, 1])) - 1
        logits = self.table[:, : decoder_input.size(1)].clone()
        if self.ahead is not None:
            places = (torch.arange(logits.size(1)) + offset + self.ahead).clamp(0, self.target.size(1) - 1)
            logits = 0 * logits + 4 * nn.functional.one_hot(self.target[:, places], V)
        self.calls.append((offset, logits.detach().double().numpy()))
        return logits


@dataclass(eq=False)
class Loss:
    place: Place
    function: Callable[[Any, Tensor, Tensor], Any]
    pad_id: int
    smoothing: float

    def run(self, lengths: tuple[int, ...] = BATCHES[0], padding: int = 0, ahead: int | None = None) -> Run:
        """`padding` more columns of padding follow the longest row. No row has a token twice."""
        start, end, *words = (token for token in range(V) if token != self.pad_id)
        target = torch.full((len(lengths), max(lengths) + padding), self.pad_id)
        for row, length in enumerate(lengths):
            sentence = np.random.default_rng(row).permutation(words)[: length - 2]
            target[row, :length] = torch.tensor([start, *sentence, end])
        model, source = Scripted(target, ahead), torch.tensor([words[:3]] * len(lengths))
        value = call(SIGNATURE, lambda: torch.as_tensor(self.function(model, source, target.clone())).item())
        if len(model.calls) != 1:
            raise Unchecked(f"it called the model {len(model.calls)} times. The adapter should give {SIGNATURE}.")
        return Run(Batch(target.numpy(), self.pad_id, *model.calls[0]), value)

    @cached_property
    def runs(self) -> list[Run]:
        return [self.run(lengths, padding) for padding, lengths in enumerate(BATCHES)]

    @cached_property
    def with_more_padding(self) -> tuple[float, float]:
        """Its values on one batch, before and after three more columns of padding are added."""
        return self.run(padding=2).value, self.run(padding=5).value
