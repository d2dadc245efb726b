"""Bind a function or a module that turns queries and keys by position, when no model that was checked calls it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from attnspec.account import candidates
from attnspec.account.arguments import argument_lists
from attnspec.account.ledger import Ledger
from attnspec.bind import names
from attnspec.bind.binding import Binding
from attnspec.bind.catalogue import Definition
from attnspec.bind.global_values import global_values
from attnspec.bind.slots import REQUIRED, is_named, parameters
from attnspec.bind.trials import Bench, Guess, OutOfBudget
from attnspec.observe.observation import ComponentError
from attnspec.observe.rotations import attention_around, rotation_recipe
from attnspec.paper.cases import Sizes
from attnspec.parts.attention import Attention
from attnspec.trace.errors import Unreadable

_SIZES = Sizes(S=Sizes.L)
_MOST_GUESSES = 400
_ROTATION = r"rotary|rotat|(?<![a-z])(ro_?pe|rot)(?![a-z])"  # a definition's name
_TABLE = r"cos|sin(?!gle)|freq|cis|angle|phase|rope|rot|cache|table|emb"  # a parameter's name
# From (B, h, L, d_k) to the layout that the code takes, and back.
_LAYOUTS = (
    ("{}", "{}"),
    ("{}.transpose(1, 2)", "{}.transpose(1, 2)"),
    ("{}.flatten(0, 1)", "{}.reshape(q.shape)"),
    ("{}.permute(2, 0, 1, 3)", "{}.permute(1, 2, 0, 3)"),
)
_POSITIONS = ["torch.arange(q.size(2))[None]", "torch.arange(q.size(2))"]
# For a file that makes no table: the paper's angles in each layout, and what a function may take of them.
_ANGLES = "torch.outer(torch.arange(q.size(2)), 10000 ** -(torch.arange(0, q.size(3), 2) / q.size(3)))"
_DOUBLINGS = ("", ".repeat(1, 2)", ".repeat_interleave(2, -1)")
_AXES = ("", "[None]", "[:, None]")


@dataclass
class _Tables:
    """Lines that compute a rotation's tables, and an expression for each argument that takes one."""

    lines: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()


def bind_rotations(asked: list[Definition], ledger: Ledger, scope: dict[str, Any]) -> None:
    for definition in sorted(asked, key=lambda d: -len(d.reach)):
        if definition in ledger.covered or not _is_named(definition, _ROTATION):
            continue
        others = (other for other in ledger.catalogue.definitions.values() if other is not definition)
        makers = [other for other in others if _is_named(other, f"{_ROTATION}|freq")]
        if guess := _best_guess(definition, makers, scope):
            lines = Bench(scope).coverage_of(guess).lines
            ledger.reported.append(Binding(guess, "rotation"))
            ledger.add_checked_lines(lines)
            ledger.cover([definition])


def _is_named(definition: Definition, pattern: str) -> bool:
    return bool(re.search(pattern, names.words(definition.name))) and candidates.is_a_plain_helper(definition)


def _best_guess(rotation: Definition, makers: list[Definition], scope: dict[str, Any]) -> Guess | None:
    """A right one if there is any. It is accused only with its own file's table, or of a lost sign."""
    wanted = [name for name in _needed(rotation) if re.search(_TABLE, name)]
    theirs = chain.from_iterable(_made_by(maker, wanted) for maker in makers) if wanted else [_Tables()]
    for tables, is_ours in ((theirs, False), (_of_the_paper(wanted), True)):
        wrong = None
        for guess, attention in _turning(rotation, tables, scope):
            if attention.scores_depend_on_distance:
                return guess
            if not is_ours or (attention.rotary and attention.rotary.has_lost_a_sign):
                wrong = wrong or guess
        if wrong:
            return wrong
    return None


