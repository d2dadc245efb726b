"""`attnspec bind`: what was worked out about a target, as an adapter file."""

import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from attnspec.cli.common import add_limits, in_a_worker
from attnspec.loader import LoadError, find, opened
from attnspec.loader.frameworks import is_graph
from attnspec.report.terminal import emit
from attnspec.result import Options
from attnspec.subject import Offer


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Save the output in the folder where you ran this. Exit status: 0, or 2 if something is unbound."
    parser.add_argument("target", metavar="TARGET", help="as for `attnspec check`")
    add_limits(parser)


def run(arguments: Namespace) -> int:
    text, unbound = in_a_worker(_adapter, arguments.target, arguments)
    emit(text.encode())
    if unbound:
        print(f"attnspec bind: {unbound} could not be bound: replace each `attnspec.unchecked` line.", file=sys.stderr)
    return 2 if unbound else 0


def _adapter(target: str) -> tuple[str, int]:
    from attnspec.account.binder import Binder
    from attnspec.bind.binding import Unbound
    from attnspec.checker import SHIPPED, quietly
    from attnspec.verify.readings import best_readings

    if target in SHIPPED:
        first, *others = SHIPPED[target]
        if others:
            raise LoadError(f"{target} is checked through the adapter files in {first.parent}.")
        return first.read_text("utf-8"), 0
    if is_graph(path := find(target)[0]):
        return import_module("attnspec.exported.offers").adapter_text(Path(path)), 0
    with opened(target) as program, quietly():
        if any(isinstance(value, Offer) for entry in program.entries for value in vars(entry).values()):
            raise LoadError(f"{target} is already an adapter: run `attnspec check` on it.")
        binder = Binder(program)
        for _ in best_readings(binder.offers(before_each=lambda: None), Options()):
            pass  # a fault may show that another reading is the right one
        if not binder.bindings:
            raise LoadError(f"no part of a Transformer was found in {target}.")
        return binder.adapter(), sum(isinstance(binding, Unbound) for binding in binder.bindings)
