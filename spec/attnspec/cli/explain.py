"""`attnspec explain`: a clause, a topic or a cause, or the list of them all."""

import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from attnspec.causes import causes
from attnspec.causes.cause import Cause
from attnspec.causes.engine import causes_of
from attnspec.report.clause_code import code_of
from attnspec.report.terminal import show
from attnspec.report.text import columns
from attnspec.report.words import LEVELS, examples
from attnspec.rules import Clause, catalogue
from attnspec.settings import require_known


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a clause, a topic or a cause (default: list them all)")


def run(arguments: Namespace) -> int:
    name = arguments.name
    if name is None:
        show(_listing())
    elif name in causes():
        show(_cause(causes()[name]))
    elif name in catalogue():
        show(_clause(catalogue()[name]))
    else:
        topics = {clause.topic for clause in catalogue().values()}
        require_known(name, {*topics, *catalogue(), *causes()}, "clause, topic or cause")
        show(_clauses(clause for clause in catalogue().values() if clause.topic == name))
    return 0


def _listing() -> str:
    blocks = [f"Clauses\n{_clauses(catalogue().values())}"]
    for level in LEVELS:
        rows = [(cause.name, cause.summary) for cause in causes().values() if cause.level == level]
        blocks.append(f"{level.title()}s\n{_indented(columns(rows))}")
    return "\n\n".join(blocks)


def _clauses(clauses: Iterable[Clause]) -> str:
    return _indented(columns((clause.id, f"{clause.statement}  [{clause.source}]") for clause in clauses))


def _indented(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}".rstrip() for line in lines)


def _cause(cause: Cause) -> str:
    fails = "fails the run" if cause.level == "fault" else "fails the run with --strict"
    code = [f"  {label}:\n{_indented(code.splitlines())}" for label, code in examples(cause)]
    return "\n".join([f"{cause.name}  {cause.level}  [{fails}]", f"  {cause.summary}", *code, f"  help: {cause.help}"])


def _clause(clause: Clause) -> str:
    statement = textwrap.fill(clause.statement, 100, initial_indent="  ", subsequent_indent="  ")
    test = f"checked by {clause.module}:\n{_indented(code_of(clause).splitlines())}"
    typical = map(_cause, causes_of(clause.id))
    return "\n\n".join([f"{clause.id}  [{clause.source}]\n{statement}", test, *typical])
