"""`attnspec run`: the verdict on a script's own training and decoding."""

import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from attnspec.cli.common import add_limits, add_mend_flags, add_report_flags, deliver, limits
from attnspec.cli.output import require_replaceable
from attnspec.report import Run
from attnspec.result import Command, Options, Result, exit_status
from attnspec.settings import UsageError, find_settings, selection
from attnspec.workers import Script, run_script
from attnspec.workers.child import preload


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | NOTEBOOK | -m MODULE) [its arguments]"
    parser.epilog = "Exit status: 0 pass, 1 fail, 2 incomplete or a usage error."
    parser.add_argument("words", nargs=REMAINDER, metavar="SCRIPT", help="a .py file or a notebook, and its arguments")
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="a module to run, and its arguments")
    add_report_flags(parser)
    add_mend_flags(parser)
    parser.add_argument("--network", action="store_true", help="let the script use the network")
    parser.add_argument("--show-output", action="store_true", help="print the script's output on standard error")
    add_limits(parser)
    parser.set_defaults(timeout=300, memory_gb=16)


def run(arguments: Namespace) -> int:
    settings, select = find_settings(Path.cwd()), selection(arguments.select)
    if arguments.output:
        require_replaceable(arguments.output)
    if not (words := [*(arguments.module or ()), *arguments.words]):
        raise UsageError("give a SCRIPT, a notebook, or -m MODULE")
    command = Command(words[0], tuple(words[1:]), is_module=arguments.module is not None)
    options = Options(arguments.strict or settings.strict, select)
    if arguments.fix or arguments.diff:
        from attnspec.cli.mend import check_and_mend

        preload(on_one_thread=False)
        return check_and_mend(
            [command.target], options, settings, arguments, lambda _, asked: [_watch(command, asked, arguments)]
        )
    result = _watch(command, options, arguments)
    deliver(Run([settings.waive(result)], []), arguments)
    return exit_status([result])


def _watch(command: Command, options: Options, arguments: Namespace) -> Result:
    screen = _Screen(arguments.show_output)
    try:
        return run_script(command, options, limits(arguments), Script(arguments.network), screen.show)
    finally:
        screen.show("", b"")


class _Screen:
    """Standard error: the script's output if that is asked for, and otherwise on a terminal a line of progress."""

    def __init__(self, shows_output: bool) -> None:
        self._shows_output, self._line = shows_output, ""

    def show(self, status: str, printed: bytes) -> None:
        if sys.stderr is None:
            return
        if self._shows_output:
            print(printed.decode("utf-8", "replace"), end="", file=sys.stderr, flush=True)
        elif sys.stderr.isatty() and status != self._line:
            print(f"\r{status:<{len(self._line)}}\r", end="", file=sys.stderr, flush=True)
            self._line = status
