"""Clause records: how a test declares its rule."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from attnspec.subject import KINDS

Test = TypeVar("Test", bound=Callable[..., Any])
CLAUSES = Path(__file__).parent / "clauses"


class NotApplicable(Exception):
    """The rule says nothing of this part. That is no pass: the part is not counted for the clause."""


class Unchecked(Exception):
    """The rule applies and could not be tried. The text says why; the run is then incomplete."""


@dataclass(frozen=True)
class Clause:
    id: str
    source: str
    statement: str
    module: str
    test: str
    parameters: tuple[str, ...]
    overall: bool = False

    @property
    def topic(self) -> str:
        return self.id.partition(".")[0]

    @property
    def kind(self) -> str | None:
        return next((name for name in self.parameters if name in KINDS), None)

    @property
    def needs_pytest(self) -> bool:
        """`attnspec check` runs the clauses that take a part and nothing else."""
        return self.parameters != (self.kind,)

    def selected(self, select: Iterable[str]) -> bool:
        return not select or any(name in (self.id, self.topic) for name in select)


def clause(id: str, *, paper: str = "", source: str = "", overall: bool = False) -> Callable[[Test], Test]:
    """Declare a test as a clause, as its outermost decorator. The first paragraph of its docstring is the rule.

    `paper` is a section of the paper; any other authority goes in `source`. Write all as literals.
    An `overall` clause judges the result of stages that have clauses of their own, so any other fault explains its
    failure.
    """

    def declare(test: Test) -> Test:
        test.__dict__.update(clause_id=id)
        return test

    return declare


@cache
def catalogue() -> dict[str, Clause]:
    """Every clause by id. The files are read and not imported, so this costs neither torch nor openai."""
    clauses: dict[str, Clause] = {}
    for path in sorted(CLAUSES.glob("test_*.py")):
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.FunctionDef(decorator_list=[ast.Call(func=ast.Name("clause")) as call, *_]):
                    found = _read(path, node, call)
                    if clauses.setdefault(found.id, found) is not found:
                        raise ValueError(f"two clauses have the id {found.id}")
    return clauses


def _read(path: Path, test: ast.FunctionDef, call: ast.Call) -> Clause:
    given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return Clause(
        id=ast.literal_eval(call.args[0]),
        source=f"§{given['paper']}" if "paper" in given else given["source"],
        statement=" ".join((ast.get_docstring(test) or "").partition("\n\n")[0].split()),
        module=f"attnspec.clauses.{path.stem}",
        test=test.name,
        parameters=tuple(argument.arg for argument in test.args.args),
        overall=given.get("overall", False),
    )
