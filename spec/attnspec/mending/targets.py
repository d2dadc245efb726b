"""Which targets are mended together, which files may be edited, and what their reports then say."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from attnspec.loader import LoadError, find
from attnspec.loader.modules import in_site_packages, places_of
from attnspec.loader.project_folder import project_folder
from attnspec.mending.drafts import Drafts
from attnspec.mending.proof import State
from attnspec.mending.search import Progress
from attnspec.report.words import cause_names, standing
from attnspec.result import Finding, Result

_CHECKPOINTS = "Checkpoints from before the edit were trained with the fault, and may not load or suit: train again."


def groups(results: Sequence[Result]) -> list[list[int]]:
    """The indices of targets that have faults, each with the others that use a file in which one of those lies."""
    files = [_files_of(result) for result in results]
    found: list[set[int]] = []
    for result in results:
        faulty = {os.path.realpath(fault.file) for fault in standing(result, "fault") if fault.file}
        if group := {index for index, used in enumerate(files) if used & faulty}:
            overlapping = [other for other in found if other & group]
            found = [other for other in found if not other & group] + [group.union(*overlapping)]
    return [sorted(group) for group in found]


def _files_of(result: Result) -> set[str]:
    stages = (stage for table in result.shapes for stage in table.stages)
    named = [f.file for f in result.findings] + [lines.file for lines in result.not_run] + [s.file for s in stages]
    return {os.path.realpath(file) for file in named if file}


def is_users_own(file: str, targets: Sequence[str]) -> bool:
    """It lies in the working directory or in a target's project, and is no installed package's, nor attnspec's."""
    path, folders = Path(os.path.realpath(file)), [Path.cwd()]
    for target in targets:
        with suppress(LoadError):
            if isinstance(place := find(target)[0], Path):
                folders.append(project_folder(place / "__init__.py" if place.is_dir() else place))
    ours = [*places_of("attnspec"), *places_of("attnref")]
    is_installed = in_site_packages(path) or any(path.is_relative_to(folder.resolve()) for folder in ours)
    return not is_installed and any(path.is_relative_to(folder.resolve()) for folder in folders)


def with_edits(result: Result, progress: Progress, index: int) -> Result:
    """The report on the code as it is, with each proven edit at its fault, and the faults that those uncover."""
    first = State(Drafts(), [result])
    findings = [progress.mended.get(first.key(finding), finding) for finding in result.findings]
    uncovered = [fault for key, fault in progress.mended_in(index).items() if key not in first.faults]
    notes = [f"{name} shows only once another fault is mended." for name in cause_names(uncovered)]
    return _with_notes(replace(result, findings=[*findings, *uncovered]), notes, findings + uncovered)


def after_edits(result: Result, progress: Progress, index: int) -> Result:
    """`result` is that of the edited code."""
    mended = list(progress.mended_in(index).values())
    return _with_notes(replace(result, mended=mended), [], mended)


def without_edits(result: Result) -> Result:
    return _with_notes(result, [], [])


def _with_notes(result: Result, notes: list[str], edited: list[Finding]) -> Result:
    if any(finding.edit for finding in edited):
        notes = [*notes, _CHECKPOINTS]
    if left := cause_names(fault for fault in standing(result, "fault") if not fault.edit):
        notes = [*notes, f"No edit was proven for {', '.join(left)}: follow the help."]
    return replace(result, notes=[*result.notes, *notes])
