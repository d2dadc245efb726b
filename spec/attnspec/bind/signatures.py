"""A component's entry points, with their parameters sorted into sequences, masks and others."""

import ast
import inspect
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import FunctionType

from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.slot_options import OPTIONS, with_numbers
from attnspec.bind.slots import REQUIRED, annotation, is_named, parameters
from attnspec.bind.usage import expected_strings, label, paths
from attnspec.loader import syntax
from attnspec.paper.cases import Sizes
from attnspec.trace.source import syntax_of

# What to pass for each meaning. SEQUENCE stands for the input that the argument goes with.
_FILLERS = {
    "weight": ["attnspec.matrix({d_model}, seed={number})"],
    "positions": ["torch.arange(SEQUENCE.size(1)).expand(SEQUENCE.shape[:2])", "torch.arange(SEQUENCE.size(1))"],
    "segments": ["torch.zeros(SEQUENCE.shape[:2], dtype=torch.long)"],
    "zero": ["0"],
    "padding": ["0"],
    "none": ["None"],
}
# Rotary angles as complex numbers. A table of real angles is never guessed, since its layout would decide a verdict.
_COMPLEX_ROTARY_TABLE = (
    "(1j * torch.outer(torch.arange(SEQUENCE.size(1)), 10000 ** -(torch.arange(0, {d_k}, 2) / {d_k}))).exp()"
)
_NUMBERS = {"batch": ["SEQUENCE.size(0)"], "max_len": ["SEQUENCE.size(1)", "1"], "ratio": ["1.0"], "N": ["1"]}
_OPTIONAL_NUMBER = r"(typing\.)?(Optional\[)?(int|float)(\]| \| None)?"  # an annotation
_SETTINGS = ("dropout", "scale", "d_k", "h", "device")  # a function takes these where a class would keep them


@dataclass(frozen=True)
class Argument:
    """A parameter of an entry point, or one item of a parameter that takes a dict or a tuple."""

    method: str
    name: str
    required: bool
    positional: bool
    within: "Argument | None" = None  # the dict or tuple of which it is an item; a tuple's items are positional
    packed: str = ""  # if it has items, the expression around them, such as "dict({})"
    flag: bool | None = None  # its default, if that is True or False
    passed_as: str = ""  # for a mask, the keyword under which the code hands it on, which may say more than its name


@dataclass
class Signature:
    method: str
    sizes: Sizes
    arguments: list[Argument] = field(default_factory=list)
    sequences: list[Argument] = field(default_factory=list)  # required, or optional with a telling name
    masks: list[Argument] = field(default_factory=list)
    others: dict[Argument, list[str | None]] = field(default_factory=dict)  # each with the values to try

    def add(self, argument: Argument, default: object = REQUIRED, hint: str = "") -> None:
        self.arguments.append(argument)
        name, meaning = argument.name, names.meaning_in_call(argument.name)
        if isinstance(default, bool) or hint == "bool" or (meaning == "flag" and not names.says_mask(name)):
            if argument.required or names.switches_causality(name):
                self.others[argument] = [str(default is True), str(default is not True)]
        elif default is not REQUIRED and default is not None:
            self._add_with_default(argument, default)
        elif not self.sequences and (argument.positional or not argument.within):
            self.sequences.append(argument)
        else:
            self._add_by_name(argument, meaning, hint)

    def _add_by_name(self, argument: Argument, meaning: str | None, hint: str) -> None:
        name = argument.name
        size = names.meaning(name) if names.is_a_number(name) else None
        if argument.required and not meaning and size in _NUMBERS:
            self.others[argument] = [*_NUMBERS[size], "None"]
        elif meaning == "mask" and hint != "int":
            self.masks.append(argument)
        elif meaning in _FILLERS or self._is_a_setting(name):
            self._add_filled(argument, meaning)
        elif argument.required or names.side(name):
            self.sequences.append(argument)
        elif not re.fullmatch(_OPTIONAL_NUMBER, hint):
            self.masks.append(argument)

    def set_aside_leading_positions(self) -> None:
        """Stop taking the first parameter for a sequence, if it is named for positions and others are sequences."""
        has_others = sum(argument.required for argument in self.sequences) > 1
        if has_others and names.meaning_in_call(self.sequences[0].name) == "positions":
            self._add_filled(self.sequences.pop(0), "positions")

    def _add_with_default(self, argument: Argument, default: object) -> None:
        meaning = names.meaning(argument.name)
        if meaning in _SETTINGS and isinstance(default, int | float):
            options = self._values_of_setting(argument.name)
            self.others[argument] = options[:1] if meaning == "dropout" else [repr(default), *options]

    def _add_filled(self, argument: Argument, meaning: str | None) -> None:
        if meaning in _FILLERS:
            blanks = {"d_model": self.sizes.d_model, "number": len(self.arguments)}
            values: list[str | None] = [filler.format(**blanks) for filler in _FILLERS[meaning]]
        else:
            values = self._values_of_setting(argument.name)
        if names.is_a_complex_rotary_table(argument.name):
            table = _COMPLEX_ROTARY_TABLE.format(d_k=self.sizes.d_k)
            values += [table, f"torch.view_as_real({table})"]
        if argument.required:
            self.others[argument] = [*values, "SEQUENCE" if names.is_labels(argument.name) else "None"]
        elif meaning in ("positions", "segments"):
            self.others[argument] = [None, *values]

    def _is_a_setting(self, name: str) -> bool:
        meaning = names.meaning(name)
        if meaning in ("d_v", "d_model"):  # until there are three sequences, such a name may be a sequence's
            return len(self.sequences) > 2 and names.is_a_width(name)
        return meaning == "d_k" or (meaning in _SETTINGS and not names.side(name))

    def _values_of_setting(self, name: str) -> list[str | None]:
        return [with_numbers(str(option), self.sizes) for option in OPTIONS[names.meaning(name) or ""]]


