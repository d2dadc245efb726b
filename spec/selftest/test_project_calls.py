"""The project's own call of its model settles the layout and the source, whatever reading would suit the code."""

from types import SimpleNamespace

import pytest

from attnspec.bind.project_values import project_values
from planted import PROGRAMS, check, reported

TIME_FIRST = (PROGRAMS / "models" / "torch_layers.py").read_text("utf-8")
BATCH_FIRST = (PROGRAMS / "kinds" / "series.py").read_text("utf-8")
TRAINING = """
import torch
from torch.utils.data import DataLoader
from model import LanguageModel

def train(net, batches):
    for step, (words, labels) in enumerate(batches):
        words = words.to("cpu")
        net(words[:, :-1]).sum().backward()

model = LanguageModel(100).to("cpu")
loader = DataLoader(torch.load("data.pt"), batch_size=32)
train(model, loader)
"""


def checked(folder, model, script):
    (folder / "model.py").write_text(model, "utf-8")
    (folder / "train.py").write_text(script, "utf-8")
    return check(folder / "model.py")


def test_a_loaders_batches_in_a_time_first_model_are_a_fault(tmp_path):
    result = checked(tmp_path, TIME_FIRST, TRAINING)
    assert result.verdict == "fail"
    assert "unexplained" not in reported(result, "fault")
    assert "train.py:9 calls it" in result.components[0].assumed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("net(words[:, :-1])", "net(words.T)"),
        ('words.to("cpu")', "words.transpose(0, 1)"),
        ('words = words.to("cpu")', "words.t_()"),
        ("batch_size=32", "batch_size=32, collate_fn=pad"),
        ("batch_size=32", "batch_size=None"),
        ("batch_size=32", "batch_size=32, **options"),
        ("train(model, loader)", "train(model, loader)\ntrain(model, windows())"),
        ("train(model, loader)", "train(model, loader)\nmodel(columns())"),
        ("train(model, loader)", "model = Turned(model)\ntrain(model, loader)"),
        ("from model import LanguageModel", "import model\nfrom torch.nn import Identity as LanguageModel"),
    ],
)
def test_a_call_that_may_be_time_first_is_not_held_against_the_model(old, new, tmp_path):
    assert checked(tmp_path, TIME_FIRST, TRAINING.replace(old, new)).verdict == "pass"


@pytest.mark.parametrize(("shape", "verdict"), [("batch_size, length", "pass"), ("length, batch_size", "fail")])
def test_a_made_up_input_shows_the_layout_by_its_sizes(shape, verdict, tmp_path):
    script = f"import torch\nfrom model import Block\nblock = Block(8, 2, 16)\nblock(torch.rand({shape}, 8))\n"
    assert checked(tmp_path, BATCH_FIRST.partition("class Series")[0], script).verdict == verdict


@pytest.mark.parametrize(("arguments", "verdict"), [("src, tgt[:, :-1]", "pass"), ("tgt[:, :-1], src", "fail")])
def test_the_callers_names_say_which_input_is_the_source(arguments, verdict, tmp_path):
    model = (PROGRAMS / "kinds" / "translator.py").read_text("utf-8")
    model = model.replace("forward(self, src, tgt):", "forward(self, one, two):\n        src, tgt = one, two")
    script = f"from model import Translator\nmodel = Translator(50)\nsrc, tgt = read()\nmodel({arguments})\n"
    assert checked(tmp_path, model, script).verdict == verdict


CONFIGURED = """
from dataclasses import dataclass

@dataclass
class Config:
    d_model: int
    n_heads: int
    vocab_size: int
    norm_eps: float

class Model(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        assert config.d_model not in REFUSED
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.positions = nn.Embedding(64, config.d_model)
        self.block = Block(config.d_model, config.n_heads, 4 * config.d_model)
        self.norm = nn.LayerNorm(config.d_model, eps=config.norm_eps)

    def forward(self, tokens):
        return self.norm(self.block(self.embedding(tokens) + self.positions.weight[: tokens.size(1)]))
"""


def test_a_table_that_renames_fields_gives_them_no_values(tmp_path):
    model = BATCH_FIRST.partition("class Series")[0] + CONFIGURED.replace("not in REFUSED", "> 0")
    script = "import model\nNAMES = {'vocab_size': 'vocab_size', 'norm_eps': 'epsilon'}\nprint(model.Model)\n"
    assert checked(tmp_path, model, script).verdict == "pass"


def test_a_config_that_cannot_be_built_is_not_replaced_by_a_vocabulary(tmp_path):
    model = BATCH_FIRST.partition("class Series")[0] + CONFIGURED.replace("not in REFUSED", "% 2")
    assert checked(tmp_path, model, "").verdict == "incomplete"


@pytest.mark.parametrize("origin", ["def run(zoo):", "import a_missing_package as zoo\nif True:"])
def test_a_class_of_that_name_from_an_unknown_place_is_not_the_model(origin, tmp_path):
    script = f"import model\n{origin}\n    net = zoo.LanguageModel(100)\n    net(words)\n"
    assert checked(tmp_path, TIME_FIRST, script).verdict == "pass"


def test_a_configs_whole_numbers_keep_their_sign_and_its_infinities_are_left_out():
    neighbours = SimpleNamespace(configs=lambda: ["pad_id: -1\nrate: 1e-3\nclip: inf\nfill: nan\n"], sources=list)
    assert {name: repr(value) for name, value in project_values(neighbours).items()} == {
        "pad_id": "-1",
        "rate": "0.001",
    }


OPTIONAL_POSITIONS = """
class Model(nn.Module):
    def __init__(self, vocab_size, d_model, max_len):
        super().__init__()
        self.embedding, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(max_len, d_model)
        self.layer = nn.TransformerEncoderLayer(d_model, 4, 2 * d_model, batch_first=True)

    def forward(self, tokens, positions=None):
        x = self.embedding(tokens)
        if positions is not None:
            x = x + self.places(positions)
        future = torch.ones(tokens.size(1), tokens.size(1), dtype=torch.bool).triu(1)
        return self.layer(x, future) @ self.embedding.weight.T


def generate(model, tokens, new_tokens=8):
    model.eval()
    for _ in range(new_tokens):
        logits = model(tokens, torch.arange(tokens.size(1)))
        tokens = torch.cat([tokens, logits[:, -1].argmax(-1, keepdim=True)], 1)
    return tokens
"""


@pytest.mark.parametrize(
    ("arguments", "verdict"), [("words, places", "pass"), ("words, **rest", "pass"), ("words", "fail")]
)
def test_optional_positions_are_passed_unless_the_project_leaves_them_out(arguments, verdict, tmp_path):
    script = f"from model import Model\nnet = Model(100, 64, 32)\nnet({arguments})\n"
    result = checked(tmp_path, f"import torch\nfrom torch import nn\n{OPTIONAL_POSITIONS}", script)
    assert result.verdict == verdict
    assert ("pe-not-added" in reported(result, "fault")) == (verdict == "fail")
