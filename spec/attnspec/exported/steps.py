"""Turn a graph's nodes into steps that torch can run."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto, defs, helper
from torch import Tensor

from attnspec.exported import fused, idioms, operators
from attnspec.exported.citations import place_of
from attnspec.exported.files import BadGraph, tensor_of
from attnspec.exported.operators import Operator
from attnspec.subject import Place

_ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.bool: TensorProto.BOOL,
    torch.int32: TensorProto.INT32,
    torch.uint8: TensorProto.UINT8,
}


@dataclass
class Step:
    """One node. Its inputs and outputs are keys of one table of values; an input that is left out has the key ""."""

    op: str
    place: Place
    function: Operator
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    numbers: dict[int, float] = field(default_factory=dict)  # by position, the inputs to pass as Python numbers
    branches: tuple["Body", ...] = ()  # of an If: for false, and for true

    def reads(self) -> set[str]:
        inner = (keys for body in self.branches for keys in (body.outputs, *(step.reads() for step in body.steps)))
        return set(self.inputs).union(*inner)


@dataclass
class Body:
    steps: list[Step]
    outputs: list[str]

    def run(self, values: dict[str, Any], before: Callable[[Step], None] = lambda _: None) -> list[Any]:
        for step in self.steps:
            before(step)
            inputs = [step.numbers.get(at, values[key] if key else None) for at, key in enumerate(step.inputs)]
            if step.branches:
                results = step.branches[bool(inputs[0])].run(values, before)
            else:
                results = step.function(*inputs, **step.attributes)
            is_one = isinstance(results, Tensor) or step.op == "SplitToSequence"
            values.update(zip(step.outputs, [results] if is_one else results, strict=False))
        return [values.get(key) for key in self.outputs]

    def every_step(self) -> list[Step]:
        inner = (each for step in self.steps for branch in step.branches for each in branch.every_step())
        return [*self.steps, *inner]


class Translator:
    """`stored` collects the constants of a graph and of its branches."""

    def __init__(self, path: Path, opsets: Iterable[OperatorSetIdProto]) -> None:
        self.path, self.count = path, 0
        self.opset = max((each.version for each in opsets if each.domain in ("", "ai.onnx")), default=0)
        self.stored: dict[str, Tensor] = {}

    def graph(self, graph: GraphProto, outer: Mapping[str, str], prefix: str = "") -> Body:
        """`outer` has the key of each name that is known already. Two branches may use one name, so keys differ."""
        keys, steps = {"": "", **outer}, []
        for tensor in graph.initializer:
            keys[tensor.name] = f"{prefix}{tensor.name}"
            self.stored[keys[tensor.name]] = tensor_of(tensor, self.path)
        for node in idioms.with_group_norms(graph):
            step = self._step(node, keys, prefix)
            if step.op == "Constant" and step.outputs and step.attributes:
                self.stored[step.outputs[0]] = step.function(**step.attributes)
            else:
                steps.append(step)
            keys |= zip(node.output, step.outputs, strict=True)
        if missing := [output.name for output in graph.output if output.name not in keys]:
            raise BadGraph(f"is damaged: no node makes its output `{missing[0]}`.")
        return _with_activations(Body(steps, [keys[output.name] for output in graph.output]), self.stored)

    def _step(self, node: NodeProto, keys: Mapping[str, str], prefix: str) -> Step:
        self.count += 1
        place = place_of(node, self.count, self.path)
        if missing := [name for name in node.input if name not in keys]:
            raise BadGraph(f"is damaged, or not in order: {place.cited} reads `{missing[0]}`, which nothing has made.")
        inputs, outputs = [keys[name] for name in node.input], [name and f"{prefix}{name}" for name in node.output]
        if node.op_type == "If":
            graphs = {attribute.name: attribute.g for attribute in node.attribute}
            sides = [graphs.get(side, GraphProto()) for side in ("else_branch", "then_branch")]
            branches = tuple(self.graph(side, keys, f"{place.line}.{at}/") for at, side in enumerate(sides))
            return Step("If", place, bool, inputs, outputs, {}, branches=branches)
        step = self.call(node, place, inputs, outputs, node.attribute)
        if step.op in operators.ARITHMETIC:  # as the code had it
            scalars = [at for at, key in enumerate(inputs) if key in self.stored and not self.stored[key].dim()]
            step.numbers = {at: self.stored[inputs[at]].item() for at in scalars[-1:]}
        return step

    def call(
        self, node: NodeProto, place: Place, inputs: list[str], outputs: list[str], given: Iterable[AttributeProto]
    ) -> Step:
        given = list(given)
        while inputs and not inputs[-1]:
            inputs.pop()
        if not (function := self._operator(node)):
            return Step(node.op_type, place, Expansion(self, node, given, place), inputs, outputs, {})
        attributes = {attribute.name: self._value(attribute, place) for attribute in given}
        if node.op_type == "Split" and not node.domain:
            attributes["num_outputs"] = len(outputs)
        try:
            inspect.signature(function).bind(*inputs, **attributes)
        except TypeError as error:
            raise BadGraph(f"uses {node.op_type} at {place.cited} in a way that is not supported: {error}.") from error
        return Step(node.op_type, place, function, inputs, outputs, attributes)

    def _operator(self, node: NodeProto) -> Operator | None:
        name = node.op_type
        if node.domain not in ("", "ai.onnx"):
            return {fused.DOMAIN: fused.OPERATORS, idioms.DOMAIN: idioms.OPERATORS}.get(node.domain, {}).get(name)
        if self.opset < 13 and name in operators.BEFORE_OPSET_13:
            return operators.BEFORE_OPSET_13[name]
        return operators.OPERATORS.get(name) or fused.IN_THE_STANDARD_DOMAIN.get(name)

    def _value(self, attribute: AttributeProto, place: Place) -> Any:
        is_set = attribute.type in AttributeProto.AttributeType.values() and not attribute.ref_attr_name
        if (value := helper.get_attribute_value(attribute) if is_set else None) is None:
            raise BadGraph(f"is damaged: the attribute `{attribute.name}` of {place.cited} has no value.")
        if isinstance(value, TensorProto):
            return tensor_of(value, self.path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _with_activations(body: Body, stored: Mapping[str, Tensor]) -> Body:
    """With one step for each activation that is written out. Its product would otherwise pass for a gate."""
    curves: dict[str, idioms.Curve] = {}
    activated = set()
    for step in body.steps:
        if step.outputs and (curve := idioms.curve_of(step.op, step.function, step.inputs, curves, stored)):
            curves[step.outputs[0]] = curve
            if activation := curve.activation:
                step.op, step.function, step.inputs, step.numbers = "activation", activation, [curve.source], {}
                activated.add(curve.source)
    inner = {key for key, curve in curves.items() if curve.source in activated}
    kept, read = [], set(body.outputs)
    for step in reversed(body.steps):
        if inner.isdisjoint(step.outputs) or not read.isdisjoint(step.outputs):
            kept.append(step)
            read |= step.reads()
    return Body(kept[::-1], body.outputs)


class Expansion:
    """An operator that onnx defines by others, such as Attention. Its body may depend on the types that it is given."""

    def __init__(self, outer: Translator, node: NodeProto, given: list[AttributeProto], place: Place) -> None:
        self.path, self.opset, self.place = outer.path, outer.opset, place
        is_standard = node.domain in ("", "ai.onnx") and isinstance(node.op_type, str)
        schema = (
            defs.get_schema(node.op_type, self.opset) if is_standard and defs.has(node.op_type, self.opset) else None
        )
        if not (schema and (schema.has_function or schema.has_context_dependent_function)):  # type: ignore[attr-defined]
            raise BadGraph(_unknown(node, place))
        self.node = helper.make_node(node.op_type, node.input, node.output)
        self.node.attribute.extend(given)
        self._bodies: dict[tuple[bytes, ...], tuple[list[str], Body]] = {}

    def __call__(self, *inputs: Tensor | None) -> list[Any]:
        types = tuple(map(_type_of, inputs))
        if types not in self._bodies:
            self._bodies[types] = self._body(types)
        names, body = self._bodies[types]
        return body.run(dict.fromkeys(names) | dict(zip(names, inputs, strict=False)))

    def _body(self, types: tuple[bytes, ...]) -> tuple[list[str], Body]:
        schema: Any = defs.get_schema(self.node.op_type, self.opset)
        if schema.has_context_dependent_function:
            text = schema.get_context_dependent_function(self.node.SerializeToString(), list(types))
            function = FunctionProto.FromString(text)
        else:
            function = schema.function_body
        if not function.node:
            raise BadGraph("onnx cannot write it out for these inputs and attributes")
        given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
        given |= {attribute.name: attribute for attribute in self.node.attribute}
        inner = Translator(self.path, function.opset_import)
        steps = [
            inner.call(node, self.place, list(node.input), list(node.output), _resolved(node, given))
            for node in function.node
        ]
        return list(function.input), Body(steps, list(function.output))


def _type_of(value: Tensor | None) -> bytes:
    if value is None:
        return b""
    described = helper.make_tensor_type_proto(_ONNX_TYPES.get(value.dtype, TensorProto.INT64), value.shape)
    return bytes(described.SerializeToString())


def _resolved(node: NodeProto, given: Mapping[str, AttributeProto]) -> Iterable[AttributeProto]:
    """The attributes of a node in a function's body, where some stand for those of the call."""
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            yield attribute
        elif attribute.ref_attr_name in given:
            passed = AttributeProto()
            passed.CopyFrom(given[attribute.ref_attr_name])
            passed.name = attribute.name
            yield passed


def _unknown(node: NodeProto, place: Place) -> str:
    name = f"{node.domain}.{node.op_type}".lstrip(".")
    is_quantised = any(word in name for word in ("Quant", "quantize", "QLinear", "Integer", "NBits"))
    advice = (
        "Check the model as it was before it was quantised." if is_quantised else "docs/onnx.md lists those it has."
    )
    return f"uses the operator {name} at {place.cited}, which attnspec does not have. {advice}"
