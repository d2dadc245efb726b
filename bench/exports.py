"""Export the planted programs to ONNX, check the graphs, and print the rates.

    python bench/exports.py FOLDER [--exporter torchscript|dynamo] [--dynamic] [--opset N] [--every N] [WORD...]

FOLDER keeps the graphs, since exporting takes much of the time. Each component is exported as its user would: in
evaluation mode, with the weights that it starts with, and with its own arguments for the graph's inputs.

The rates are given twice. First for every fault that changes the graph's file, unless its cause is in NOT_IN_A_GRAPH.
Then for those of them that show in a valid graph. Onnxruntime and torch decide which do, and the checker has no say:
a fault that is set aside counts for nothing there, even if it was named.
"""

import argparse
import contextlib
import functools
import inspect
import io
import logging
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import onnx
import onnxruntime
import torch

from attnspec.adapter import TorchComponent
from attnspec.checker import check_target, inventory_of, quietly
from attnspec.loader import LoadError
from attnspec.observe.specimen import Specimen, as_tensors, overridden, wanted_by
from attnspec.paper.cases import VECTORS
from attnspec.paper.cases import case as inputs_for
from attnspec.result import Options, Result
from attnspec.trace.tape import tensors_in

sys.path.insert(0, str(Path(__file__).parents[1] / "spec" / "selftest"))
import planted

# Faults in training, in the module's state or parameters, or at other sizes. A graph holds none of those.
NOT_IN_A_GRAPH = {
    *("crash", "device-hard-coded", "view-after-transpose", "length-hard-coded", "dk-dv-confused", "state-mutated"),
    *("dropout-in-eval", "dropout-stuck-off", "gradient-cut", "parameters-unregistered", "parameters-unused"),
    *("attention-shared", "layers-shared", "norm-shared"),
}


class Exportable(torch.nn.Module):
    """`call` with only tensors for arguments."""

    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors):
        result = self.call(*tensors)
        return tuple(r for r in result if isinstance(r, torch.Tensor)) if isinstance(result, tuple | list) else result


def exportable(recipe, module, tensors):
    """The module and its named inputs. One that is called through other methods takes the adapter's inputs."""
    seen = []
    with contextlib.suppress(AttributeError, TypeError):
        recipe.call(lambda *args, **kwargs: seen.append((args, kwargs)), **tensors)
    if len(seen) != 1 or not any(isinstance(value, torch.Tensor) for value in seen[0][0]):
        return Exportable(module, lambda *given: recipe.call(module, *given)), tensors
    args, kwargs = seen[0]
    bound = inspect.signature(getattr(module, "forward", module)).bind(*args, **kwargs)
    inputs = {name: value for name, value in bound.arguments.items() if isinstance(value, torch.Tensor)}

    def call(*given):
        replaced = inspect.BoundArguments(bound.signature, bound.arguments | dict(zip(inputs, given, strict=True)))
        return module(*replaced.args, **replaced.kwargs)

    return Exportable(module, call), inputs


def prepared(recipe, inputs, redrawn=False):
    """A new instance, always with the same weights, and its named inputs. `redrawn` leaves no weight at zero."""
    tensors = {name: tensor.detach() for name, tensor in as_tensors(inputs, wanted_by(recipe.call)).items()}
    torch.manual_seed(0)
    module = Specimen(recipe, recipe.sizes).module if redrawn else recipe.build(recipe.sizes)
    model, named = exportable(recipe, module, tensors)
    return model.eval(), named


def export(recipe, padding, path, how):
    sizes = recipe.sizes
    model, inputs = prepared(recipe, inputs_for(sizes, "masked", padding))
    symbols = {sizes.B: "batch", sizes.L: "length", sizes.S: "source_length"} if how.dynamic else {}
    free = {
        name: {at: symbols[n] for at, n in enumerate(t.shape) if n > 1 and n in symbols} for name, t in inputs.items()
    }
    if how.exporter == "dynamo":
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free.values())
        options = {"dynamo": True, "dynamic_shapes": (shapes,), "verbose": False}
    else:
        torch._C._jit_set_onnx_log_output_stream("stderr")  # where it prints a graph that it cannot export
        options = {"dynamo": False, "dynamic_axes": free}
    examples = tuple(tensor.clone() for tensor in inputs.values())
    torch.onnx.export(model, examples, path, input_names=list(inputs), opset_version=how.opset, **options)