def _turning(
    rotation: Definition, tables: Iterable[_Tables], scope: dict[str, Any]
) -> Iterator[tuple[Guess, Attention]]:
    """The calls that turn the queries by their positions."""
    bench, overrides = Bench(scope), tuple(global_values(rotation).needed)
    bench.budget = _MOST_GUESSES
    with suppress(OutOfBudget):
        for build, table, layout in product(_builds(rotation, "s.d_k", "s.d_model", "s.h"), tables, _LAYOUTS):
            for body in _bodies(rotation, table, *layout):
                guess = Guess(rotation.name, build, body, _SIZES, overrides)
                run = bench.attempt(guess).run
                if not run or run.error or [node.shape for node in run.results] != [run.inputs["q"].shape] * 2:
                    continue
                recipe = bench.specimen(guess).recipe
                with suppress(ComponentError, Unreadable):
                    attention = attention_around(rotation_recipe(recipe, bench.call(guess)))
                    if attention.rotary and attention.rotary.along == "positions" and attention.projections[0].is_split:
                        yield guess, attention


def _entry(definition: Definition) -> object:
    return definition.value.forward if definition.is_module else definition.value


def _needed(definition: Definition) -> list[str]:
    named = (p for p in parameters(_entry(definition)) if is_named(p) and p.name != "self")
    return [parameter.name for parameter in named if parameter.default is REQUIRED]


def _sizes(d_k: str, d_model: str, h: str, length: str) -> dict[str, list[str]]:
    widths = {meaning: [d_k, d_model] for meaning in ("d_k", "d_model", "hidden")}
    lengths = {meaning: [length] for meaning in ("max_len", "N")}
    return widths | lengths | {"h": [h], "base": ["10000"], "device": ['"cpu"'], "dtype": ["torch.float32"]}


def _builds(definition: Definition, d_k: str, d_model: str, h: str) -> list[str]:
    if not definition.is_class:
        return [definition.text]
    lists = argument_lists(definition.value.__init__, _sizes(d_k, d_model, h, "64"), [d_k, "64"], with_widths=True)
    return [f"{definition.text}({arguments})" for arguments in lists]


def _bodies(rotation: Definition, tables: _Tables, there: str, back: str) -> Iterator[tuple[str, ...]]:
    """It takes Q and K together, or one at a time."""
    options, vectors, given = [], ["{0}", "{1}"], iter(tables.arguments)
    for name in _needed(rotation):
        if re.search(_TABLE, name):
            values = [next(given)]
        elif re.search("start|offset", name):
            values = ["0"]
        elif "pos" in name:
            values = [*_POSITIONS, "0"]
        else:
            sizes = _sizes("q.size(3)", "q.size(3)", "q.size(1)", "q.size(2)").get(names.meaning(name) or "")
            is_a_size = sizes and name not in ("x", "t") and not name.endswith("states")
            values = sizes[:1] if sizes and is_a_size else [vectors.pop(0) if vectors else "None"]
        options.append([f"{name}={value}" for value in values])
    q, k = there.format("q"), there.format("k")
    for arguments in product(*options) if len(vectors) < 2 else ():
        call = f"module({', '.join(arguments)})"
        turned = f"{call.format(q)}, {call.format(k)}" if vectors else call.format(q, k)
        yield (*tables.lines, f"first, second = {turned}", f"return {back.format('first')}, {back.format('second')}")


def _made_by(maker: Definition, wanted: list[str]) -> Iterator[_Tables]:
    """It returns the one table that is wanted, or each of several."""
    sizes = _sizes("q.size(3)", "q.size(1) * q.size(3)", "q.size(1)", "q.size(2)")
    otherwise = ["q.size(2)", "q.size(3)", "q", *_POSITIONS]
    sizes["max_len"] += _POSITIONS
    calls = argument_lists(_entry(maker), sizes, otherwise, with_widths=True)
    for build, arguments in product(_builds(maker, "q.size(3)", "q.size(1) * q.size(3)", "q.size(1)"), list(calls)):
        items = tuple(f"table[{number}]" for number in range(len(wanted))) if len(wanted) > 1 else ("table",)
        yield _Tables((f"table = {build}({arguments})",), items)


def _of_the_paper(wanted: list[str]) -> Iterator[_Tables]:
    if len(wanted) == 1:
        forms: list[tuple[str, ...]] = [("angles",), ("torch.polar(torch.ones_like(angles), angles)",)]
    elif len(wanted) == 2:
        forms = [tuple("angles.sin()" if "sin" in name.replace("cosin", "") else "angles.cos()" for name in wanted)]
    else:
        return
    for doubling, axis, arguments in product(_DOUBLINGS, _AXES, forms):
        yield _Tables((f"angles = {_ANGLES}{doubling}{axis}",), arguments)
