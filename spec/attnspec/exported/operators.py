"""ONNX's basic operators in torch, spelt as a tape knows them. The others have function bodies in onnx itself.

Inputs are passed by position and attributes by name. Where a later opset turns an attribute into an input, one
parameter takes either.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnspec.exported.files import BadGraph, torch_type

Operator = Callable[..., Any]
Ints = Tensor | Sequence[int]


def _ints(value: Ints | None) -> list[int]:
    if isinstance(value, Tensor):
        listed = value.tolist()
        return listed if isinstance(listed, list) else [listed]
    return list(value or ())


def _unary(function: Callable[[Tensor], Tensor]) -> Operator:
    return lambda x: function(x)


def _binary(function: Callable[[Any, Any], Tensor]) -> Operator:
    return lambda a, b: function(a, b)


def _divide(a: Tensor | float, b: Tensor | float) -> Any:
    is_real = any(x.dtype.is_floating_point if isinstance(x, Tensor) else isinstance(x, float) for x in (a, b))
    return a / b if is_real else torch.div(a, b, rounding_mode="trunc")


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == torch_type(to) else x.to(torch_type(to))


def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == like.dtype else x.to(like.dtype)


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    given = (value, value_float, value_floats, value_int, value_ints)
    return torch.as_tensor(next(each for each in given if each is not None))


def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(_ints(shape)) if value is None else torch.full(_ints(shape), value.item(), dtype=value.dtype)


def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    return torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[at] if side == 0 and not allowzero else side for at, side in enumerate(_ints(shape))])


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added = _ints(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.dim() + len(added)) for axis in added), x)


def _expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = _ints(shape)
    wanted, own = [1] * (x.dim() - len(wanted)) + wanted, [1] * (len(wanted) - x.dim()) + list(x.shape)
    return x.expand([have if side == 1 else side for side, have in zip(wanted, own, strict=True)])


def _concat(*pieces: Tensor, axis: int) -> Tensor:
    """An empty cache is left out."""
    filled = [piece for piece in pieces if piece.shape[axis]] or list(pieces)
    return filled[0] if len(filled) == 1 else torch.cat(filled, axis)


def _split(x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 1) -> Sequence[Tensor]:
    pieces: Sequence[Tensor] = x.split(_ints(split) or -(-x.shape[axis] // num_outputs), axis)
    return pieces


def _split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None and not keepdims:
        return list(x.unbind(axis))
    return list(x.split(1 if split is None else split.tolist(), axis))


def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    firsts = _ints(starts)
    spans = zip(firsts, _ints(ends), _ints(steps) or [1] * len(firsts), strict=True)
    for axis, span in zip(_ints(axes) or range(len(firsts)), spans, strict=True):
        picked = range(x.shape[axis])[slice(*span)]
        if picked.step > 0:
            x = _along(x, axis, slice(picked.start, picked.stop, picked.step))
        else:
            x = x.index_select(axis, torch.tensor(picked, dtype=torch.long))
    return x


def _along(x: Tensor, axis: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * (axis % x.dim()), index)]


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _along(x, axis, indices if indices.dim() else indices.item())


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    ones = [1] * (indices.dim() - 1)
    batch = [torch.arange(x.shape[axis]).reshape(-1, *ones[axis + 1 :]) for axis in range(batch_dims)]
    return x[(*batch, *indices.unbind(-1))]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction != "none":
        return x.index_put(indices.unbind(-1), updates, accumulate=_only(reduction, "add"))
    result = x.clone()
    result[indices.unbind(-1)] = updates
    return result


def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    scatter = x.scatter_add if reduction != "none" and _only(reduction, "add") else x.scatter
    return scatter(axis, indices.long() % x.shape[axis], updates)


def _only(value: str, supported: str) -> bool:
    if value != supported:
        raise BadGraph(f"`{value}` is not supported")
    return True


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    hot = (indices[..., None] == torch.arange(int(depth.item()))).to(values.dtype).movedim(-1, axis)
    off, on = values.tolist()
    return hot if (off, on) == (0, 1) else hot * (on - off) + off


def _pad(x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    _only(mode, "constant")
    widths, padded = _ints(pads), [axis % x.dim() for axis in _ints(axes) or range(x.dim())]
    ends = dict(zip(padded, zip(widths, widths[len(padded) :], strict=False), strict=True))
    from_the_last = [width for axis in reversed(range(x.dim())) for width in ends.get(axis, (0, 0))]
    return functional.pad(x, from_the_last, value=0 if value is None else float(value))


def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k.item())
    return x.triu(diagonal) if upper else x.tril(diagonal)


def _cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = _ints(axis)
    sums = x.flip(along).cumsum(along, dtype=x.dtype).flip(along) if reverse else x.cumsum(along, dtype=x.dtype)
    return sums - x if exclusive else sums


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def run(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        along = _ints(axes)
        if not along and noop_with_empty_axes:
            return x
        result = function(x, dim=along[0] if len(along) == 1 else along or list(range(x.dim())), keepdim=bool(keepdims))
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return run


def _product(x: Tensor, dim: int | list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim)), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Tensor]:
    return tuple(x.topk(int(k.item()), axis, bool(largest)))


def _arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = (a.T if transA else a) @ (b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is None:
        return result
    return result + (c if beta == 1 else c * beta)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = 1,
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Sequence[int] = (),
    strides: Any = 1,
) -> Tensor:
    if auto_pad != "VALID":
        _only(auto_pad, "NOTSET")
    if any(pads):
        x = _pad(x, pads, axes=range(2, x.dim()))
    convolve = {3: functional.conv1d, 4: functional.conv2d, 5: functional.conv3d}[x.dim()]
    return convolve(x, weight, bias, strides, 0, dilations, group)


def _layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    if gain.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, gain, bias, epsilon)
    result = functional.layer_norm(x, shape, eps=epsilon) * gain
    return result if bias is None else result + bias


def _batch_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        return functional.batch_norm(x, None, None, gain, bias, training=True, eps=epsilon)
    return functional.batch_norm(x, mean.detach(), variance.detach().abs(), gain, bias, eps=epsilon)


def _group_norm(
    x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, exporters spell it with InstanceNormalization, which a tape would not read as one norm."""
    return functional.group_norm(x, num_groups, gain, bias, epsilon)


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> Sequence[Tensor]:
    """It drops nothing, as on a tape."""
    return x, torch.ones(x.shape, dtype=torch.bool)