def trial_inputs(sizes, padding):
    """Other vectors than the exporter saw, under each kind of mask. In "plain" nothing is hidden, and V is K."""
    trials = {name: inputs_for(sizes, name, padding) for name in ("open", "masked", "left", "pattern")}
    for inputs in trials.values():
        inputs |= {name: -inputs[name][..., ::-1] for name in VECTORS}
    plain = trials["open"] | {"values": trials["open"]["memory"], "v": trials["open"]["k"]}
    return trials | {"plain": plain, "redrawn": trials["masked"]}


def runs_in_torch(recipe, padding):
    """For each trial that the program can run, the graph's inputs and the outputs that it should give."""
    runs = {}
    for name, inputs in trial_inputs(recipe.sizes, padding).items():
        with contextlib.suppress(Exception):  # a faulty program may raise anything
            model, named = prepared(recipe, inputs, redrawn=name == "redrawn")
            outputs = model(*(tensor.clone() for tensor in named.values()))
            runs[name] = named, [tensor.detach() for tensor in tensors_in(outputs)]
    return runs


def write_graph(recipe, path, how):
    """Beside it go torch's runs, and the exporter's error if there is no graph."""
    try:
        padding = Specimen(recipe, recipe.sizes).record(recipe.call, "open", {}).padding()
        with overridden(recipe.overrides(recipe.sizes)):
            torch.save(runs_in_torch(recipe, padding), path.with_suffix(".runs"))
            export(recipe, padding, path, how)
    except Exception as error:  # an exporter may raise anything
        path.with_suffix(".error").write_text(str(error))


def folder_of(case, how):
    """It has a graph for each way in which the check of the source calls a whole component."""
    kind = f"{how.exporter}-{how.opset}-{'dynamic' if how.dynamic else 'fixed'}"
    folder = how.folder / kind / str(case).replace(":", "-")
    if not folder.exists():
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, inventory_of(str(case.write(scratch))) as inventory:
            offers = [offer for offer in inventory.offers() if isinstance(offer, TorchComponent)]
            recipes = [o.recipe for o in offers if o.padding is None and not (o.recipe.partial or o.recipe.flag)]
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                for number, recipe in enumerate(recipes):
                    write_graph(recipe, folder / f"{number}.onnx", how)
    return folder


def graphs_in(folder):
    return sorted(folder.glob("*.onnx"))


def content(paths):
    """What the graphs compute, without the source lines that an exporter kept."""
    graphs = [onnx.load(path).graph for path in paths]
    nodes = [[(n.op_type, list(n.input), list(n.output), list(n.attribute)) for n in graph.node] for graph in graphs]
    return nodes, [[(tensor.name, tensor.raw_data) for tensor in graph.initializer] for graph in graphs]


class Graph:
    """A graph in onnxruntime, with torch's runs of its own program and of the correct one."""

    def __init__(self, path, correct_folder):
        self.path = path
        files = (folder / f"{path.stem}.runs" for folder in (path.parent, correct_folder))
        self.own, self.correct = (torch.load(file) if file.exists() else {} for file in files)
        self.redrawn = [runs.pop("redrawn", ({}, []))[1] for runs in (self.own, self.correct)]

    @functools.cached_property
    def session(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self.path, options)

    def gives(self, run, agree):
        inputs, expected = run
        try:
            outputs = self.session.run(
                None, {i.name: inputs[i.name].numpy(force=True) for i in self.session.get_inputs()}
            )
        except Exception:  # onnxruntime's errors have no base of their own
            return False
        return all_agree(list(map(torch.tensor, outputs)), expected, agree)

    def is_valid(self):
        return all(self.gives(self.own[name], are_near) for name in ("open", "masked") if name in self.own)

    def is_correct(self):
        """A table that starts at zero may hide a fault, so the two programs must agree at other weights too."""
        gives_all = bool(self.correct) and all(self.gives(run, are_same) for run in self.correct.values())
        return gives_all and all_agree(*self.redrawn, are_same)

    def is_correct_without_an_input(self):
        """It is what the correct program computes when it is given no mask, or its keys for values."""
        run = self.correct.get("plain")
        return bool(run) and self.gives(run, are_same) and len(self.session.get_inputs()) < len(run[0])


def all_agree(outputs, expected, agree):
    pairs = zip(outputs, expected, strict=False)
    return len(outputs) == len(expected) and all(a.shape == b.shape and agree(a.double(), b.double()) for a, b in pairs)


