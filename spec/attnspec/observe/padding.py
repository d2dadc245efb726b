"""Which ids a model takes for padding."""

import ast
import re

import numpy as np
import torch
from torch import nn

from attnspec.paper.cases import TOKENS
from attnspec.paper.oracle import Array
from attnspec.trace.graph import is_dense, is_product, upstream
from attnspec.trace.source import methods, text_at
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import EQUALITIES, FILLS

_PADDING_ATTRIBUTE = re.compile(r"pad(ding)?(_?(token_)?i(d|dx|ndex)|_token)?$", re.IGNORECASE)


def padding_of(tape: Tape, modules: list[nn.Module]) -> dict[str, int]:
    """For each token input: the id that the code compares it with to make a mask."""
    found = _ids_compared_outside_torch(tape) | _ids_compared_in_torch(tape)
    # A mask that compares with 0 although the model is told of another id hides no padding, so pad with that id.
    if 0 in found.values() and (stated := _stated_ids(modules)) and 0 not in stated:
        found = {name: id_ or stated[0] for name, id_ in found.items()}
    found = {name: id_ for name, id_ in found.items() if id_ >= 0}  # no token has a negative id
    if not found:
        return {}
    first = next(iter(found.values()))  # a model that knows a padding id for one sequence has one for the other
    return {name: found.get(name, first) for name in TOKENS}


def _ids_compared_in_torch(tape: Tape) -> dict[str, int]:
    found: dict[str, int] = {}
    for node in tape.nodes:
        tokens = node.parents[0].ids if node.parents else None
        id_ = _compared_with(node) if tokens and node.value.dtype == torch.bool else None
        if tokens and id_ is not None and _is_meant_as_mask(node, tape):
            found.setdefault(tokens, id_)
    return found


def _compared_with(comparison: Node) -> int | None:
    if comparison.op in ("bool", "to", "logical_not"):
        return 0
    other = comparison.args[1] if len(comparison.args) > 1 else None
    if isinstance(other, Node) and len(other.value.unique()) == 1:
        other = other.value.flatten()[0].item()
    singles_out_one_id = comparison.op in EQUALITIES or (comparison.op == "gt" and other == 0)
    return int(other) if singles_out_one_id and isinstance(other, int | float) else None


def _is_meant_as_mask(comparison: Node, tape: Tape) -> bool:
    """Whether a comparison reaches a softmax or is applied to scores.

    One that is dropped before that counts if its line or its function mentions padding or a mask.
    """
    if any(node.follows(comparison) and _takes_scores(node) for node in tape.nodes):
        return True
    words = f"{text_at(comparison.place)} {comparison.call.code.co_name}".lower()
    return "pad" in words or "mask" in words


def _takes_scores(node: Node) -> bool:
    if node.op in FILLS and node.roots:
        return all(map(is_product, upstream([node], lambda other: is_product(other) or is_dense(other))))
    return node.op == "softmax" and bool(node.roots)


def _ids_compared_outside_torch(tape: Tape) -> dict[str, int]:
    """The padding ids of masks made in NumPy or in a loop, which arrive as constants that mark where one id stands."""
    constants = [node for node in tape.nodes if node.op == "leaf" and not node.learned and len(node.shape) > 1]
    found: dict[str, int] = {}
    for name in (name for name in TOKENS if name in tape.inputs):
        ids = tape.inputs[name].value.numpy()
        batch, length = ids.shape
        for constant in constants:
            if (constant.shape[0], constant.shape[-1]) == (batch, length):
                last_rows = constant.value.numpy().reshape(batch, -1, length)[:, -1] == 0
                found.update((name, int(id_)) for id_ in np.unique(ids) if _marks(last_rows, ids == id_))
    return found


def _marks(mask: Array, cells: Array) -> bool:
    """Whether the mask tells these cells from the others, in either polarity."""
    return not cells.all() and (np.array_equal(mask, cells) or np.array_equal(mask, ~cells))


def _stated_ids(modules: list[nn.Module]) -> list[int]:
    """The padding ids that the modules keep. A literal `padding_idx` is left out, since it may be the mistake."""
    stated = [
        (module, int(value))
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, int) and not isinstance(value, bool) and _PADDING_ATTRIBUTE.search(name)
    ]
    one_of_each_class = {type(module): module for module in modules}.values()
    if any(id_ for _, id_ in stated) and any(map(_has_a_literal_padding_idx, one_of_each_class)):
        return [id_ for module, id_ in stated if not isinstance(module, nn.Embedding)]
    return [id_ for _, id_ in stated]


def _has_a_literal_padding_idx(module: nn.Module) -> bool:
    keywords = (node for _, method in methods(module) for node in ast.walk(method) if isinstance(node, ast.keyword))
    numbers = (node for node in keywords if isinstance(node.value, ast.Constant) and node.value.value is not None)
    return any(node.arg == "padding_idx" for node in numbers)
