"""The one record of a check. Every report is rendered from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["fault", "variant", "hazard"]
Verdict = Literal["pass", "fail", "incomplete"]
Status = Literal["passed", "broken", "unchecked"]
Presence = Literal["present", "missing", "borrowed", "not checked"]
Obstacle = Literal["unparsable", "unfinished", "empty"]
Grid = list[list[float]]


@dataclass(frozen=True)
class Options:
    strict: bool = False
    select: tuple[str, ...] = ()  # clause ids or topics; empty means all
    dtype: str | None = None
    device: str = "cpu"
    require: tuple[str, ...] = ()  # kinds of part
    by_hand: bool = False
    drafts: tuple[tuple[str, bytes], ...] = ()  # a worker reads these bytes in place of the files at these paths


@dataclass(frozen=True)
class Command:
    """What `attnspec run` is to run."""

    target: str  # a file, a notebook or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False


@dataclass
class Picture:
    """An expected and an observed matrix. A mask's cells are 1 where the row may see the column, else 0."""

    title: str
    kind: Literal["mask", "attention", "positions"]
    expected: Grid
    observed: Grid


@dataclass(frozen=True)
class Witness:
    """The proof of a fault."""

    experiment: str  # what was done and what came of it, in sentences
    moved: float | None = None  # if the paper's step was put in: how far the result moved, relative to its size


@dataclass(frozen=True)
class Change:
    """Whole lines of a file, or of a notebook's cell, and those that take their place. None has a line end."""

    file: str
    cell: int | None
    line: int  # the first of the old lines
    old: tuple[str, ...]
    new: tuple[str, ...]


@dataclass
class Counterpart:
    """For a difference that `compare` has found in B, the place in A."""

    component: str
    file: str | None = None
    line: int | None = None
    cell: int | None = None
    source: str | None = None
    node: str | None = None


@dataclass
class StageError:
    """How far one stage of B is from A's, when it is given A's input."""

    component: str
    layer: str
    stage: str
    error: float  # of the worst row, relative to its size
    differs: bool


@dataclass
class Finding:
    level: Level
    cause: str
    clause: str
    component: str
    file: str | None
    line: int | None
    message: str
    help: str
    cell: int | None = None  # in a notebook, counted from 1; `line` is then the line within the cell
    source: str | None = None  # the text of that line
    picture: Picture | None = None
    waived: str | None = None  # the waiver's reason
    witness: Witness | None = None  # of a fault
    counterpart: Counterpart | None = None
    edit: list[Change] = field(default_factory=list)  # under --diff or --fix, if one was proven
    node: str | None = None  # in an ONNX file; `file` and `line` are then the source's, if the exporter kept them
    # Its file, line and span as Python knows them, for making that edit. No report shows it.
    traced: tuple[str, int, tuple[int, int, int, int] | None] | None = field(default=None, compare=False, repr=False)


@dataclass
class Component:
    name: str
    kind: str
    checked: bool
    reason: str | None = None  # what stopped the check, and what to type next
    assumed: str | None = None  # how it was built and called


@dataclass
class Stage:
    name: str
    symbols: str
    shape: tuple[int, ...]
    file: str | None = None
    line: int | None = None
    cell: int | None = None


@dataclass
class ShapeTable:
    component: str
    stages: list[Stage]
    notes: list[str] = field(default_factory=list)


@dataclass
class Stretch:
    """Lines of the user's code, from `line` to `last`."""

    name: str  # of the function that holds them
    file: str
    cell: int | None
    line: int
    last: int


@dataclass
class Uncovered(Stretch):
    kind: Literal["loss", "training loop", "decoding loop"]


@dataclass
class Result:
    target: str
    strict: bool = False
    components: list[Component] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    clauses: dict[str, Status] = field(default_factory=dict)  # only those that applied
    shapes: list[ShapeTable] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reason: str | None = None  # why the target as a whole could not be checked
    not_run: list[Stretch] = field(default_factory=list)
    not_covered: list[Uncovered] = field(default_factory=list)
    required: dict[str, Presence] = field(default_factory=dict)  # by kind of part
    obstacle: Obstacle | None = None  # what is in the way, if it is one of these
    mended: list[Finding] = field(default_factory=list)  # by --fix; all else is about the code as it is after that
    against: str | None = None  # the A of a comparison, whose B is the target
    errors: list[StageError] = field(default_factory=list)  # of a comparison

    @classmethod
    def unchecked(cls, target: str, options: Options, reason: str) -> "Result":
        return cls(target, options.strict, reason=reason, required=dict.fromkeys(options.require, "not checked"))

    def fails(self, finding: Finding) -> bool:
        return finding.waived is None and (finding.level == "fault" or self.strict)

    @property
    def verdict(self) -> Verdict:
        if any(map(self.fails, self.findings)):
            return "fail"
        whole = self.clauses and not self.reason and all(component.checked for component in self.components)
        return "pass" if whole and "unchecked" not in self.clauses.values() else "incomplete"


def exit_status(results: Iterable[Result]) -> int:
    verdicts = {result.verdict for result in results}
    return 1 if "fail" in verdicts else 0 if verdicts == {"pass"} else 2
