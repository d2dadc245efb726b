"""Small models, exported to ONNX."""

import warnings

import torch

from attnspec.checker import check_target
from attnspec.result import Options
from planted import PROGRAMS

IDS = torch.tensor([[2, 3, 4, 5, 6], [4, 5, 6, 1, 1], [7, 8, 9, 2, 1]])


def definitions(program, *edits):
    """What a planted program defines, after these replacements."""
    source, scope = (PROGRAMS / f"{program}.py").read_text("utf-8"), {"__name__": "program"}
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    exec(source, scope)
    return scope


def translator(*edits):
    torch.manual_seed(0)
    model = definitions("models/tutorial", *edits)["Transformer"](37, 37, d_model=24, n_heads=4, n_layers=1, d_ff=44)
    return model, {"src": torch.cat([IDS, IDS[:, -2:]], 1), "tgt": IDS}


def exported(model, inputs, path, **options):
    """By the TorchScript exporter, which is the quick one."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), tuple(inputs.values()), path, input_names=list(inputs), dynamo=False, **options)
    return path


def check(path):
    return check_target(str(path), Options())


def faults(result):
    return [finding for finding in result.findings if finding.level == "fault"]