def _old_softmax(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    """Before opset 13, it runs over all the axes from `axis` on."""
    if axis % x.dim() == x.dim() - 1:
        return function(x, -1)
    return function(x.flatten(axis), -1).reshape(x.shape)


BEFORE_OPSET_13: dict[str, Operator] = {
    "Softmax": partial(_old_softmax, torch.softmax),
    "LogSoftmax": partial(_old_softmax, torch.log_softmax),
}
# One of their two operands may be a Python number.
ARITHMETIC: dict[str, Operator] = {
    "Add": _binary(operator.add),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul),
    "Div": _divide,
    "Pow": _binary(operator.pow),
}
_UNARY = "Abs Ceil Cos Erf Exp Floor IsNaN Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh".split()
_BINARY: dict[str, Operator] = {
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Or": operator.or_,
    "Xor": operator.xor,
}
_REDUCTIONS: dict[str, Operator] = {
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
}
OPERATORS: dict[str, Operator] = {
    **ARITHMETIC,
    **{name: _unary(getattr(torch, name.lower())) for name in _UNARY},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "ArgMax": _arg_max,
    "BatchNormalization": _batch_norm,
    "BitwiseNot": _unary(torch.bitwise_not),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": _convolution,
    "CumSum": _cumulative_sum,
    "Dropout": _dropout,
    "Einsum": lambda *factors, equation: torch.einsum(equation, *factors),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "Max": lambda *values: reduce(torch.maximum, values),
    "Min": lambda *values: reduce(torch.minimum, values),
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a % b,
    "NonZero": lambda x: x.nonzero().T,
    "Not": _unary(torch.logical_not),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda items, position: items[position.item()],
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x: torch.tensor(prod(x.shape)),
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": _unary(functional.softplus),
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}