def entry_points(built: object, sizes: Sizes) -> list[Signature]:
    """The signature of `forward`, or else those of `encode` and `decode`, as methods or as two halves of a model."""
    if not isinstance(built, nn.Module):
        method = "module" if callable(built) else "module.forward"
        return [_signature(method, built if callable(built) else getattr(built, "forward", None), sizes)]
    has_own_call = type(built).__call__ is not nn.Module.__call__
    if type(built).forward is not nn.Module.forward:
        takes_other_arguments = has_own_call and all(map(is_named, parameters(built.__call__)))
        return [_signature("module.forward" if takes_other_arguments else "module", built.forward, sizes)]
    if has_own_call:
        return [_signature("module", built.__call__, sizes)]
    if callable(getattr(type(built), "call", None)):
        return [_signature("module.call", built.call, sizes)]
    for pair in (("encode", "decode"), ("encoder", "decoder")):
        halves = {f"module.{name}": getattr(built, name, None) for name in pair}
        if all(map(callable, halves.values())):
            return [_signature(method, getattr(half, "forward", half), sizes) for method, half in halves.items()]
    return []


def _signature(method: str, function: object, sizes: Sizes) -> Signature:
    signature, found = Signature(method, sizes), parameters(function)
    plain = getattr(function, "__func__", function)
    tree = syntax_of(plain) if isinstance(plain, FunctionType) else None
    named = list(filter(is_named, found))
    for parameter in named or found:  # with only `*args` or `**kwargs`, the inputs are among their items
        _add_parameter(signature, parameter, tree, getattr(function, "__self__", None))
    for rest in (parameter.name for parameter in found if parameter.kind is parameter.VAR_POSITIONAL):
        if named and signature.sequences and tree and f"*{rest})" in "".join(map(ast.unparse, tree.body)):
            signature.add(Argument(method, rest, False, True), None)  # it may hand on a mask
    for rest in (parameter.name for parameter in found if parameter.kind is parameter.VAR_KEYWORD):
        if named and tree:  # the keys that it reads get no value here, but may control a cache
            keys = dict.fromkeys(path[0].name for path in paths([tree], {rest}) if path[0].by_key)
            signature.arguments += [Argument(method, key, False, False) for key in keys if key.isidentifier()]
    if found and not signature.arguments:
        signature.add(Argument(method, "x", True, True))
    signature.set_aside_leading_positions()
    return signature


def _add_parameter(
    signature: Signature, parameter: inspect.Parameter, tree: ast.FunctionDef | None, owner: object
) -> None:
    method, name, meaning = signature.method, parameter.name, names.meaning_in_call(parameter.name)
    required, positional = parameter.default is REQUIRED, parameter.kind is not parameter.KEYWORD_ONLY
    is_none = parameter.default is None
    flag = parameter.default if isinstance(parameter.default, bool) else None
    argument = Argument(method, name, required, positional, flag=flag, passed_as=_keyword_for(tree, name))
    if items := _items(argument, tree, owner, is_starred=not is_named(parameter)):
        for item in items:
            signature.add(item)
    elif not is_named(parameter):
        return
    elif tree and meaning == "mask" and not required and _is_for_the_loss(tree, name):
        signature.arguments.append(argument)
    elif tree and required and (modes := expected_strings(name, [tree])):
        signature.arguments.append(argument)
        signature.others[argument] = [*sorted(modes, key=lambda mode: "train" not in mode)]
    elif tree and is_none and (modes := expected_strings(name, [tree])) and _is_only_tested(tree, name):
        signature.arguments.append(argument)
        signature.others[argument] = [None, *modes]
    else:
        signature.add(argument, parameter.default, annotation(parameter))


