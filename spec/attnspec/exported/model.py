"""A graph as a torch module."""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto, TensorProto, ValueInfoProto
from torch import Tensor, nn

from attnspec.exported.files import BadGraph, torch_type
from attnspec.exported.steps import Step, Translator
from attnspec.subject import Place
from attnspec.trace.frames import Interpreter

_PRECISIONS = {TensorProto.BFLOAT16: "bfloat16", TensorProto.FLOAT16: "float16"}  # the lowest first
_SLIPS = (BadGraph, RuntimeError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError)


class NodeFailed(Exception):
    """A node cannot run on the values that it was given."""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    dims: tuple[int | str, ...]  # a size that is not fixed has a name, which may be ""

    @staticmethod
    def of(declared: ValueInfoProto) -> "Input":
        kind = declared.type.tensor_type
        if not kind.HasField("shape"):
            raise BadGraph(f"does not say what shape its input `{declared.name}` has.")
        dims = (
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in kind.shape.dim
        )
        return Input(str(declared.name), torch_type(kind.elem_type), tuple(dims))

    def takes(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(self.dims, shape, strict=False)
        return len(shape) == len(self.dims) and all(isinstance(dim, str) or dim == side for dim, side in pairs)

    def __str__(self) -> str:
        return f"`{self.name}` ({', '.join(str(dim or '?') for dim in self.dims)})"


def _listed_parameters(model: ModelProto) -> list[str]:
    """Torch's exporter keeps the signature of the program that it was given."""
    return re.findall(r"PARAMETER target='([^']+)'", "".join(str(entry.value) for entry in model.graph.metadata_props))


def _is_one_number(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() == 1 and tensor.is_floating_point()


class OnnxModel(Interpreter):
    """It takes the graph's inputs in their order, and returns its outputs. It computes in float32.

    Its buffers and parameters have the names that they have in the file. All are buffers until `weights` sorts them.
    """

    def __init__(self, model: ModelProto, path: Path) -> None:
        super().__init__()
        graph, translator = model.graph, Translator(path, model.opset_import)
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = [Input.of(declared) for declared in graph.input if declared.name not in stored]
        self.body = translator.graph(graph, {each.name: each.name for each in self.inputs})
        self._buffers.update(translator.stored)  # `register_buffer` takes no dots
        self.learned_numbers = {
            name for name in _listed_parameters(model) if _is_one_number(translator.stored.get(name))
        }
        for step in self.body.every_step():
            step.numbers = {at: n for at, n in step.numbers.items() if step.inputs[at] not in self.learned_numbers}
        self.repeated: dict[str, torch.Size] = {}  # weights that the file has once for each sample, with that shape
        self.place = Place(type(self).__name__)
        types = {tensor.data_type for tensor in graph.initializer}
        self.precision = next((name for code, name in _PRECISIONS.items() if code in types), "float32")

    def forward(self, *inputs: Tensor) -> tuple[Any, ...]:
        """A tape takes this frame's variables for the call's arguments, so the graph's values are kept out of it."""
        self.place = Place(self.place.component)
        try:
            return tuple(self.body.run(self._given(inputs), self._stand_at))
        except _SLIPS as error:
            raise NodeFailed(f"{self.place.cited} cannot run: {error}") from error

    def _given(self, inputs: tuple[Tensor, ...]) -> dict[str, Any]:
        if len(inputs) != len(self.inputs):
            raise NodeFailed(f"it takes {', '.join(map(str, self.inputs))}, in that order")
        values: dict[str, Any] = {**self._buffers, **self._parameters}
        values |= {name: values[name].expand(shape) for name, shape in self.repeated.items()}
        for declared, tensor in zip(self.inputs, inputs, strict=True):
            if not (isinstance(tensor, Tensor) and declared.takes(tensor.shape)):
                raise NodeFailed(f"the input {declared} cannot have the shape {tuple(getattr(tensor, 'shape', ()))}")
            values[declared.name] = tensor if tensor.dtype == declared.dtype else tensor.to(declared.dtype)
        return values

    def _stand_at(self, step: Step) -> None:
        vars(self)["place"] = step.place  # past the slow `__setattr__` of a module

    def with_own_weights(self) -> "OnnxModel":
        """A copy whose weights a check can overwrite."""
        return self._with(lambda weight: nn.Parameter(weight.detach().clone()))

    def frozen(self) -> "OnnxModel":
        """A copy whose weights a check leaves as they are."""
        return self._with(lambda weight: nn.Parameter(weight.detach(), requires_grad=False))

    def _with(self, change: Callable[[Tensor], nn.Parameter]) -> "OnnxModel":
        other = copy(self)
        other._parameters = {
            name: change(weight) if weight is not None and weight.requires_grad else weight
            for name, weight in self._parameters.items()
        }
        return other
