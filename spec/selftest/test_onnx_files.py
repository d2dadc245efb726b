"""Files that cannot be checked get a message that names the reason, and external data stays in the model's folder."""

import sys

import pytest
import torch
from torch import nn

onnx = pytest.importorskip("onnx")

from attnspec.exported import files  # noqa: E402
from attnspec.loader import LoadError  # noqa: E402
from commands import ROOT, run  # noqa: E402
from graphs import check, exported  # noqa: E402


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    layer = nn.Sequential(nn.TransformerEncoderLayer(24, 4, 44, batch_first=True))
    return exported(layer, {"x": torch.ones(3, 5, 24)}, tmp_path_factory.mktemp("graphs") / "layer.onnx").read_bytes()


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path


def refusal(path):
    with pytest.raises(LoadError) as raised:
        check(path)
    assert path.name in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data.replace(b"\n", b"\r\n"), "damaged"),
        (lambda data: b"\xffinear1.bias".join(data.rsplit(b"linear1.bias", 1)), "damaged"),
        (lambda data: b"<!DOCTYPE html><title>404</title>", "no ONNX file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(data, tmp_path, change, says):
    (tmp_path / "m.onnx").write_bytes(change(data))
    assert says in refusal(tmp_path / "m.onnx")


def test_a_damaged_graph(data, tmp_path):
    short, dangling = onnx.load_from_string(data), onnx.load_from_string(data)
    short.graph.initializer[0].raw_data = b"1234"
    assert f"`{short.graph.initializer[0].name}` cannot be read" in refusal(saved(short, tmp_path / "m.onnx"))
    dangling.graph.node[-1].input[0] = "nowhere"
    assert "reads `nowhere`" in refusal(saved(dangling, tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("domain", "op", "says"),
    [("org.mine", "Relu", "org.mine.Relu"), ("", "LSTM", "LSTM"), ("", "MatMulInteger", "before it was quantised")],
)
def test_an_unknown_operator_is_named_with_its_node(data, tmp_path, domain, op, says):
    model = onnx.load_from_string(data)
    node = next(node for node in model.graph.node if node.op_type == "Relu")
    node.domain, node.op_type = domain, op
    message = refusal(saved(model, tmp_path / "m.onnx"))
    assert says in message and node.name in message


def test_an_unknown_attribute_is_not_ignored(data, tmp_path):
    model = onnx.load_from_string(data)
    model.graph.node[-1].attribute.append(onnx.helper.make_attribute("mystery", 1))
    assert "mystery" in refusal(saved(model, tmp_path / "m.onnx"))


def test_a_large_file_is_refused_before_it_is_read(data, tmp_path):
    with (tmp_path / "long.onnx").open("wb") as file:
        file.truncate(files.MOST_BYTES + 10**6)
    assert "the limit is 1,000 MB" in refusal(tmp_path / "long.onnx")
    model = onnx.load_from_string(data)
    model.graph.initializer[0].dims[:] = [10**5, 10**5]
    assert "the limit is 250,000,000" in refusal(saved(model, tmp_path / "wide.onnx"))


@pytest.fixture
def external(data, tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(onnx.load_from_string(data), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def test_external_data_is_read_or_missed(external):
    assert check(external).verdict == "pass"
    external.with_name("m.data").write_bytes(b"short")
    assert "cannot be read" in refusal(external)
    external.with_name("m.data").unlink()
    assert "m.data, which is missing" in refusal(external)


@pytest.mark.parametrize("location", ["../m.data", "{outside}", "link"])
def test_external_data_outside_the_folder_is_not_read(external, tmp_path, location):
    outside = external.with_name("m.data").rename(tmp_path / "m.data")
    external.with_name("link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=outside)
    assert "outside its own folder" in refusal(saved(model, external))


def test_both_files_may_be_links_into_one_folder(external, tmp_path):
    for number, name in enumerate(["m.onnx", "m.data"]):
        (tmp_path / name).symlink_to(external.with_name(name).rename(external.with_name(f"blob{number}")))
    assert check(tmp_path / "m.onnx").verdict == "pass"


def test_without_the_extra_it_says_what_to_install(data, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    code = "import sys; sys.modules['onnx'] = None; from attnspec.cli import main; sys.exit(main(['check', 'm.onnx']))"
    done = run(tmp_path, sys.executable, "-c", code)
    assert done.returncode == 2 and "pip install 'attnspec[onnx]'" in done.stdout


def test_a_model_of_another_framework_is_told_how_to_export(tmp_path):
    (tmp_path / "m.keras").write_bytes(b"PK")
    assert 'format="onnx"' in refusal(tmp_path / "m.keras")
    layer = "class Attention({}):\n    def call(self, x):\n        return x\n"
    (tmp_path / "layers.py").write_text("from tensorflow import keras\n" + layer.format("keras.Layer"), "utf-8")
    assert 'format="onnx"' in check(tmp_path / "layers.py").reason
    (tmp_path / "modules.py").write_text("def load():\n    import flax\n" + layer.format("object"), "utf-8")
    assert "jax2onnx.to_onnx" in check(tmp_path / "modules.py").reason


def test_a_helper_in_numpy_does_not_pass_for_the_model_beside_it(tmp_path):
    helper = "import numpy as np\n\ndef sinusoids(length):\n"
    helper += "    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, 24, 2) / 24)\n"
    helper += "    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, 24)\n"
    (tmp_path / "m.py").write_text(f"{helper}\ndef build():\n    import keras\n", "utf-8")
    result = check(tmp_path / "m.py")
    assert result.verdict == "incomplete" and 'format="onnx"' in result.reason
    assert result.clauses["positions.sinusoids"] == "passed"
    assert check(f"{tmp_path / 'm.py'}:sinusoids").verdict == "pass"


def test_a_check_of_torch_code_never_imports_onnx():
    code = "import sys, attnspec; print(attnspec.check('examples/model.py').verdict, 'onnx' in sys.modules)"
    assert run(ROOT, sys.executable, "-c", code).stdout.split() == ["fail", "False"]
