"""Attention classes composed from conventions, with up to two faults. The verdict depends on the faults alone."""

import tempfile
from dataclasses import dataclass

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from planted import check, miss, planted

# What stands above the class, the constructor's parameters, and where the sizes then come from.
CONSTRUCTORS = {
    "width first": ("", ", d_model, n_heads, dropout=0.1", "d_model, n_heads, dropout"),
    "heads first": ("", ", num_heads, embed_dim, p_drop=0.0", "embed_dim, num_heads, p_drop"),
    "config": (
        "class Config:\n    n_embd = 64\n    n_head = 4\n    pdrop = 0.1",
        ", config",
        "config.n_embd, config.n_head, config.pdrop",
    ),
    "dict": ("", ", cfg", 'cfg["hidden"], cfg["heads"], cfg["drop"]'),
    "globals": ("DIM, HEADS, DROP = 48, 4, 0.1", "", "DIM, HEADS, DROP"),
}
# The call's tensors, and which of them are the queries, the keys and the values.
CALLS = {
    "q, k, v": ("query, key, value", "query, key, value"),
    "v, k, q": ("value, key, query", "query, key, value"),
    "memory": ("x, memory", "x, memory, memory"),
    "self": ("x", "x, x, x"),
}
# What turns an input into (B, L, d), and what turns the output back.
LAYOUTS = {
    "batch first": ("", ""),
    "time first": (".transpose(0, 1)", ".transpose(0, 1)"),
    "unbatched": (".unsqueeze(0)", ".squeeze(0)"),
}
MASKS = {
    "none": "pass",
    "true keeps": "if mask is not None:\n            s = s.masked_fill(mask == 0, -1e9)",
    "true hides": "if mask is not None:\n            s = s.masked_fill(mask, -1e9)",
    "required": "s = torch.where(mask.bool(), s, -1e9)",
    "additive": "if mask is not None:\n            s = s + mask",
    "causal": "s = s.masked_fill(torch.ones_like(s).tril() == 0, -1e9)",
}
# How the weights are kept, and projection i of the tensor t.
WEIGHTS = {
    "separate": ("nn.ModuleList(nn.Linear(d, d) for _ in range(3))", "self.w[i](t)"),
    "fused": ("nn.Linear(d, 3 * d, bias=False)", "self.w(t).chunk(3, -1)[i]"),
    "interleaved": ("nn.Linear(d, 3 * d)", "self.w(t).unflatten(-1, (self.h, 3, -1))[..., i, :].flatten(-2)"),
    "raw": ("nn.Parameter(torch.randn(3, d, d) / d**0.5)", "t @ self.w[i]"),
    "convolution": ("nn.ModuleList(nn.Conv1d(d, d, 1) for _ in range(3))", "self.w[i](t.mT).mT"),
}
RESULTS = {"tensor": "", "tuple": ", a"}

TEMPLATE = """\
import math

import torch
import torch.nn.functional as F
from torch import nn

{above}


class Attention(nn.Module):
    def __init__(self{parameters}):
        super().__init__()
        d, self.h, self.p = {sizes}
        self.d, self.d_k = d, d // self.h
        self.w = {weights}
        self.out = nn.Linear(d, d)

    def heads(self, i, t):
        t = t{into}
        y = {project}  # one of Q, K and V
        return y.reshape(len(y), -1, self.h, self.d_k).transpose(1, 2)

    def forward(self, {tensors}{mask}):
        q, k, v = (self.heads(i, t) for i, t in enumerate([{roles}]))
        s = q @ k.transpose(-2, -1) / math.sqrt(self.d_k)
        {hide}
        a = s.softmax(dim=-1)
        z = F.dropout(a, self.p, self.training) @ v
        z = z.transpose(1, 2).reshape(len(z), -1, self.d)
        return self.out(z){back}{extra}
"""

# A fault's edit. Faults that edit the same text exclude each other.
FAULTS = {
    "scale-missing": (" / math.sqrt(self.d_k)", ""),
    "scale-d-model": (" / math.sqrt(self.d_k)", " / math.sqrt(self.d)"),
    "scale-wrong": (" / math.sqrt(self.d_k)", " / self.d_k"),
    "softmax-axis": ("dim=-1", "dim=-2"),
    "heads-split": ("-1, self.h, self.d_k).transpose(1, 2)", "self.h, -1, self.d_k)"),
    "heads-merge": ("z.transpose(1, 2)", "z"),
    "projection-nonlinear": ("  # one of Q, K and V", "\n        y = F.relu(y)"),
    "mask-fill-near-zero": ("-1e9", "-1e-9"),
    "dropout-in-eval": (", self.training", ""),
    "gradient-cut": (" @ v", " @ v.detach()"),
}


@dataclass
class Style:
    constructor: str
    call: str
    layout: str
    mask: str
    weights: str
    result: str

    @property
    def source(self):
        names = ("above", "parameters", "sizes", "tensors", "roles", "into", "back", "weights", "project")
        pieces = (*CONSTRUCTORS[self.constructor], *CALLS[self.call], *LAYOUTS[self.layout], *WEIGHTS[self.weights])
        mask = {"none": "", "causal": "", "required": ", mask"}.get(self.mask, ", mask=None")
        slots = dict(zip(names, pieces, strict=True))
        return TEMPLATE.format(**slots, mask=mask, hide=MASKS[self.mask], extra=RESULTS[self.result])


@st.composite
def styles(draw):
    constructor, call, layout, mask, weights, result = (
        draw(st.sampled_from(list(choices))) for choices in (CONSTRUCTORS, CALLS, LAYOUTS, MASKS, WEIGHTS, RESULTS)
    )
    # Attention that is always causal takes one sequence.
    return Style(constructor, "self" if mask == "causal" else call, layout, mask, weights, result)


def composed(style, faults):
    mistakes = {fault: {"edits": [FAULTS[fault]]} for fault in faults if FAULTS[fault][0] in style.source}
    return planted("composed", style.source, mistakes)


@settings(max_examples=60, phases=[Phase.generate], report_multiple_bugs=False)
@given(styles(), st.lists(st.sampled_from(list(FAULTS)), max_size=2, unique_by=lambda fault: FAULTS[fault][0]))
def test_conventions_do_not_change_the_verdict(style, faults):
    case = composed(style, faults)
    with tempfile.TemporaryDirectory() as folder:
        assert not miss(case, check(case.write(folder))), case.source
