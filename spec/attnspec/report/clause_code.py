"""The code that `explain` shows for a clause: its own test."""

import ast

from attnspec.rules import CLAUSES, Clause


def code_of(clause: Clause) -> str:
    """The test without its decorators and docstring. The file is read, since importing it costs torch."""
    source = (CLAUSES / f"{clause.module.rpartition('.')[2]}.py").read_text("utf-8")
    test = next(n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef) and n.name == clause.test)
    lines, docstring = source.split("\n"), test.body[0]
    return "\n".join(lines[test.lineno - 1 : docstring.lineno - 1] + lines[docstring.end_lineno : test.end_lineno])
