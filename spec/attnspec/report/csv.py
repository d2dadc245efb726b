"""A row for each target and a column for each cause and required part, safe to open in a spreadsheet."""

import csv
import io
from collections import Counter

from attnspec.report.run import Run
from attnspec.report.words import census, obstacles, printable, standing, tally

COUNTS = {
    "faults": "fault",
    "variants": "variant",
    "hazards": "hazard",
    "not_checked": "not checked",
    "waived": "waived",
}


def render(run: Run) -> str:
    causes = [cause for cause, _, _ in census(run.results)]
    kinds = list(dict.fromkeys(kind for result in run.results for kind in result.required))
    sheet = io.StringIO()
    writer = csv.writer(sheet)
    writer.writerow(["target", "verdict", *COUNTS, *causes, *kinds, "obstacle", "reason"])
    for result in run.results:
        numbers, found = tally(result), Counter(finding.cause for finding in standing(result))
        counts = [*(numbers[key] for key in COUNTS.values()), *(found[cause] for cause in causes)]
        reason = " | ".join(f"{name}: {' '.join(why.split())}" for name, why in obstacles(result))
        parts = [result.required.get(kind) for kind in kinds]
        writer.writerow([_inert(result.target), result.verdict, *counts, *parts, result.obstacle, _inert(reason)])
    text = sheet.getvalue()
    return text if text.isascii() else "\ufeff" + text  # without the mark, Excel reads the local code page


def _inert(text: str) -> str:
    """Put an apostrophe before whatever could start a formula, also where a spreadsheet splits at semicolons."""
    pieces = printable(text).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple("=+-@＝＋－＠")) else p for p in pieces)
