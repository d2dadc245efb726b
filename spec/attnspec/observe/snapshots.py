"""All that a call can leave behind in a module, saved so that each run can start from the same state."""

import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.trace.source import functions_of

_HOOKS = {name for name in vars(nn.Module()) if "hook" in name} | {"_parameters"}


def reachable(root: object) -> Iterator[Any]:
    """Every tensor, list and dict in it, at any depth. An object's attributes count as a dict."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | nn.Parameter):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor | list | dict):
            yield value
        if isinstance(value, dict):
            pending += [item for key, item in value.items() if key not in _HOOKS]
        elif isinstance(value, list | tuple):
            pending += value
        elif not isinstance(value, Tensor) and (isinstance(value, nn.Module) or not callable(value)):
            pending.append(getattr(value, "__dict__", None))


def tensors_held(root: object) -> list[Tensor]:
    """The tensors in an object, at any depth, without its parameters."""
    return [value for value in reachable(root) if isinstance(value, Tensor)]


def _shared_state(module: object) -> Iterator[object]:
    """What its classes hold for all their instances, and the default values of the functions in their files."""
    classes = {type(each) for each in module.modules()} if isinstance(module, nn.Module) else set()
    methods = [method for cls in classes if not cls.__module__.startswith("torch.") for method in functions_of(cls)]
    files = {id(method.__globals__): method.__globals__ for method in methods}
    functions = [inspect.unwrap(f) for scope in files.values() for f in scope.values() if type(f) is FunctionType]
    yield from (getattr(function, "__defaults__", None) for function in (*methods, *functions))
    yield from (held for cls in classes for name, held in vars(cls).items() if not name.startswith("_"))


class Snapshot:
    """The state of a module. Parameters are left out, since no call changes them."""

    def __init__(self, module: object) -> None:
        held = list(reachable([module, *_shared_state(module)]))
        self._containers = [(value, value.copy()) for value in held if not isinstance(value, Tensor)]
        tensors = (value for value in held if isinstance(value, Tensor) and not nn.parameter.is_lazy(value))
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]

    def restore(self) -> None:
        for container, saved in self._containers:
            if isinstance(container, list):
                container[:] = saved
            elif container.keys() != saved.keys() or any(container[key] is not saved[key] for key in saved):
                container.clear()
                for key, value in saved.items():  # a model's output record refuses `update`
                    container[key] = value
        for tensor, numbers in self._tensors:
            if not torch.equal(tensor, numbers):
                tensor.data = numbers.clone()
