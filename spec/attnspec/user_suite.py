"""The clauses inside a user's own pytest suite: `test_model = suite("model.py")`."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pytest

from attnspec.report.outcomes import COMPLETE, outcome
from attnspec.report.words import printable
from attnspec.result import Options, Result
from attnspec.rules import catalogue
from attnspec.settings import UsageError, find_settings, locate, required_kinds, selection
from attnspec.workers import Limits, check_all


class StaleWaiver(UserWarning):
    """A waiver in pyproject.toml matches no finding."""


def suite(
    *targets: str,
    strict: bool | None = None,
    select: str | Iterable[str] = (),
    dtype: str | None = None,
    device: str = "cpu",
    **limits: Any,
) -> Callable[..., None]:
    """A test function with a case for each clause, and one named `complete` that fails if anything was not checked.

    A path is looked for beside the calling file, then in the folders above it as far as the working directory or the
    project's root. With no target, those of `[tool.attnspec]` are taken. `limits` are `timeout` and `memory_gb`.
    Each target is checked once, in a process of its own, when its first case runs.
    """
    here = Path(sys._getframe(1).f_globals.get("__file__", "-")).absolute().parent
    settings = find_settings(here)
    above = [folder for folder in here.parents if any(map(folder.is_relative_to, (settings.root, Path.cwd())))]
    found = [each for target in targets for each in locate(str(target), [here, *above])] or settings.targets
    if not found:
        raise UsageError("give suite() a target, or list `targets` under [tool.attnspec] in pyproject.toml")
    chosen = selection([select] if isinstance(select, str) else select)
    required = required_kinds(settings.require, settings.by_hand)
    options = Options(settings.strict if strict is None else strict, chosen, dtype, device, required, settings.by_hand)
    bounds, start = Limits(**limits), Path.cwd()
    results: dict[str, Result] = {}

    def test(attnspec_target: str, attnspec_clause: str) -> None:
        if attnspec_target not in results:
            if len(found) > 1:
                import_module("torch")  # once here, and not again in each target's fork
            with chdir(start):  # other tests may have moved
                [(_, result)] = check_all([attnspec_target], options, bounds)
            results[attnspec_target] = settings.waive(result)
        if attnspec_clause == COMPLETE and len(results) == len(set(found)):
            for waiver in settings.stale(list(results.values()), options):
                warnings.warn(printable(waiver.stale_note), StaleWaiver, stacklevel=1)
        _conclude(results[attnspec_target], attnspec_clause)

    wanted = (*chosen, "required") if chosen and required else chosen
    names = [c.id for c in catalogue().values() if c.selected(wanted) and not c.needs_pytest] + [COMPLETE]
    cases = [
        pytest.param(target, name, id=f"{target}-{name}" if len(found) > 1 else name, marks=_together(target))
        for target in found
        for name in names
    ]
    parametrized: Callable[..., None] = pytest.mark.parametrize(("attnspec_target", "attnspec_clause"), cases)(test)
    return parametrized


def _together(target: str) -> list[pytest.MarkDecorator]:
    """With `--dist loadgroup`, one worker gets all of a target's cases. Without xdist the mark is unknown."""
    return [pytest.mark.xdist_group(quote(target))] if "PYTEST_XDIST_WORKER" in os.environ else []


def _conclude(result: Result, name: str) -> None:
    found = outcome(result, name)
    if found.status in ("failed", "incomplete"):
        pytest.fail(found.details, pytrace=False)
    if found.status == "waived":
        pytest.xfail(found.headline)
    if found.status == "skipped":
        pytest.skip(found.headline)
