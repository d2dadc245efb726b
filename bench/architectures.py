"""Check the Hugging Face architectures of architectures.txt, as they come from the library, and print the rates.

The library is imported once, and each check is a fork. Nothing is downloaded.
more_architectures.txt has rarer ones: pass its names as arguments.
"""

import argparse
import resource
import sys
from collections import Counter
from pathlib import Path

from attnspec.result import Options, Result
from attnspec.workers import Limits, check_all
from attnspec.workers.child import preload


def reasons(result: Result) -> list[str]:
    faults = [
        f"{f.cause} at {Path(f.file or '').name}:{f.line}: {f.message}" for f in result.findings if result.fails(f)
    ]
    stops = [f"{component.name}: {component.reason}" for component in result.components if not component.checked]
    return [*faults, *stops, *filter(None, [result.reason])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS", help="in place of the list")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--variants", action="store_true", help="print the variants and hazards too")
    arguments = parser.parse_args()
    names = arguments.names or Path(__file__).with_suffix(".txt").read_text("utf-8").split()

    preload()
    import transformers.modeling_layers  # noqa: F401 (with all that a model's file imports)

    verdicts: Counter[str] = Counter()
    targets = [f"transformers:{name}" for name in names]
    for index, result in check_all(targets, Options(), Limits(timeout=600, jobs=arguments.jobs)):
        verdicts[result.verdict] += 1
        others = sorted({f.cause for f in result.findings if arguments.variants and not result.fails(f)})
        print(f"{result.verdict:10} {names[index]}", *others, flush=True)
        for reason in reasons(result):
            print(f"    {reason}", flush=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("pass", "incomplete", "fail"))
    print(f"Of {len(names)}: {counts}. {(used.ru_utime + used.ru_stime) / len(names):.1f} CPU seconds each.")
    return int(verdicts["fail"] > 0 or verdicts["pass"] < 0.9 * len(names))


if __name__ == "__main__":
    sys.exit(main())
