"""The oracle against the Attention cases that the onnx package generates, as far as they fall within the paper."""

from collections import Counter
from importlib import import_module

import numpy as np
from onnx.backend.test.case import node
from onnx.helper import get_attribute_value

from attnspec.paper import oracle
from attnspec.paper.tolerance import bound, error

INPUTS = ("q", "k", "v", "mask", "past_k", "past_v", "lengths")
PLAIN = {"is_causal", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision"}


def generated():
    import_module("onnx.backend.test.case.node.attention")  # collect_testcases would generate every operator's
    for case in node._NodeTestCases:
        if [step.op_type for step in case.model.graph.node] == ["Attention"]:
            (step,), ((arrays, outputs),) = case.model.graph.node, case.data_sets
            inputs = dict(
                zip((role for role, name in zip(INPUTS, step.input, strict=False) if name), arrays, strict=True)
            )
            yield case.name, {a.name: get_attribute_value(a) for a in step.attribute}, inputs, outputs[0]


def by_the_oracle(attributes, inputs):
    """None beyond the paper: other scales, caps, windows, biases on the scores, grouped heads, static caches."""
    mask = inputs.get("mask", np.array(True))
    if attributes.keys() - PLAIN or "lengths" in inputs or mask.dtype != bool:
        return None
    q, k, v = (inputs[name].astype(np.float64) for name in "qkv")
    if packed := q.ndim == 3:
        q = oracle.split(q, attributes["q_num_heads"])
        k, v = (oracle.split(x, attributes["kv_num_heads"]) for x in (k, v))
    if q.shape[1] != k.shape[1]:
        return None
    past = 0
    if "past_k" in inputs:
        past = inputs["past_k"].shape[2]
        k, v = np.concatenate([inputs["past_k"], k], axis=2), np.concatenate([inputs["past_v"], v], axis=2)
    if attributes.get("is_causal"):
        mask = mask & oracle.causal(past + q.shape[2] + k.shape[2])[past : past + q.shape[2], : k.shape[2]]
    heads = oracle.attention(q, k, v, mask)
    return oracle.merge(heads) if packed else heads


def test_the_oracle_gives_onnxs_outputs():
    compared = Counter()
    for name, attributes, inputs, theirs in generated():
        if (ours := by_the_oracle(attributes, inputs)) is not None:
            assert error(theirs.astype(np.float64), ours) <= bound(theirs.dtype.name), name
            compared.update(["all", *inputs, *attributes])
    assert compared["all"] >= 15, compared
    assert all(compared[feature] for feature in ("mask", "is_causal", "q_num_heads", "past_k")), compared
