"""Each command and interface against `python -c "import torch"`, as a ratio of wall times: lower is better.

Every run is a new process, on two cores. The import is timed between the commands of each round, and the ratios are
of medians. Memory is the peak proportional set size of a command and its workers together, sampled in runs of its own.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from contextlib import chdir, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "spec" / "selftest" / "programs"
WHOLE_MODELS = ("tutorial", "factory", "time_first", "module_globals")
CORES, FLAT = 2, 1.1  # memory is flat if it grows by no more than this factor
ROWS_PER_IMPORT = 5
GRAPHS = """import shutil, torch, huggingface_hub, model
ids = torch.full((3, 7), 2), torch.full((3, 5), 2)
torch.onnx.export(model.Transformer(37, 37, 24, 4, 2, 44).eval(), ids, "model.onnx", dynamo=False)
shutil.copy(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "minilm.onnx")
"""


@dataclass
class Row:
    work: str
    line: str
    target: float | None = None
    status: int = 0  # a command that ends otherwise has not done the work, and is not timed
    quick: bool = False
    fresh_copy: str | None = None  # a file that is copied to mended.py before each run
    times: list[float] = field(default_factory=list)


def rows():
    call = "python -c 'import attnspec, model, attention; assert attnspec.check({}).verdict == \"pass\"'".format
    return [
        Row("--help", "attnspec --help", 0.25, quick=True),
        Row("explain, one clause", "attnspec explain attention.scale", 0.25, quick=True),
        Row("explain, the list", "attnspec explain", 0.25),
        Row("check, one attention class", "attnspec check attention.py", 1.15, quick=True),
        Row("check, one faulty attention class", "attnspec check faulty.py", 1.15, status=1),
        Row("check, an encoder-decoder", "attnspec check model.py", 1.6, quick=True),
        Row("check, the same with three faults", "attnspec check three_faults.py", 1.5, status=1),
        Row("--fix, of those three faults", "attnspec check mended.py --fix", 2.5, fresh_copy="three_faults.py"),
        Row("check, the same in a 5000-line script", "attnspec check script.py"),
        Row("check, the same as an HTML page", "attnspec check model.py --format html"),
        Row("check, a Llama-style decoder", "attnspec check llama.py", 1.5),
        Row("compare, two such decoders, the same", "attnspec compare llama.py llama_again.py", 2),
        Row("compare, two with another rotary base", "attnspec compare llama.py llama_port.py", 2, status=1),
        Row("check, the encoder-decoder as ONNX", "attnspec check model.onnx", 2),
        Row("check, MiniLM as ONNX, 90 MB", "attnspec check minilm.onnx"),
        Row("check, a notebook with one class", "attnspec check small.ipynb"),
        Row("check, a notebook with 1000 cells", "attnspec check large.ipynb"),
        Row("check, a folder with one class", "attnspec check small"),
        Row("check, a folder with 200 files", "attnspec check large"),
        Row("run, a small script of 100,000 epochs", "attnspec run train.py", 3, quick=True),
        Row("bind, one attention class", "attnspec bind attention.py"),
        Row("bind, an encoder-decoder", "attnspec bind model.py"),
        Row("shapes, the reference", "attnspec shapes"),
        Row("shapes, a model at base size", "attnspec shapes model.py --config base.toml"),
        Row("attnspec.check, one attention class", call("attention.MultiHeadAttention")),
        Row("attnspec.check, a base model's instance", call("model.Transformer(1000, 1000)")),
        Row("suite, one attention class", "python -m pytest -q test_attention.py"),
        Row("suite, an encoder-decoder", "python -m pytest -q test_model.py"),
        Row("vectors export", "attnspec vectors export vectors"),
        Row("vectors verify, every result wrong", "attnspec vectors verify vectors zeros.json", status=1),
    ]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


def notebook(sources):
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": source} for source in sources]})


def program(name):
    return (PROGRAMS / f"{name}.py").read_text("utf-8")


def script(name):
    return (PROGRAMS.parent / "scripts" / f"{name}.py").read_text("utf-8")


def gpt2(updates):
    """Training at GPT-2's sizes, on batches of 4 × 64 tokens."""
    text = script("language_model").partition("model.eval()")[0]
    edits = {
        "29, 16, 9": "50257, 768, 64",
        "(2, -1)": "(12, -1)",
        "WIDTH, 40": "WIDTH, 3072",
        "40, WIDTH": "3072, WIDTH",
        "Block() for _ in range(2)": "Block() for _ in range(12)",
        "for _ in range(2):": "for _ in range(1):",
        "SGD(model.parameters(), lr=0.1)": "AdamW(model.parameters(), lr=1e-4)",
        "100_000": str(updates),
    }
    for old, new in edits.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def with_three_faults(model):
    plants = tomllib.loads((PROGRAMS / "models" / "tutorial.toml").read_text("utf-8"))
    for cause in ("scale-d-model", "pe-exponent", "causal-missing"):
        for old, new in plants[cause]["edits"]:
            model = model.replace(old, new)
    return model


