"""Read an ONNX file and its external data, or say what is wrong with it."""

from math import prod
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto, inliner, numpy_helper
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from torch import Tensor

from attnspec.loader import LoadError
from attnspec.loader.sources import shown
from attnspec.observe.specimen import MOST_PARAMETERS

MOST_BYTES = 1_000_000_000
MOST_NODES = 20_000
_SMALLER = "Export the same code with fewer layers or a smaller vocabulary."
_KEPT_TYPES = {"BOOL": torch.bool, "UINT8": torch.uint8, "INT32": torch.int32}


class BadGraph(Exception):
    """The file cannot be run. The text completes a sentence that begins with the file's name."""


def torch_type(code: int) -> torch.dtype:
    """Every floating-point type is run in float32."""
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"number {code}"
    if "FLOAT" in name or name == "DOUBLE":
        return torch.float32
    if "INT" in name or name == "BOOL":
        return _KEPT_TYPES.get(name, torch.int64)
    raise BadGraph(f"has a value of type {name}, which attnspec cannot compute with.")


def read_model(path: Path) -> ModelProto:
    """Without its external data, and with its own functions written out."""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise BadGraph(f"has {size / 1e6:,.0f} MB, and the limit is {MOST_BYTES // 10**6:,} MB. {_SMALLER}")
        data = path.read_bytes()
    except OSError as error:
        raise LoadError(f"{shown(path)} cannot be read: {error.strerror}.") from error
    if data.startswith(b"version https://git-lfs"):
        raise BadGraph("is a Git LFS pointer, and not the model. Run `git lfs pull`.")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise BadGraph("is damaged, or is no ONNX file: it cannot be decoded. Export or download it again.") from error
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise BadGraph("is damaged, or is no ONNX file: it holds no whole graph. Export or download it again.")
    if model.functions:
        try:
            model = inliner.inline_local_functions(model, convert_version=True)
        except (RuntimeError, ValidationError) as error:
            raise BadGraph(f"has functions that cannot be written out: {error}") from error
    _require_small(model.graph)
    return model


def _require_small(graph: GraphProto) -> None:
    if len(graph.node) > MOST_NODES:
        raise BadGraph(f"has {len(graph.node):,} nodes, and the limit is {MOST_NODES:,}. {_SMALLER}")
    if (count := sum(prod(tensor.dims) for tensor in graph.initializer)) > MOST_PARAMETERS:
        raise BadGraph(f"has {count:,} weights, and the limit is {MOST_PARAMETERS:,}. {_SMALLER}")


def tensor_of(stored: TensorProto, model: Path | None = None) -> Tensor:
    """`model` is the file beside which its data may lie."""
    dtype = torch_type(stored.data_type)
    try:
        if uses_external_data(stored) and model:
            stored = _with_external_data(stored, model)
        numbers = numpy_helper.to_array(stored)
    except (ValidationError, ValueError, TypeError, OSError) as error:
        raise BadGraph(f"is damaged: the tensor `{stored.name}` cannot be read. {error}") from error
    return torch.from_numpy(numbers.astype(np.float32 if dtype.is_floating_point else np.int64)).to(dtype)


def _with_external_data(stored: TensorProto, model: Path) -> TensorProto:
    """Hugging Face's cache links both files into one other folder, so a link may lead to where the model really is."""
    loaded = TensorProto()
    loaded.CopyFrom(stored)
    location = next((entry for entry in loaded.external_data if entry.key == "location"), None)
    if location is None:
        raise ValueError("It names no file for its data.")
    data = (model.parent / location.value).resolve()
    folder = next(filter(data.is_relative_to, (model.parent.resolve(), model.resolve().parent)), None)
    if folder is None:
        raise BadGraph(f"keeps weights in {location.value}, which is outside its own folder and was not read.")
    if not data.is_file():
        raise BadGraph(f"keeps weights in {location.value}, which is missing. Put that file beside it.")
    location.value = str(data.relative_to(folder))
    load_external_data_for_tensor(loaded, str(folder))
    return loaded
