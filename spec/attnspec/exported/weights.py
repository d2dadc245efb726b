"""Which of a graph's constants were learned. The file does not say, and an exporter folds masks and tables too.

A check overwrites what was learned, so a constant counts only if both its use and its numbers are a weight's.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from attnspec.exported.model import OnnxModel
from attnspec.paper.tolerance import close
from attnspec.trace.graph import is_product
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import MOVES, NORMS, PICKS, PRODUCTS, SUMS

Use = Literal["matrix", "norm", "embeddings", "term", "factor"]
_HUGE = 1e3  # as the fill of a mask is, and no weight
_ROWS = 16  # of a table, that are enough to see a formula in it


def sort_constants(model: OnnxModel, tape: Tape) -> None:
    """Make parameters of the weights. `tape` is of a call of this very model."""
    names = {id(tensor): name for name, tensor in model._buffers.items()}
    first_product = next(filter(is_product, tape.nodes), None)
    uses = {node: use for node in tape.nodes if node.roots and (use := _use(node, tape, first_product))}
    for constant, use in ((constant, use) for node, use in uses.items() for constant in node.constants):
        for leaf in _stored_behind(constant):
            name = names.get(id(leaf.tensor), "")
            stored = _for_one_sample(leaf.tensor) if use in ("embeddings", "term") else leaf.tensor
            if name in model._buffers and (kind := _kind(stored, constant.value, use)):
                if stored is not leaf.tensor:
                    model._buffers[name], model.repeated[name] = stored, leaf.tensor.shape
                _make_parameter(model, name, is_drawn=kind == "drawn")
    for name in model.learned_numbers & model._buffers.keys():
        _make_parameter(model, name, is_drawn=True)


def _for_one_sample(stored: Tensor) -> Tensor:
    """At a fixed batch size, an exporter may store a class token once for each sample. It is still one weight."""
    is_repeated = stored.dim() > 2 and len(stored) > 1 and bool((stored == stored[0]).all())
    return stored[:1] if is_repeated else stored


def _make_parameter(model: OnnxModel, name: str, is_drawn: bool) -> None:
    stored = model._buffers.pop(name)
    assert stored is not None
    model._parameters[name] = nn.Parameter(stored, requires_grad=is_drawn)


def _use(step: Node, tape: Tape, first_product: Node | None) -> Use | None:
    if step.op in PRODUCTS or step.op.startswith("conv") or step in tape.lookups:
        return "matrix"
    if step.op in NORMS:
        return "norm"
    if step.op in SUMS or step.op == "cat":
        return "term" if first_product is None or step.follows(first_product) else "embeddings"
    return "factor" if step.op == "mul" else None


def _stored_behind(constant: Node) -> Iterator[Node]:
    """The stored tensors that it is a rearrangement, a multiple or a sum of."""
    if not constant.real:
        return
    if not constant.parents:
        yield constant
    elif constant.op in MOVES | PICKS | SUMS or (constant.op in ("mul", "div") and len(constant.parents) == 1):
        for parent in constant.parents:
            yield from _stored_behind(parent)


def _kind(stored: Tensor, used: Tensor, use: Use) -> Literal["drawn", "kept"] | None:
    """A weight is drawn anew for a check, or kept as it is where it might be something else."""
    table = stored.squeeze()
    if stored.numel() < 2 or not (peak := float(stored.abs().max())) < _HUGE:
        return None
    is_uniform = bool(stored.min() == stored.max())
    if use == "norm":
        return "drawn"
    if use == "matrix":
        is_a_pattern = not is_uniform and _has_few_values(table)  # a permutation, say
        return None if is_a_pattern or (is_uniform and peak) else "drawn"
    if use == "embeddings" and peak == 0 and table.dim() == 2:  # learned positions as they may start
        return "drawn"
    if is_uniform:  # a bias or a gain as it starts, or a mask that hides nothing
        return "kept" if peak == 0 or (use == "factor" and table.dim() == 1) else None
    return "drawn" if _looks_learned(stored, used, use) else None


def _looks_learned(stored: Tensor, used: Tensor, use: Use) -> bool:
    """Whether a constant whose numbers vary is a weight, and not a mask, a table of positions or the like."""
    table = stored.squeeze()
    if _has_few_values(table) or bool((table == table.round()).all()):
        return False
    if table.dim() == 1:
        is_for_each_feature = used.dim() > 0 and used.shape[-1] > 1
        return is_for_each_feature and not _follows_a_formula(table[:, None])
    return use != "factor" and not _is_a_fixed_table(stored)


def _has_few_values(table: Tensor) -> bool:
    first = table.flatten()[:4096]
    return len(first.unique()) <= min(3, len(first) // 2) and len(table.unique()) <= 3


def _is_a_fixed_table(stored: Tensor) -> bool:
    """Sinusoids, right or wrong, or a bias that grows with the distance."""
    rows = stored.reshape(-1, stored.shape[-1])[:_ROWS]
    starts_at_angle_0 = 0 < len(rows[0].unique()) <= 2 and bool(rows[0].any())
    lengths = rows.norm(dim=1)[1:].numpy()
    lies_on_circles = len(lengths) > 1 and close(lengths, lengths[0])  # sin² + cos² = 1
    return starts_at_angle_0 or lies_on_circles or _follows_a_formula(rows) or _is_by_distance(stored)


def _follows_a_formula(rows: Tensor) -> bool:
    """Whether a third of the columns are waves or lines, where x[t−1] + x[t+1] is always one multiple of x[t]."""
    if len(rows) < 5:
        return False
    middle, around = rows[2:-1].double(), (rows[1:-2] + rows[3:]).double()  # some code leaves row 0 at zero
    multiple = (middle * around).sum(0) / middle.square().sum(0)
    fits = (around - multiple * middle).abs().amax(0) <= 1e-4 * middle.abs().amax(0)
    return bool(fits.float().mean() >= 1 / 3)


def _is_by_distance(stored: Tensor) -> bool:
    is_square = stored.dim() > 1 and stored.shape[-1] == stored.shape[-2]
    return is_square and torch.equal(stored[..., 1:, 1:], stored[..., :-1, :-1])
