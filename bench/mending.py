"""The share of the planted faulty programs that compute what their originals do after `attnspec check --fix`.

No clause judges that. Both programs are built and called as the original's adapter says, get the same weights, and must
give the same outputs and gradients in both modes. Programs with no fault must stay byte for byte.
"""

import argparse
import json
import multiprocessing
import sys
from collections import Counter
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from attnspec.cli import main as attnspec
from attnspec.workers.child import preload_for_many

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "spec" / "selftest"))
preload_for_many()

import planted  # noqa: E402
from equal_programs import adapter_for, compute_the_same  # noqa: E402


def in_a_fork(function, *arguments):
    """This process must stay clean for the next check."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


@cache
def adapter(original):
    return in_a_fork(adapter_for, original)


def outcome(case):
    with TemporaryDirectory() as folder, chdir(folder):
        path = case.write(folder)
        with open("text.txt", "w") as text, redirect_stdout(text):
            attnspec(["check", path.name, "--fix", "--format", "json", "--output", "report.json"])
        is_untouched, edited = path.read_bytes() == case.source.encode(), path.read_text("utf-8")
        verdict = json.loads(Path("report.json").read_bytes())["targets"][0]["verdict"]
    if not case.faults:
        return "with no fault, and left as they were" if is_untouched else "WITH NO FAULT, AND CHANGED"
    if is_untouched:
        return "faulty, and left as they were"
    original = (planted.PROGRAMS / f"{case.program}.py").read_text("utf-8")
    is_equal, was_equal = in_a_fork(compute_the_same, original, adapter(original), [edited, case.source])
    if is_equal:
        return "faulty in a way that this comparison cannot see" if was_equal else MENDED
    return (
        "faulty, and mended in part" if verdict == "fail" else "faulty, and now unlike their originals in another way"
    )


MENDED = "faulty, and now compute what their originals do"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the programs whose `program:plant` holds one of these")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every n-th of them")
    arguments = parser.parse_args()
    cases = [case for case in planted.cases() if any(word in str(case) for word in arguments.words or [""])]
    counts = Counter()
    for case in cases[:: arguments.every]:
        counts[said := outcome(case)] += 1
        if said != MENDED and (case.faults or said.isupper()):
            print(f"{case}: {said}", flush=True)
    for said, count in counts.most_common():
        print(f"{count:4}  {said}")
    faulty = sum(count for said, count in counts.items() if said.startswith("faulty"))
    print(f"{counts[MENDED]} of {faulty} faulty programs: {counts[MENDED] / max(faulty, 1):.0%}, against a goal of 70%")


if __name__ == "__main__":
    main()
