"""A model whose arguments cannot be guessed from their names is built as its own project builds it."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

from attnspec.account.binder import Binder
from attnspec.loader import opened
from planted import PROGRAMS, check, fully_bound, reported

TRANSLATOR = (PROGRAMS / "kinds" / "translator.py").read_text("utf-8")
WHOLE = """
from torch import nn

class Reader(nn.Module):
    def __init__(self, first, middle, upper, last):
        super().__init__()
        self.first, self.middle, self.upper, self.last = first, middle, upper, last

    def forward(self, ids):
        return self.last(self.upper(self.middle(self.first(ids), None), None))
"""
SCRIPT = """
import argparse, copy
from torch import nn
from whole import Reader
from translator import EncoderLayer, Positions

open("ran", "w").close()

def main(args, words):
    table = nn.Sequential(nn.Embedding(len(words), args.d_model), Positions(args.d_model, 100))
    layer = EncoderLayer(args.d_model, args.n_heads, args.d_ff, 0.1).to("cuda")
    return Reader(table, layer, copy.deepcopy(layer), nn.Linear(args.d_model, len(words)))
"""


def project(folder, **files):
    (folder / ".git").mkdir()
    for name, text in files.items():
        (folder / (name.replace("_yaml", ".yaml") if name.endswith("_yaml") else f"{name}.py")).write_text(
            text, "utf-8"
        )
    return folder


def edited(*edits):
    source = TRANSLATOR
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def assert_whole(result, name):
    assert {c.name: c.reason for c in result.components if not c.checked} == {}
    assert {c.name: c.kind for c in result.components}.get(name) == "model"


def test_parts_come_from_the_script_that_assembles_them_and_it_is_not_run(tmp_path):
    script = SCRIPT + "\nReader.forward = None\n"
    result = check(project(tmp_path, whole=WHOLE, translator=TRANSLATOR, train=script) / "whole.py")
    assert_whole(result, "Reader")
    assert result.verdict == "pass"


def test_a_part_that_the_script_passes_twice_is_one_object(tmp_path):
    script = SCRIPT.replace("copy.deepcopy(layer)", "layer")
    result = check(project(tmp_path, whole=WHOLE, translator=TRANSLATOR, train=script) / "whole.py")
    assert reported(result, "fault") == ["layers-shared"]


STACKED = (
    WHOLE.replace("self.upper(self.middle(self.first(ids), None), None)", "self.stack(self.first(ids))")
    + """
    def stack(self, x):
        for layer in [*self.middle, self.upper]:
            x = layer(x, None)
        return x
