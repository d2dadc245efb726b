"""The ways in which a class or a factory might be called."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnspec.bind import names
from attnspec.bind.catalogue import Catalogue, Definition, Path, follow, paths, written
from attnspec.bind.slots import Option, Slot, Template, annotation, is_named, parameters
from attnspec.loader import Absent

WIDTHS = ("d_model", "h", "d_k", "d_v", "d_ff")
CAUSAL_FLAG = "causal|mask|decoder|autoregress|future"
REQUIRED = inspect.Parameter.empty
OPTIONS: dict[str, list[Option]] = {
    "d_model": ["s.d_model", "s.d_k"],
    "hidden": ["s.d_model", "s.d_ff"],
    "d_k": ["s.d_k", "s.d_model"],
    "d_v": ["s.d_v", "s.d_model"],
    "d_ff": ["s.d_ff"],
    "h": ["s.h"],
    "kv_heads": ["s.h // 2", "s.h"],
    "N": ["s.N"],
    "vocab": ["s.vocab", "defaultdict(int, dict.fromkeys(range(s.vocab), 0))"],
    "max_len": ["s.max_len"],
    "dropout": ["s.dropout", "torch.nn.Dropout(s.dropout)"],
    "scale": ["True", "s.d_k**-0.5", "s.d_k**0.5", "s.d_model**-0.5", "s.d_model**0.5"],
    "device": ['"cpu"', 'torch.device("cpu")'],
    # These are given only where there is no default.
    "epsilon": ["1e-6"],
    "padding": ["0"],
    "ratio": ["2"],
    "base": ["10000"],
    "classes": ["11"],
}
_KEPT = ("epsilon", "padding", "ratio", "base", "classes")
_STOCK = {
    "(?i)embed": "torch.nn.Embedding(s.vocab, s.d_model)",
    "(?i)norm": "torch.nn.LayerNorm(s.d_model)",
    "(?i)generator|Linear": "torch.nn.Linear(s.d_model, s.vocab)",
    "(?i)feed_?forward": "torch.nn.Sequential(torch.nn.Linear(s.d_model, s.d_ff), torch.nn.ReLU(), torch.nn.Linear(s.d_ff, s.d_model))",
}
_GUESSES = ("d_model", "h", "d_ff", "N", "vocab", "max_len", "dropout")
_CONFIG = r"^(config\w*|\w*_config|cfg|conf|args?|opts?|options|hp|hps|h?params|hyper\w*|settings|c)$"
_FLAG = r"bias|^(is|use|has|with|apply|pre|share|tie)_?|mask|causal|norm_first|sharing|batch_first"


def is_config(name: str) -> bool:
    return bool(re.search(_CONFIG, names.words(name)))


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass
class Known:
    """A value that the code has of its own: a default, or a field of one of its configs."""

    value: object = REQUIRED
    text: Option = None


def _is_replaceable(role: str, value: object) -> bool:
    """Whether a value that the code has is of the kind that its name suggests. 10000 is the sinusoids' base."""
    if role == "device" or value is None:
        return role in ("device", "d_k", "d_v", "vocab", "max_len", "base")
    if role == "dropout" or not isinstance(value, int) or role in (*_KEPT, "scale") or isinstance(value, bool):
        return role == "dropout" and is_number(value)
    return role == "vocab" or (0 < value <= (96 if role in ("N", "h") else 1 << 20) and value != 10000)


def options_for(name: str, known: Known, hint: str = "") -> Slot:
    """The small size if the name suggests one, and else what the code has."""
    role, value = names.setting(name), known.value
    required = value is REQUIRED or isinstance(value, Absent)
    if not required:
        if role and _is_replaceable(role, value):
            return Slot(name, [OPTIONS[role][0], known.text, *OPTIONS[role][1:]], role)
        if role == "scale" and is_number(value):
            return Slot(name, [known.text, *OPTIONS[role]], role)
        if isinstance(value, bool) and re.search(CAUSAL_FLAG, names.words(name)):
            return Slot(name, [known.text, str(not value)], "flag")
        return Slot(name, [known.text, "s.h"] if value == 1 and not role else [known.text])
    if hint == "bool" or (
        re.search(_FLAG, names.words(name))
        and role in (None, "d_model", "hidden")
        and hint != "int"
        and not re.search("dim|size", name)
    ):
        return Slot(name, [str(first := "causal" in name), str(not first), "None"], "flag", sure=False)
    if role:
        return Slot(name, [*OPTIONS[role], *(["None"] if role == "vocab" else [])], role)
    if re.search("activ|^act", name):
        return Slot(name, ['"relu"', "torch.nn.ReLU()", "torch.nn.ReLU"], sure=False)
    if re.search("dtype", name):
        return Slot(name, ["torch.float32"])
    guesses: list[Option] = [f"s.{guess}" for guess in _GUESSES]
    return Slot(name, ["s.dropout", "1.0"] if hint == "float" else [*guesses, "False", "None"], "unknown", sure=False)