def are_same(a, b):
    return torch.allclose(a, b, rtol=2e-6, atol=2e-6 * float(b.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)


def are_near(a, b):
    """Runtimes differ on a query that sees no key, so NaN is not held against an export."""
    both = a.isfinite() & b.isfinite()
    return bool((a - b)[both].norm() <= 1e-2 * b[both].norm())


def why_set_aside(folder, correct_folder):
    """None, if the fault shows in a valid graph."""
    graphs = [Graph(path, correct_folder) for path in graphs_in(folder)]
    if not all(graph.is_valid() for graph in graphs):
        return "onnxruntime does not give torch's outputs on other inputs"
    if not (changed := [graph for graph in graphs if not graph.is_correct()]):
        return "the graph gives the correct program's outputs"
    if all(graph.is_correct_without_an_input() for graph in changed):
        return "the graph is the correct program's, less an input that the exporter dropped"
    return None


def checked(path):
    try:
        return check_target(str(path), Options())
    except LoadError as error:
        return Result(str(path), reason=str(error))


def marks(case, results, exporter):
    faults = [finding for result in results for finding in result.findings if finding.level == "fault"]
    if not case.faults:
        return {
            "programs without a fault that do not fail": not faults,
            "programs without a fault that pass": all(result.verdict == "pass" for result in results),
        }
    lines = {cause: {fault.line for fault in faults if fault.cause == cause} for cause in case.faults}
    found = {"faults caught": bool(faults), "faults named": all(lines.values())}
    if exporter == "dynamo":
        found["faults on the right line"] = all(lines[cause] & case.lines[cause] for cause in lines)
    return found


def outcome_of(case, correct, how):
    """The marks of one case, why it is set aside if it is, and what was found in it."""
    folder, correct_folder = folder_of(case, how), folder_of(correct, how)
    if not (paths := graphs_in(folder)):
        return {"programs that were exported": False}, None, ["not exported"]
    outcome, aside = {"programs that were exported": True}, None
    if case.faults:
        if content(paths) == content(graphs_in(correct_folder)):
            return outcome | {"faults that change the graph": False}, None, ["the correct program's graph"]
        outcome["faults that change the graph"] = True
        aside = why_set_aside(folder, correct_folder)
    results = [checked(path) for path in paths]
    found = {f"{f.cause}@{f.line}" for result in results for f in result.findings if f.level == "fault"}
    reasons = {r for result in results for r in (result.reason, *(c.reason for c in result.components)) if r}
    return outcome | marks(case, results, how.exporter), aside, sorted(found | reasons) or ["nothing"]


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="only the plants whose `program:plant` holds one of these")
    parser.add_argument("--exporter", choices=("torchscript", "dynamo"), default="torchscript")
    parser.add_argument("--dynamic", action="store_true", help="leave the batch size and the lengths free")
    parser.add_argument("--opset", type=int, default=18)
    parser.add_argument("--every", type=int, default=1, help="take every n-th fault, and every n-th other program")
    return parser.parse_intermixed_args()


def chosen_cases(how):
    """Each with the correct program that it was planted in."""
    shown = [case for case in planted.cases() if NOT_IN_A_GRAPH.isdisjoint(case.faults)]
    correct = {case.program: case for case in shown if not case.plant}
    sample = [c for c in shown if not c.faults][:: how.every] + [c for c in shown if c.faults][:: how.every]
    return [(c, correct[c.program]) for c in sample if not how.words or any(word in str(c) for word in how.words)]


def outcomes_by_reason(how):
    """Those that are not set aside are under None. It prints each case that is, and each miss."""
    outcomes = defaultdict(list)
    for case, correct in chosen_cases(how):
        outcome, aside, found = outcome_of(case, correct, how)
        outcomes[aside].append(outcome)
        if aside or not all(outcome.values()):
            print(f"{case}:", *found, *([f"[set aside: {aside}]"] if aside else []), flush=True)
    return outcomes


def print_rates(title, outcomes, marks=None):
    total = Counter(mark for outcome in outcomes for mark in outcome if not marks or mark in marks)
    print(f"\n{title}")
    for mark in sorted(total):
        right = sum(outcome.get(mark, False) for outcome in outcomes)
        print(f"{right:4} of {total[mark]:<4}{right / total[mark]:5.0%}  {mark}")


def main():
    outcomes = outcomes_by_reason(arguments())
    print_rates("With nothing set aside", [outcome for each in outcomes.values() for outcome in each])
    for reason in sorted(filter(None, outcomes)):
        print_rates(f"Set aside, since {reason}", outcomes[reason], ["faults named"])
    print_rates("In a valid graph", outcomes[None], ["faults caught", "faults named", "faults on the right line"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    with quietly():
        main()