@lru_cache(maxsize=256)
def _keyword_for(function: ast.FunctionDef | None, name: str) -> str:
    """The first of torch's own names for masks under which it passes this parameter on."""
    keywords = (node for node in ast.walk(function or ast.Pass()) if isinstance(node, ast.keyword))
    passing = (k.arg for k in keywords if isinstance(k.value, ast.Name) and k.value.id == name)
    return next((keyword for keyword in passing if keyword and names.is_a_torch_mask_keyword(keyword)), "")


def _simple_statements(function: ast.FunctionDef) -> list[ast.stmt]:
    """In order, from inside its blocks too."""
    nodes = (node for statement in function.body for node in syntax.in_scope(statement))
    return [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]


@lru_cache(maxsize=256)
def _is_only_tested(function: ast.FunctionDef, name: str) -> bool:
    """Whether the parameter only chooses between branches, so that it cannot be a tensor."""
    uses = (statement for statement in _simple_statements(function) if name in syntax.reads(statement))
    return all(isinstance(statement, ast.Assert | ast.Raise) for statement in uses)


@lru_cache(maxsize=256)
def _is_for_the_loss(function: ast.FunctionDef, name: str) -> bool:
    """Whether every statement that reads the parameter, and does not just convert it, computes a loss."""
    uses = [s for s in _simple_statements(function) if name in syntax.reads(s) and name not in syntax.binds(s)]
    callees = [[label(node.func) for node in ast.walk(use) if isinstance(node, ast.Call)] for use in uses]
    return bool(uses) and all(any(map(names.says_loss, called)) for called in callees)


def _items(holder: Argument, tree: ast.FunctionDef | None, owner: object, is_starred: bool) -> list[Argument]:
    """For a parameter that holds a batch, a state or several masks, an argument for each thing in it."""
    meaning = names.meaning_in_call(holder.name)
    if maker := holder.required and getattr(owner, f"init_{holder.name}", None):  # as `init_state` makes `state`
        packed, in_order = f"{holder.method}.init_{holder.name}({{}})", True
        items = [parameter.name for parameter in parameters(maker) if is_named(parameter)]
    elif tree and meaning != "none" and (holder.required or meaning == "mask"):
        packed, items = _packing_of(tree, holder.name)
        in_order = packed == "({})"
    else:
        return []
    if in_order and meaning == "mask":  # so that the items' names also say that they are masks
        items = [f"{holder.name}_{item}" for item in items]
    holder = replace(holder, packed="{}" if is_starred else packed)
    return [Argument(holder.method, item, True, in_order, holder) for item in items]


@lru_cache(maxsize=256)
def _packing_of(function: ast.FunctionDef, name: str) -> tuple[str, list[str]]:
    """How to write the dict, object or tuple that the code expects here, and what it takes out of it."""
    steps = list(dict.fromkeys(path[0] for path in paths([function], {name})))
    if keys := [step.name for step in steps if step.by_key and step.name.isidentifier()]:
        return "dict({})", keys
    fields = [step.name for step in steps if not step.by_key]
    has_methods = any(hasattr(Tensor, field) or f"{name}.{field}(" in ast.unparse(function) for field in fields)
    if fields and not has_methods and not names.is_config(name):
        return "SimpleNamespace({})", fields
    return "({})", _tuple_items(function, name)


def _tuple_items(function: ast.FunctionDef, name: str) -> list[str]:
    """Names for the items of a parameter that is a tuple.

    It is one if its first use unpacks it, or if it is only ever used as `name[0]` and `name[1]`, a sequence and its
    lengths.
    """
    indices: list[str] = []
    for statement in _simple_statements(function):
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Name(held)) if held == name and not indices:
                return list(map(ast.unparse, targets))
        indices += re.findall(rf"(?<![\w.]){name}\b(\[\d\])?(?!(?:, \w+)* = )", ast.unparse(statement))
        if name in syntax.binds(statement):
            break
    return [name, f"{name}_lengths"] if set(indices) == {"[0]", "[1]"} else []