"""
)
LAYER = "EncoderLayer(args.d_model, args.n_heads, args.d_ff, 0.1)"


@pytest.mark.parametrize(
    ("empty", "body", "verdict", "faults"),
    [
        ("[]", f"block = {LAYER}; layers.append(block)", "pass", []),
        ("nn.ModuleList()", f"layers.append({LAYER})", "pass", []),
        ("[]", "layers.append(layer)", "fail", ["layers-shared"]),
        ("[]", f"layers.append({LAYER}); layers.pop()", "incomplete", []),
    ],
)
def test_a_list_that_a_loop_fills_is_followed(empty, body, verdict, faults, tmp_path):
    loop = f"    layers = {empty}\n    for _ in range(args.n_layers):\n        {body}\n".replace("; ", "\n        ")
    script = SCRIPT.replace("    return Reader(table, layer,", f"{loop}    return Reader(table, nn.ModuleList(layers),")
    result = check(project(tmp_path, whole=STACKED, translator=TRANSLATOR, train=script) / "whole.py")
    assert (result.verdict, reported(result, "fault")) == (verdict, faults)


def test_a_fault_in_a_part_that_only_the_script_imports_is_found(tmp_path):
    parts = edited((" / math.sqrt(self.d_k)", ""))
    result = check(project(tmp_path, whole=WHOLE, translator=parts, train=SCRIPT) / "whole.py")
    assert reported(result, "fault") == ["scale-missing"]


def test_a_call_of_another_class_of_the_same_name_is_no_precedent(tmp_path):
    script = SCRIPT.replace("from whole import", "from other import")
    result = check(project(tmp_path, whole=WHOLE, other=WHOLE, translator=TRANSLATOR, train=script) / "whole.py")
    assert result.verdict == "incomplete"


def test_a_call_with_an_argument_too_many_does_not_shift_the_others(tmp_path):
    whole = WHOLE.replace("first, middle, upper, last):", "first, middle: EncoderLayer, upper: EncoderLayer, last):")
    whole = whole.replace("first, middle:", "first: nn.Embedding, middle:")
    script = SCRIPT.replace("Reader(table,", "Reader(args.d_model, table,")
    folder = project(
        tmp_path, whole=f"from translator import EncoderLayer\n{whole}", translator=TRANSLATOR, train=script
    )
    components = check(folder / "whole.py").components
    assert not any("middle=torch.nn.Sequential" in f"{each.assumed} {each.reason}" for each in components)


def test_a_tuple_of_sizes_is_taken_from_the_call(tmp_path):
    model = edited(
        ("vocab_size, d_model=64, n_heads=4", "vocab_size, form, n_heads=4"),
        ("        self.pad_id, self.scale", "        _, d_model = form\n        self.pad_id, self.scale"),
    )
    script = "import model\nfrom sizes import *\nform = (BATCH_SIZE, EMBED_DIM)\nnet = model.Translator(9000, form)\n"
    folder = project(tmp_path, model=model, train=script, sizes="BATCH_SIZE = 8\nEMBED_DIM = 512\n")
    assert_whole(check(folder / "model.py"), "Translator")


STYLED = edited(
    ("vocab_size, d_model=64", "vocab_size, style, d_model=64"),
    ("self.embedding = nn.Embedding(", "self.embedding = dict(plain=nn.Embedding)[style]("),
)


@pytest.mark.parametrize(
    "files",
    [
        {"train": "import argparse, model\nargparse.ArgumentParser().add_argument('--style', default='plain')\n"},
        {"settings_yaml": "model:\n  style: plain  # or nothing else\n"},
        {"train": "import model, chosen\n", "chosen": "class Chosen:\n    style: str = 'plain'\n"},
        {"settings_yaml": "\ufeffstyle: 'plain'\r\n", "train": "import model\ndef broken(:\n"},
        {"settings_yaml": '# style: fancy\n{"width":8,"style":"plain"}'},
    ],
    ids=["argparse", "yaml", "imported", "as-saved-on-windows", "on-one-line"],
)
def test_a_setting_has_the_value_that_the_project_states_for_its_name(files, tmp_path):
    assert_whole(check(project(tmp_path, model=STYLED, **files) / "model.py"), "Translator")


def test_a_file_that_has_nothing_to_do_with_the_target_does_not_change_its_verdict(tmp_path):
    folder = project(tmp_path, model=STYLED, someone_else="style = 'plain'\n")
    assert check(folder / "model.py").verdict == "incomplete"


def test_the_printed_adapter_gives_the_same_finding(tmp_path):
    script = SCRIPT.replace("copy.deepcopy(layer)", "layer").replace("Reader(table", "Reader(copy.deepcopy(table)")
    folder = project(tmp_path, whole=WHOLE, translator=TRANSLATOR, train=script)
    with opened(str(folder / "whole.py")) as program:
        (folder / "adapter.py").write_text(fully_bound(Binder(program)).adapter(), "utf-8")
    assert reported(check(folder / "adapter.py"), "fault") == ["layers-shared"]


def test_a_secret_of_the_project_is_never_taken_for_a_setting(tmp_path):
    model = STYLED.replace("vocab_size, style,", "vocab_size, style, hub_token,")
    result = check(project(tmp_path, model=model, settings_yaml="style: plain\nhub_token: hunter2\n") / "model.py")
    assert_whole(result, "Translator")
    assert "hunter2" not in repr(result)


def test_several_arguments_that_are_each_guessed_wrongly_are_mended_one_after_another(tmp_path):
    names = [f"option_{letter}" for letter in "abcd"]
    refusals = "".join(f"        assert {name} is None\n" for name in names)
    model = edited(
        ("vocab_size, d_model=64", f"vocab_size, {', '.join(names)}, d_model=64"),
        ("        self.pad_id, self.scale", f"{refusals}        self.pad_id, self.scale"),
    )
    assert_whole(check(project(tmp_path, model=model) / "model.py"), "Translator")


def test_a_flag_with_no_default_is_set_as_the_project_sets_it(tmp_path):
    model = edited(
        ("vocab_size, d_model=64", "vocab_size, post_scale, d_model=64"),
        ("pad_id, math.sqrt(d_model)", "pad_id, math.sqrt(d_model) if post_scale else 3"),
    )
    script = "from model import Translator\nnet = Translator(100, True)\n"
    assert check(project(tmp_path, model=model, train=script) / "model.py").verdict == "pass"


def test_a_factory_may_be_a_static_method_that_reaches_its_classes_through_their_module(tmp_path):
    manager = """
import translator

class Manager:
    @staticmethod
    def build(vocab_size, d_model):
        model = translator.Translator(vocab_size, d_model, n_layers=2)
        model.encoder[1] = model.encoder[0]
        return model
