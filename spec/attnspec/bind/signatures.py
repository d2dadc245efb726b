"""A component's entry points, with their parameters sorted by what their names and defaults suggest."""

import ast
import re
from dataclasses import dataclass, field
from types import FunctionType

from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.slot_options import OPTIONS
from attnspec.bind.slots import REQUIRED, annotation, is_named, parameters
from attnspec.bind.usage import paths, texts_for
from attnspec.loader import syntax
from attnspec.paper.cases import Sizes
from attnspec.trace.source import syntax_of

# SEQUENCE stands for the input that the argument goes with.
_FILLERS = {
    "weight": "attnspec.matrix({d_model}, seed={number})",
    "positions": "torch.arange(SEQUENCE.size(1)).expand(SEQUENCE.shape[:2])",
    "segments": "torch.zeros(SEQUENCE.shape[:2], dtype=torch.long)",
    "zero": "0",
    "padding": "0",
    "none": "None",
}
_PLAIN = {"batch": ["SEQUENCE.size(0)"], "max_len": ["SEQUENCE.size(1)", "1"], "ratio": ["1.0"], "N": ["1"]}
_NUMBERS = ("dropout", "scale", "d_k", "h", "device")


@dataclass(frozen=True)
class Argument:
    method: str
    name: str
    required: bool
    positional: bool
    within: "Argument | None" = None  # the dict or tuple of which it is an item; a tuple's items are positional
    packed: str = ""  # how its own items are written
    flag: bool | None = None  # its default, if that is True or False


@dataclass
class Signature:
    method: str
    arguments: list[Argument] = field(default_factory=list)
    sequences: list[Argument] = field(default_factory=list)  # required, or optional with a telling name
    masks: list[Argument] = field(default_factory=list)
    others: dict[Argument, list[str | None]] = field(default_factory=dict)

    def add(self, argument: Argument, default: object, hint: str, sizes: Sizes) -> None:
        self.arguments.append(argument)
        name, first = argument.name, not self.sequences and (argument.positional or not argument.within)
        role, size = names.argument(name), names.setting(name)
        is_width = size in ("d_v", "d_model") and len(self.sequences) > 2 and re.search("^d_|dim|size|depth", name)
        if isinstance(default, bool) or hint == "bool" or (role == "flag" and "mask" not in name):
            if argument.required or names.switches_causality(name):
                self.others[argument] = [str(default is True), str(default is not True)]
        elif default is not REQUIRED and default is not None:
            if size in _NUMBERS and isinstance(default, int | float):
                self.others[argument] = (
                    [str(sizes.dropout)] if size == "dropout" else [repr(default), *_numbers(size, sizes)]
                )
        elif first:
            self.sequences.append(argument)
        elif argument.required and role is None and size in _PLAIN and _is_a_number(name):
            self.others[argument] = [*_PLAIN[size], "None"]
        elif role == "mask" and hint != "int":
            self.masks.append(argument)
        elif role in _FILLERS or (
            size and (is_width or (size in _NUMBERS and (size == "d_k" or not names.side(name))))
        ):
            filler = role in _FILLERS and _FILLERS[role].format(d_model=sizes.d_model, number=len(self.arguments))
            if argument.required:
                other = "SEQUENCE" if "label" in name else "None"
                self.others[argument] = [*([filler] if filler else _numbers(size or "", sizes)), other]
            elif filler and role in ("positions", "segments"):
                self.others[argument] = [None, filler]
        elif argument.required or names.side(name):
            self.sequences.append(argument)
        else:
            self.masks.append(argument)


def _is_a_number(name: str) -> bool:
    """`seq` and `context` are sequences, though a constructor's parameter of such a name is a length."""
    return bool(re.search(r"size|len|ratio|max|steps|^(n|bs|bsz)$", names.words(name)))


def _numbers(role: str, sizes: Sizes) -> list[str]:
    options = [option for option in OPTIONS[role] if isinstance(option, str)]
    return [re.sub(r"\bs\.(\w+)", lambda match: str(getattr(sizes, match[1])), option) for option in options]