def _reconcile(slots: list[Slot]) -> list[Slot]:
    """Tell `hidden` from d_model, and hand the sizes that no name claims to the names that say nothing."""
    roles = [slot.role for slot in slots]
    inner = "d_ff" not in roles and any(s.role == "d_model" and not re.search("^(in|out)put", s.name) for s in slots)
    for slot in slots:
        if slot.role == "hidden" and inner and "s.d_ff" in slot.options:
            slot.options = list(dict.fromkeys(["s.d_ff", *slot.options]))
    spare = [f"s.{guess}" for guess in _GUESSES if guess not in roles and (guess != "d_model" or "hidden" not in roles)]
    for slot, guess in zip((s for s in slots if s.role == "unknown" and "s.h" in s.options), spare, strict=False):
        slot.options = list(dict.fromkeys([guess, *slot.options]))
    return slots


def _signature(definition: Definition) -> list[inspect.Parameter]:
    """With the parameters that `**kwargs` passes on to a base class, or that are read out of it."""
    found = parameters(definition.value.__init__)[1:] if definition.is_class else parameters(definition.value)
    if definition.is_class and definition.value.__init__ is object.__init__:
        return []
    named = [parameter for parameter in found if is_named(parameter)]
    for rest in (parameter for parameter in found if parameter.kind is parameter.VAR_KEYWORD):
        keys = [path[0][1] for path in paths(definition.trees, {rest.name}) if path[0][0] and path[0][1].isidentifier()]
        more = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)
            for key in keys
            if names.setting(key) or f"[{key!r}]" in definition.source
        ]
        bases = [d for d in definition.refers_to if definition.is_class and d.value in definition.value.__bases__]
        more += [parameter for base in bases if not named for parameter in _signature(base)]
        named += [parameter for parameter in more if all(parameter.name != other.name for other in named)]
    return named


def constructor(definition: Definition, within: tuple[Definition, ...] = ()) -> Template:
    slots = []
    for parameter in _signature(definition):
        slot = options_for(parameter.name, Known(parameter.default), annotation(parameter))
        if parameter.default is REQUIRED or isinstance(parameter.default, Absent) or is_config(parameter.name):
            configs = list(_configs(definition, parameter))
            built = configs or list(_parts(definition, parameter, (*within, definition)))
            if built and annotation(parameter) not in ("int", "float", "bool"):
                slot = Slot(slot.name, [*built, *slot.options], "config" if configs else "part")
        slot.positional = parameter.kind is parameter.POSITIONAL_ONLY
        slots.append(slot)
    return Template(definition.text, _reconcile(slots))


def _configs(definition: Definition, parameter: inspect.Parameter) -> Iterator[Template]:
    """The user's own config class if it takes sizes, then a namespace or dict with just the fields that are read."""
    own = paths(definition.trees, {parameter.name})
    if not is_config(parameter.name) and not any(
        names.setting(path[-1][1]) in (*WIDTHS, "hidden") and path[-1][1] != "size" for path in own
    ):
        return
    if not own and parameter.name == "c":
        return
    modules = [d for d in definition.reach if d.is_module or d is definition]
    takers = {p.name for d in modules for p in _signature(d) if is_config(p.name) and p.name != "c"}
    trees = [tree for d in definition.reach for tree in d.trees]
    roots = takers | {parameter.name}
    kept = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Assign))
    roots |= {getattr(node.targets[0], "attr", "") for node in kept if getattr(node.value, "id", None) in roots}
    read = paths(trees, roots)
    catalogue = definition.catalogue
    for other in catalogue.definitions.values():
        if other.is_class and not other.is_module and read and not read[0][0][0]:
            template = (
                constructor(other, (definition,)) if other is not definition and len(_signature(other)) > 1 else None
            )
            fields = {slot.name for slot in template.slots} if template else set()
            if template and (
                other.name in annotation(parameter) or 2 * len(fields & {p[0][1] for p in read}) > len(read)
            ):
                yield template
    if read:
        yield namespace(catalogue, read)


