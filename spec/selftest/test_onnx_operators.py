"""Each operator that attnspec runs gives what onnxruntime gives."""

from pathlib import Path

import numpy as np
import pytest
import torch

onnxruntime = pytest.importorskip("onnxruntime")

from onnx import TensorProto, helper, numpy_helper  # noqa: E402

from attnspec.exported import fused, operators  # noqa: E402
from attnspec.exported.model import OnnxModel  # noqa: E402

RANDOM = np.random.default_rng(23)


def real(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(*numbers, dtype=np.int64):
    return np.array(numbers, dtype)


def scalar(number):
    return np.array(number, np.int64 if isinstance(number, int) else np.float32)


def case(op, *inputs, opset=21, outputs=1, **attributes):
    return op, inputs, opset, outputs, attributes


def microsoft(op, *inputs, **attributes):
    return case(op, *inputs, domain=fused.DOMAIN, **attributes)


X, Y, POSITIVE, GAIN, SHIFT = real(2, 3, 8), real(2, 3, 8), np.abs(real(2, 3, 8)) + 0.1, real(8), real(8)
A, B, WHOLE = X > 0, Y > 0, ints(-7, -3, 0, 4, 9)
Q, K, V = real(2, 4, 3, 8), real(2, 2, 5, 8), real(2, 2, 5, 8)
WIDE, ANGLES, POSITIONS = real(2, 3, 32), real(9, 4), ints([0, 1, 2], [4, 5, 7])
KEEP = ints([1, 1, 1], [1, 1, 0], dtype=np.int32)
LAST_KEYS, TOTAL = ints(2, 2, dtype=np.int32), np.array(3, np.int32)
ODD = np.array([np.inf, -np.inf, np.nan, 1], np.float32)
UNARY = (
    "Abs Ceil Cos Erf Exp Floor Identity Neg Relu Round Shape Sigmoid Sign Sin Size Softplus Tanh Softmax LogSoftmax"
)
CASES = [
    *(case(op, X) for op in f"{UNARY} Flatten Transpose Trilu LeakyRelu Dropout".split()),
    *(case(op, POSITIVE) for op in ("Log", "Reciprocal", "Sqrt")),
    *(case(op, POSITIVE, GAIN) for op in "Add Sub Mul Div Pow Max Min Sum".split()),
    *(case(op, WHOLE, scalar(4)) for op in "Div Mod Equal Greater GreaterOrEqual Less LessOrEqual".split()),
    *(case(op, WHOLE, scalar(6)) for op in ("BitwiseAnd", "BitwiseOr")),
    *(case(op, A, B) for op in ("And", "Or", "Xor")),
    *(case(f"Reduce{kind}", X, ints(0, -1), keepdims=0) for kind in "L2 Max Mean Min Prod Sum L1 SumSquare".split()),
    case("Sub", scalar(1.0), X),
    case("Div", scalar(1.0), POSITIVE),
    case("Mod", WHOLE, scalar(4), fmod=1),
    case("ReduceMean", X, opset=11, axes=[-1]),
    case("ReduceSum", X),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("ArgMax", X.round(), axis=2, select_last_index=1),
    case("BatchNormalization", X, real(3), real(3), real(3), POSITIVE[0, :, 0]),
    case("BitwiseNot", WHOLE),
    case("Cast", X * 3, to=TensorProto.INT32),
    case("CastLike", A, X),
    case("Clip", X, None, scalar(0.5)),
    case("Clip", X, opset=10, min=-0.5, max=0.5),
    case("Concat", X, X[:, :0], Y, axis=1),
    case("Constant", value_ints=[1, 2]),
    case("ConstantOfShape", ints(2, 3), value=numpy_helper.from_array(ints(7))),
    case("Conv", X, real(4, 3, 3), real(4), pads=[2, 0]),
    case("Conv", real(1, 4, 8, 8), real(6, 2, 2, 2), strides=[2, 2], group=2),
    case("CumSum", X, scalar(1), exclusive=1, reverse=1),
    case("Einsum", X, Y, equation="bid,bjd->bij"),
    case("Expand", X[:, :1], ints(4, 1, 3, 1)),
    case("Gather", X, ints([0, -1], [2, 1]), axis=1),
    case("Gather", X, scalar(-1), axis=-1),
    case("GatherElements", X[0], ints([0, -1], [2, 1], [7, 3]), axis=1),
    case("GatherND", X, ints([0, 1], [1, -1])),
    case("GatherND", X, ints([[0], [2]], [[1], [1]]), batch_dims=1),
    case("Gelu", X, approximate="tanh"),
    case("Gemm", X[0], Y[0], real(3), alpha=0.5, beta=2.0, transB=1),
    case("Gemm", X[0], Y[0], transA=1),
    case("GroupNormalization", real(2, 4, 3), real(4), real(4), num_groups=2),
    case("IsInf", ODD, detect_positive=0),
    case("IsNaN", ODD),
    case("LayerNormalization", X, GAIN, SHIFT, epsilon=0.1),
    case("LayerNormalization", X, X[0], axis=1),
    case("MatMul", X, real(8, 5)),
    case("NonZero", A),
    case("Not", A),
    case("OneHot", ints([0, 2]), scalar(3), np.array([-1, 2], np.float32), axis=1),
    case("Pad", X, ints(0, 1, 0, 0, -1, 2), scalar(3.0)),
    case("Pad", X, ints(1, 2), None, ints(-2)),
    case("Range", scalar(9), scalar(1), scalar(-3)),
    case("Reshape", X, ints(0, -1, 2)),
    case("ScatterElements", X[0], ints([1, -1]), real(1, 2), axis=1, reduction="add"),
    case("ScatterND", X, ints([0, 1], [1, 2]), real(2, 8)),
    case("Shape", X, start=-2, end=-1),
    case("Slice", X, ints(1, -1), ints(2**63 - 1, -(2**63)), ints(2, 1), ints(3, -1)),
    case("Slice", X, opset=9, starts=[1], ends=[5]),
    case("Softmax", X, opset=11),
    case("LogSoftmax", X, opset=11, axis=2),
    case("Split", X, outputs=3, axis=2, num_outputs=3),
    case("Split", X, opset=11, outputs=2, axis=-1, split=[3, 5]),
    case("Squeeze", X[:1, :1], ints(1)),
    case("Tile", X, ints(1, 2, 3)),
    case("TopK", X, ints(2), outputs=2),
    case("Trilu", X, scalar(1), upper=0),
    case("Unsqueeze", X, ints(-1, 1)),
    case("Where", A, X, GAIN),
    # By onnx's own function bodies.
    case("Elu", X, alpha=0.5),
    case("HardSwish", X),
    case("RMSNormalization", X, GAIN, opset=23),
    case("RotaryEmbedding", Q, np.cos(ANGLES), np.sin(ANGLES), POSITIONS, opset=23, interleaved=1),
    case(
        "RotaryEmbedding", WIDE, ANGLES[:, :2], ANGLES[:, 2:], POSITIONS, opset=23, num_heads=4, rotary_embedding_dim=4
    ),
    case("Attention", Q, K, V, np.tri(3, 5, 1, dtype=bool), opset=23, scale=0.3),
    case("Attention", WIDE, real(2, 3, 32), real(2, 3, 32), opset=23, q_num_heads=4, kv_num_heads=4, is_causal=1),
    # Those of onnxruntime.
    case("SimplifiedLayerNormalization", X, GAIN, epsilon=0.1),
    *(microsoft(op, X) for op in ("Gelu", "QuickGelu")),
    *(microsoft(op, X, SHIFT) for op in ("BiasGelu", "FastGelu")),
    microsoft("FusedMatMul", X, Y, alpha=0.5, transB=1),
    microsoft("FusedMatMul", X, Y, transBatchA=1, transBatchB=1, transA=1),
    microsoft("SkipLayerNormalization", X, Y, GAIN, SHIFT, real(8)),
    microsoft("SkipSimplifiedLayerNormalization", X, Y, GAIN),
    microsoft("EmbedLayerNormalization", KEEP, KEEP, X[0], Y[0], X[1], GAIN, SHIFT, KEEP, outputs=2),
    microsoft("Attention", X, real(8, 24), real(24), KEEP, num_heads=2, unidirectional=1),
    microsoft("Attention", X, real(8, 20), real(20), KEEP.sum(1, np.int32), num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    microsoft("MultiHeadAttention", X, Y, POSITIVE, real(24), KEEP, real(2, 2, 3, 3), num_heads=2, scale=0.3),
    microsoft("MultiHeadAttention", *(real(2, 3, 16) for _ in "qkv"), *[None] * 3, K, V, num_heads=2, outputs=3),
    microsoft("RotaryEmbedding", WIDE, POSITIONS, np.cos(ANGLES), np.sin(ANGLES)),
    microsoft(
        "RotaryEmbedding", Q, ints(2), ANGLES[:, :2], ANGLES[:, 2:], interleaved=1, num_heads=4, rotary_embedding_dim=4
    ),
    microsoft(
        *("GroupQueryAttention", WIDE, real(2, 3, 16), real(2, 3, 16), None, None, LAST_KEYS, TOTAL),
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        local_window_size=2,
        softcap=2.0,
    ),
    microsoft(
        *("GroupQueryAttention", real(2, 3, 64), None, None, None, None, LAST_KEYS, TOTAL, real(9, 8), real(9, 8)),
        outputs=3,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
    ),
]


def assert_as_in_onnxruntime(nodes, constants, outputs, opset):
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "one", [], [helper.make_empty_tensor_value_info(name) for name in outputs], stored)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(fused.DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, {})
    with torch.no_grad():
        observed = OnnxModel(model, Path("one.onnx"))()
    for ours, theirs in zip(observed, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(("op", "inputs", "opset", "count", "attributes"), CASES, ids=[each[0] for each in CASES])
def test_an_operator(op, inputs, opset, count, attributes):
    names = ["" if value is None else f"in_{at}" for at, value in enumerate(inputs)]
    outputs = [f"out_{at}" for at in range(count)]
    constants = {name: value for name, value in zip(names, inputs, strict=True) if name}
    assert_as_in_onnxruntime([helper.make_node(op, names, outputs, **attributes)], constants, outputs, opset)


def test_a_sequence_and_a_branch():
    def branch(number):
        nodes = [
            helper.make_node("Constant", [], ["c"], value_float=number),
            helper.make_node("Mul", ["y", "c"], ["z"]),
        ]
        return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info("z")])

    nodes = [
        helper.make_node("SplitToSequence", ["x"], ["rows"], axis=1, keepdims=0),
        helper.make_node("SequenceAt", ["rows", "at"], ["y"]),
        helper.make_node("If", ["flag"], ["out"], then_branch=branch(2.0), else_branch=branch(3.0)),
    ]
    for flag in (True, False):
        assert_as_in_onnxruntime(nodes, {"x": X, "at": scalar(-1), "flag": np.array(flag)}, ["out"], 21)


def test_every_operator_has_a_case():
    tried = {(attributes.get("domain", ""), op) for op, *_, attributes in CASES} | {
        ("", "SequenceAt"),
        ("", "SplitToSequence"),
    }
    standard = {("", op) for op in (*operators.OPERATORS, *fused.IN_THE_STANDARD_DOMAIN)}
    assert (standard | {(fused.DOMAIN, op) for op in fused.OPERATORS}) - tried == set()
