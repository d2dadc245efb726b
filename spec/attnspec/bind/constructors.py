"""The ways in which a class or a factory might be called."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from enum import EnumType
from types import FunctionType

from attnspec.bind import names
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.project_values import Stated
from attnspec.bind.slot_options import VOCABULARY, WIDTHS, Known, reconciled, slot_for, stated_for
from attnspec.bind.slots import REQUIRED, Slot, Template, annotation, is_named, parameters
from attnspec.bind.usage import Path, follow, label, paths, texts_for, written
from attnspec.loader import Absent

_STOCK = {
    "(?i)embed|Sequential (src|source|tgt|trg|target)": "torch.nn.Embedding(s.vocab, s.d_model)",
    "(?i)norm": "torch.nn.LayerNorm(s.d_model)",
    "(?i)generator|Linear": "torch.nn.Linear(s.d_model, s.vocab)",
    "(?i)feed_?forward": "torch.nn.Sequential(torch.nn.Linear(s.d_model, s.d_ff), torch.nn.ReLU(), "
    "torch.nn.Linear(s.d_ff, s.d_model))",
}
_SPECIAL = {"(?i)pos|seg": r"(?i)po\w?s|seg|pe", "(?i)norm": "(?i)norm|ln"}  # given only to a name that asks for them
_MAY_BE_KINDS = ("unknown", "activation", "max_len", "d_model")  # `positions` and `embedding` may name a kind
_NOTHING: Stated = {}
_DEEPEST = 3  # built parts within built parts


def _signature(definition: Definition) -> list[inspect.Parameter]:
    """With the parameters that `**kwargs` passes on to a base class or a part, or that are read out of it."""
    if definition.is_class and definition.value.__init__ is object.__init__:
        return []
    found = parameters(definition.value.__init__)[1:] if definition.is_class else parameters(definition.value)
    named = {parameter.name: parameter for parameter in found if is_named(parameter)}
    for rest in (parameter for parameter in found if parameter.kind is parameter.VAR_KEYWORD):
        keys = [key for (by_key, key), *_ in paths(definition.trees, {rest.name}) if by_key and key.isidentifier()]
        needed = (key for key in keys if names.setting(key) or f"[{key!r}]" in definition.source)
        more = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in needed]
        if definition.is_class and not named:
            bases = (other for other in definition.refers_to if other.value in definition.value.__bases__)
            more += [parameter for base in bases for parameter in _signature(base)]
        more += _spread(definition, rest.name)
        named = {parameter.name: parameter for parameter in more} | named
    return list(named.values())


def _spread(definition: Definition, name: str) -> list[inspect.Parameter]:
    """The parameters of its parts that the code fills with `**name`."""
    if not re.search(rf"\*\*(self\.)?{name}\b", definition.source):
        return []
    found, parts = [], {other.name: other for other in definition.refers_to if other.is_module}
    for call in (node for tree in definition.trees for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if label(call.func) in parts and any(not k.arg and label(k.value) == name for k in call.keywords):
            given = {keyword.arg for keyword in call.keywords}
            rest = _signature(parts[label(call.func)])[len(call.args) :]
            found += [
                parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in rest if parameter.name not in given
            ]
    return list({parameter.name: parameter for parameter in found}.values())


def constructor(definition: Definition, within: tuple[Definition, ...] = (), stated: Stated = _NOTHING) -> Template:
    slots = []
    for parameter in _signature(definition):
        slots.append(_slot(definition, parameter, (*within, definition), stated))
        slots[-1].positional = parameter.kind is parameter.POSITIONAL_ONLY
    return Template(definition.text, reconciled(slots))


def _slot(definition: Definition, parameter: inspect.Parameter, within: tuple[Definition, ...], stated: Stated) -> Slot:
    """What the code does with a parameter counts before what its name suggests."""
    name, hint = parameter.name, annotation(parameter)
    required = parameter.default is REQUIRED or isinstance(parameter.default, Absent)
    slot = _informed(name, Known(parameter.default), stated, hint)
    if required and slot.role in _MAY_BE_KINDS and (kinds := _kinds(definition, parameter)):
        return Slot(name, [*kinds, *slot.options], "kind", sure=False)
    if required and (spread := _spread(definition, name)):
        inner = [_informed(p.name, Known(p.default), stated, annotation(p)) for p in spread]
        return Slot(name, [Template("dict", reconciled(inner))], "spread")
    if slot.role == "padding":  # parts that are built one by one must agree on it
        slot.options = [*_default_padding(definition), *slot.options]
    if hint in ("int", "float", "bool", "str") or slot.role in ("loss", "table") or len(within) > _DEEPEST + 1:
        return slot
    called = required and is_called(definition, name)
    parts = list(_parts(definition, parameter, within, stated)) if required else []
    configs = (
        [] if called and not names.is_config(name) else list(_configs(definition, parameter, within, required, stated))
    )
    if parts and (called or not configs):
        return Slot(name, [*parts, *slot.options], "part")
    return Slot(name, list(dict.fromkeys([*configs, *slot.options, VOCABULARY])), "config") if configs else slot


def _kinds(definition: Definition, parameter: inspect.Parameter) -> list[str]:
    """The values of a parameter that chooses among a few."""
    enum = definition.catalogue.definitions.get(id(parameter.annotation))
    if enum and isinstance(enum.value, EnumType):
        return [f"{enum.text}.{name}" for name in enum.value.__members__]
    tables = (scope.get(name) for scope, name in definition.globals if f"{name}[{parameter.name}]" in definition.source)
    keys = [repr(key) for table in tables if type(table) is dict for key in table if isinstance(key, str)]
    return keys or texts_for(parameter.name, [tree for other in definition.reach for tree in other.trees])


def _informed(name: str, known: Known, stated: Stated, hint: str = "") -> Slot:
    """Where the code has no value of its own for a name, that which the project states is the first guess."""
    slot, told = slot_for(name, known, hint), stated_for([name], stated)
    if told.text and (known.value is REQUIRED or isinstance(known.value, Absent)):
        better = slot_for(name, told, hint)
        return replace(better, options=list(dict.fromkeys(better.options + slot.options)), sure=slot.sure)
    return slot


def _default_padding(definition: Definition) -> list[str]:
    every = (p for d in definition.catalogue.definitions.values() if d.is_module for p in _signature(d))
    return [str(p.default) for p in every if names.setting(p.name) == "padding" and type(p.default) is int][:1]


def _kept_as(trees: list[ast.FunctionDef], roots: set[str]) -> set[str]:
    """These names, and the attributes in which the code keeps their values."""
    assignments = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Assign))
    return roots | {getattr(a.targets[0], "attr", "") for a in assignments if getattr(a.value, "id", None) in roots}


def is_called(definition: Definition, name: str) -> bool:
    """Whether the code uses a parameter as a module: calls it, runs through it, copies it or hands it on to be run."""
    kept = "|".join(map(re.escape, _kept_as(definition.trees, {name}) - {""}))
    uses = rf"self\.({kept})(\(|\.forward)| in (enumerate\()?self\.({kept})\b|\(x, self\.({kept})\)"
    return bool(re.search(rf"{uses}|(copy|clones?\w*|Sequential|\bc)\({name}\b|\[{name}(\]| for )", definition.source))


def _configs(
    definition: Definition, parameter: inspect.Parameter, within: tuple[Definition, ...], required: bool, stated: Stated
) -> Iterator[Template]:
    """The user's own config class if it takes sizes, then a namespace or dict with just the fields that are read."""
    catalogue, hint = definition.catalogue, annotation(parameter)
    classes = [d for d in catalogue.definitions.values() if d.is_class and not d.is_module and d not in within]
    own = [path[-1][1] for path in paths(definition.trees, {parameter.name})]
    has_widths = any(names.setting(field) in (*WIDTHS, "hidden", "vocab") and field != "size" for field in own)
    typed = [d for d in classes if re.search(rf"\b{d.name}\b", hint) and len(_signature(d)) > 1]
    if not (
        names.is_config(parameter.name)
        or typed
        or (required and has_widths and names.setting(parameter.name) != "vocab")
    ):
        return
    users = [d for d in definition.reach if d.is_module or d is definition]
    takers = {p.name for d in users for p in _signature(d) if names.is_config(p.name) or annotation(p) == hint != ""}
    trees = [tree for d in definition.reach for tree in d.trees]
    read = paths(trees, _kept_as(trees, takers | {parameter.name}))
    fields = {path[0][1] for path in read if not path[0][0]}
    fitting = [d for d in classes if 2 * len(fields & {p.name for p in _signature(d)}) > max(len(fields), 2)]
    yield from (constructor(other, within, stated) for other in typed or fitting)
    if read:
        yield namespace(catalogue, read, stated)


