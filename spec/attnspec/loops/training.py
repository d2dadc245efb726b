"""Hold a learning-rate schedule, a loss or a whole training step to the clauses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnspec.callables import Parts, call, offered_at
from attnspec.loops.losses import Loss
from attnspec.loops.schedules import Schedule
from attnspec.paper.training import V
from attnspec.subject import Offer, Part, Place

Update = Callable[[Tensor, Tensor], object]
Translate = Callable[[Tensor], Sequence[Sequence[int]]]


@dataclass
class Learner:
    place: Place
    build: Callable[[int], tuple[Update, Translate]]

    def start(self, vocab_size: int) -> tuple[Update, Translate]:
        signature = "learner(vocab_size) -> (update(source, target), translate(source))"

        def guarded() -> tuple[Update, Translate]:
            update, translate = self.build(vocab_size)
            return (
                lambda source, target: call(signature, lambda: update(source, target)),
                lambda source: call(signature, lambda: [[int(token) for token in row] for row in translate(source)]),
            )

        return call(signature, guarded)


def training(
    *,
    schedule: Callable[[int, int, int], float] | None = None,
    loss: Callable[[Any, Tensor, Tensor], Any] | None = None,
    learner: Callable[[int], tuple[Update, Translate]] | None = None,
    pad_id: int = 0,
    smoothing: float = 0.1,
) -> Offer:
    """Offer any of these. docs/training.md has an example of each.

    schedule(step, d_model, warmup) gives the learning rate of that update; the first is step 1.
    loss(model, source, target) calls model(source, decoder_input) once for logits, and gives one number.
        `pad_id` and `smoothing` say what it was set up with.
    learner(vocab_size) builds a tiny model, and gives update(source, target) and translate(source).
    """
    if pad_id not in range(V):
        raise ValueError(f"pad_id={pad_id!r}, but the loss is tried on the ids 0 to {V - 1}")
    if not 0 <= smoothing < 0.5:
        raise ValueError(f"smoothing={smoothing!r}, but should be at least 0 and below 0.5")
    parts: list[tuple[str, Part]] = []
    if schedule is not None:
        parts.append(("schedule", Schedule(offered_at(schedule, "schedule"), schedule)))
    if loss is not None:
        parts.append(("loss", Loss(offered_at(loss, "loss"), loss, pad_id, smoothing)))
    if learner is not None:
        parts.append(("learner", Learner(offered_at(learner, "learner"), learner)))
    return Parts(parts)
