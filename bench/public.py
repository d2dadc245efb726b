"""Time `attnspec check` on each listed public repository, against `python -c "import torch"`.

Each is a new process, run once, with nothing else running. The checkouts are laid out as for survey.py.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median, quantiles

from survey import read_list

TARGETS = {"the median": 1.3, "nine in ten": 2, "the worst": 5}
ROWS_PER_IMPORT = 5


def seconds(*arguments: str, folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the checkouts")
    parser.add_argument("--list", type=Path, default=Path(__file__).with_name("repositories.tsv"), help="another list")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every N-th repository")
    options = parser.parse_args()
    targets = [each.target for each in read_list(options.list) if (options.folder / each.target).is_file()]
    if len(targets := targets[:: options.every]) < 2:
        sys.exit(f"Found too few of the listed targets. Each checkout belongs in {options.folder / 'OWNER+NAME'}.")

    imports, times = [], {}
    for number, target in enumerate(targets):
        if number % ROWS_PER_IMPORT == 0:
            imports.append(seconds("-c", "import torch", folder=options.folder))
        times[target] = seconds("-m", "attnspec", "check", target, folder=options.folder)
    ratios = {target: elapsed / median(imports) for target, elapsed in times.items()}

    print(f"{len(ratios)} public repositories; import torch took {median(imports):.2f} s")
    figures = median(ratios.values()), quantiles(ratios.values(), n=10, method="inclusive")[-1], max(ratios.values())
    for (name, target), ratio in zip(TARGETS.items(), figures, strict=True):
        print(f"{name:<14}{ratio:>7.2f}{target:>7.2f}  {'met' if ratio <= target else 'missed'}")
    for name in sorted(ratios, key=ratios.__getitem__, reverse=True)[:5]:
        print(f"{ratios[name]:>21.2f}  {name}")


if __name__ == "__main__":
    main()
