"""Score `attnspec check` on a folder of checkouts of the public repositories in repositories.tsv.

The checkout of OWNER/NAME is FOLDER/OWNER+NAME. Nothing is downloaded or built, but a check runs the checkouts' code.
The list's `faults` are model-labelled: the causes of the real faults in each target, or `none`.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # one target of the JSON report
Results = dict[str, Result]  # by the repository's name


@dataclass
class Repository:
    name: str
    commit: str
    path: str
    faults: set[str]

    @property
    def checkout(self) -> str:
        return self.name.replace("/", "+")

    @property
    def target(self) -> str:
        return f"{self.checkout}/{self.path}"

    def matches(self, word: str) -> bool:
        return word.replace("/", "+").lower() in self.checkout.lower()


def read_list(path: Path) -> list[Repository]:
    rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(), delimiter="\t")
    return [Repository(row["name"], row["commit"], row["path"], set(row["faults"].split()) - {"none"}) for row in rows]


def read_results(path: Path) -> Results:
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        results = None
    if not isinstance(results, dict) or not all(isinstance(result, dict) for result in results.values()):
        sys.exit(f"{path} holds no saved results. Make them with --save.")
    return results


def commit_of(checkout: Path) -> str | None:
    """None if git cannot tell, as in a copy without its history."""
    command = ["git", "--git-dir", str(checkout / ".git"), "rev-parse", "--verify", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def check(repositories: list[Repository], options: argparse.Namespace) -> Results:
    # The check runs in the folder, so that results name files in the same way wherever the folder is.
    command = [os.path.abspath(options.attnspec)] if options.attnspec else [sys.executable, "-m", "attnspec"]
    command += ["check", "--format", "json", *(repository.target for repository in repositories)]
    command += ["--timeout", str(options.timeout)]
    if options.jobs:
        command += ["--jobs", str(options.jobs)]
    done = subprocess.run(command, cwd=options.folder, stdout=subprocess.PIPE)
    try:
        results = json.loads(done.stdout)["targets"]
    except ValueError:
        sys.exit(f"{command[0]} gave no report, and ended with status {done.returncode}.")
    return {repository.name: result for repository, result in zip(repositories, results, strict=True)}


def is_wholly_checked(result: Result) -> bool:
    components = result["components"]
    return not result["reason"] and bool(components) and all(component["checked"] for component in components)


def faults_of(result: Result) -> set[str]:
    return {finding["cause"] for finding in result["findings"] if finding["level"] == "fault"}


def place_of(finding: dict[str, Any]) -> str:
    """The file within its checkout, the cell and the line."""
    file = (finding["file"] or "").split("/", 1)[-1]
    cell = f":cell {finding['cell']}" if finding["cell"] else ""
    return f"{file}{cell}:{finding['line']}" if file else finding["component"]


def facts_of(result: Result) -> set[str]:
    """What two results are compared by, a line for each finding and for each thing that was not checked."""
    facts = {f"{finding['level']} {finding['cause']}, {place_of(finding)}" for finding in result["findings"]}
    facts |= {f"not checked, {part['name']}: {part['reason']}" for part in result["components"] if not part["checked"]}
    if result["reason"]:
        facts.add(f"not checked: {result['reason']}")
    return {" ".join(fact.split()) for fact in facts}


def print_names(title: str, names: list[str]) -> None:
    if names:
        print(f"{title}: {', '.join(names)}")


def print_rate(title: str, count: int, total: int, details: list[str]) -> None:
    print(f"{title}: {count} of {total}" + (f" ({count / total:.0%})" if total else ""))
    for line in details:
        print(f"  {line}")


def print_commits(repositories: list[Repository], folder: Path) -> None:
    moved, unknown = [], 0
    for repository in repositories:
        commit = commit_of(folder / repository.checkout)
        if commit is None:
            unknown += 1
        elif commit != repository.commit:
            moved.append(repository.name)
    print_names("At another commit", moved)
    if unknown:
        print(f"Commit unknown: {unknown} of {len(repositories)}")


def print_rates(repositories: list[Repository], results: Results) -> None:
    unchecked, accused, overlooked, missed = [], [], [], 0
    for repository in repositories:
        result = results[repository.name]
        if not is_wholly_checked(result):
            unchecked.append(repository.name)
        if extra := faults_of(result) - repository.faults:
            accused.append(f"{repository.name}: {' '.join(sorted(extra))}")
        if lacking := repository.faults - faults_of(result):
            overlooked.append(f"{repository.name} ({result['verdict']}): {' '.join(sorted(lacking))}")
            missed += len(lacking)
    total, labelled = len(repositories), sum(len(repository.faults) for repository in repositories)
    print_rate("Wholly checked", total - len(unchecked), total, unchecked)
    print_rate("Repositories with a fault that the label does not have", len(accused), total, accused)
    print_rate("Labelled faults missed", missed, labelled, overlooked)


def differences(name: str, before: Result, after: Result) -> list[str]:
    lines = [f"  - {fact}" for fact in sorted(facts_of(before) - facts_of(after))]
    lines += [f"  + {fact}" for fact in sorted(facts_of(after) - facts_of(before))]
    if before["verdict"] != after["verdict"]:
        return [f"{name}: {before['verdict']} -> {after['verdict']}", *lines]
    return [f"{name}: {after['verdict']}", *lines] if lines else []


def print_differences(saved: Results, results: Results) -> None:
    print_names("Not in the saved results", [name for name in results if name not in saved])
    compared = [differences(name, saved[name], result) for name, result in results.items() if name in saved]
    changed = [lines for lines in compared if lines]
    print_rate("Repositories that differ", len(changed), len(compared), [line for lines in changed for line in lines])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="holds the checkouts")
    add("--only", action="append", metavar="WORD", help="only repositories with this in their name; may be repeated")
    add("--save", type=Path, metavar="FILE", help="write the results there, as JSON")
    add("--against", type=Path, metavar="FILE", help="print the differences from these saved results")
    add("--load", type=Path, metavar="FILE", help="score these saved results, and run no check")
    add("--attnspec", metavar="PATH", help="the executable to score (default: the attnspec of this Python)")
    add("--jobs", type=int, metavar="N", help="targets at a time (default: one for each core)")
    add("--timeout", type=float, metavar="SECONDS", default=300, help="for each target (default: 300)")
    add("--list", type=Path, metavar="FILE", default=Path(__file__).with_name("repositories.tsv"), help="another list")
    return parser.parse_args()


def survey(options: argparse.Namespace) -> None:
    listed = read_list(options.list)
    if options.only:
        listed = [repository for repository in listed if any(map(repository.matches, options.only))]
    saved = read_results(options.against) if options.against else None
    loaded = read_results(options.load) if options.load else {}

    present = [repository for repository in listed if (options.folder / repository.target).is_file()]
    if options.load:
        present = [repository for repository in present if repository.name in loaded]
    print_names("Missing", [repository.name for repository in listed if repository not in present])
    if not present:
        sys.exit(f"Found none of the listed targets. Each checkout belongs in {options.folder / 'OWNER+NAME'}.")
    print_commits(present, options.folder)

    if options.load:
        results = {repository.name: loaded[repository.name] for repository in present}
    else:
        results = check(present, options)
    print_rates(present, results)
    if saved is not None:
        print_differences(saved, results)
    if options.save:
        options.save.write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    try:
        survey(parse_arguments())
    except OSError as error:
        sys.exit(str(error))
