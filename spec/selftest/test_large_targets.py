"""A target of many files is checked by several forks, and gives what one process would."""

import json

from attnspec.checker import check_target
from attnspec.report import Run, render
from attnspec.result import Options
from attnspec.workers.large_targets import MANY_FILES
from commands import attnspec
from planted import PROGRAMS
from records import BAD, GOOD, write

NETWORK = (PROGRAMS / "models" / "feed_forward.py").read_text("utf-8")
LAYER = """from torch import nn
from attention import Attention

class Layer(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.attention, self.norm = Attention(d_model, n_heads), nn.LayerNorm(d_model)

    def forward(self, x):
        return self.norm(x + self.attention(x))
"""
LOSS = "from torch import nn\nclass Loss{}(nn.Module):\n    def forward(self, x):\n        return x.sum()\n"
PACKAGE = {
    "package/attention.py": BAD,
    "package/layer.py": LAYER,
    "package/network.py": NETWORK,
    "package/crashes.py": GOOD.replace("Attention", "Crashes").replace("self.w_o(", "self.w_0("),
    "package/masks.py": "import torch\ndef causal_mask(length):\n    return torch.ones(length, length).tril(1)\n",
    "package/stub.py": "def attention(q, k, v):\n    pass\n",
    **{f"package/loss_{number}.py": LOSS.format(number) for number in range(MANY_FILES - 4)},
}


def comparable(report):
    [target] = json.loads(report)["targets"]
    for finding in target["findings"]:  # under pytest, the text of a failed assertion has more lines
        finding["witness"] = finding["witness"] and finding["witness"]["moved"]
    return {name: sorted(value, key=repr) if isinstance(value, list) else value for name, value in target.items()}


def test_the_forks_give_what_one_process_does_and_tell_it_as_it_comes(tmp_path, monkeypatch):
    write(tmp_path, PACKAGE)
    done = attnspec(tmp_path, "check", "package", "--format=json", "--jobs=2", "--require=multi-head")
    monkeypatch.chdir(tmp_path)
    alone = check_target("package", Options(require=("multi-head",)))
    assert {finding.cause for finding in alone.findings} >= {"scale-d-model", "crash", "causal-sees-future"}
    assert comparable(done.stdout) == comparable(render(Run([alone]), "json"))
    assert "so far: package/attention.py:15  fault  scale-d-model\n" in done.stderr


def test_a_definition_that_ends_its_process_costs_only_itself(tmp_path):
    exits = GOOD.replace("Attention", "Exits").replace("super().__init__()", "__import__('os')._exit(3)")
    losses = {name: text for name, text in PACKAGE.items() if "loss" in name}
    more = {f"package/more_{number}.py": LOSS.format(f"Of{number}") for number in range(2)}
    write(tmp_path, losses | more | {"package/a.py": exits, "package/b.py": BAD})
    done = attnspec(tmp_path, "check", "package", "--select=attention.scale")
    assert "not checked: Exits: the code exited" in done.stdout and "b.py:15  fault  scale-d-model  [" in done.stdout