def _signature(method: str, function: object, sizes: Sizes) -> Signature:
    signature, found = Signature(method), parameters(function)
    plain = getattr(function, "__func__", function)
    tree = syntax_of(plain) if isinstance(plain, FunctionType) else None
    only_starred = bool(found) and not any(map(is_named, found))
    for parameter in found if only_starred else filter(is_named, found):
        name, role = parameter.name, names.argument(parameter.name)
        required, positional = parameter.default is REQUIRED, parameter.kind is not parameter.KEYWORD_ONLY
        packed, items = _items(tree, name) if tree and role != "none" and (required or role == "mask") else ("", [])
        if maker := required and getattr(getattr(function, "__self__", None), f"init_{name}", None):
            packed, items = f"{method}.init_{name}({{}})", [p.name for p in parameters(maker) if is_named(p)]
        flag = parameter.default if isinstance(parameter.default, bool) else None
        argument = Argument(method, name, required, positional, None, "{}" if only_starred else packed, flag)
        in_order = packed == "({})" or bool(maker)
        for item in items:
            known_as = f"{name}_{item}" if in_order and role == "mask" else item  # a mask's items are masks
            signature.add(Argument(method, known_as, True, in_order, argument), REQUIRED, "", sizes)
        if items or only_starred:
            continue
        if tree and role == "mask" and not required and _is_for_the_loss(tree, name):
            signature.arguments.append(argument)
        elif tree and required and (words := texts_for(name, [tree])):
            signature.arguments.append(argument)
            signature.others[argument] = [*sorted(words, key=lambda word: "train" not in word)]
        else:
            signature.add(argument, parameter.default, annotation(parameter), sizes)
    for rest in (p.name for p in found if p.kind is p.VAR_POSITIONAL and signature.sequences and not only_starred):
        if tree and f"*{rest})" in "".join(map(ast.unparse, tree.body)):  # it may hand on a mask
            signature.add(Argument(method, rest, False, True), None, "", sizes)
    if only_starred and not signature.arguments:
        signature.add(Argument(method, "x", True, True), REQUIRED, "", sizes)
    return signature


def _simple_statements(function: ast.FunctionDef) -> list[ast.stmt]:
    """In order, from inside its blocks too."""
    nodes = (node for statement in function.body for node in syntax.in_scope(statement))
    return [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]


def _is_for_the_loss(function: ast.FunctionDef, name: str) -> bool:
    lines = [ast.unparse(statement) for statement in _simple_statements(function)]
    uses = [line for line in lines if re.search(rf"\b{name}\b", line) and not line.startswith(f"{name} = ")]
    return bool(uses) and all(re.search(r"(?i)(loss|entropy|criterion)\w*\(", line) for line in uses)


def _items(function: ast.FunctionDef, name: str) -> tuple[str, list[str]]:
    """For a parameter that holds a batch or several masks: how it is written, and what the code takes out of it."""
    read = paths([function], {name})
    if keys := [path[0][1] for path in read if path[0][0] and path[0][1].isidentifier()]:
        return "dict({})", list(dict.fromkeys(keys))
    fields = list(dict.fromkeys(path[0][1] for path in read if not path[0][0]))
    called = any(f"{name}.{field}(" in ast.unparse(function) for field in fields)
    if fields and not (called or names.is_config(name) or any(hasattr(Tensor, field) for field in fields)):
        return "SimpleNamespace({})", fields
    uses: list[str] = []
    for statement in _simple_statements(function):
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Name(held)) if held == name and not uses:
                return "({})", list(map(ast.unparse, targets))
        uses += re.findall(rf"(?<![\w.]){name}\b(\[\d\])?(?!(?:, \w+)* = )", ast.unparse(statement))
        if name in syntax.binds(statement):
            break
    return "({})", [name, f"{name}_lengths"] * (set(uses) == {"[0]", "[1]"})


def entry_points(built: object, sizes: Sizes) -> list[Signature]:
    """`forward`; or else `encode` and `decode`, as methods or as the two halves of a model."""
    if not isinstance(built, nn.Module):
        method = "module" if callable(built) else "module.forward"
        return [_signature(method, built if callable(built) else getattr(built, "forward", None), sizes)]
    for name in ("forward", "__call__"):
        if getattr(type(built), name) is not getattr(nn.Module, name):
            return [_signature("module", getattr(built, name), sizes)]
    if callable(getattr(type(built), "call", None)):
        return [_signature("module.call", built.call, sizes)]
    for pair in (("encode", "decode"), ("encoder", "decoder")):
        halves = {f"module.{name}": getattr(built, name, None) for name in pair}
        if all(map(callable, halves.values())):
            return [_signature(method, getattr(half, "forward", half), sizes) for method, half in halves.items()]
    return []
