"""How code builds, names and passes a mask, and the edits that several causes share."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

_MASK = re.compile("mask|pad|causal|future|ahead|peek", re.I)
# The keywords under which each of torch's attentions takes a mask.
_MASKS_OF_TORCH = {
    "scaled_dot_product_attention": ("attn_mask", "is_causal"),
    "MultiheadAttention": ("key_padding_mask", "attn_mask"),
    "TransformerEncoderLayer": ("src_key_padding_mask", "src_mask"),
    "TransformerEncoder": ("src_key_padding_mask", "mask"),
    "TransformerDecoderLayer": ("memory_key_padding_mask", "tgt_key_padding_mask", "tgt_mask"),
    "TransformerDecoder": ("memory_key_padding_mask", "tgt_key_padding_mask", "tgt_mask"),
    "Transformer": ("memory_key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask", "tgt_mask"),
}


def is_named_as_a_mask(code: Code) -> bool:
    return bool(_MASK.search(str(code)))


def unused_masks(code: Code) -> list[str]:
    return [name for name in code.unused if _MASK.search(name) and name in code.variables]


def all_arguments(call: Code) -> list[Code]:
    return [*call.arguments, *call.keywords.values()]


def given_masks(call: Code) -> list[Code]:
    return [each for each in all_arguments(call) if each.is_variable and is_named_as_a_mask(each)]


def pass_an_unused_mask(code: Code) -> Iterator[Edit]:
    """Pass on a mask that the function has and does nothing with, as its author must have meant to."""
    for call in (part for part in reversed(code.parts()) if part.is_call()):
        keywords = _MASKS_OF_TORCH.get(call.built_as or call.name)
        for mask in unused_masks(code):
            yield from (each.becomes(mask) for each in all_arguments(call) if str(each) == "None")
            if keywords:
                free = [keyword for keyword in keywords if keyword not in call.keywords]
                yield from (call.with_argument(None, keyword, mask) for keyword in call.most_like(mask, free))
            elif call.callee.is_variable or not isinstance(call.callee.node, ast.Attribute):
                yield call.with_argument(None, "mask" if call.keywords else None, mask)
                yield from (each.becomes(mask) for each in given_masks(call))


def padding_ids(code: Code) -> list[str]:
    """The names for the padding's id that can be used here. A plain number would suit only one vocabulary."""
    stores = (part for part in code.in_file() if part.is_set and not part.inside(ast.FunctionDef, ast.ClassDef))
    known = (store.name for store in stores if code.inside(ast.FunctionDef) or store.precedes(code))
    names = dict.fromkeys([*code.variables, *code.attributes, *known])
    return [name for name in names if re.search(r"(?i)(pad|blank)(ding)?(_?(token|id|idx|index))*$", name)]


_TRIANGLES = ("tril", "triu", "tril_", "triu_", "tril_indices", "triu_indices")


def is_triangle(code: Code) -> bool:
    return code.is_call(*_TRIANGLES)


def diagonal_of(triangle: Code) -> Code | None:
    return triangle.argument(2 if triangle.name.endswith("indices") else 1, "diagonal", "offset", "k")


def with_diagonal(triangle: Code, value: str) -> Edit:
    if diagonal := diagonal_of(triangle):
        return triangle.without(diagonal) if value == "0" and "tril" in triangle.name else diagonal.becomes(value)
    keyword = "offset" if triangle.name.endswith("indices") else "diagonal"
    is_numpys = str(triangle.callee) == triangle.spelt(f"numpy.{triangle.name}")
    return triangle.with_argument(None, "k" if is_numpys else keyword, value) if value != "0" else ()


def with_other_half(triangle: Code) -> Edit:
    """The edit that swaps `tril` and `triu`."""
    old, new = ("tril", "triu") if "tril" in triangle.name else ("triu", "tril")
    return triangle.renamed(triangle.name.replace(old, new))


def complement_of(triangle: Code) -> Edit:
    """The edit that keeps just the cells which this triangle drops: `tril()` becomes `triu(1)`."""
    diagonal, step = diagonal_of(triangle), 1 if "tril" in triangle.name else -1
    if diagonal and diagonal.plus(step) == "0":
        return with_other_half(triangle) + triangle.without(diagonal)
    return with_other_half(triangle) + with_diagonal(triangle, diagonal.plus(step) if diagonal else str(step))
