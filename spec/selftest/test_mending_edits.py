"""What each cause proposes first, for code with its fault's place marked «so». Nothing here is run."""

import linecache
import re
import textwrap

import pytest

from attnspec.mending.drafts import Drafts
from attnspec.mending.proposals import proposals
from records import finding

HEAD = """import math

import torch
from torch import nn


class Part(nn.Module):
    def __init__(self, d_model, h):
        super().__init__()
        self.h, self.d_k = h, d_model // h
        self.norm = nn.LayerNorm(d_model)

    def forward(self, x, memory, mask):
"""

# The cause, the body of `forward`, and that body after the edit.
EDITS = [
    ("scale-d-model", "s = «q @ k.mT / math.sqrt(d)»", "s = q @ k.mT / math.sqrt(self.d_k)"),
    ("scale-missing", "s = «q @ k.mT»  # √ comes later", "s = q @ k.mT / math.sqrt(self.d_k)  # √ comes later"),
    ("scale-missing", "s = («q @ k.mT»).softmax(-1)", "s = (q @ k.mT / math.sqrt(self.d_k)).softmax(-1)"),
    ("scale-wrong", "é = «s * math.sqrt(self.d_k)»", "é = s / math.sqrt(self.d_k)"),
    ("scale-after-softmax", "w = «(s + b).softmax(-1) / r»", "w = ((s + b) / r).softmax(-1)"),
    (
        "softmax-axis",
        "w = «torch.softmax(\n    s,  # scores\n)»",
        "w = torch.softmax(\n    s,\n    dim=-1,  # scores\n)",
    ),
    ("heads-split", "q = «x.view(B, self.h, L, -1)»", "q = x.view(B, L, self.h, -1).transpose(1, 2)"),
    (
        "heads-split",
        "q = «x.view(B * self.h, -1, self.d_k)»",
        "q = x.view(B, -1, self.h, self.d_k).transpose(1, 2).flatten(0, 1)",
    ),
    ("heads-merge", "y = «(w @ v).view(B, L, -1)»", "y = (w @ v).transpose(1, 2).reshape(B, L, -1)"),
    ("mask-fill-near-zero", "x = «x.masked_fill(mask, 1e-9)»", "x = x.masked_fill(mask, torch.finfo(x.dtype).min)"),
    ("mask-ignored", "«x.masked_fill(mask, -1e4)»", "x = x.masked_fill(mask, -1e4)"),
    ("causal-hides-self", "m = «ones.triu(S - L)»", "m = ones.triu(S - L + 1)"),
    ("causal-flipped", "m = «ones.tril(-1)»", "m = ones.triu(1)"),
    ("padding-leaks", "y = «self.cross(x, memory)»", "y = self.cross(x, memory, mask)"),
    ("cross-attention-wiring", "y = «self.cross(memory, memory, x)»", "y = self.cross(x, memory, memory)"),
    ("embedding-scale-wrong", "x = «x + math.sqrt(d)»", "x = x * math.sqrt(d)"),
    (
        "layers-not-chained",
        "for layer in self.layers:\n    y = «layer(x, x, x, mask)»\nreturn y",
        "y = x\nfor layer in self.layers:\n    y = layer(y, y, y, mask)\nreturn y",
    ),
    ("dropout-in-eval", "x = «torch.dropout(x, p)»", "x = torch.dropout(x, p, training=self.training)"),
    (
        "residual-wrong-input",
        "x = self.norm(x)\nreturn «x + self.ffn(x)»",
        "residual = x\nx = self.norm(x)\nreturn residual + self.ffn(x)",
    ),
    (
        "ffn-activation-last",
        "f = «nn.Sequential(\n    nn.Linear(a, b),\n    nn.ReLU(),\n    nn.Linear(b, a),\n    nn.ReLU(),  # again\n)»",
        "f = nn.Sequential(\n    nn.Linear(a, b),\n    nn.ReLU(),\n    nn.Linear(b, a),\n    # again\n)",
    ),
    (
        "pe-exponent",
        "for i in range(0, d, 2):\n    a = p / 1e4 ** («2 * i» / d)\n    b = p / 1e4 ** (2 * (i + 1) / d)",
        "for i in range(0, d, 2):\n    a = p / 1e4 ** (i / d)\n    b = p / 1e4 ** (i / d)",
    ),
    (
        "layers-not-chained",
        "for layer in self.layers:\n    y = «layer(x)»\ny = self.norm(y)\nreturn x + y",
        "y = x\nfor layer in self.layers:\n    y = layer(y)\ny = self.norm(y)\nreturn x + y",
    ),
    (
        "layers-not-chained",
        "for layer in self.layers:\n    y = «layer(x)»\nreturn x",
        "for layer in self.layers:\n    x = layer(x)\nreturn x",
    ),
    (
        "decodes-in-training-mode",
        "memory = self.encode(memory)\nwhile len(x) < 9:\n    x = «self.decode(x, memory)»",
        "self.eval()\nmemory = self.encode(memory)\nwhile len(x) < 9:\n    x = self.decode(x, memory)",
    ),
    ("rope-one-sided", "xq = «turn(xq, phase)»", "xq = turn(xq, phase)\nxk = turn(xk, phase)"),
    ("rope-sign", "return «torch.cat((b, a), -1)»", "return torch.cat((-b, a), -1)"),
    (
        "target-shift",
        "out = model(x, memory)\nloss = «entropy(out.mT, memory)»",
        "out = model(x, memory[:, :-1])\nloss = entropy(out.mT, memory[:, 1:])",
    ),
    (
        "gradients-not-cleared",
        "«loss.backward()»\nif n % 4 == 0:\n    adam.step()",
        "loss.backward()\nif n % 4 == 0:\n    adam.step()\n    adam.zero_grad()",
    ),
]
# Here the code may be right, and the check may have called it wrongly; or the step is there on purpose.
REFUSED = [
    ("mask-fill-near-zero", "x = «x + mask»"),
    ("padding-leaks", "x = self.own(x, mask)\ny = «self.cross(x, memory)»"),
    ("residual-missing", "return «self.attention(x)»"),
    ("pe-batch-axis", "return «x + self.pe[: x.size(0)]»"),
    ("dropout-in-eval", "x = «torch.dropout(x, p, training=True)»"),
    ("ffn-activation-last", "act = «nn.ReLU()»"),
    ("gradient-cut", "self.past = «x.detach()»"),
    ("norm-on-branch", "x = «x + self.norm(  # a comment that has no other place\n    self.ffn(x)\n)»"),
]


