"""Mask and cache arguments that no run gave a value, so that the lines for them never ran."""

import ast
from collections.abc import Iterator
from types import CodeType

from attnspec.account.unrun import has_run, work_in
from attnspec.bind import names
from attnspec.bind.binding import Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label
from attnspec.loader import syntax
from attnspec.loader.sources import place
from attnspec.trace.lines import Lines

_ADVICE = {
    "mask": "Pass it in an adapter: see docs/adapters.md.",
    "cache": "Offer it in an adapter: see docs/training.md.",
}


def unexercised(definition: Definition, lines: Lines) -> Iterator[Unbound]:
    for function, tree in definition.trees_by_function.items():
        code = function.__code__
        if code not in lines.entered or function.__name__ == "__init__":
            continue
        for name in sorted(
            syntax.parameters(tree) & set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        ):
            waiting = [] if (code, name) in lines.given else list(_waiting_for(name, tree, code, lines))
            if waiting and (kind := _kind(name, waiting, is_flag=(code, name) in lines.off)):
                at = place(code.co_filename, waiting[0].lineno)
                reason = f"No call that was tried gave it the {kind} `{name}`, so {at} never ran. {_ADVICE[kind]}"
                yield Unbound(definition.name, reason)


def _waiting_for(name: str, tree: ast.FunctionDef, code: CodeType, lines: Lines) -> Iterator[ast.stmt]:
    """The statements that did not run, in branches that test this parameter. One that only refuses it is left out."""
    for branch in (node for node in ast.walk(tree) if isinstance(node, ast.If)):
        if name in syntax.reads(branch.test) and has_run(branch, code.co_filename, lines):
            for block in (branch.body, branch.orelse):
                if block and not has_run(block[0], code.co_filename, lines) and not isinstance(block[-1], ast.Raise):
                    yield from block


def _kind(name: str, waiting: list[ast.stmt], is_flag: bool) -> str | None:
    """Code that did not run can be told only by its look: by the parameter's name, or by what is done with it."""
    calls = [node for statement in waiting for node in ast.walk(statement) if isinstance(node, ast.Call)]
    done = {label(call.func).rstrip("_") for call in calls if name in syntax.reads(call)}
    if any(work_in(waiting)):
        return None  # it is for a loss
    if names.is_about_a_cache(name):
        return "cache"
    is_mask = "masked_fill" in done or ("mask" in name.lower() and names.is_a_mask(name))
    return "mask" if is_mask and not is_flag else None
