"""Models of other frameworks, which are checked through an ONNX file."""

import ast
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from attnspec.loader.scope import Scope
from attnspec.loader.sources import read

_JAX = '`jax2onnx.to_onnx(model, [example], return_mode="file", output_path="model.onnx")`'
_EXPORTS = {  # by the package that the code imports, the most telling first
    "keras": ("Keras", '`model.export("model.onnx", format="onnx")`'),
    "flax": ("Flax", _JAX),
    "equinox": ("Equinox", _JAX),
    "haiku": ("Haiku", _JAX),
    "tensorflow": ("TensorFlow", "`python -m tf2onnx.convert --saved-model FOLDER --output model.onnx`"),
    "jax": ("JAX", _JAX),
    "paddle": ("Paddle", '`paddle.onnx.export(model, "model", input_spec=[...])`'),
    "mindspore": ("MindSpore", '`mindspore.export(model, example, file_name="model", file_format="ONNX")`'),
}
_SAVED_BY = {
    ".keras": "keras",
    ".h5": "keras",
    ".msgpack": "flax",
    ".pb": "tensorflow",
    ".pdmodel": "paddle",
    ".pdparams": "paddle",
    ".mindir": "mindspore",
}


def is_graph(path: Path | str) -> bool:
    return isinstance(path, Path) and path.suffix.lower() == ".onnx" and path.is_file()


def advice_for_file(path: Path) -> str | None:
    """For a model that another framework has saved."""
    package = _SAVED_BY.get(path.suffix.lower())
    return package and _advice(package)


def advice_for_code(modules: Iterable[ModuleType]) -> str | None:
    """For code that imports another framework, and not torch."""
    imported: set[str] = set()
    paths = (Path(str(module.__file__)) for module in modules if isinstance(vars(module).get("__builtins__"), Scope))
    for node in (node for path in paths for node in ast.walk(read(path).tree)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names]
            imported.update(name.partition(".")[0] for name in dotted)
            imported.update("keras" for name in dotted if name.startswith("tensorflow.keras"))
    return None if "torch" in imported else next((_advice(name) for name in _EXPORTS if name in imported), None)


def _advice(package: str) -> str:
    name, command = _EXPORTS[package]
    return f"It is made with {name}. Export the model with {command}, and run `attnspec check model.onnx`."