def edited(path, cause, marked):
    before, inside, after = re.split("[«»]", marked)
    path.write_text(before + inside + after, "utf-8")
    start, end = ((text.count("\n") + 1, len(text.rpartition("\n")[2].encode())) for text in (before, before + inside))
    source = (before + inside + after).split("\n")[start[0] - 1].strip()
    fault = finding(cause, file=str(path), source=source, traced=(str(path), start[0], (*start, *end)))
    found = proposals(fault, Drafts(), 1)
    assert str(path) not in linecache.cache
    return Drafts().with_changes(found[0]).bytes_of(str(path)).decode() if found else None


def program(body):
    return HEAD + textwrap.indent(body, " " * 8) + "\n"


@pytest.mark.parametrize(("cause", "before", "after"), EDITS)
def test_the_first_proposal(tmp_path, cause, before, after):
    assert edited(tmp_path / "model.py", cause, program(before)) == program(after)


@pytest.mark.parametrize(("cause", "body"), REFUSED)
def test_no_proposal(tmp_path, cause, body):
    assert edited(tmp_path / "model.py", cause, program(body)) is None


def test_an_edit_brings_its_import_and_follows_the_files_tabs(tmp_path):
    text = '"""Layers."""\nfrom torch import nn\ndef stack(layer):\n\treturn nn.ModuleList({})\n'
    after = text.format("[copy.deepcopy(layer) for _ in range(6)]").replace("from", "import copy\nfrom")
    assert edited(tmp_path / "model.py", "layers-shared", text.format("«[layer] * 6»")) == after


def test_no_eval_is_left_on_for_a_loop_that_trains(tmp_path):
    sample = "def sample():\n    for _ in range(9):\n        print(«model(x)»)\n\n\n"
    script = f"model = Model()\n\n\n{sample}for x in data:\n    model(x).backward()\n    sample()\n"
    assert edited(tmp_path / "train.py", "decodes-in-training-mode", script) is None
    assert "model.eval()" in edited(
        tmp_path / "train.py", "decodes-in-training-mode", script.replace(".backward()", "")
    )


def test_a_shared_norm_gets_a_twin(tmp_path):
    after = program("x = self.norm(x)\nx = self.norm2(x)").replace(
        "Norm(d_model)\n", "Norm(d_model)\n        self.norm2 = nn.LayerNorm(d_model)\n"
    )
    assert edited(tmp_path / "model.py", "norm-shared", program("x = self.norm(x)\nx = «self.norm(x)»")) == after