"""
    result = check(project(tmp_path, manager=manager, translator=TRANSLATOR) / "manager.py")
    assert reported(result, "fault") == ["layers-shared"]


def test_a_script_that_imports_only_the_models_module_brings_in_the_model(tmp_path):
    folder = project(tmp_path, train="import translator\nnet = translator.Translator(99)\n", translator=TRANSLATOR)
    assert_whole(check(folder / "train.py"), "Translator")


def test_a_part_that_the_script_chooses_in_a_branch_is_not_held_against_the_model(tmp_path):
    branch = "    if args.plain:\n        table = nn.Embedding(len(words), args.d_model)\n    layer ="
    folder = project(tmp_path, whole=WHOLE, translator=TRANSLATOR, train=SCRIPT.replace("    layer =", branch))
    result = check(folder / "whole.py")
    assert_whole(result, "Reader")
    assert result.verdict == "pass"


def test_a_helper_that_starts_a_program_is_not_called_for_an_argument(tmp_path):
    mark = tmp_path / "started"
    helper = f"import subprocess\ndef chosen():\n    subprocess.run(['touch', {str(mark)!r}])\n    return 'plain'\n"
    script = "import model, helper\nnet = model.Translator(99, helper.chosen())\n"
    result = check(project(tmp_path, model=STYLED, helper=helper, train=script) / "model.py")
    assert (result.verdict, mark.exists()) == ("incomplete", False)


def test_a_crash_at_the_defaults_is_not_hidden_by_the_projects_own_flag(tmp_path):
    model = edited(
        ("pad_id=1):", "pad_id=1, fancy=True):"),
        ("pad_id, math.sqrt(d_model)", "pad_id, maths.sqrt(d_model) if fancy else math.sqrt(d_model)"),
    )
    folder = project(tmp_path, model=model, train="import model\nnet = model.Translator(99, fancy=False)\n")
    assert reported(check(folder / "model.py"), "fault") == ["crash"]


def test_a_project_may_import_itself_by_the_name_that_its_folder_once_had(tmp_path):
    folder = tmp_path / "my-translator-main"
    folder.mkdir()
    layers, start, model = TRANSLATOR.partition("class Translator")
    imports = "import math, torch\nfrom torch import nn\nfrom my_translator.layers import *\n"
    result = check(project(folder, layers=layers, model=imports + start + model) / "model.py")
    assert result.verdict == "pass"
    assert "Translator" in {component.name for component in result.components}


@pytest.mark.parametrize(("member", "faults"), [("head", []), ("other", ["parameters-unused"])])
def test_a_member_that_only_another_file_calls_is_in_use(member, faults, tmp_path, monkeypatch):
    stranger = ModuleType("stranger")  # a module of the session's, which is no part of the target
    stranger.__file__ = str(tmp_path / "stranger.py")
    Path(stranger.__file__).write_text("def score(other):\n    return other.head\n")
    monkeypatch.setitem(sys.modules, "stranger", stranger)
    built = "self.attention = Attention(d_model, n_heads)"
    (tmp_path / "parts.py").write_text(TRANSLATOR.replace(built, f"{built}; self.head = nn.Linear(d_model, 2)"))
    caller = f"from parts import EncoderLayer\n\ndef score(model, x):\n    return model.{member}(model(x, None))\n"
    (tmp_path / "model.py").write_text(caller)
    assert reported(check(f"{tmp_path}/model.py:EncoderLayer"), "fault") == faults


SCORERS = """
class Scorer(nn.Module):
    def __init__(self, vocab_size, d_model):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab_size, d_model), Positions(d_model, 64)
        self.layer, self.head = EncoderLayer(d_model, 4, 32, 0.0), nn.Linear(d_model, vocab_size)

    def forward(self, tokens):
        return self.head(self.layer(self.positions(self.embedding(tokens)), None))
"""
BATCHES = """
def window(ids, i):
    return ids[i : i + 8], ids[i + 1 : i + 9]

def shifted(ids):
    return [window(ids, i) for i in range(4)]

def blanked(ids):
    return [(ids * (ids % 7 > 0), ids)]
"""


@pytest.mark.parametrize(
    ("models", "batches", "faults"),
    [("Scorer", "shifted", ["causal-missing"]), ("Scorer", "blanked", []), ("Scorer, Translator", "shifted", [])],
)
def test_labels_count_for_the_one_model_whose_script_uses_them(models, batches, faults, tmp_path):
    (tmp_path / "model.py").write_text(TRANSLATOR + SCORERS)
    (tmp_path / "data.py").write_text(BATCHES)
    script = (
        f"from data import {batches}\nfrom model import {models}\n\ndef main(ids):\n    fit({models}, {batches}(ids))\n"
    )
    (tmp_path / "train.py").write_text(f"{script}\nmain(load())\n")
    (tmp_path / "translate.py").write_text("from model import Translator\n\ndef main():\n    fit(Translator)\n")
    assert reported(check(f"{tmp_path}/model.py:Scorer"), "fault") == faults
