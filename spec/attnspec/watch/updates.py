"""Follow gradients from each backward pass to the update that uses them."""

import ast
import sys
import warnings
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from attnspec.parts.watched import Rate, Updates
from attnspec.subject import Place
from attnspec.trace.frames import is_users
from attnspec.trace.syntax import parsed
from attnspec.watch.census import Census
from attnspec.watch.places import frames, here, is_own
from attnspec.watch.values import Value, dropout_of

_STEPS = np.unique(np.geomspace(1, 4_000_000, 100).astype(int))  # at which a schedule is tried


def _has_gradient(weight: Tensor) -> bool:
    if weight.grad is None:
        return False
    return weight.grad.is_sparse or bool(weight.grad.flatten()[:64].any() or weight.grad.any())


def _sample(weight: Tensor) -> Tensor:
    """A few of its numbers, to tell whether it changes."""
    flat = weight.detach().flatten()
    return flat[:: max(len(flat) // 256, 1)].nan_to_num()


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group.get("params", ())]


@dataclass
class _History:
    """Of one optimiser, or of the updates that are written by hand."""

    place: Place
    is_the_users_loop: bool = True
    count: int = 0
    with_gradients: int = 0
    cleared: list[bool] = field(default_factory=list)
    discarded: list[bool] = field(default_factory=list)
    used: list[Tensor] = field(default_factory=list)  # some weights whose gradients the last update used
    was_cleared: bool | None = None  # since then; None before the next backward pass


class Updating:
    def __init__(self) -> None:
        self.count = self.backwards = 0
        self._built_at: dict[object, Place] = {}  # it keeps alive a scheduler that the script has dropped
        self._histories: dict[Optimizer | None, _History] = {}
        self._trained: dict[int, tuple[Tensor, Tensor]] = {}  # by id: weights that got a gradient, each with a sample
        self._latest: list[tuple[Tensor, Tensor]] = []  # the same for the last backward pass, until an optimiser steps
        self._models: list[nn.Module] = []
        self._files: set[str] = set()
        self._backward_at: Place | None = None
        self._discarded_at: Place | None = None  # a backward pass since the last update, whose gradients are gone
        self._is_for_weights_alone = True  # the last one gave no input a gradient, as an adversarial step does
        self._evaluating_at: Place | None = None
        self._had_gradients = False

    def note_built(self, optimizer_or_scheduler: object) -> None:
        self._built_at[optimizer_or_scheduler] = here()

    def before_backward(self) -> None:
        changed = [weight for weight, sample in self._latest if not _is_still(weight, sample)]
        if 2 * len(changed) > len(self._latest):  # no optimiser has stepped, so this is an update by hand
            self._update(None, [], had_gradients=True)
            self._histories[None].cleared.append(not any(map(_has_gradient, changed)))
        elif self._latest and self._is_for_weights_alone and not any(_has_gradient(w) for w, _ in self._latest):
            self._discarded_at = self._backward_at
        for history in self._histories.values():
            history.was_cleared = history.was_cleared or not any(map(_has_gradient, history.used))

    def after_backward(self, values: list[Value]) -> None:
        """`values` are all that the loss was computed from."""
        self.backwards += 1
        self._backward_at = here()
        weights = [value.tensor for value in values if value.op == "weight" and _has_gradient(value.tensor)]
        calls = [value.call for value in values if value.call]
        for weight in weights:
            if id(weight) not in self._trained:
                self._trained[id(weight)] = weight, _sample(weight)
        self._latest = [(weight, _sample(weight)) for weight in weights[-4:] if isinstance(weight, nn.Parameter)]
        self._is_for_weights_alone = all(isinstance(weight, nn.Parameter) for weight in weights)
        self._models += [call.module for call in calls if call.module not in self._models]
        self._note_evaluation_mode(values, weights)

    def _note_evaluation_mode(self, values: list[Value], weights: list[Tensor]) -> None:
        """Note the first call that is trained though it ran in evaluation mode, with all its dropouts idle."""
        calls, dropouts = [value.call for value in values if value.call], list(map(dropout_of, values))
        is_idle = any(rate for rate, _ in dropouts) and not any(drops for _, drops in dropouts)
        if is_idle and calls and not any(call.is_training for call in calls):
            own = {id(weight) for weight in calls[-1].module.parameters()}
            if any(id(weight) in own for weight in weights):
                self._evaluating_at = self._evaluating_at or calls[-1].place

    def before_step(self, optimizer: Optimizer) -> None:
        self._had_gradients = any(map(_has_gradient, _weights_of(optimizer)))

    def after_step(self, optimizer: Optimizer, in_use: dict[int, Tensor]) -> bool:
        """Whether it was an update. `in_use` are the weights that have been computed with, by id."""
        weights = _weights_of(optimizer)
        if not self._latest and not any(id(weight) in in_use for weight in weights):
            return False  # as when a schedule is plotted
        self._update(optimizer, weights, self._had_gradients or any(map(_has_gradient, weights)))
        return True

    def _update(self, optimizer: Optimizer | None, weights: list[Tensor], had_gradients: bool) -> None:
        if optimizer not in self._histories:
            callers = list(filter(is_users, _calling_files()))
            self._files.update(filter(is_own, callers))
            self._histories[optimizer] = _History(here(), all(map(is_own, callers[:1])))
        history = self._histories[optimizer]
        history.count += 1
        history.with_gradients += had_gradients
        if history.used and history.was_cleared is not None:
            history.cleared.append(history.was_cleared)
        history.used, history.was_cleared = [weight for weight in weights[-8:] if _has_gradient(weight)], None
        history.discarded.append(self._discarded_at is not None and self._discarded_at == self._backward_at)
        self._latest, self._discarded_at = [], None
        self.count += 1

    def drop_state(self) -> None:
        """Once a script has ended, its gradients and its optimisers' state make room for a copy of the model."""
        for weight, _ in self._trained.values():
            weight.grad = None
        for optimizer in filter(None, self._histories):
            getattr(optimizer, "state", {}).clear()

    def observe(self, census: Census) -> list[Updates]:
        if not self._histories:
            return []
        left_out, schedulers = self._left_out(census), census.of(LRScheduler)
        found = []
        for optimizer, history in self._histories.items():
            built_at = self._built_at.get(optimizer, history.place)
            own = [each for each in schedulers if getattr(each, "optimizer", None) is optimizer and optimizer]
            rates = [self._rate(own, history, built_at)] if own else []
            backward_at = self._backward_at or history.place
            counts = (history.count, history.with_gradients, history.cleared, history.discarded)
            found.append(Updates(history.place, backward_at, built_at, *counts, left_out, self._evaluating_at, rates))
            left_out = []
        return found

    def _left_out(self, census: Census) -> list[str]:
        """Only a model's own weights count: an input may be given a gradient too."""
        optimizers = [optimizer for optimizer in self._histories if optimizer]
        held = {id(weight) for optimizer in optimizers for weight in _weights_of(optimizer)}
        idle = {key for key, (weight, was) in self._trained.items() if key not in held and _is_still(weight, was)}
        if not optimizers or not idle:
            return []
        idle -= {id(weight) for optimizer in census.of(Optimizer) for weight in _weights_of(optimizer)}
        names = {id(weight): name for model in self._models for name, weight in model.named_parameters()}
        return [names[key] for key in self._trained if key in idle and key in names]

    def _rate(self, schedulers: list[LRScheduler], history: _History, optimizer_at: Place) -> Rate:
        scheduler = max(schedulers, key=lambda each: each.last_epoch)
        group = scheduler.optimizer.param_groups[0]
        base, rates = float(group.get("initial_lr", group["lr"])), _rates(scheduler)
        falls_as_root = rates is not None and np.allclose(
            rates[-8:] * _STEPS[-8:] ** 0.5, rates[-1] * _STEPS[-1] ** 0.5, rtol=1e-3, atol=0
        )
        peak = float(rates.max()) if rates is not None and falls_as_root and rates.argmax() > 0 else None
        return Rate(
            place=self._built_at.get(scheduler, history.place),
            optimizer_at=optimizer_at,
            steps=scheduler.last_epoch,
            updates=history.count,
            rate=float(group["lr"]),
            base=base,
            peak=peak,
            is_equation_3=peak is not None and peak < 0.1 * base,
            may_step_later=not history.is_the_users_loop or self._has_other_steps(),
        )

    def _has_other_steps(self) -> bool:
        """Whether the user's code calls `step` on anything but the optimisers that were seen to step."""
        places = [history.place for history in self._histories.values()]
        folders = {Path(file).parent for file in self._files}
        loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        near = {file for file in loaded if isinstance(file, str) and is_own(file) and folders & set(Path(file).parents)}
        calls = [(file, call) for file in self._files | near for call in _steps_in(file)]
        seen = {
            ast.unparse(call) for file, call in calls if any((p.file, p.line) == (file, call.lineno) for p in places)
        }
        return any(ast.unparse(call) not in seen for _, call in calls)


def _calling_files() -> Iterable[str]:
    """Up to the script's top level. Whatever started the script is no part of it."""
    for frame in frames():
        yield frame.f_code.co_filename
        if frame.f_code.co_name == "<module>":
            return


def _is_still(weight: Tensor, sample: Tensor) -> bool:
    return torch.equal(_sample(weight).to(sample), sample)


def _steps_in(file: str) -> Iterable[ast.Attribute]:
    return (node for node in ast.walk(parsed(file)) if isinstance(node, ast.Attribute) and node.attr == "step")


def _rates(scheduler: LRScheduler) -> Any:
    """What a copy of it gives at each of the steps. None if it cannot say without being stepped."""
    twin, rates = copy(scheduler), []
    vars(twin).update(vars(scheduler))
    try:
        with warnings.catch_warnings(action="ignore"):
            for step in _STEPS.tolist():
                twin.last_epoch, twin._step_count = step, step + 1
                rates.append(float(twin.get_lr()[0]))
    except Exception:  # the user's schedule may raise anything so far beyond its last step
        return None
    return np.array(rates)
