"""What an exporter spells with several nodes, and a tape knows only as one step."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from onnx import GraphProto, NodeProto, helper
from torch import Tensor
from torch.nn import functional

from attnspec.exported.files import BadGraph
from attnspec.exported.operators import ARITHMETIC, Operator

DOMAIN = "attnspec"
_ELEMENTWISE = {*ARITHMETIC, "Erf", "Neg", "Sigmoid", "Softplus", "Tanh"}
_ACTIVATIONS = (functional.gelu, partial(functional.gelu, approximate="tanh"), functional.silu, functional.mish)
_NUMBERS = (-30, -6, -2.5, -1, -0.3, 0, 0.2, 0.9, 2, 3.5, 8, 40, 1000)


@dataclass
class Curve:
    """A value that is made of one other, number by number."""

    source: str
    values: Tensor  # where the source holds _NUMBERS

    @property
    def activation(self) -> Operator | None:
        numbers = torch.tensor(_NUMBERS)
        return next((each for each in _ACTIVATIONS if torch.allclose(self.values, each(numbers), 1e-5, 1e-5)), None)


def curve_of(
    op: str, function: Operator, inputs: list[str], curves: Mapping[str, Curve], stored: Mapping[str, Tensor]
) -> Curve | None:
    """That of a step's result, from those of earlier steps."""
    if op not in _ELEMENTWISE:
        return None
    scalars = {key: t for key in inputs if (t := stored.get(key)) is not None and t.is_floating_point() and not t.dim()}
    given = {key: curves.get(key) or Curve(key, torch.tensor(_NUMBERS)) for key in inputs if key not in scalars}
    if len(sources := {curve.source for curve in given.values()}) != 1:
        return None
    return Curve(sources.pop(), function(*(scalars[key] if key in scalars else given[key].values for key in inputs)))


def with_group_norms(graph: GraphProto) -> list[NodeProto]:
    """Its nodes, with one for each InstanceNormalization between two reshapes, as torch exports a GroupNorm."""
    replaced: dict[int, NodeProto | None] = {}
    nodes = list(graph.node)
    for split, norm, join in _normalised_between_reshapes(nodes, [output.name for output in graph.output]):
        inputs = [*split.input, *norm.input[1:], *join.input[1:]]
        whole = helper.make_node("GroupNorm", inputs, join.output, norm.name, norm.doc_string, DOMAIN)
        whole.attribute.extend(norm.attribute)
        whole.metadata_props.extend(norm.metadata_props)
        replaced |= {id(split): None, id(norm): None, id(join): whole}
    return [kept for node in nodes if (kept := replaced.get(id(node), node)) is not None]


def _normalised_between_reshapes(nodes: list[NodeProto], outputs: list[str]) -> Iterator[list[NodeProto]]:
    readers = Counter([*outputs, *(name for node in nodes for name in node.input)])
    makers = {name: node for node in nodes for name in node.output if readers[name] == 1}
    for last in nodes:
        chain = [last]
        while len(chain) < 3 and chain[0].input and chain[0].input[0] in makers:
            chain.insert(0, makers[chain[0].input[0]])
        if [node.op_type for node in chain] == ["Reshape", "InstanceNormalization", "Reshape"]:
            yield chain


def _group_norm(
    x: Tensor, split: Tensor, gain: Tensor, bias: Tensor, joined: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    is_by_groups = split.tolist() in ([0, len(gain), -1], [len(x), len(gain), -1]) and x.shape[1] % len(gain) == 0
    is_plain = set(gain.tolist()) == {1} and set(bias.tolist()) == {0} and tuple(joined.tolist()) == x.shape
    if not (is_by_groups and is_plain):
        raise BadGraph("InstanceNormalization is supported only as a part of a GroupNorm")
    return functional.group_norm(x, len(gain), eps=epsilon)


OPERATORS: dict[str, Operator] = {"GroupNorm": _group_norm}
