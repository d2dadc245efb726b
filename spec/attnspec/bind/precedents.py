"""How the project itself builds a class: its calls, rewritten so that they need nothing but the small sizes."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType

from torch import nn

from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.constructors import constructor
from attnspec.bind.project_values import is_plain_value
from attnspec.bind.slot_options import Known, project_value, reconciled, slot_for
from attnspec.bind.slots import Evidence, Phrase, Picks, Slot, Template, is_named
from attnspec.bind.traits import has_side_effects
from attnspec.bind.usage import NOT_THERE, label
from attnspec.loader import Absent, Neighbours, Source, syntax

# These methods of a module return the module.
_MOVES = ("to", "cuda", "cpu", "float", "half", "bfloat16", "train", "eval")


@dataclass(eq=False)
class _Variable(Phrase):
    """A part that the project keeps in a variable. If it is used twice, both uses must get the same object."""

    uses: int = 0

    def text(self, picks: Picks) -> str:
        return self.callee if self.uses > 1 else super().text(picks)


@dataclass
class Precedent:
    """One call by which the project builds the class."""

    template: Template
    definitions: list[Definition]  # the classes and functions that the template calls


def precedents(definition: Definition, neighbours: Neighbours) -> Iterator[Precedent]:
    for source in neighbours.sources(mentioning=definition.name):
        spellings = [definition.name, *re.findall(rf"\b{definition.name} as (\w+)", source.text)]
        functions = [node for node in ast.walk(source.tree) if isinstance(node, syntax.Function)]
        for call in ast.walk(source.tree):
            if isinstance(call, ast.Call) and label(call.func) in spellings:
                reader = _CallReader(definition, neighbours, source, functions)
                if reader.value(call.func) is definition.value:
                    yield Precedent(reader.whole(call), reader.called)


@dataclass
class _CallReader:
    """Follows the arguments of one call back through the file."""

    definition: Definition
    neighbours: Neighbours
    source: Source
    functions: list[syntax.Function]
    called: list[Definition] = field(default_factory=list)
    variables: dict[ast.AST, _Variable] = field(default_factory=dict)
    in_branch: bool = False  # a part was taken from a branch that the project may not take
    loop: ast.ListComp | None = None  # the comprehension that is being followed
    filled: dict[ast.expr, ast.expr] = field(default_factory=dict)  # lists that loops fill, as comprehensions

    def __post_init__(self) -> None:
        self.project = self.definition.catalogue.project_values

    def whole(self, call: ast.Call) -> Template:
        """The template for the call, after the assignments of the parts that it uses twice."""
        template = self._template_for(self.definition, call)[0]
        if self.in_branch:
            template.slots = [
                replace(slot, meaning="part", evidence=None) if slot.meaning == "project part" else slot
                for slot in template.slots
            ]
        shared = [variable for variable in self.variables.values() if variable.uses > 1]
        if not shared:
            return template
        form = f"({''.join(f'{variable.callee} := {{}}, ' for variable in shared)}{{}})[-1]"
        return Phrase("", [*(variable.slots[0] for variable in shared), Slot("", [template])], form=form)

    def value(self, node: ast.expr) -> object:
        """The object that a dotted name means, if it is a global."""
        match node:
            case ast.Name(name) if not any(name in syntax.parameters(f) for f in self._around(node)):
                assigned = self._assigned(node)
                is_alias = isinstance(assigned, ast.Name | ast.Attribute)
                return self.value(assigned) if assigned and is_alias else self.neighbours.value(self.source, name)
            case ast.Attribute(base, name) if not isinstance(holder := self.value(base), Absent):
                return getattr(holder, name, NOT_THERE)
            case ast.Subscript(base, ast.Constant(key)) if isinstance(holder := self.value(base), dict):
                return holder.get(key, NOT_THERE)
        return NOT_THERE

    def _assigned(self, node: ast.expr) -> ast.expr | None:
        """What was last assigned to a name or attribute before this use of it."""
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return None
        text, around = ast.unparse(node), self._around(node)
        for number, scope in enumerate((*around, self.source.tree)):
            pairs = (pair for statement in scope.body for pair in _assignments(statement))
            values = [value for target, value in pairs if ast.unparse(target) == text]
            if values := [value for value in values if number or (value.end_lineno or 0) < node.lineno]:
                return values[-1]
            if isinstance(scope, syntax.Function) and syntax.root(node) in syntax.parameters(scope):
                break
        return None

    def _around(self, node: ast.expr) -> list[syntax.Function]:
        """The functions around a node, from the innermost."""
        return [f for f in self.functions[::-1] if f.lineno <= node.lineno <= (f.end_lineno or 0)]

    def _template_for(self, definition: Definition, call: ast.Call) -> tuple[Template, bool]:
        """The template that the names suggest, with what this call passes as the first options.

        The second result says whether every argument could be followed.
        """
        self.called.append(definition)
        template, followed = constructor(definition, self.project), True
        given = dict(zip((p.name for p in definition.parameters if is_named(p)), call.args, strict=False))
        if any(isinstance(node, ast.Starred) for node in call.args) or _passes_too_many(call, definition):
            given = {}  # the positions do not show which argument is for which parameter
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        for number, guessed in enumerate(template.slots):
            if guessed.name in given and guessed.meaning not in ("config", "spread"):
                if passed := self._slot(given[guessed.name], [guessed.name]):
                    template.slots[number] = _merged(passed, guessed)
                else:
                    followed = False
        reconciled(template.slots)
        return template, followed

    def _slot(self, node: ast.expr, known_as: list[str]) -> Slot | None:
        """The slot for one argument, or None if that cannot be followed. `known_as` are the names of its value."""
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MOVES:
            node = node.func.value
        known_as = [*known_as, label(node)]
        if assigned := self._assigned(node):
            if _is_empty_list(assigned) and (whole := _filled_by_a_loop(assigned, node, self.source.tree)):
                assigned = self.filled.setdefault(assigned, whole)
            return self._variable(assigned, known_as)
        if _is_empty_list(node):  # it is filled later, in a way that cannot be followed
            return None
        name = names.most_telling(known_as)
        try:
            value = ast.literal_eval(node)
        except ValueError:
            value = self.value(node)
        if is_plain_value(" ".join(known_as), value):
            return slot_for(name, Known(value, repr(value)))
        if text := self._text(value):
            return Slot(name, [text], evidence=Evidence.PROJECT)
        built, known = self._built(node, name), project_value(known_as, self.project)
        if built and (built.meaning == "project part" or not names.meaning(name)):
            return built
        slot = slot_for(name, known) if names.meaning(name) or known.exists else None
        if slot and built:  # a size that the project works out is tried after the small one
            slot.options.append(built.options[0])
        return slot

    def _variable(self, assigned: ast.expr, known_as: list[str]) -> Slot | None:
        """The slot for a name that was assigned this expression."""
        is_made_in_the_loop = bool(self.loop and self.loop.lineno < assigned.lineno <= (self.loop.end_lineno or 0))
        if is_made_in_the_loop and assigned in self.variables:  # a comprehension cannot share it within a round
            return None
        if assigned not in self.variables:
            outer, self.loop = self.loop, self.loop if is_made_in_the_loop else None
            slot, self.loop = self._slot(assigned, known_as), outer
            if not slot or slot.meaning != "project part":
                return slot
            self.variables[assigned] = _Variable(f"part_{len(self.variables) + 1}", [slot])
        ifs = (n for n in ast.walk(self.source.tree) if isinstance(n, ast.If) and not syntax.is_main_guard(n))
        self.in_branch |= any(n.lineno < assigned.lineno <= (n.end_lineno or 0) for n in ifs)
        self.variables[assigned].uses += 2 if self.loop and not is_made_in_the_loop else 1
        return Slot(known_as[0], [self.variables[assigned]], "project part")

    def _text(self, value: object) -> str | None:
        """An expression for a class or function of the project, of torch or of `copy`."""
        if isinstance(value, type | FunctionType) and (own := self.definition.catalogue.definition_of(value)):
            return None if has_side_effects(own) else own.text
        name = getattr(value, "__name__", "") if callable(value) and not isinstance(value, Absent) else ""
        homes: dict[str, ModuleType] = {"torch.nn": nn, "torch.nn.functional": nn.functional, "copy": copy}
        return next((f"{text}.{name}" for text, home in homes.items() if getattr(home, name, None) is value), None)

    def _built(self, node: ast.expr, name: str) -> Slot | None:
        """The slot for a call, a list or a sum, with its own arguments followed in turn."""
        match node:
            case ast.Call():
                return self._call(node, name)
            case ast.Tuple(items) | ast.List(items) if items:
                form = "[{}]" if isinstance(node, ast.List) else "({},)"
                return self._phrase(name, form.format(", ".join(["{}"] * len(items))), [(item, "") for item in items])
            case ast.ListComp(item, [ast.comprehension(_, ast.Call(ast.Name("range"), [count]), [])]):
                outer, self.loop = self.loop, node
                slot = self._phrase(name, "[{} for _ in range({})]", [(item, ""), (count, "n_layers")])
                self.loop = outer
                return slot
            case ast.BinOp(left, operator, right):
                form = ast.unparse(ast.BinOp(ast.Name("{}"), operator, ast.Name("{}")))
                return self._phrase(name, f"({form})", [(left, ""), (right, "")])
        return None

    def _call(self, call: ast.Call, name: str) -> Slot | None:
        """The slot for a call. Its meaning is "project part" if the call builds a module."""
        value = self.value(call.func)
        if not (callee := self._text(value)):
            return None
        if own := self.definition.catalogue.definitions.get(id(value)):
            template, followed = self._template_for(own, call)
            makes_modules = any(other.is_module for other in own.reach)
            given = makes_modules or any(slot.meaning == "project part" for slot in template.slots)
            return Slot(name, [template], "project part" if given else None) if followed or makes_modules else None
        fields = [*("{}" for _ in call.args), *(f"{keyword.arg}={{}}" for keyword in call.keywords)]
        inner = [*((arg, "") for arg in call.args), *((k.value, k.arg or "**") for k in call.keywords)]
        return self._phrase(name, f"{callee}({', '.join(fields)})", inner, "project part")

    def _phrase(
        self, name: str, form: str, inner: list[tuple[ast.expr, str]], meaning: str | None = None
    ) -> Slot | None:
        slots = [slot for node, key in inner if key != "**" and (slot := self._slot(node, [key]))]
        meaning = "project part" if any(slot.meaning == "project part" for slot in slots) else meaning
        return Slot(name, [Phrase("", slots, form=form)], meaning) if len(slots) == len(inner) else None


def _merged(passed: Slot, guessed: Slot) -> Slot:
    """A slot with what the project passes, and then the guesses. For a part that it builds there are no guesses."""
    is_part = passed.meaning == "project part"
    options = passed.options + [option for option in guessed.options if option not in passed.options and not is_part]
    evidence = Evidence.PROJECT if is_part or passed.evidence else None
    return replace(passed, name=guessed.name, positional=guessed.positional, options=options, evidence=evidence)


def _passes_too_many(call: ast.Call, definition: Definition) -> bool:
    takes_any_number = any(p.kind is p.VAR_POSITIONAL for p in definition.parameters)
    return not takes_any_number and len(call.args) > len(definition.parameters)


def _is_empty_list(node: ast.expr) -> bool:
    match node:
        case ast.List([]):
            return True
        case ast.Call(callee, [] | [ast.List([])], []):
            return label(callee) == "ModuleList"
    return False


def _filled_by_a_loop(empty: ast.expr, use: ast.expr, tree: ast.Module) -> ast.expr | None:
    """The list as a comprehension, if all that touches it before this use is one `append` in each round of a loop."""
    name = ast.unparse(use)
    between = [n for n in ast.walk(tree) if empty.lineno < getattr(n, "lineno", 0) < use.lineno]
    if sum(isinstance(n, type(use)) and ast.unparse(n) == name for n in between) != 1:
        return None
    for loop in (n for n in between if isinstance(n, ast.For)):
        for statement in loop.body:
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(holder, "append"), [item])) if ast.unparse(holder) == name:
                    whole: ast.expr = ast.ListComp(item, [ast.comprehension(loop.target, loop.iter, [], 0)])
                    ast.copy_location(whole, loop)
                    if isinstance(empty, ast.Call):
                        return ast.copy_location(ast.Call(empty.func, [whole], []), loop)
                    return whole
    return None


def _assignments(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with its value.

    Those in an `else` come first: the last assignment counts, and the first branch stands for the others.
    """
    nodes = list(syntax.in_scope(statement))
    branches = (other for node in nodes if isinstance(node, ast.If) for other in node.orelse)
    otherwise = {node for branch in branches for node in ast.walk(branch)}
    for node in sorted(nodes, key=lambda node: node not in otherwise):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(targets, values, strict=False)
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield target, value
