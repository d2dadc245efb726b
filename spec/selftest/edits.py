"""Run a correct program with pieces of its text replaced."""

from pathlib import Path
from types import ModuleType

import torch

from attnspec.checker import check_subject
from attnspec.result import Options

OFFERED = Path(__file__).parent / "offered"


def edited(path, edits):
    """The file as a module. `edits` maps old text, which must occur once, to new."""
    source = Path(path).read_text("utf-8")
    for old, new in edits.items():
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times in {path}"
        source = source.replace(old, new)
    module = ModuleType("edited")
    torch.manual_seed(0)
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def checked(offer):
    return check_subject("offer", offer.subject(Options()), Options())


def checked_program(name, edits):
    return checked(edited(OFFERED / f"{name}.py", edits).offer)
