"""`attnspec compare` on the planted programs: each against the correct program that it was made from.

A plant *changes the output* if the correct program's own adapter, given the same weights, gets other numbers from it at
a position that is no padding, or an error. That is measured here by plain calls, with no tape. A rewrite is a random
respelling of a correct program that computes the same.
"""

import argparse
import gc
import sys
from collections import Counter
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "spec" / "selftest"))

from attnspec.checker import quietly
from attnspec.comparison.entries import opened
from attnspec.comparison.sides import named_tensors
from attnspec.comparison.targets import compare_opened
from attnspec.observe.observation import built
from attnspec.observe.specimen import as_tensors, wanted_by
from attnspec.paper.cases import case as inputs_of
from attnspec.paper.tolerance import close
from attnspec.result import Result
from attnspec.trace.remedies import Portable
from attnspec.trace.tape import tensors_in
from planted import cases
from test_equal_rewrites import rewritten


def loaded(recipe, weights):
    """`weights` is filled by the first that gets it."""
    specimen = built(recipe, recipe.sizes)
    for name, tensor in named_tensors(specimen.module):
        if tensor.requires_grad and weights.setdefault(name, tensor).shape == tensor.shape:
            tensor.data = weights[name].data.clone()
    specimen.train(False)
    return specimen


def without_padding(output, keep):
    for real in (keep, keep.T, keep.flatten()):
        if output.shape[: real.dim()] == real.shape:
            return output[real]
    return output


def outputs(entry, weights, padding):
    """Without padding, with it, and through the cache."""
    recipe, found = entry.recipe, []
    specimen = loaded(recipe, weights)
    for scenario in ("open", "masked"):
        inputs = inputs_of(recipe.sizes, scenario, padding)
        with specimen.conditions(), Portable(recipe.name).start(recipe.call):
            result = recipe.call(specimen.module, **as_tensors(inputs, wanted_by(recipe.call)))
        found.append(without_padding(next(tensors_in(result)), torch.tensor(inputs["keep"])))
    if decoder := entry.decoder:
        specimen = loaded(decoder.recipe, weights)
        with specimen.conditions(), Portable(recipe.name).start(decoder.step), torch.no_grad():
            found += decoder.stepped(specimen.module, decoder.inputs(recipe.sizes), decoder.feed(recipe.sizes.L))
    return [output.detach().float().numpy() for output in found]


def changes_the_output(a, b):
    for entry in (entry for entry in a.entries if entry.is_main):
        weights, recipe = {}, entry.recipe
        padding = built(recipe, recipe.sizes).record(recipe.call, "open", {}).padding()
        expected = outputs(entry, weights, padding)
        try:
            observed = outputs(a.as_built_in(entry, b), weights, padding)
        except Exception:  # the planted program's
            return True
        if not all(close(one, other, equal_nan=True) for one, other in zip(observed, expected, strict=True)):
            return True
    return False


def marks(case, result, changes):
    if not case.lines:
        return {"rewrites that do not differ": not result.findings, "rewrites that pass": result.verdict == "pass"}
    if not changes:
        return {"plants that leave the output as it is, and are the same": result.verdict == "pass"}
    lines = [finding.line for finding in result.findings]
    return {
        "plants that change the output, and differ": result.verdict == "fail",
        "of those, with a finding on a line of each edit": all(own.intersection(lines) for own in case.lines.values()),
        "of those, with no more findings than edits": 0 < len(lines) <= len(case.lines),
    }


def results(chosen, correct):
    """Each case, with the result and its marks. A correct program is loaded once for all its plants."""
    for program, its_cases in groupby(chosen, lambda case: case.program):
        with TemporaryDirectory() as one, quietly(), opened(str(correct[program].write(one))) as a:
            for case in its_cases:
                edited = case if case.lines else replace(case, source=rewritten(case.source, Random(0)))
                with TemporaryDirectory() as other, opened(str(edited.write(other))) as b:
                    result = compare_opened(a, b, Result(str(case)))
                    yield case, result, marks(case, result, bool(case.lines) and changes_the_output(a, b))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="only the plants whose `program:plant` holds one of these")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every N-th of them")
    arguments = parser.parse_args()
    every = list(cases())
    correct = {case.program: case for case in every if not case.lines}
    chosen = [case for case in every if not arguments.words or any(word in str(case) for word in arguments.words)]
    right, total = Counter(), Counter()
    for case, result, marked in results(chosen[:: arguments.every], correct):
        right.update(mark for mark, is_right in marked.items() if is_right)
        total.update(list(marked))
        if missed := [mark for mark, is_right in marked.items() if not is_right]:
            found = [f"{each.cause}@{each.line}" for each in result.findings]
            found += [each.reason for each in result.components if each.reason][:1]
            print(f"{case}, edited at {list(case.lines.values())}: {result.verdict}", *found, missed[:1], flush=True)
    for mark in total:
        print(f"{right[mark]:4} of {total[mark]:<4}{right[mark] / total[mark]:5.0%}  {mark}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)
    main()
