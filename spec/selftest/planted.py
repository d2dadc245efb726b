"""Correct programs, and the mistakes planted in them. Run this file to see the checker's misses and rates.

Each file under programs/ is correct. The TOML file beside it may hold:

    variants = ["pre-norm"]                       # what the correct program must be reported to use
    undecided = ["dropout-placement"]             # variants that may be reported or not
    together = [["scale-missing", "heads-merge"]] # mistakes that are also planted at once

    [scale-wrong_by-h]                            # a cause, and after "_" an optional tag
    edits = [['old text', 'new text']]            # each old text occurs exactly once
    also = ['scores = ']                          # other lines where a user could mend it, by a fragment
"""

import sys
import tempfile
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from attnspec.causes import causes
from attnspec.checker import check_target
from attnspec.result import Options

PROGRAMS = Path(__file__).parent / "programs"


@dataclass(frozen=True)
class Case:
    """A correct program, or one with mistakes planted in it."""

    program: str
    plant: str
    source: str
    lines: dict[str, set[int]]  # each planted cause, and the lines at which a user would mend it
    variants: frozenset[str] = frozenset()
    undecided: frozenset[str] = frozenset()

    def __str__(self):
        return f"{self.program}:{self.plant or 'correct'}"

    @property
    def faults(self):
        return sorted(cause for cause in self.lines if cause not in causes() or causes()[cause].level == "fault")

    def write(self, folder):
        path = Path(folder) / f"{Path(self.program).name}.py"
        path.write_text(self.source, "utf-8")
        return path


def check(path, strict=False):
    return check_target(str(path), Options(strict=strict))


def fully_bound(binder):
    """The binder, once it has bound every definition."""
    list(binder.offers(before_each=lambda: None))
    return binder


def lines_of(text, start, length):
    first = text.count("\n", 0, start) + 1
    return range(first, first + text[start : start + length].rstrip("\n").count("\n") + 1)


def planted(program, source, mistakes):
    """Apply the edits of the named mistakes, and note the lines that each one changed."""
    edits = []
    for name, mistake in mistakes.items():
        for old, new in mistake["edits"]:
            assert source.count(old) == 1, f"{program}:{name}: {old!r} occurs {source.count(old)} times"
            edits.append((source.index(old), old, new, name))
    text, done, spans = "", 0, []
    for start, old, new, name in sorted(edits):
        assert start >= done, f"{program}:{name}: edits overlap"
        text += source[done:start]
        spans.append((name, len(text), len(new), lines_of(source, start, len(old))))
        text, done = text + new, start + len(old)
    text += source[done:]

    before, after = ["", *source.split("\n")], ["", *text.split("\n")]
    lines = {name: set() for name in mistakes}
    for name, start, length, old_lines in spans:
        unchanged = {before[line] for line in old_lines}
        whole_lines_removed = not length and text[start - 1] == "\n"
        if not whole_lines_removed:
            lines[name] |= {line for line in lines_of(text, start, length) if after[line] not in unchanged}
    for name, mistake in mistakes.items():
        for fragment in mistake.get("also", []):
            assert fragment in text, f"{program}:{name}: {fragment!r} does not occur"
            lines[name] |= {lines_of(text, at, 1)[0] for at in range(len(text)) if text.startswith(fragment, at)}
        assert lines[name], f"{program}:{name}: no line to mend"
    return Case(program, "+".join(mistakes), text, {name.partition("_")[0]: lines[name] for name in mistakes})


def cases(folder=""):
    for path in sorted((PROGRAMS / folder).rglob("*.py")):
        program, source = path.relative_to(PROGRAMS).with_suffix("").as_posix(), path.read_text("utf-8")
        beside = path.with_suffix(".toml")
        mistakes = tomllib.loads(beside.read_text("utf-8")) if beside.exists() else {}
        yield Case(program, "", source, {}, *(frozenset(mistakes.pop(key, [])) for key in ("variants", "undecided")))
        together = mistakes.pop("together", [])
        for names in [[name] for name in mistakes] + together:
            yield planted(program, source, {name: mistakes[name] for name in names})


def reported(result, level):
    return sorted(finding.cause for finding in result.findings if finding.level == level)


def marks(case, result):
    """What the checker had to get right on this case, and whether it did."""
    faults = reported(result, "fault")
    if not case.lines:
        variants = set(reported(result, "variant")) - case.undecided
        return {
            "correct programs with no false alarm": not faults,
            "correct programs that pass": result.verdict == "pass",
            "correct programs with the right variants": variants == case.variants,
        }
    found = {cause: {f.line for f in result.findings if f.cause == cause} for cause in case.lines}
    if not case.faults:
        return {
            "variants and hazards named": all(found.values()),
            "variants and hazards on the right line": all(found[cause] & case.lines[cause] for cause in found),
            "variants and hazards that pass": result.verdict == "pass",
        }
    return {
        "faults caught": bool(faults),
        "faults named": all(found.values()),
        "faults on the right line": all(found[cause] and found[cause] <= case.lines[cause] for cause in found),
        "faults with one finding per mistake": len(faults) == len(case.faults),
    }


def miss(case, result):
    """One line on what the checker got wrong; empty if nothing."""
    failed = [mark for mark, right in marks(case, result).items() if not right]
    if not failed:
        return ""
    wanted = [f"{cause}@{','.join(map(str, sorted(lines)))}" for cause, lines in case.lines.items()]
    level = "fault" if case.lines else "variant"
    found = [f"{f.cause}@{f.line}" for f in result.findings if f.level in ("fault", level) or f.cause in case.lines]
    reasons = [result.reason, *(f"{c.name}: {c.reason}" for c in result.components if not c.checked)]
    unchecked = "".join(f"; unchecked {reason}" for reason in dict.fromkeys(reasons) if reason)
    report = f"{case}: wanted {' '.join(wanted or sorted(case.variants)) or 'nothing'}"
    return f"{report}; found {' '.join(found) or 'nothing'} ({result.verdict}){unchecked}".replace("\n", " ")


def main(words):
    right, total = Counter(), Counter()
    for case in cases():
        if words and not any(word in str(case) for word in words):
            continue
        total["checks that ran to the end"] += 1
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = check(case.write(folder))
            except Exception as error:
                print(f"{case}: the checker raised {error!r}")
                continue
        right["checks that ran to the end"] += 1
        for mark, is_right in marks(case, result).items():
            right[mark] += is_right
            total[mark] += 1
        if line := miss(case, result):
            print(line, flush=True)
    if not total:
        sys.exit("No plant has such a name.")
    for mark in sorted(total):
        print(f"{right[mark]:4} of {total[mark]:<4}{right[mark] / total[mark]:5.0%}  {mark}")
    return int(right != total)


if __name__ == "__main__":
    import torch

    torch.set_num_threads(1)
    sys.exit(main(sys.argv[1:]))