def namespace(catalogue: Catalogue, read: list[Path], stated: Stated = _NOTHING, prefix: Path = ()) -> Template:
    """A field that is no size has the value that it has in the program's likeliest config."""
    holders = sorted(catalogue.values(), key=lambda held: sum(isinstance(follow(held[1], p), Absent) for p in read))
    read = read + [path for _, holder in holders[:1] for path in _read_by_methods(catalogue, holder, read)]
    steps = dict.fromkeys(path[len(prefix)] for path in read if path[: len(prefix)] == prefix and path != prefix)
    slots, methods = [], []
    for step in steps:
        path = (*prefix, step)
        below = [other[len(path)] for other in read if other[: len(path)] == path and other != path]
        values = (Known(follow(value, path), text + written(path)) for text, value in holders)
        known = next((known for known in values if not isinstance(known.value, Absent)), Known())
        if any(by_key or names.setting(name) for by_key, name in below):
            inner = namespace(catalogue, read, stated, path)
            more = [key for key in known.value if key.isidentifier()] if type(known.value) is dict else []
            slots.append(
                Slot(
                    step[1],
                    [namespace(catalogue, read + [(*path, (True, k)) for k in more], stated, path) if more else inner],
                )
            )
        elif _is_method(known.value):
            methods.append(f"{step[1]}={known.text}")
        elif step[1].isidentifier():
            slots.append(_informed(step[1], known, stated))
    callee = f"type('Config', (SimpleNamespace,), dict({', '.join(methods)}))" if methods else "SimpleNamespace"
    return Template("dict" if any(by_key for by_key, _ in steps) else callee, reconciled(slots))


