"""The error of each stage of each layer, when it is given A's input."""

import re
from collections import Counter

from torch import nn

from attnspec.comparison.alignment import Alignment
from attnspec.comparison.sides import Side
from attnspec.comparison.steps import core, depths
from attnspec.result import StageError
from attnspec.trace.graph import is_dense, is_product
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, NORMS

_IN_A_LAYER = re.compile(r"(.*?\.\d+)(?:\.(.*))?")


def stage_errors(alignment: Alignment, b: Side) -> list[StageError]:
    matching, errors = alignment.matching, {}
    for node, match in matching.matches.items():
        if _kind(core(node)):
            errors[core(node)] = match.error
    parted = {core(parting.link.b): parting.error for parting in alignment.partings}
    paths = {module: name for name, module in b.module.named_modules()} if isinstance(b.module, nn.Module) else {}
    depth, counts, found = depths(matching.b), Counter[tuple[str, str]](), []
    for node in sorted(errors | parted, key=lambda node: node.number):
        path = next((paths[call.module] for call in node.call.chain() if call.module in paths), "")
        if named := _IN_A_LAYER.fullmatch(path):
            layer, path = named[1], named[2] or ""
        else:  # a graph has no modules
            layer = b.name if len(paths) > 1 else f"from attention {(depth.get(node, 0) + 1) // 2}"
        stage = f"{path} {_kind(node) or node.op}".strip()
        counts[layer, stage] += 1
        stage += f" {counts[layer, stage]}" if counts[layer, stage] > 1 else ""
        found.append(StageError(b.name, layer, stage, (errors | parted)[node], node in parted))
    return found


def _kind(node: Node) -> str | None:
    if node.roots and not node.live_parents:
        return "input" if node.op == "input" else "embedding"
    if is_dense(node) or is_product(node):
        return "map" if is_dense(node) else "product"
    if node.op in NORMS | ACTIVATIONS | {"softmax"}:
        return node.op
    return "sum" if node.op == "add" and len(node.live_parents) == 2 else None
