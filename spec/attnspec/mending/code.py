"""The edits that can be made at a piece of the user's source. Each leaves the text around it as it is."""

import ast
import linecache
import re
import textwrap
from collections.abc import Iterable, Iterator

from attnspec.loader.ipython import parse
from attnspec.mending.reading import Reading
from attnspec.mending.splices import Edit, Splice, text_between
from attnspec.subject import Span

__all__ = ["Code", "Edit"]

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant, ast.List, ast.ListComp)
_SIGNS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def _meaning(expression: str) -> str | None:
    try:
        return ast.dump(parse(f"_[{expression}\n]"))
    except SyntaxError:
        return None


def _splice(start: tuple[int, int], end: tuple[int, int], text: str) -> Edit:
    return (Splice(Span(*start, *end), text),)


class Code(Reading):
    """Edits are tuples, so `+` joins them. An empty one is no edit."""

    @staticmethod
    def together(edits: Iterable[Edit]) -> Edit:
        return tuple(splice for edit in edits for splice in edit)

    @property
    def operand(self) -> str:
        """Its text, with the parentheses that it needs before a dot or beside any operator."""
        return str(self) if isinstance(self.node, _ATOMS) else f"({self})"

    @property
    def term(self) -> str:
        """Its text, with the parentheses that it needs on the left of `*` or `/`."""
        is_product = isinstance(self.node, ast.BinOp) and isinstance(self.node.op, ast.Mult | ast.Div | ast.MatMult)
        return str(self) if is_product else self.operand

    # Expressions.

    def becomes(self, new: object) -> Edit:
        """An expression is put in parentheses if its place needs them, and a plain name is taken out of them."""
        text, start, end = str(new), self.span[:2], self.span[2:]
        if isinstance(self.node, ast.stmt | ast.Slice | ast.Starred):
            return _splice(start, end, text)
        whole = [each for each in (self, *self.ancestors()) if isinstance(each.node, ast.expr)][-1].span
        before, after = text_between(self.file, whole[:2], start), text_between(self.file, end, whole[2:])
        meant = _meaning(f"{before}({text}){after}")
        is_enclosed = before.endswith("(") and after.startswith(")") and not isinstance(self.node, _ATOMS)
        is_atom = _meaning(f"{text}.x") == _meaning(f"({text}).x")
        if is_enclosed and is_atom and _meaning(f"{before[:-1]}{text}{after[1:]}") == meant:
            return _splice((start[0], start[1] - 1), (end[0], end[1] + 1), text)
        return _splice(start, end, text if _meaning(f"{before}{text}{after}") == meant else f"({text})")

    def swapped_with(self, other: "Code") -> Edit:
        return self.becomes(other) + other.becomes(self)

    def with_operator(self, old: str, new: str) -> Edit:
        """For two operands with a sign between them."""
        start, end = self.sides[0].span[2:], self.sides[1].span[:2]
        return _splice(start, end, text_between(self.file, start, end).replace(old, new, 1))

    def only_left_side(self) -> Edit:
        """The left side's own text is not touched, so that another edit can be made inside it."""
        left = self.sides[0].span
        return _splice(self.span[:2], left[:2], "") + _splice(left[2:], self.span[2:], "")

    def plus(self, step: int) -> str:
        """The text of a whole number that is so much greater."""
        if self.number is not None:
            return str(int(self.number) + step)
        rest = str(self)
        match self.node:
            case ast.BinOp(left, ast.Add() | ast.Sub() as sign, ast.Constant(int(offset))):
                rest, step = str(self.at(left)), step + (offset if isinstance(sign, ast.Add) else -offset)
        return f"{rest} {'+' if step > 0 else '-'} {abs(step)}" if step else rest

    # Calls and lists.

    def renamed(self, name: str) -> Edit:
        """Another function, method or attribute of the same holder."""
        line, column = self.callee.span[2:]
        return _splice((line, column - len(self.name.encode())), (line, column), name)

    def called_as(self, call: str) -> Edit:
        """Another method of the same tensor, with other arguments: `call` is such as `transpose(1, 2)`."""
        return self.becomes(f"{self.arguments[0].operand}.{call}")

    def followed_by(self, text: str) -> Edit:
        return _splice(self.span[2:], self.span[2:], text)

    def with_argument(self, position: int | None, keyword: str | None, value: object) -> Edit:
        """In the place of the one that is there, or else after the others."""
        if given := self.argument(position, keyword or ""):
            return given.becomes(value)
        text = f"{keyword}={value}" if keyword else str(value)
        if items := self._items():
            last = items[-1]
            is_on_its_own_line = last[:2] == (last.line, len(self._indentation_at(last.line)))
            separator = f",\n{self._indentation_at(last.line)}" if is_on_its_own_line else ", "
            return _splice(last[2:], last[2:], separator + text)
        line, column = self.span[2:]
        return _splice((line, column - 1), (line, column - 1), text)

    def without(self, item: "Code") -> Edit:
        """An argument or an element, with its keyword and its comma."""
        items = self._items()
        at = next(at for at, span in enumerate(items) if span[2:] >= item.span[2:])
        line, last = items[at].line, items[at].end_line
        rest = linecache.getline(self.file, last).encode()[items[at].end_column :].decode().lstrip(", \t")
        if items[at].column == len(self._indentation_at(line)) and rest[0] in "#\n":  # it has its lines to itself
            return _splice((line, 0), (last + 1, 0), self._indentation_at(line) + rest if rest.strip() else "")
        if at:
            return _splice(items[at - 1][2:], items[at][2:], "")
        return _splice(items[0][:2], items[1][:2] if len(items) > 1 else items[0][2:], "")

    def _items(self) -> list[Span]:
        nodes = [node for field in ("args", "keywords", "elts") for node in getattr(self.node, field, ())]
        return sorted(Span(n.lineno, n.col_offset, n.end_lineno, n.end_col_offset) for n in nodes)

    # Statements. Each of these is for the statement that holds this code.

    def _indentation_at(self, line: int) -> str:
        text = linecache.getline(self.file, line)
        return text[: len(text) - len(text.lstrip())]

    def _inserted(self, line: int, text: str) -> Edit:
        indented = textwrap.indent(text, self._indentation_at(self.statement.span.line))
        return _splice((line, 0), (line, 0), f"{indented}\n") if self._has_own_lines else ()

    @property
    def _has_own_lines(self) -> bool:
        span = self.statement.span
        return span.column == len(self._indentation_at(span.line)) and self._comment[:1] in ("", "#")

    @property
    def _comment(self) -> str:
        line, column = self.statement.span[2:]
        return linecache.getline(self.file, line).encode()[column:].decode().strip()

    def with_line_before(self, text: str) -> Edit:
        """It goes above any comment that stands over the statement."""
        line = self.statement.span.line
        while linecache.getline(self.file, line - 1).startswith(f"{self._indentation_at(line)}# "):
            line -= 1
        return self._inserted(line, text)

    def with_line_after(self, text: str) -> Edit:
        return self._inserted(self.statement.span.end_line + 1, text)

    def removed(self) -> Edit:
        """A comment at its end stays behind."""
        return self._cut(f"{self._indentation_at(self.statement.span.line)}{self._comment}\n" if self._comment else "")

    def _cut(self, left_behind: str = "") -> Edit:
        span = self.statement.span
        return _splice((span.line, 0), (span.end_line + 1, 0), left_behind) if self._has_own_lines else ()

    def moved_after(self, other: "Code") -> Edit:
        span = self.statement.span
        lines = "".join(linecache.getlines(self.file)[span.line - 1 : span.end_line])
        return self._cut() + other.with_line_after(textwrap.dedent(lines).removesuffix("\n"))

    def spelt_out(self) -> Edit:
        """`x += y` as `x = x + y`."""
        match self.statement.node:
            case ast.AugAssign(ast.Name(name), sign, value) if type(sign) in _SIGNS:
                right = self.at(value).term if isinstance(sign, ast.Add | ast.Sub) else self.at(value).operand
                return self.statement.becomes(f"{name} = {name} {_SIGNS[type(sign)]} {right}")
        return ()

    # Slips that many causes share.

    def with_unused_names(self) -> Iterator[Edit]:
        """Each unused name in the place of the likest one that is used twice: first all at once, then one by one."""
        twice = {str(part): part for part in self.parts() if part.is_variable and len(part.uses_of(str(part))) > 1}
        choices = []
        for name in self.unused:
            alike = (other for other in twice if other.startswith("self.") == name.startswith("self."))
            choices.append([twice[other].becomes(name) for other in self.most_like(name, alike)])
        yield self.together(edits[0] for edits in choices if edits)
        yield from (edit for edits in choices for edit in edits)

    def with_other_indices(self) -> Iterator[Edit]:
        """The variable of each loop around it, or the index that its object was given, for a 0 or another loop's."""
        loops = (outer.at(outer.node.target) for outer in self.ancestors() if isinstance(outer.node, ast.For))
        counters = [(loop.elements or [loop])[0].name for loop in loops]
        kept = [name for name in self.unused if re.search("index|idx|_id", name)]
        for index in (part for part in self.parts() if part.number == 0 or str(part) in counters):
            yield from (index.becomes(name) for name in (*counters, *kept))

    def results_kept(self) -> Iterator[Edit]:
        """For each statement of its function that computes something from a variable and drops it, nearest first."""
        statements = [part for part in self.in_function() if isinstance(part.node, ast.Expr)]
        for statement in sorted(statements, key=lambda each: abs(each.span.line - self.span.line)):
            value = statement.inner
            reads = [part for part in value.parts() if part.is_variable and str(part) in statement.variables]
            is_for_its_effect = value.name.endswith("_") or value.name in ("print", "append", "extend", "__init__")
            if reads and not is_for_its_effect:
                yield _splice(statement.span[:2], statement.span[:2], f"{reads[0]} = ")
