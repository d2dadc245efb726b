"""`attnspec compare`: whether two implementations compute the same function, and where they part."""

from argparse import ArgumentParser, Namespace
from functools import partial

from attnspec.cli.common import add_format, add_limits, deliver, limits
from attnspec.cli.output import require_replaceable
from attnspec.loader import LoadError, find
from attnspec.report import Run
from attnspec.result import Result, exit_status
from attnspec.workers import Stopped, isolated


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 the same, 1 different, 2 if something could not be compared."
    parser.add_argument("a", metavar="A", help="the original: any target of `attnspec check`, or attnref")
    parser.add_argument("b", metavar="B", help="the port, whose lines the report gives first")
    add_format(parser)
    add_limits(parser)


def run(arguments: Namespace) -> int:
    if arguments.output:
        require_replaceable(arguments.output)
    result = _outcome(arguments)
    if isinstance(result, Stopped):
        result = Result(arguments.b, reason=result.reason, against=arguments.a)
    deliver(Run([result]), arguments)
    return exit_status([result])


def _outcome(arguments: Namespace) -> Result | Stopped:
    try:
        find(arguments.a)
        find(arguments.b)
    except LoadError as error:
        return Stopped(str(error))
    [(_, outcome)] = isolated(partial(_compare, arguments.a), [arguments.b], limits(arguments))
    return outcome


def _compare(a: str, b: str) -> Result:
    from attnspec.comparison.targets import compare_targets

    return compare_targets(a, b)