def namespace(catalogue: Catalogue, read: list[Path], prefix: Path = ()) -> Template:
    steps = dict.fromkeys(path[len(prefix)] for path in read if path[: len(prefix)] == prefix and path != prefix)
    holders = sorted(catalogue.values(), key=lambda held: sum(isinstance(follow(held[1], p), Absent) for p in read))
    slots = []
    for step in steps:
        path = (*prefix, step)
        below = [other for other in read if other[: len(path)] == path and len(other) > len(path)]
        if any(other[len(path)][0] or names.setting(other[len(path)][1]) for other in below):
            slots.append(Slot(step[1], [namespace(catalogue, read, path)]))
        elif step[1].isidentifier():
            found = (Known(follow(value, path), text + written(path)) for text, value in holders)
            slot = options_for(
                step[1], next((known for known in found if not isinstance(known.value, Absent)), Known())
            )
            slots.append(slot)
    return Template("dict" if any(by_key for by_key, _ in steps) else "SimpleNamespace", _reconcile(slots))


def _parts(definition: Definition, parameter: inspect.Parameter, within: tuple[Definition, ...]) -> Iterator[Template]:
    """Modules that the caller is to build, by the annotation or the likeness of the name."""
    name, hint = parameter.name, annotation(parameter)
    role = names.setting(name)
    counted = re.search(r"^(n|d|num|dim)_|_(size|dim|num|count|heads?|len|rate|p)$|drop", names.words(name))
    if len(within) > 3 or counted or role in ("h", "dropout", "device", "padding"):
        return
    modules = [d for d in definition.catalogue.definitions.values() if d.is_module and d not in within]
    kin = {
        d: 2 * (d.name == hint or d.name.lower() == name.lower().replace("_", "")) + names.likeness(name, d.name)
        for d in modules
    }
    ranked = sorted(
        (d for d in modules if kin[d]), key=lambda d: (-kin[d], -names.likeness(definition.name, d.name), -len(d.reach))
    )
    plural = "ModuleList" in hint or name.endswith("s")
    stock = [Template("", [], form=text) for pattern, text in _STOCK.items() if re.search(pattern, f"{hint} {name}")]
    typed = bool(re.search("Embedding|Linear|LayerNorm", hint)) and all(d.name != hint for d in modules)
    own = [constructor(other, within) for other in ranked[:2]]
    for template in stock + own if typed else own + stock * (role is None or "Module" in hint):
        yield (
            replace(template, form=f"torch.nn.ModuleList([{template.form} for _ in range(s.N)])")
            if plural
            else template
        )


def with_arguments(template: Template, definition: Definition, text: str) -> dict[str, object]:
    """Settle the arguments that the user typed, and return those that are plain values."""
    alias = definition.text.partition(".")[0]
    scope = vars(definition.catalogue.aliases[alias])

    class Qualified(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Name:
            return ast.Name(f"{alias}.{node.id}") if node.id in scope else node

    call = ast.parse(f"f({text})", mode="eval").body
    assert isinstance(call, ast.Call)
    typed = dict(zip((slot.name for slot in template.slots), call.args, strict=False))
    template.given = [ast.unparse(Qualified().visit(node)) for node in call.args]
    for keyword in call.keywords:
        value = ast.unparse(Qualified().visit(keyword.value))
        template.slots.append(
            Slot(keyword.arg or "", [value if keyword.arg else f"**{value}"], positional=not keyword.arg)
        )
    named = {keyword.arg or "": keyword.value for keyword in call.keywords}
    first = len(template.slots) - len(named)
    template.slots = [
        slot
        for i, slot in enumerate(template.slots)
        if i >= first or (slot.name not in typed | named and "" not in named)
    ]
    return {name: node.value for name, node in (typed | named).items() if isinstance(node, ast.Constant)}
