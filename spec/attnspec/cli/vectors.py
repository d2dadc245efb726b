"""`attnspec vectors`: export the spec as JSON, or verify another program's results."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from attnspec.cli.common import print_report
from attnspec.porting.vectors import VectorError
from attnspec.report import FORMATS, Run
from attnspec.report.terminal import show
from attnspec.result import Options, Result, exit_status
from attnspec.settings import UsageError


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    export = actions.add_parser("export", help="write the vectors, their schemas and the gateway's table")
    export.add_argument("folder", type=Path, metavar="DIR", help="made if need be; other files there are left alone")
    verify = actions.add_parser(
        "verify",
        help="judge another program's outputs on the vectors",
        epilog="Exit status: 0 pass, 1 fail, 2 incomplete or a usage error.",
    )
    verify.add_argument("folder", type=Path, metavar="DIR", help="the folder that export wrote")
    verify.add_argument("results", metavar="RESULTS", help="a JSON file, as DIR/results.schema.json describes")
    verify.add_argument(
        "--only",
        type=_functions,
        action="extend",
        default=[],
        metavar="FUNCTIONS",
        help="the functions that the program has, with commas between (default: all must have results)",
    )
    verify.add_argument("--format", choices=FORMATS, default="text", help="of the report (default: text)")
    verify.add_argument("--strict", action="store_true", help="fail on variants and hazards too")


def _functions(text: str) -> list[str]:
    from attnspec.porting.cases import FORMULAS

    names = [name.strip() for name in text.split(",")]
    if not set(names) <= FORMULAS.keys():
        raise ArgumentTypeError(f"{text!r} should list some of {', '.join(FORMULAS)}")
    return names


def run(arguments: Namespace) -> int:
    from attnspec.porting.vectors.export import export

    if arguments.action == "export":
        try:
            show("".join(f"{path}\n" for path in export(arguments.folder)))
        except VectorError as error:
            raise UsageError(error) from error
        return 0
    result = _verify(arguments)
    print_report(Run([result]), arguments.format)
    return exit_status([result])


def _verify(arguments: Namespace) -> Result:
    from attnspec.checker import check_subject
    from attnspec.porting.vectors.results import read_results

    try:
        results = read_results(arguments.folder, Path(arguments.results), arguments.only)
    except VectorError as error:
        return Result(arguments.results, arguments.strict, reason=str(error))
    result = check_subject(arguments.results, results.subject, Options(arguments.strict))
    if results.not_finite and result.verdict == "pass":  # a hazard explains it, and would not fail the run
        result.reason = f"the result for {', '.join(results.not_finite)} is not finite, so it cannot be judged"
    return result
