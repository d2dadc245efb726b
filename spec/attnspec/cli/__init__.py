"""The command line. Each command is a module with `configure(parser)` and `run(arguments) -> exit status`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "check": "say which rules an implementation breaks, and where",
    "bind": "print how a target is built and called, as an adapter file",
    "shapes": "print the shape table, observed from a forward pass",
    "explain": "show a clause or a cause, or list them all",
    "gateway": "try a base URL, key and model, and say which is wrong",
    "vectors": "export the spec as JSON, or verify another program's results",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="attnspec", description="An executable specification of the Transformer of Attention Is All You Need."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # the others stay unimported
            import_module(f"attnspec.cli.{name}").configure(command)
    arguments = parser.parse_args(argv)
    status: int = import_module(f"attnspec.cli.{arguments.command}").run(arguments)
    return status
