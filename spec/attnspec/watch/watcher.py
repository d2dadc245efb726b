"""The torch mode that follows a run, and gathers the parts that its experiments give."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from attnspec.observe.stops import reason
from attnspec.parts.watched import Sentence
from attnspec.result import Component
from attnspec.subject import Place, Subject, joined
from attnspec.trace.vocabulary import op_name
from attnspec.watch.batches import Trained
from attnspec.watch.census import Census
from attnspec.watch.losses import heads_of
from attnspec.watch.places import here
from attnspec.watch.recorder import Operation, Recorder
from attnspec.watch.replay import apart
from attnspec.watch.sentences import FEWEST, begin_sentence, read_sentence
from attnspec.watch.sight import attentions_after
from attnspec.watch.steps import CHOICES, Step, Steps
from attnspec.watch.updates import Updating
from attnspec.watch.values import Value, ancestors, is_attention, table_of, token_lookups

_QUERIES = frozenset("size shape dim ndim dtype device is_nested grad item len numel is_leaf".split())
_MOST_READ = 3  # losses, and decoding loops


class Watcher(TorchFunctionMode):
    """`on_event` is called after each update, pass and decoding step. With `steers`, chosen tokens are replaced."""

    def __init__(self, steers: bool, on_event: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.recorder, self.updating, self.steps = Recorder(), Updating(), Steps(steers)
        self.passes = 0  # lookups in the largest table
        self.trained: dict[object, Trained] = {}
        self.sentences: dict[Place, list[Step]] = {}  # the longest of each loop, by the place of its choice
        self.has_attention = False
        self.census = Census()
        self._on_event = on_event
        self._largest_table = 0
        self._read_sentences: dict[Place, Sentence] = {}
        self._unread = Subject()
        self._is_active = self._is_entered = False
        self._hooks = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        for kind in (Optimizer, LRScheduler):
            self._hooks.enter_context(self._noting_where_built(kind))
        self._is_active = self._is_entered = True
        _push_mode(self)
        try:
            yield
        finally:
            self._is_active = False
            self._leave()
            self.recorder = Recorder()
            self.census.take()

    def stop(self) -> None:
        """Inside an operation the mode cannot be left, so that is done when a module is next called."""
        if self._is_active:
            self._is_active = False
            self.recorder = Recorder()
            self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(lambda *_: self._leave()))

    def _leave(self) -> None:
        if self._is_entered and _get_current_function_mode() is self:
            self._is_entered = False
            _pop_mode()
        self._hooks.close()

    @contextmanager
    def _noting_where_built(self, kind: Any) -> Iterator[None]:
        original = kind.__init__

        @wraps(original)
        def noting(built: Any, *args: Any, **kwargs: Any) -> None:
            self.updating.note_built(built)
            original(built, *args, **kwargs)

        kind.__init__ = noting
        try:
            yield
        finally:
            kind.__init__ = original

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._is_active or (op := op_name(func)) in _QUERIES:
            return func(*args, **kwargs)
        if op == "backward":
            return self._backward(func, args, kwargs)
        try:
            operation = self.recorder.before(op, func, args, kwargs)
        except Exception as error:
            operation = None
            self._give_up(error)
        result = func(*args, **kwargs)
        try:
            if operation:
                self._note(operation, args[0] if args else None, result)
        except Exception as error:
            self._give_up(error)
        return result

    def _note(self, operation: Operation, first: Any, result: Any) -> None:
        made, value = self.recorder.after(operation, result), operation.value
        if value.op in CHOICES and isinstance(first, Tensor) and value.parents[0].is_live:
            self._chose(self.steps.choose(value.parents[0], first, result, value.op, value.place))
        elif made and value.op == "lookup":
            self._looked_up(made[0])
        elif made and not self.has_attention:
            self.has_attention = is_attention(made[0])

    def _give_up(self, error: Exception) -> None:
        """An error in the recorder must not be taken for the user's."""
        self._unread.components.append(Component(f"the run from {here().cited} on", "unknown", False, reason(error)))
        self.stop()

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """Nothing that goes wrong in an experiment may reach the user's run. It is reported as not checked."""
        was_active, self._is_active = self._is_active, False
        try:
            yield
        except Exception as error:
            self._unread.components.append(Component(what, "unknown", False, reason(error)))
        finally:
            self._is_active = was_active

    def _looked_up(self, lookup: Value) -> None:
        rows = table_of(lookup).shape[0] if token_lookups([lookup]) else 0
        if rows and rows >= self._largest_table:
            self._largest_table = rows
            self.passes += 1
            self._on_event()

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0][0] if isinstance(args[0], tuple | list) else args[0]
        loss = self.recorder.find(tensor)
        values = ancestors([loss]) if loss else []
        with self._reading("the updates"):
            self.updating.before_backward()
        result = func(*args, **kwargs)
        with self._reading("the updates"):
            self.updating.after_backward(values)
        for step in self.steps.recent:
            step.is_trained_on |= step.head in values
        self._read_waiting_sentences()
        if loss and len(self.trained) < _MOST_READ:
            self._read_batch(loss, tensor)
        self._on_event()
        return result

    def _read_batch(self, loss: Value, tensor: Tensor) -> None:
        """It is done after the backward pass, which frees the run's own activations."""
        head = next(iter(heads_of(loss)), None)
        values = ancestors([head]) if head else []
        lookups = token_lookups(values)
        key = (loss.place, *(id(table_of(lookup).held) for lookup in lookups[:1]))
        if head and lookups and key not in self.trained and any(map(is_attention, values)):
            with self._reading(f"the loss at {loss.place.cited}"), apart():
                self.trained[key] = Trained(loss, head, float(tensor.detach().sum()))
                self.trained[key].read()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_active:
            with self._reading("the updates"):
                self.updating.before_step(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_active:
            with self._reading("the updates"):
                if self.updating.after_step(optimizer, self.recorder.weights):
                    self.recorder.forget()
            self._on_event()

    def _chose(self, step: Step | None) -> None:
        if step is None or len(chain := step.chain()) < FEWEST:
            return
        is_longer = len(chain) > len(self.sentences.get(step.place, []))
        has_room = step.place in self.sentences or len(self.sentences) < _MOST_READ
        if is_longer and has_room and attentions_after(step.tokens.lookup, step.head):
            self.sentences[step.place] = chain

    def _read_waiting_sentences(self) -> None:
        """While the weights are still those that decoded them. Steps that are trained on are no decoding."""
        for place, steps in list(self.sentences.items()):
            if any(step.is_trained_on for step in steps):
                del self.sentences[place]
            elif place not in self._read_sentences:
                with self._reading(f"the decoding at {place.cited}"), apart():
                    self._read_sentences[place] = begin_sentence(steps)
                    read_sentence(self._read_sentences[place], steps, self._training_of(steps[0]))

    def _training_of(self, step: Step) -> Trained | None:
        table = table_of(step.tokens.lookup).held
        predicting = (each for each in self.trained.values() if each.predicts_next and each.target)
        return next((each for each in predicting if each.target and table_of(each.target.lookup).held is table), None)

    def subject(self, is_final: bool = True) -> Subject:
        """Before the end it has only what is settled: the batches."""
        found = Subject()
        if is_final:
            self._read_waiting_sentences()
            found.parts += [("sentence", sentence) for sentence in self._read_sentences.values()]
            with self._reading("the updates"):
                found.parts += [("updates", updates) for updates in self.updating.observe(self.census)]
        return joined([*(each.subject for each in self.trained.values()), found, self._unread])
