"""Call a model with its masks in the shapes in which its project passes them.

Binding reshapes a mask until it works. If the project's own mask has other axes, that would hide a fault.
"""

import ast
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from attnspec.bind.binding import Binding
from attnspec.bind.mask_forms import Form
from attnspec.bind.signatures import Argument
from attnspec.bind.usage import label
from attnspec.loader import Neighbours, syntax
from attnspec.paper.cases import Sizes

Origin = tuple[str, int]  # a builder's name, and which of its results
Shapes = Mapping[Origin, tuple[int, ...]]
# For a mask with a row for each sample: its shapes, by the number of axes.
_OF_THE_KEYS = {2: "{}", 3: "{}[:, None]", 4: "{}[:, None, None]"}
_OF_A_GRID = {3: "{}", 4: "{}[:, None]"}
_BY_AXES = {"keep": _OF_THE_KEYS, "source_keep": _OF_THE_KEYS, "mask": _OF_A_GRID, "memory_mask": _OF_A_GRID}


def as_the_project_calls(model: Binding, shapes: Shapes, neighbours: Neighbours) -> Binding | None:
    """None unless the project passes a builder's mask, as it is, with other axes than those that were found to work."""
    if not model.plan or not model.masks or model.plan.layout != "batch-first" or "tokens" not in model.guess.inputs:
        return None
    plan, order = model.plan, [argument.name for argument in model.plan.values]
    scopes = [scope for source in neighbours.sources(mentioning=model.guess.name) for scope in _scripts(source.tree)]
    for argument, form in model.masks.forms.items():
        origins = {origin for scope in scopes for origin in _passed(scope, argument, order)}
        passed = {shapes.get(origin) for origin in origins}
        if len(passed) == 1 and (other := _in_shape(form, passed.pop())):
            plan = plan.given(argument, other.text)
    if plan is model.plan:
        return None
    guess = replace(model.guess, body=plan.body())
    return Binding(
        guess, options=model.options | {"certain": True}, remarks=["masks shaped as the project passes them"]
    )


def _in_shape(form: Form, shape: tuple[int, ...] | None) -> Form | None:
    """None if it has these axes already, or if either is of another kind."""
    forms = {axes: text.format(form.content) for axes, text in _BY_AXES.get(form.content, {}).items()}
    if not shape or shape[0] != Sizes.B or form.shape not in forms.values():
        return None
    other = forms.get(len(shape), form.shape)
    return None if other == form.shape else replace(form, shape=other)


def _scripts(file: ast.Module) -> list[list[ast.AST]]:
    """The nodes of its top level, and those of each of its functions. A class's calls are to its own parts."""
    bodies = [file.body, *(node.body for node in file.body if isinstance(node, syntax.Function))]
    return [list(syntax.in_scope(*body)) for body in bodies]


def _passed(nodes: list[ast.AST], argument: Argument, order: list[str]) -> Iterator[Origin]:
    """Where the variable that has the parameter's name comes from, if it is set once and passed in that place."""
    stored = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    if stored[argument.name] != 1 or not any(_passes(node, argument.name, order) for node in nodes):
        return
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Call(builder)) if argument.name in map(label, targets):
                yield label(builder), list(map(label, targets)).index(argument.name)
            case ast.Assign([ast.Name(argument.name)], ast.Call(builder)):
                yield label(builder), 0


def _passes(call: ast.AST, name: str, order: list[str]) -> bool:
    if not isinstance(call, ast.Call):
        return False
    given = dict(zip(order, call.args, strict=False)) | {keyword.arg or "": keyword.value for keyword in call.keywords}
    return isinstance(value := given.get(name), ast.Name) and value.id == name and given.keys() <= set(order)
