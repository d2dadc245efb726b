"""ONNX graphs as torch modules, which the tape records like any other. Only an .onnx target imports this.

`files` reads a file, `steps` turns its nodes into calls of `operators`, `fused` and `idioms`, and `model` runs them.
`inputs` and `binding` work out how to call it, and `weights` which of its constants were learned.
"""

from importlib.util import find_spec

from attnspec.loader import LoadError

if not find_spec("onnx"):
    raise LoadError("an .onnx file needs the package onnx. Install it with `pip install 'attnspec[onnx]'`.")
