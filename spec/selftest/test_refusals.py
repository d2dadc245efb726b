"""An error that confinement may have caused is told from the code's own, whatever its wording."""

import sqlite3
import subprocess
import sys
import warnings

import pytest
import torch

from attnspec.confinement import may_be_refusal


def raised(action, *arguments):
    with pytest.raises(Exception) as caught, warnings.catch_warnings(action="ignore"):
        action(*arguments)
    return caught.value


def wrapped(path):
    try:
        path.write_text("")
    except OSError as error:
        raise ValueError("the run could not be set up") from error


def with_safetensors(path):
    pytest.importorskip("safetensors.torch").save_file({"w": torch.ones(1)}, path)


WRITERS = {
    "open": lambda path: path.write_text(""),
    "sqlite": sqlite3.connect,
    "a child": lambda path: subprocess.run([sys.executable, "-Sc", f"open({str(path)!r}, 'w')"], check=True),
    "torch.save": lambda path: torch.save(1, path),
    "torch.jit.save": lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), path),
    "a script module's save": lambda path: torch.jit.script(torch.nn.ReLU()).save(path),
    "safetensors": with_safetensors,
    "wrapped": wrapped,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_fails_may_be_a_refusal(writer, tmp_path):
    error = raised(WRITERS[writer], tmp_path / "no such folder" / "file")
    assert may_be_refusal(error)
    assert may_be_refusal(ExceptionGroup("several", [KeyError(), error]))


class Unsaveable:
    def __reduce__(self):
        return torch.ones(2, 3) @ torch.ones(2, 3)


def test_the_codes_own_error_is_none(tmp_path):
    assert not may_be_refusal(raised(torch.matmul, torch.ones(2, 3), torch.ones(2, 3)))
    assert not may_be_refusal(raised(torch.save, Unsaveable(), tmp_path / "file"))
    assert not may_be_refusal(RuntimeError("Permission denied"))


def test_a_chain_may_run_in_a_circle():
    first, second = KeyError(), ValueError()
    first.__cause__, second.__cause__ = second, first
    assert not may_be_refusal(first)
