"""`attnspec run` and `attnspec.monitor`, as their users meet them."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from torch.overrides import _get_current_function_mode

import attnspec
from attnspec.cli import main
from commands import attnspec as command
from commands import causes, results
from planted_scripts import CORRECT, FAULTS, source_of, watched

UNCLEARED = FAULTS["by_hand"]["never cleared"][2]


def test_a_module_gets_its_arguments_saves_and_loads_and_changes_no_file(tmp_path):
    around = (
        "import sys\ntorch.save(model.state_dict(), sys.argv[2])\nprint(sys.argv[1:], len(torch.load('model.pt')))\n"
    )
    (tmp_path / "train.py").write_text(source_of("by_hand", UNCLEARED) + around, "utf-8")
    done = command(tmp_path, "run", "--format", "json", "--show-output", "-m", "train", "--output", "model.pt")
    assert done.returncode == 1 and causes(results(done)["train"], "fault") == ["gradients-not-cleared"]
    assert "['--output', 'model.pt'] 18" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_a_notebook_is_cited_by_cell_and_takes_waivers(tmp_path):
    source = source_of(
        "by_hand", UNCLEARED | {".backward()": ".backward()  # attnspec: allow gradients-not-cleared: ok"}
    )
    texts = ["!pip install torch", *source.split("\n\n\n"), "display(1)"]
    cells = [{"cell_type": "code", "source": text} for text in texts]
    (tmp_path / "train.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}), "utf-8")
    done = command(tmp_path, "run", "--format", "json", "train.ipynb")
    (found,) = (each for each in results(done)["train.ipynb"]["findings"] if each["level"] == "fault")
    assert (done.returncode, done.stderr, found["cell"], found["line"], found["waived"]) == (0, "", 8, 3, "ok")


def test_the_network_is_off_unless_it_is_asked_for(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetch = f"c = http.client.HTTPConnection('127.0.0.1', {server.server_port})\nc.request('GET', '/a')"
        (tmp_path / "train.py").write_text(f"import http.client\n{fetch}\nc.getresponse()\n", "utf-8")
        try:
            off = command(tmp_path, "run", "train.py")
            assert (off.returncode, requests) == (2, []) and "train.py:3" in off.stdout and "--network" in off.stdout
            on = command(tmp_path, "run", "--network", "train.py")
            assert requests == ["/a"] and "No attention was seen" in on.stdout
        finally:
            server.shutdown()


def test_what_was_found_outlives_the_process(tmp_path):
    source = source_of("by_hand", FAULTS["by_hand"]["no shift"][2]) + "import os\nos._exit(3)\n"
    (tmp_path / "train.py").write_text(source, "utf-8")
    (result,) = results(command(tmp_path, "run", "--format", "json", "train.py")).values()
    assert causes(result, "fault") == ["target-shift"] and "status 3" in result["reason"]


@pytest.mark.parametrize(
    ("first", "last", "said"),
    [
        ("open('corpus.txt')", "", "FileNotFoundError"),
        ("import a_missing_package", "", "Install what it imports"),
        ("raise SystemExit(2)", "", "exited with 2"),
        ("", "[][0]", "loops were ended early"),
    ],
)
def test_an_error_that_may_not_be_the_scripts_fault_is_incomplete(first, last, said):
    result = watched(f"{first}\n{source_of('by_hand', {})}{last}", ("script", "labels"))
    assert result.verdict == "incomplete" and said in result.reason and " at train.py:" in result.reason


def test_an_error_keeps_what_was_found_before():
    edits = FAULTS["by_hand"]["no shift"][2] | {"weight.grad": "weight.gradient"}
    assert {each.cause for each in watched(source_of("by_hand", edits), ("script", "labels")).findings} == {
        "crash",
        "target-shift",
    }


@pytest.mark.parametrize(
    ("edits", "verdict", "said"),
    [
        ({"range(100_000)": "range(0)"}, "pass", "No update was seen"),
        ({"print(write())": ""}, "pass", "No decoding was seen"),
        ({"range(100_000)": "range(0)", "print(write())": "loss_of(sentences())"}, "incomplete", "Neither an update"),
        ({"range(100_000)": "range(5)", "weight.data -= 0.1 * weight.grad": "pass"}, "incomplete", "nothing steps"),
    ],
)
def test_what_was_never_seen_is_said(edits, verdict, said):
    result = watched(source_of("by_hand", edits), ("labels", "decoding"))
    assert result.verdict == verdict and said in " ".join([result.reason or "", *result.notes])


def trained(script, edits, folder):
    """The state that a script leaves. The one here is ours, so it needs no confinement."""
    path = folder / "train.py"
    path.write_text(source_of(script, edits), "utf-8")
    random.seed(0), np.random.seed(0)
    exec(compile(path.read_text("utf-8"), str(path), "exec"), scope := {})
    weights = list(scope["model"].parameters())
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return [*weights, *gradients, torch.get_rng_state(), torch.tensor([random.random(), np.random.random()])]


@pytest.mark.parametrize("script", ["by_hand", "language_model"])
def test_the_monitor_changes_nothing_and_soon_costs_nothing(script, tmp_path):
    edits = {"100_000": "6"}
    alone = trained(script, edits, tmp_path)
    with attnspec.monitor() as report:
        monitored = trained(script, edits, tmp_path)
        assert _get_current_function_mode() is None
        state = torch.get_rng_state()
    assert report.verdict == "pass" and {"labels.shift", "update.cleared", "attention.scale"} <= report.clauses.keys()
    assert all(torch.equal(*pair) for pair in zip(alone, monitored, strict=True))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("script", "edits", "faults"),
    [
        ("translation", {"100_000": "1", "        schedule.step()\n": ""}, ["schedule-not-stepped"]),
        ("encoder", {"range(10)": "range(1)", **CORRECT["encoder"]["frozen but for the head"]}, []),
    ],
)
def test_the_monitor_finds_the_objects_that_a_run_finds(script, edits, faults, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with attnspec.monitor(select=["update", "positions"]) as report:
        scope = {}
        (tmp_path / "train.py").write_text(source := source_of(script, edits), "utf-8")
        exec(compile(source, str(tmp_path / "train.py"), "exec"), scope)
    assert [each.cause for each in report.findings if each.level == "fault"] == faults
    assert {"update.schedule", "positions.sinusoids"} <= report.clauses.keys()


def test_the_monitor_checks_decoding_and_lets_an_error_through(tmp_path):
    with pytest.raises(ZeroDivisionError), attnspec.monitor() as report:
        trained("language_model", {"100_000": "0", "model.eval()": ""}, tmp_path)
        print(1 / 0)
    assert "decodes-in-training-mode" in repr(report) and _get_current_function_mode() is None


@pytest.mark.parametrize(
    ("words", "said"), [([], "give a SCRIPT"), (["-m"], "give a SCRIPT"), (["--select", "lables", "a.py"], "labels")]
)
def test_a_usage_error_is_said(words, said, capsys):
    assert main(["run", *words]) == 2 and said in capsys.readouterr().err