def write_inputs():
    attention, model = program("attention/separate"), program("models/tutorial")
    chores = [
        f"def mean_{n}(rows):\n    kept = rows[:{n}]\n    return sum(kept) / len(kept)\n\n\n" for n in range(1000)
    ]
    files = {
        "attention.py": attention,
        "faulty.py": attention.replace("sqrt(self.d_k)", "sqrt(self.d_model)"),
        "model.py": model,
        "llama.py": program("decoders/buffers"),
        "llama_again.py": program("decoders/buffers"),
        "llama_port.py": program("decoders/buffers").replace("1e4", "5e5"),
        "three_faults.py": with_three_faults(model),
        "script.py": model + "".join(chores),
        "small.ipynb": notebook(attention.split("\n\n\n")),
        "large.ipynb": notebook(model.split("\n\n\n") + chores),
        "small/attention.py": attention,
        "large/model.py": model,
        **{f"large/tools/part_{n}.py": "".join(chores[n : n + 20]) for n in range(199)},
        "train.py": script("translation"),
        "gpt2.py": gpt2(updates=100_000),
        "gpt2_first_steps.py": gpt2(updates=3),
        "base.toml": "[model]\nd_model = 512\nh = 8\n",
        **{f"test_{n}.py": f"from attnspec import suite\ntest = suite('{n}.py')\n" for n in ("attention", "model")},
    }
    for name, text in files.items():
        write(name, text)
    seconds(f"python {write('graphs.py', GRAPHS)}")
    seconds("attnspec vectors export vectors")
    vectors = json.loads(Path("vectors/vectors.json").read_bytes())["vectors"]
    zeros = {vector["id"]: [0] * len(vector["expected"]["data"]) for vector in vectors}
    write("zeros.json", json.dumps({"version": 1, "results": zeros}))


def check_many(folder, sources, count):
    for number in range(count):
        write(f"{folder}/{number}/model.py", sources[number % len(sources)])
    return f"attnspec check --jobs {CORES} --each {folder}"


def command(line):
    name, *arguments = shlex.split(line)
    return [shutil.which(name, path=Path(sys.executable).parent), *arguments]