def _is_method(value: object) -> bool:
    is_function = isinstance(value, FunctionType) and [p.name for p in parameters(value)[:1]] == ["self"]
    return is_function or isinstance(value, property)


def _read_by_methods(catalogue: Catalogue, holder: object, read: list[Path]) -> list[Path]:
    """The fields that a config class reads of itself, if the model uses one of its methods or properties."""
    own = catalogue.definitions.get(id(holder))
    return paths(own.trees, {"self"}) if own and any(_is_method(follow(holder, path)) for path in read) else []


def _parts(
    definition: Definition, parameter: inspect.Parameter, within: tuple[Definition, ...], stated: Stated
) -> Iterator[Template]:
    """Modules that the caller is to build, by the annotation or the likeness of the name."""
    name, hint = parameter.name, annotation(parameter)
    role, called = names.setting(name), is_called(definition, name)
    counted = re.search(r"^(n|d|num|dim)_|_(size|dim|num|count|heads?|len|rate|p|voc\w*)$", names.words(name))
    typed = re.search(r"[A-Z]", hint) and not re.search(r"(?i)^(optional\[)?(int|float|list|tuple|tensor)", hint)
    if role in ("dropout", "device", "padding") or not (called or typed or (role is None and not counted)):
        return
    modules = [d for d in definition.catalogue.definitions.values() if d.is_module and d not in within]

    def is_namesake(other: Definition) -> bool:
        return other.name == hint or other.name.lower() == name.lower().replace("_", "")

    def kinship(other: Definition) -> tuple[int, int, int]:
        if any(re.search(kind, other.name) and not re.search(asks, name + hint) for kind, asks in _SPECIAL.items()):
            return 0, 0, 0
        return (
            2 * is_namesake(other) + names.likeness(name, other.name),
            names.likeness(definition.name, other.name),
            len(other.reach),
        )

    # Where the name is a class's own, what another class does in its place says nothing of the code.
    modules = list(filter(is_namesake, modules)) or modules
    own = [constructor(d, within, stated) for d in sorted(modules, key=kinship, reverse=True)[:2] if kinship(d)[0]]
    stock = [Template("", [], form=text) for pattern, text in _STOCK.items() if re.search(pattern, f"{hint} {name}")]
    torch_type = re.search("Embedding|Linear|LayerNorm", hint) and all(d.name != hint for d in modules)
    many = "ModuleList" in hint or (name.endswith("s") and f"self.{name}(" not in definition.source)
    for template in stock + own if torch_type else own + stock * (role is None or called):
        yield (
            replace(template, form=f"torch.nn.ModuleList([{template.form} for _ in range(s.N)])") if many else template
        )


def with_arguments(template: Template, definition: Definition, text: str) -> dict[str, object]:
    """Settle the arguments that the user typed, and return those that are plain values."""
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
