"""The names by which a tape knows operations. All spellings of one operation meet here, before it is recorded.

An operation that is not listed goes by torch's name for it, without underscores at the ends: `add_` is `add`.
"""

from functools import cache
from typing import Any

_OTHER_SPELLINGS = {
    "add": "iadd radd",
    "sub": "isub rsub subtract",
    "mul": "imul rmul multiply",
    "div": "idiv rdiv truediv itruediv rtruediv divide true_divide",
    "neg": "negative",
    "matmul": "rmatmul mm bmm",
    "softmax": "safe_softmax",
    "sigmoid": "expit",
    "max": "amax",
    "norm": "vector_norm",
    "gt": "greater",
    "ge": "greater_equal",
    "lt": "less",
    "le": "less_equal",
    "ne": "not_equal",
    "reshape": "reshape_as view_as flatten unflatten ravel",
    "transpose": "swapaxes swapdims t T mT H mH adjoint permute movedim moveaxis",
    "expand": "expand_as broadcast_to",
    "repeat": "tile",
    "split": "split_with_sizes tensor_split hsplit vsplit dsplit chunk unbind",
    "cat": "concat concatenate hstack vstack row_stack column_stack",
    "stack": "dstack",
    "getitem": "narrow select",
    "gather": "take_along_dim",
    "flip": "fliplr flipud",
    "to": "cuda type_as",
    "type": "float double half bfloat16 long int",
    "detach": "data",
}
_USUAL = {other: usual for usual, others in _OTHER_SPELLINGS.items() for other in others.split()}

RESHAPES = frozenset({"view", "reshape"})
REARRANGEMENTS = RESHAPES | {
    *("transpose", "squeeze", "unsqueeze", "expand", "repeat", "repeat_interleave", "split", "cat", "stack"),
    *("getitem", "setitem", "index_select", "copy", "overwrite", "pad", "flip", "roll", "unfold"),
    "pixel_unshuffle",
}
CASTS = frozenset({"to", "type"})
_COPIES = frozenset({"contiguous", "clone", "cpu", "detach", "requires_grad", "tensor", "as_tensor", "dropout"})
MOVES = REARRANGEMENTS | CASTS | _COPIES  # they keep every number as it is; on a tape, dropout drops nothing
PICKS = frozenset({"getitem", "gather", "index_select"})

SUMS = frozenset({"add", "sub"})
SCALINGS = frozenset({"mul", "div"})
PRODUCTS = frozenset({"matmul", "einsum", "baddbmm", "addmm", "linear", "conv1d", "tensordot"})
POOLS = frozenset({"sum", "mean", "max"})
CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
RESAMPLINGS = frozenset(
    {f"{how}{kind}_pool{axes}d" for how in ("", "adaptive_") for kind in ("max", "avg") for axes in (1, 2, 3)}
    | {"interpolate", "conv_transpose1d", "conv_transpose2d", "grid_sample"}
)
REDUCTIONS = frozenset({"sum", "mean", "var", "std", "var_mean", "std_mean", "norm"})  # those that norms are made of
NORMS = frozenset({"layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm", "normalize"})
SOFTMAXES = frozenset({"softmax", "log_softmax", "exp"})
ACTIVATIONS = frozenset(
    "relu relu6 gelu silu elu selu celu leaky_relu prelu mish tanh sigmoid softplus hardtanh hardswish".split()
)
RECURRENT = frozenset(kind + cell for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell"))
RANDOM = frozenset("rand rand_like randn randn_like randint randint_like randperm bernoulli normal uniform".split())

TRIANGLES = frozenset({"tril", "triu"})
ORDERINGS = frozenset({"gt", "ge", "lt", "le"})
EQUALITIES = frozenset({"eq", "ne"})
FILLS = frozenset({"masked_fill", "where"})


def spelling(func: Any) -> str:
    """Torch's own name for a function, a method, an operator or a property such as `.T`."""
    name: str = getattr(func, "__name__", "")
    if name == "__get__":
        name = func.__self__.__name__
    return name.strip("_").removeprefix("linalg_").removeprefix("special_")


@cache
def op_name(func: Any) -> str:
    name = spelling(func)
    return "dropout" if "dropout" in name else _USUAL.get(name, name)


def einsum_name(equation: str) -> str:
    """What an einsum is when it is no matrix product."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    factors = terms.split(",")
    lined_up = all(result.endswith(f) or (result in factors and result.startswith(f)) for f in factors)
    if len(factors) > 1 and lined_up:
        return "mul"  # it sums over no axis
    if arrow and len(factors) == 2 and factors[0] == factors[1] != result:
        return "sum"  # of the products of two values with the same axes
    return "einsum"
