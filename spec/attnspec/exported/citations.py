"""The line of source that an exporter kept for a node. The file itself is never opened: it may have changed."""

import re
from dataclasses import replace
from pathlib import Path

from onnx import NodeProto

from attnspec.loader.sources import shown
from attnspec.parts.graphs import NodePlace

COMPONENT = "OnnxModel"
_TRACEBACK_KEYS = ("pkg.torch.onnx.stack_trace", "pkg.jax2onnx.jax_traceback")
_PYTHONS_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d{1,9}), in .*(?:\n +(?!File ")(?P<text>\S.*))?')
_INNERMOST_FIRST = re.compile(r"(?m)^(?P<file>.+?\.py)[(:](?P<line>\d{1,9})")  # TorchScript's and JAX's
_FRAMEWORKS = re.compile(r"-packages[/\\](torch|einops|jax|jax2onnx|flax|equinox|keras)[/\\]|^<")


def place_of(node: NodeProto, number: int, path: Path) -> NodePlace:
    """`number` counts the nodes from 1. A node without a name is known by that."""
    name = node.name if node.name and isinstance(node.name, str) else f"{node.op_type} #{number}"
    place = NodePlace(COMPONENT, f"<{shown(path)}>", number, node=name)
    notes = {entry.key: entry.value for entry in node.metadata_props}
    traceback = next((notes[key] for key in _TRACEBACK_KEYS if key in notes), node.doc_string)
    if not isinstance(traceback, str):  # protobuf gives bytes for text that is not UTF-8
        return place
    frames = [*reversed(list(_PYTHONS_FRAME.finditer(traceback)))] or list(_INNERMOST_FIRST.finditer(traceback))
    if frame := next((frame for frame in frames if not _FRAMEWORKS.search(frame["file"])), None):
        return replace(place, source=(frame["file"], int(frame["line"]), frame.groupdict().get("text") or ""))
    return place
