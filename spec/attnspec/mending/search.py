"""Find edits that are proven, for targets that share files, and go on while they uncover further faults."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from attnspec.mending.drafts import Drafts, Misfit
from attnspec.mending.proof import Key, State, covers_as_much, has_run_its_edits, new_findings
from attnspec.mending.proposals import Proposal, proposals
from attnspec.result import Finding, Result

MOST_PROPOSALS = 6  # for one fault
MOST_DEPTH = 3  # faults in a row, each of which appears only once the one before it is mended


@dataclass
class Progress:
    state: State
    mended: dict[Key, Finding]  # each with its edit, and with the lines that it had before any edit
    targets: dict[Key, list[int]]  # the indices of those that had each

    def mended_in(self, target: int) -> dict[Key, Finding]:
        return {key: fault for key, fault in self.mended.items() if target in self.targets[key]}


class Search:
    def __init__(
        self, check: Callable[[Drafts], list[Result]], may_mend: Callable[[Finding], bool], seconds: float
    ) -> None:
        """No check is begun after so many seconds."""
        self._check, self._may_mend, self._deadline = check, may_mend, time.monotonic() + seconds

    def run(self, results: list[Result]) -> Progress:
        """The likeliest edits are tried all at once, since a check takes long and they are mostly right."""
        progress, tried = Progress(State(Drafts(), results), {}, {}), set[Key]()
        while keys := [key for key in progress.state.faults if key not in tried]:
            tried.update(keys)
            progress = self._all_at_once(progress, keys) or progress
            for key in keys:
                progress = self._mend(progress, key, MOST_DEPTH) or progress
        return progress

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _proposals(self, state: State, key: Key, most: int) -> list[Proposal]:
        fault = state.faults.get(key)
        return proposals(fault, state.drafts, most) if fault and self._may_mend(fault) else []

    def _all_at_once(self, progress: Progress, keys: Sequence[Key]) -> Progress | None:
        edits = {key: proposal for key in keys for proposal in self._proposals(progress.state, key, 1)}
        after = self._with(progress, edits) if len(edits) > 1 else None
        return after if after and not any(new_findings(progress.state, after.state)) else None

    def _mend(self, progress: Progress, key: Key, depth: int) -> Progress | None:
        """An edit after which other faults appear is a last resort, and holds only if they can all be mended too."""
        half_done = []
        for proposal in self._proposals(progress.state, key, MOST_PROPOSALS):
            if after := self._with(progress, {key: proposal}):
                if not any(new_findings(progress.state, after.state)):
                    return after
                half_done.append(after)
        finished = (self._finish(progress, after, depth - 1) for after in half_done if depth > 1)
        return next(filter(None, finished), None)

    def _finish(self, start: Progress, progress: Progress, depth: int) -> Progress | None:
        while new := next(new_findings(start.state, progress.state), None):
            further = self._mend(progress, progress.state.key(new), depth)
            if not further:
                return None
            progress = further
        return progress

    def _with(self, progress: Progress, edits: dict[Key, Proposal]) -> Progress | None:
        """The code with these edits, if their faults are gone from it and it is covered as well."""
        before, changes = progress.state, [change for proposal in edits.values() for change in proposal]
        if self.is_out_of_time:
            return None
        try:
            drafts = before.drafts.with_changes(changes)
        except Misfit:
            return None
        after = State(drafts, self._check(drafts))
        is_gone = after.faults.keys().isdisjoint([*edits, *progress.mended])
        if not (is_gone and covers_as_much(before, after) and has_run_its_edits(before, after)):
            return None
        mended, targets = dict(progress.mended), dict(progress.targets)
        for key, fault in before.faults.items():
            if key not in after.faults:  # one edit may clear several
                edit = [before.drafts.as_first_numbered(change) for change in edits.get(key, changes)]
                mended[key] = replace(fault, line=key[-1] or None, edit=edit)
                targets[key] = [n for n, result in enumerate(before.results) if key in map(before.key, result.findings)]
        return Progress(after, mended, targets)
