"""The template for calling a class or a factory: a slot for each parameter, by what the code does with it."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import EnumType

from attnspec.bind import names
from attnspec.bind.catalogue import Definition, trees_of
from attnspec.bind.configs import config_with
from attnspec.bind.project_values import ProjectValues
from attnspec.bind.slot_options import VOCABULARY, WIDTHS, Known, reconciled, slot_with_project_value
from attnspec.bind.slots import Slot, Template, annotation, is_named
from attnspec.bind.traits import is_called
from attnspec.bind.usage import Path, expected_strings, item_count, kept_as, label, paths

_PARTS_FROM_TORCH = {
    "embedding": "torch.nn.Embedding(s.vocab, s.d_model)",
    "norm": "torch.nn.LayerNorm(s.d_model)",
    "output": "torch.nn.Linear(s.d_model, s.vocab)",
    "feed-forward": "torch.nn.Sequential(torch.nn.Linear(s.d_model, s.d_ff), torch.nn.ReLU(), "
    "torch.nn.Linear(s.d_ff, s.d_model))",
}
# A parameter with one of these meanings may choose a kind. `positions` looks like max_len, but may take "rotary".
_MAY_BE_KINDS = ("unknown", "activation", "max_len", "d_model")
# The shapes of an input, the likeliest first.
_SHAPES = (("s.max_len", "s.d_model"), ("s.B", "s.max_len", "s.d_model"), ("s.H", "s.W"), ("s.C", "s.H", "s.W"))
_DEEPEST_NESTING = 4  # of parts that are built as arguments of other parts


def constructor(
    definition: Definition, project: ProjectValues | None = None, within: tuple[Definition, ...] = ()
) -> Template:
    """The template for a call. If the call is itself an argument, `within` are the calls around it."""
    slots = []
    for parameter in _signature(definition):
        slot = _Parameter(parameter, definition, project or {}, (*within, definition)).slot()
        slots.append(replace(slot, positional=parameter.kind is parameter.POSITIONAL_ONLY))
    return Template(definition.text, reconciled(slots))


def _signature(definition: Definition) -> list[inspect.Parameter]:
    """The named parameters, and those that `**kwargs` passes on to a base class or a part, or that are read from it."""
    named = {parameter.name: parameter for parameter in definition.parameters if is_named(parameter)}
    for rest in (parameter for parameter in definition.parameters if parameter.kind is parameter.VAR_KEYWORD):
        more = _read_from(definition, rest.name)
        if definition.is_class and not named:
            bases = (other for other in definition.refers_to if other.value in definition.value.__bases__)
            more += [parameter for base in bases for parameter in _signature(base)]
        more += _filled_by(definition, rest.name)
        named = {parameter.name: parameter for parameter in more} | named
    return list(named.values())


def _read_from(definition: Definition, name: str) -> list[inspect.Parameter]:
    """A parameter for each key that the code needs from `**name`."""
    keys = [step.name for step, *_ in paths(definition.trees, {name}) if step.by_key]
    needed = (k for k in keys if k.isidentifier() and (names.meaning(k) or f"[{k!r}]" in definition.source))
    return [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in needed]


def _filled_by(definition: Definition, name: str) -> list[inspect.Parameter]:
    """The parameters of its parts that the code fills with `**name`."""
    if not re.search(rf"\*\*(self\.)?{name}\b", definition.source):
        return []
    found: dict[str, inspect.Parameter] = {}
    parts = {other.name: other for other in definition.refers_to if other.is_module}
    for call in (node for tree in definition.trees for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if label(call.func) in parts and any(not k.arg and label(k.value) == name for k in call.keywords):
            given = {keyword.arg for keyword in call.keywords}
            rest = _signature(parts[label(call.func)])[len(call.args) :]
            found |= {p.name: p.replace(kind=p.KEYWORD_ONLY) for p in rest if p.name not in given}
    return list(found.values())


@dataclass
class _Parameter:
    """Works out the slot for one parameter."""

    parameter: inspect.Parameter
    definition: Definition
    project: ProjectValues
    within: tuple[Definition, ...]

    def __post_init__(self) -> None:
        self.name, self.hint = self.parameter.name, self._hint(self.parameter)
        self.required = not Known(self.parameter.default).exists
        self.candidates = [d for d in self.definition.catalogue.definitions.values() if d not in self.within]

    def slot(self) -> Slot:
        """The slot. What the code does with the parameter counts before what its name suggests."""
        slot = self._by_name(self.parameter)
        if self.required and slot.meaning in _MAY_BE_KINDS and (kinds := self._kinds()):
            return Slot(self.name, [*kinds, *slot.options], "kind", sure=False)
        if slot.meaning == "unknown" and (shapes := self._shapes()):
            return Slot(self.name, [*shapes], "shape", sure=False)
        if self.required and (filled := _filled_by(self.definition, self.name)):
            return Slot(self.name, [Template("dict", reconciled(list(map(self._by_name, filled))))], "spread")
        if slot.meaning == "padding":  # parts that are built one by one must agree on it
            slot.options = [*self._default_padding(), *slot.options]
        takes_no_object = self.hint in ("int", "float", "bool", "str") or slot.meaning in ("loss", "table")
        if takes_no_object or len(self.within) > _DEEPEST_NESTING:
            return slot
        called = self.required and is_called(self.definition, self.name)
        parts = self._parts(called) if self.required and self._may_be_a_part(called) else []
        configs = [] if called and not names.is_config(self.name) else list(self._configs())
        if parts and (called or not configs):
            return Slot(self.name, [*parts, *slot.options], "part")
        if configs:
            # A stand-in for a vocabulary answers every field with its size, so it would pass for any config.
            vocabulary = [] if names.is_config(self.name) or self._reads(*WIDTHS, "hidden") else [VOCABULARY]
            return Slot(self.name, list(dict.fromkeys([*configs, *slot.options, *vocabulary])), "config")
        return slot

    def _by_name(self, parameter: inspect.Parameter) -> Slot:
        return slot_with_project_value(parameter.name, Known(parameter.default), self.project, self._hint(parameter))

    def _hint(self, parameter: inspect.Parameter) -> str:
        if annotation(parameter) or Known(parameter.default).exists:
            return annotation(parameter)
        return self.definition.catalogue.hint_for(parameter.name)

    def _kinds(self) -> list[str]:
        """The values among which the parameter chooses: its enum's members, a table's keys, or the strings compared."""
        definition = self.definition
        enum = definition.catalogue.definitions.get(id(self.parameter.annotation))
        if enum and isinstance(enum.value, EnumType):
            return [f"{enum.text}.{name}" for name in enum.value.__members__]
        tables = (scope.get(name) for scope, name in definition.globals if f"{name}[{self.name}]" in definition.source)
        keys = [repr(key) for table in tables if type(table) is dict for key in table if isinstance(key, str)]
        return keys or expected_strings(self.name, trees_of(definition.reach))

    def _shapes(self) -> list[str]:
        """If it is named as a shape and the code takes items from it, the shapes that have enough of them."""
        count = item_count(trees_of(self.definition.reach), self.name) if names.is_a_shape(self.name) else 0
        return [f"({', '.join(shape)})" for shape in _SHAPES if 0 < count <= len(shape)]

    def _default_padding(self) -> list[str]:
        every = (p for d in self.definition.catalogue.definitions.values() if d.is_module for p in _signature(d))
        return [str(p.default) for p in every if names.meaning(p.name) == "padding" and type(p.default) is int][:1]

    def _configs(self) -> Iterator[Template]:
        """The user's own config class if it takes sizes, then one with just the fields that are read."""
        classes = [d for d in self.candidates if d.is_class and not d.is_module]
        annotated = [d for d in classes if re.search(rf"\b{d.name}\b", self.hint) and len(_signature(d)) > 1]
        if not (names.is_config(self.name) or annotated or self._holds_sizes()):
            return
        trees = trees_of(self.definition.reach)
        read = paths(trees, kept_as(trees, self._config_names()))
        fitting = _with_most_fields(classes, read)
        yield from (constructor(other, self.project, self.within) for other in annotated or fitting)
        if read:
            yield config_with(read, self.definition.catalogue, self.project)

    def _holds_sizes(self) -> bool:
        """Whether the code reads sizes out of it. A tensor's `size` and a vocabulary's do not count."""
        return self.required and self._reads(*WIDTHS, "hidden", "vocab") and names.meaning(self.name) != "vocab"

    def _reads(self, *meanings: str) -> bool:
        """Whether the code reads a field of it that has one of these meanings."""
        fields = {path[-1].name for path in paths(self.definition.trees, {self.name})} - {"size"}
        return any(names.meaning(field) in meanings for field in fields)

    def _config_names(self) -> set[str]:
        """The names under which it and its parts may receive this config."""
        takers = (d for d in self.definition.reach if d.is_module or d is self.definition)
        every = [parameter for taker in takers for parameter in _signature(taker)]
        alike = (p.name for p in every if names.is_config(p.name) or (self.hint and annotation(p) == self.hint))
        return {self.name, *alike}

    def _may_be_a_part(self, called: bool) -> bool:
        meaning = names.meaning(self.name)
        is_plain_type = re.search(r"(?i)^(optional\[)?(int|float|list|tuple|tensor)", self.hint)
        has_a_class = self.hint != self.hint.lower() and not is_plain_type
        name_says_nothing = meaning is None and not names.is_a_size(self.name)
        return meaning not in ("dropout", "device", "padding") and (called or has_a_class or name_says_nothing)

    def _parts(self, called: bool) -> list[Template]:
        """Modules that the caller is to build: the program's two likeliest, and torch's own for that job."""
        modules = [d for d in self.candidates if d.is_module]
        # If a class has the parameter's name, a result with any other class would prove nothing.
        modules = list(filter(self._has_same_name, modules)) or modules
        likeliest = sorted(modules, key=self._suitability, reverse=True)[:2]
        own = [constructor(d, self.project, self.within) for d in likeliest if self._suitability(d)[0]]
        kind = names.part(self.hint, self.name)
        from_torch = [Template("", [], form=_PARTS_FROM_TORCH[kind])] if kind else []
        if re.search("Embedding|Linear|LayerNorm", self.hint) and all(d.name != self.hint for d in modules):
            parts = from_torch + own
        else:
            parts = own + from_torch if called or not names.meaning(self.name) else own
        is_plural = self.name.endswith("s") and f"self.{self.name}(" not in self.definition.source
        if "ModuleList" in self.hint or is_plural:
            return [replace(part, form=f"torch.nn.ModuleList([{part.form} for _ in range(s.N)])") for part in parts]
        return parts

    def _has_same_name(self, other: Definition) -> bool:
        return other.name == self.hint or other.name.lower() == self.name.lower().replace("_", "")

    def _suitability(self, other: Definition) -> tuple[int, int, int]:
        """How well a class suits the parameter. Norms and positions go only to a name that asks for them."""
        asked = f"{self.name} {self.hint}"
        if names.is_a_norm(other.name) and not names.asks_for_a_norm(asked):
            return 0, 0, 0
        if names.is_about_positions(other.name) and not names.asks_for_positions(asked):
            return 0, 0, 0
        likeness = names.likeness(self.name, other.name) + (2 if self._has_same_name(other) else 0)
        return likeness, names.likeness(self.definition.name, other.name), len(other.reach)


def _with_most_fields(classes: list[Definition], read: list[Path]) -> list[Definition]:
    """The classes whose constructors take more than half of the fields that are read, and at least two."""
    fields = {step.name for step, *_ in read if not step.by_key}
    return [d for d in classes if 2 * len(fields & {p.name for p in _signature(d)}) > max(len(fields), 2)]


def with_arguments(template: Template, definition: Definition, text: str) -> dict[str, object]:
    """Put the arguments that the user typed into the template, and return those that are plain values."""
    alias = definition.text.partition(".")[0]
    scope = vars(definition.catalogue.aliases[alias])

    class Qualified(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Name:
            return ast.Name(f"{alias}.{node.id}") if node.id in scope else node

    call = ast.parse(f"f({text})", mode="eval").body
    if not isinstance(call, ast.Call):
        raise SyntaxError("they are not one list of arguments")
    typed = dict(zip((slot.name for slot in template.slots), call.args, strict=False))
    typed |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    template.given = [ast.unparse(Qualified().visit(node)) for node in (*call.args, *call.keywords)]
    template.slots = [slot for slot in template.slots if slot.name not in typed and "**" not in typed]
    return {name: node.value for name, node in typed.items() if isinstance(node, ast.Constant)}
