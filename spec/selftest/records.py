"""Result records and small projects, for the tests of reports, settings and commands."""

from dataclasses import replace

from attnspec.causes import causes
from attnspec.result import Component, Finding, Picture, Result

CAUSAL = Picture("Who sees whom", "mask", [[1, 0, 0], [1, 1, 0], [1, 1, 1]], [[1, 1, 0], [1, 1, 1], [1, 1, 1]])


def finding(cause="scale-d-model", component="Attention", **changes):
    level = causes()[cause].level
    found = Finding(level, cause, "demo.rule", component, "model.py", 23, "It divides by √24.", "divide by √6.")
    return replace(found, **{"source": "e = q @ k / width", **changes})


def result(*findings, target="model.py", **changes):
    clauses = {"demo.other": "passed"} | {found.clause: "broken" for found in findings}
    made = Result(target, False, [Component("Attention", "multi-head", True)], list(findings), clauses)
    return replace(made, **changes)


GOOD = """import math

from torch import nn


class Attention(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.h, self.d_k = n_heads, d_model // n_heads
        self.w_q, self.w_k, self.w_v, self.w_o = (nn.Linear(d_model, d_model) for _ in range(4))

    def forward(self, x):
        B, L, d_model = x.shape
        q, k, v = (w(x).view(B, L, self.h, self.d_k).transpose(1, 2) for w in (self.w_q, self.w_k, self.w_v))
        scores = q @ k.transpose(-2, -1) / math.sqrt(self.d_k)
        return self.w_o((scores.softmax(-1) @ v).transpose(1, 2).reshape(B, L, d_model))
"""
BAD = GOOD.replace("sqrt(self.d_k)", "sqrt(d_model)")  # on line 15


def waiver(cause):
    return f'[[tool.attnspec.waivers]]\ncause = "{cause}"\ncomponent = "Attention"\nreason = "old weights"\n'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
