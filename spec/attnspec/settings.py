"""A project's `[tool.attnspec]` table: its targets, its waivers and what it requires."""

import os
import tomllib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from attnspec.causes import causes
from attnspec.loader.targets import matches, split
from attnspec.parts.required import REQUIRABLE
from attnspec.result import Options, Result
from attnspec.rules import catalogue


class UsageError(ValueError):
    """A setting or an argument cannot be used. The text says which, and why."""


@dataclass(frozen=True)
class Waiver:
    cause: str
    component: str
    reason: str

    @property
    def stale_note(self) -> str:
        return f"the waiver of {self.cause} for {self.component} matches no finding: remove it from pyproject.toml"


@dataclass(frozen=True)
class Settings:
    root: Path  # the folder of pyproject.toml
    targets: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()
    strict: bool = False
    require: tuple[str, ...] = ()
    by_hand: bool = False

    def waive(self, result: Result) -> Result:
        reasons = {(waiver.cause, waiver.component): waiver.reason for waiver in self.waivers}
        for finding in result.findings:
            finding.waived = reasons.get((finding.cause, finding.component), finding.waived)
        return result

    def stale(self, results: Sequence[Result], options: Options) -> list[Waiver]:
        """The waivers that match nothing, in a run that would have shown their finding if it were still there."""
        ran = {_identity(result.target) for result in results}
        if options.select or not ran.issuperset(map(_identity, self.targets)) or any(r.reason for r in results):
            return []
        matched = {(finding.cause, finding.component) for result in results for finding in result.findings}
        unmatched = [waiver for waiver in self.waivers if (waiver.cause, waiver.component) not in matched]
        return self._of_checked_code(unmatched, results)

    def _of_checked_code(self, unmatched: list[Waiver], results: Sequence[Result]) -> list[Waiver]:
        components = [component for result in results for component in result.components]
        if self.targets and all(c.checked for c in components) and all(result.clauses for result in results):
            return unmatched  # the whole project was seen, so this takes in components that are gone
        checked = {c.name for c in components} - {c.name for c in components if not c.checked}
        return [waiver for waiver in unmatched if waiver.component in checked]


def _identity(target: str) -> str:
    place = split(target, Path())[0]
    return os.path.realpath(place) + target.removeprefix(place)


def find_settings(start: Path) -> Settings:
    """The nearest table at or above `start`, within its repository."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        try:
            if path.is_file() and (table := _table(path)) is not None:
                return _settings(folder, table)
        except (OSError, ValueError) as error:
            raise UsageError(f"{path}: {error}") from None
        if (folder / ".git").exists():
            break
    return Settings(start)


def _table(path: Path) -> Any:
    data = path.read_bytes()
    if b"attnspec" not in data.replace(b"\0", b""):  # a mistake in a file that is not for us must not stop a check
        return None
    try:
        return tomllib.loads(data.decode("utf-8-sig")).get("tool", {}).get("attnspec")
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text: save it as UTF-8") from None


def _settings(root: Path, table: Any) -> Settings:
    if not isinstance(table, dict):
        raise UsageError("write [tool.attnspec] as a table, in single brackets")
    for key in table:
        require_known(
            key, ("targets", "waivers", "strict", "require", "by-hand", "by_hand"), "setting of [tool.attnspec]"
        )
    targets, waivers, strict = table.get("targets", []), table.get("waivers", []), table.get("strict", False)
    if not isinstance(targets, list) or not all(isinstance(target, str) and target for target in targets):
        raise UsageError('targets must be a list of strings, such as ["model.py"]')
    if not isinstance(waivers, list):
        raise UsageError("waivers must be a list: head each with [[tool.attnspec.waivers]], in double brackets")
    require, by_hand = table.get("require", []), table.get("by-hand", table.get("by_hand", False))
    for key, value in (("strict", strict), ("by-hand", by_hand)):
        if not isinstance(value, bool):
            raise UsageError(f"{key} must be true or false")
    if not isinstance(require, list) or not all(isinstance(kind, str) for kind in require):
        raise UsageError('require must be a list of strings, such as ["model", "cross-attention"]')
    found = dict.fromkeys(each for target in targets for each in locate(target, [root]))
    return Settings(root, tuple(found), tuple(map(_waiver, waivers)), strict, required_kinds(require), bool(by_hand))


def _waiver(table: Any) -> Waiver:
    match table:
        case {"cause": str(cause), "component": str(component), "reason": str(reason), **others} if (
            component and reason.strip() and not others
        ):
            require_known(cause, causes(), "cause")
            return Waiver(cause, component, reason.strip())
    raise UsageError(f"a waiver holds a cause, a component and a reason, and nothing else; this one is {table!r}")


def locate(target: str, folders: Iterable[Path]) -> list[str]:
    """A path or a pattern, from the first folder that has it, as seen from the working directory.

    Anything else, such as a module's name, stays as it is.
    """
    for folder in folders:
        place = split(target, folder)[0]
        if paths := matches(place, folder):
            return [os.path.relpath(folder / path) + target.removeprefix(place) for path in paths]
    return [target]


def selection(names: Iterable[str]) -> tuple[str, ...]:
    """Clause ids and topics, from words that may hold several with commas between."""
    chosen = tuple(name.strip() for word in names for name in word.split(","))
    for name in chosen:
        known = {each for clause in catalogue().values() for each in (clause.id, clause.topic)}
        require_known(name, known, "clause or topic")
        if all(clause.needs_pytest for clause in catalogue().values() if clause.selected([name])):
            raise UsageError(f"{name} runs only under `make spec`, so it cannot be selected")
    return chosen


def required_kinds(names: Iterable[str], by_hand: bool = False) -> tuple[str, ...]:
    """Kinds of part, from words that may hold several with commas between."""
    kinds = tuple(dict.fromkeys(name.strip() for word in names for name in word.split(",")))
    for kind in kinds:
        require_known(kind, REQUIRABLE, "kind of part")
    if by_hand and not kinds:
        raise UsageError("by-hand applies to the required parts: name them, as in `--require model`")
    return kinds


def require_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        near = get_close_matches(name, known)
        listed = ", ".join(known) if len(known) < 15 else "`attnspec explain` lists them"
        raise UsageError(
            f"{name!r} is no {what}" + (f"; did you mean {' or '.join(near)}?" if near else f" ({listed})")
        )
