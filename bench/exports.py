"""Export the planted programs to ONNX, check the graphs, and print the rates.

    python bench/exports.py FOLDER [--exporter torchscript|dynamo] [--dynamic] [--opset N] [--every N] [WORD...]

FOLDER keeps the graphs, since exporting takes most of the time. Each component is exported as its user would: in
evaluation mode, with the weights that it starts with, and with its own arguments for the graph's inputs.

A fault shows in a graph unless its cause is in NOT_IN_A_GRAPH, or its graphs are just those of the correct program.
"""

import argparse
import contextlib
import inspect
import io
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import torch

from attnspec.adapter import TorchComponent
from attnspec.checker import check_target, inventory_of, quietly
from attnspec.loader import LoadError
from attnspec.observe.specimen import Specimen, as_tensors, overridden, wanted_by
from attnspec.paper.cases import case as inputs_for
from attnspec.result import Options, Result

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


def export(recipe, path, how):
    sizes = recipe.sizes
    padding = Specimen(recipe, sizes).record(recipe.call, "open", {}).padding()
    with overridden(recipe.overrides(sizes)):
        tensors = as_tensors(inputs_for(sizes, "masked", padding), wanted_by(recipe.call))
        torch.manual_seed(0)
        model, inputs = exportable(recipe, recipe.build(sizes), {name: t.detach() for name, t in tensors.items()})
        symbols = {sizes.B: "batch", sizes.L: "length", sizes.S: "source_length"} if how.dynamic else {}
        free = {
            name: {at: symbols[n] for at, n in enumerate(t.shape) if n > 1 and n in symbols}
            for name, t in inputs.items()
        }
        if how.exporter == "dynamo":
            shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free.values())
            options = {"dynamo": True, "dynamic_shapes": (shapes,), "verbose": False}
        else:
            torch._C._jit_set_onnx_log_output_stream("stderr")  # where it prints a graph that it cannot export
            options = {"dynamo": False, "dynamic_axes": free}
        examples = tuple(tensor.clone() for tensor in inputs.values())
        torch.onnx.export(model.eval(), examples, path, input_names=list(inputs), opset_version=how.opset, **options)


def graphs_of(case, how):
    """One for each way in which the check of its source calls a whole component."""
    kind = f"{how.exporter}-{how.opset}-{'dynamic' if how.dynamic else 'fixed'}"
    folder = how.folder / kind / str(case).replace(":", "-")
    if not folder.exists():
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, inventory_of(str(case.write(scratch))) as inventory:
            offers = [offer for offer in inventory.offers() if isinstance(offer, TorchComponent)]
            recipes = [o.recipe for o in offers if o.padding is None and not (o.recipe.partial or o.recipe.flag)]
            for number, recipe in enumerate(recipes):
                try:
                    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                        export(recipe, folder / f"{number}.onnx", how)
                except Exception as error:  # an exporter may raise anything
                    (folder / f"{number}.error").write_text(str(error))
    return sorted(folder.glob("*.onnx"))


def content(paths):
    """What the graphs compute, without the source lines that an exporter kept."""
    graphs = [onnx.load(path).graph for path in paths]
    nodes = [[(n.op_type, list(n.input), list(n.output), list(n.attribute)) for n in graph.node] for graph in graphs]
    return nodes, [[(tensor.name, tensor.raw_data) for tensor in graph.initializer] for graph in graphs]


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
    """The marks of one case, and what was found in it."""
    if not (paths := graphs_of(case, how)):
        return {"programs that were exported": False}, ["not exported"]
    outcome = {"programs that were exported": True}
    if case.faults:
        if content(paths) == content(graphs_of(correct, how)):
            return outcome | {"faults that change the graph": False}, ["the correct program's graph"]
        outcome["faults that change the graph"] = True
    results = [checked(path) for path in paths]
    found = {f"{f.cause}@{f.line}" for result in results for f in result.findings if f.level == "fault"}
    reasons = {r for result in results for r in (result.reason, *(c.reason for c in result.components)) if r}
    return outcome | marks(case, results, how.exporter), sorted(found | reasons) or ["nothing"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="only the plants whose `program:plant` holds one of these")
    parser.add_argument("--exporter", choices=("torchscript", "dynamo"), default="torchscript")
    parser.add_argument("--dynamic", action="store_true", help="leave the batch size and the lengths free")
    parser.add_argument("--opset", type=int, default=18)
    parser.add_argument("--every", type=int, default=1, help="take every n-th fault, and every n-th other program")
    how = parser.parse_intermixed_args()
    shown = [case for case in planted.cases() if NOT_IN_A_GRAPH.isdisjoint(case.faults)]
    correct = {case.program: case for case in shown if not case.plant}
    sample = [c for c in shown if not c.faults][:: how.every] + [c for c in shown if c.faults][:: how.every]
    right, total = Counter(), Counter()
    for case in (case for case in sample if not how.words or any(word in str(case) for word in how.words)):
        outcome, found = outcome_of(case, correct[case.program], how)
        right.update(mark for mark in outcome if outcome[mark])
        total.update(list(outcome))
        if not all(outcome.values()):
            print(f"{case}:", *found, flush=True)
    for mark in sorted(total):
        print(f"{right[mark]:4} of {total[mark]:<4}{right[mark] / total[mark]:5.0%}  {mark}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    with quietly():
        main()
