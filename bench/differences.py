"""`attnspec compare` on the planted programs: each against the correct program that it was made from.

A plant *changes the output* if the correct program's own adapter, given the same weights, gets other numbers from it at
a position that is no padding, or an error. That is measured here by plain calls, with no tape. A rewrite is a random
respelling of a correct program that computes the same.
"""

import argparse
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "spec" / "selftest"))

from attnspec.checker import quietly
from attnspec.comparison.entries import opened
from attnspec.comparison.sides import named_tensors
from attnspec.comparison.targets import compare_targets
from attnspec.observe.observation import Stopped, built
from attnspec.observe.specimen import as_tensors, wanted_by
from attnspec.paper.cases import case as inputs_of
from attnspec.paper.tolerance import close
from attnspec.trace.remedies import Portable
from attnspec.trace.tape import tensors_in
from planted import cases
from test_equal_rewrites import rewritten


def outputs(recipe, weights, padding):
    """Without and with padding, as far as that is not padded. `weights` is filled by the first call that gets it."""
    specimen = built(recipe, recipe.sizes)
    for name, tensor in named_tensors(specimen.module):
        if tensor.requires_grad and weights.setdefault(name, tensor).shape == tensor.shape:
            tensor.data = weights[name].data.clone()
    specimen.train(False)
    found = []
    for scenario in ("open", "masked"):
        inputs = inputs_of(recipe.sizes, scenario, padding)
        with specimen.conditions(), Portable(recipe.name).start(recipe.call):
            result = recipe.call(specimen.module, **as_tensors(inputs, wanted_by(recipe.call)))
        output, keep = next(tensors_in(result)).detach().float(), torch.tensor(inputs["keep"])
        if output.shape[:2] == keep.T.shape:
            keep = keep.T
        found.append((output[keep] if output.shape[:2] == keep.shape else output).numpy())
    return found


def changes_the_output(original, planted):
    with quietly(), opened(str(original)) as a, opened(str(planted)) as b:
        for entry in (entry for entry in a.entries if entry.is_main):
            weights, recipe = {}, entry.recipe
            padding = built(recipe, recipe.sizes).record(recipe.call, "open", {}).padding()
            expected = outputs(recipe, weights, padding)
            try:
                observed = outputs(a.as_built_in(entry, b).recipe, weights, padding)
            except (Stopped, RuntimeError, TypeError, AttributeError, IndexError, AssertionError, StopIteration):
                return True
            if not all(close(one, other, equal_nan=True) for one, other in zip(observed, expected, strict=True)):
                return True
    return False


def marks(case, result, changes):
    if not changes:
        return {"plants that leave the output as it is, and are the same": result.verdict == "pass"}
    lines = [finding.line for finding in result.findings]
    return {
        "plants that change the output, and differ": result.verdict == "fail",
        "of those, with a finding on a line of each edit": all(own.intersection(lines) for own in case.lines.values()),
        "of those, with no more findings than edits": 0 < len(lines) <= len(case.lines),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="only the plants whose `program:plant` holds one of these")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every N-th of them")
    arguments = parser.parse_args()
    every = list(cases())
    correct = {case.program: case for case in every if not case.lines}
    chosen = [case for case in every if not arguments.words or any(word in str(case) for word in arguments.words)]
    right, total = Counter(), Counter()
    for case in chosen[:: arguments.every]:
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            original = correct[case.program].write(one)
            edited = (case if case.lines else replace(case, source=rewritten(case.source, Random(0)))).write(other)
            result = compare_targets(str(original), str(edited))
            if case.lines:
                marked = marks(case, result, changes_the_output(original, edited))
            else:
                marked = {"rewrites that do not differ": not result.findings, "that pass": result.verdict == "pass"}
        right.update(mark for mark, is_right in marked.items() if is_right)
        total.update(list(marked))
        if not all(marked.values()):
            found = [f"{each.cause}@{each.line}" for each in result.findings]
            reasons = [each.reason for each in result.components if each.reason]
            print(f"{case}: edited {list(case.lines.values())}; {result.verdict}", *found, *reasons[:1], flush=True)
    for mark in total:
        print(f"{right[mark]:4} of {total[mark]:<4}{right[mark] / total[mark]:5.0%}  {mark}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
