"""Which ids a model takes for padding."""

import ast
import re

import numpy as np
import torch
from torch import nn

from attnspec.paper.cases import TOKENS
from attnspec.trace.source import methods, text_at
from attnspec.trace.tape import Node, Tape

_NAMED = r"(?i)pad(ding)?(_?(token_)?i(d|dx|ndex)|_token)?$"


def padding_of(tape: Tape, modules: list[nn.Module]) -> dict[str, int]:
    """For each token input: the id that the code compares it with to make a mask."""
    found = _outside_torch(tape) | _compared(tape)
    # A mask that compares with 0 all the same, where the model has been told of another id, hides no padding.
    if 0 in found.values() and (told := _told(modules)) and 0 not in told:
        found = {name: id_ or told[0] for name, id_ in found.items()}
    found = {name: id_ for name, id_ in found.items() if id_ >= 0}  # no token can have another
    # A model that knows a padding id for one sequence has one for the other.
    return {name: found.get(name, id_) for id_ in list(found.values())[:1] for name in TOKENS}


def _compared(tape: Tape) -> dict[str, int]:
    found: dict[str, int] = {}
    for node in tape.nodes:
        ids = node.parents[0].ids if node.parents else None
        if ids and node.value.dtype == torch.bool and (value := _compared_with(node)) is not None:
            mask = any(mix.follows(node) for mix in tape.nodes if mix.op == "softmax" and mix.roots)
            if mask or re.search("pad|mask", text_at(node.place) + node.call.code.co_name, re.IGNORECASE):
                found.setdefault(ids, value)
    return found


def _outside_torch(tape: Tape) -> dict[str, int]:
    """A mask that is made in NumPy, or in a loop, arrives as a constant that marks where one id stands."""
    constants = [node for node in tape.nodes if node.op == "leaf" and not node.learned and len(node.shape) > 1]
    found: dict[str, int] = {}
    for name in (name for name in TOKENS if name in tape.inputs):
        ids = tape.inputs[name].value.numpy()
        marks = (node.value.numpy() == 0 for node in constants if (node.shape[0], node.shape[-1]) == ids.shape)
        for row in (mark.reshape(len(ids), -1, ids.shape[1])[:, -1] for mark in marks):
            for id_ in np.unique(ids):
                if len(np.unique(row)) == 2 and len(np.unique(row == (ids == id_))) == 1:
                    found[name] = int(id_)
    return found


def _told(modules: list[nn.Module]) -> list[int]:
    """The ids that its modules keep. One that is typed into an embedding is no likelier than the mask's own."""
    named = [
        (module, int(value))
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, int) and not isinstance(value, bool) and re.search(_NAMED, name)
        if not isinstance(module, nn.modules.conv._ConvNd)
    ]
    if any(value for _, value in named):
        classes = {type(module): module for module in modules}.values()
        if any(re.search(r"padding_idx=\d", ast.unparse(s)) for m in classes for _, f in methods(m) for s in f.body):
            named = [(module, value) for module, value in named if not isinstance(module, nn.Embedding)]
    return [value for _, value in named]


def _compared_with(node: Node) -> int | None:
    if node.op in ("bool", "to", "logical_not"):
        return 0
    other = node.args[1] if len(node.args) > 1 else None
    if isinstance(other, Node) and other.value.numel() and (other.value == other.value.flatten()[0]).all():
        other = other.value.flatten()[0].item()
    if isinstance(other, int | float) and (node.op in ("eq", "ne") or (node.op == "gt" and other == 0)):
        return int(other)
    return None
