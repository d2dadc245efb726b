"""The command line. Each command is a module with `configure(parser)` and `run(arguments) -> exit status`."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from attnspec.cli.quotes import unquoted

COMMANDS = {
    "check": "say which rules an implementation breaks, and where",
    "compare": "say whether two implementations compute the same, and where they part",
    "run": "run a script for a few steps, and check its training and decoding",
    "bind": "print how a target is built and called, as an adapter file",
    "shapes": "print the shape table, observed from a forward pass",
    "explain": "show a clause or a cause, or list them all",
    "gateway": "try a base URL, key and model, and say which is wrong",
    "vectors": "export the spec as JSON, or verify another program's results",
}
INTERRUPTED = 128 + signal.SIGINT  # as shells report it


def main(argv: Sequence[str] | None = None) -> int:
    """Python exits with 1 on any exception. Here that status means a fault, so none may escape."""
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)  # only where the process is ours, and not a caller's
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        return _run(words if words[:1] == ["run"] else unquoted(words))  # a script gets its arguments as they are
    except KeyboardInterrupt:
        if argv is None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return _give_up("attnspec: interrupted", INTERRUPTED)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _give_up(f"attnspec: error: {where}{error.strerror or error}", 2)
    except Exception:
        return _give_up(f"attnspec: internal error. Please report it.\n{traceback.format_exc().rstrip()}", 2)


def _interrupt(number: int, frame: object) -> None:
    """A second Ctrl-C must not break off the clearing up after the first."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error is None:
        raise KeyboardInterrupt


def _give_up(message: str, status: int) -> int:
    from attnspec.report.terminal import last_words

    last_words(message)
    return status


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: Any = None) -> None:
        """argparse itself says nothing when the write fails."""
        from attnspec.report.terminal import show

        show(self.format_help())


def _run(argv: Sequence[str]) -> int:
    parser = _Parser(
        prog="attnspec", description="An executable specification of the Transformer of Attention Is All You Need."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # the others stay unimported
            import_module(f"attnspec.cli.{name}").configure(command)
    arguments = parser.parse_args(argv)
    from attnspec.report.words import printable_lines
    from attnspec.settings import UsageError

    try:
        status: int = import_module(f"attnspec.cli.{arguments.command}").run(arguments)
    except UsageError as error:
        return _give_up(printable_lines(f"attnspec {arguments.command}: error: {error}"), 2)
    return status