def started(line):
    """With all that it prints in one pipe."""
    return subprocess.Popen(command(line), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")


def read_to(process, beginning):
    if not any(line.startswith(beginning) for line in process.stdout):
        sys.exit(f"`{shlex.join(process.args)}` ended before it printed `{beginning}`")


def seconds(line, status=0, watch=subprocess.Popen.wait):
    with TemporaryFile() as output:
        start = time.perf_counter()
        with subprocess.Popen(command(line), stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process:
            watch(process)
        elapsed = time.perf_counter() - start
        if process.returncode != status:
            output.seek(0)
            sys.exit(f"`{line[:80]}` ended with {process.returncode}, not {status}:\n{output.read().decode()[-2000:]}")
    return elapsed


def peak_bytes(line, every=0.02):
    samples = []

    def watch(process):
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):  # a worker ended meanwhile
                uses = [each.memory_full_info() for each in (parent, *parent.children(recursive=True))]
                samples.append(sum(getattr(use, "pss", use.uss) for use in uses))
            time.sleep(every)

    seconds(line, watch=watch)
    return max(samples)


def report(work, figure, ratio, target):
    outcome = "" if target is None else f"{target:>8.2f}  {'met' if ratio <= target else 'missed'}"
    print(f"{work:<44}{figure:>10}{ratio:>7.2f}{outcome}", flush=True)


def time_and_peak(line):
    start = time.perf_counter()
    peak = peak_bytes(line, every=0.1)
    return time.perf_counter() - start, peak


def measure_large_run():
    """Against the script's own first three updates, which are those that `run` lets it make."""
    own_time, own_peak = time_and_peak("python gpt2_first_steps.py")
    run_time, run_peak = time_and_peak("attnspec run gpt2.py")
    report("run, GPT-2's size, against its first steps", f"{run_time:.1f} s", run_time / own_time, 2)
    report("peak memory of that, against theirs", f"{run_peak / 2**20:.0f} MiB", run_peak / own_peak, 1.5)


def save_to_verdict(name, saves):
    times = []
    with started(f"attnspec check {name} --watch") as process:
        try:
            read_to(process, "Watching ")
            for _ in range(saves):
                time.sleep(0.3)
                start = time.perf_counter()
                write(name, Path(name).read_text("utf-8") + "\n")
                read_to(process, "pass: ")
                times.append(time.perf_counter() - start)
        finally:
            process.terminate()
    return median(times)


def measure_package(floor):
    """The last ratio is of the time that the cores could have given to the time that they gave."""
    start, before = time.perf_counter(), os.times()
    with started("attnspec check x_transformers") as process:
        read_to(process, "so far: ")
        first = time.perf_counter() - start
        process.communicate()
    whole, after = time.perf_counter() - start, os.times()
    busy = after.children_user + after.children_system - before.children_user - before.children_system
    report("check, x_transformers, to its first result", f"{first:.1f} s", first / floor, None)
    report("check, x_transformers, to its verdict", f"{whole:.1f} s", whole / floor, None)
    report(f"that, against {CORES} cores that never wait", f"{busy / CORES:.1f} s", whole / (busy / CORES), None)


def measure(quick):
    write_inputs()
    chosen, imports = [row for row in rows() if row.quick or not quick], []
    floor = "python -c 'import torch'"
    seconds("attnspec check attention.py")  # fills the file cache
    for _ in range(1 if quick else 3):
        for number, row in enumerate(chosen):
            if number % ROWS_PER_IMPORT == 0:
                imports.append(seconds(floor))
            if row.fresh_copy:
                shutil.copy(row.fresh_copy, "mended.py")
            row.times.append(seconds(row.line, row.status))
    print(f"{'work':<44}{'measured':>10}{'ratio':>7}{'target':>8}")
    report("import torch", f"{median(imports):.2f} s", 1, None)
    for row in chosen:
        report(row.work, f"{median(row.times):.2f} s", median(row.times) / median(imports), row.target)

    for work, name in (("one attention class", "attention.py"), ("an encoder-decoder", "model.py")):
        taken = save_to_verdict(name, 1 if quick else 7)
        report(f"--watch, {work}", f"{taken:.2f} s", taken / median(imports), 0.4)

    count, many = (8, 50) if quick else (100, 1000)
    before = seconds(floor)
    each = seconds(check_many("class", [program(f"models/{name}") for name in WHOLE_MODELS], count)) / count
    ratio = each / median([median(imports), before, seconds(floor)])
    report(f"check, each of {count} whole models", f"{each:.2f} s", ratio, None if quick else 0.2)

    few, lots = (check_many(f"cheap_{n}", [program("models/feed_forward")], n) for n in (10, many))
    low = max(peak_bytes(few) for _ in range(2 if quick else 6))  # the samples of one short run miss its peak
    high = peak_bytes(lots)
    report("peak memory, 10 small targets", f"{low / 2**20:.0f} MiB", 1, None)
    report(f"peak memory, {many} against those 10", f"{high / 2**20:.0f} MiB", high / low, FLAT)
    if not quick:
        measure_large_run()
        measure_package(median(imports))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="the main rows once, and fewer targets")
    quick = parser.parse_args().quick
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with TemporaryDirectory() as folder, chdir(folder):
        measure(quick)


if __name__ == "__main__":
    main()
