"""Runs the clauses under pytest, one test per clause. There is no entry point: opt in with `-p attnspec.plugin`."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import pytest
import torch
from hypothesis import HealthCheck, Phase, configuration, settings
from syrupy.assertion import SnapshotAssertion
from syrupy.extensions.amber import AmberSnapshotExtension
from syrupy.location import PyTestLocation

import attnspec_fixtures
from attnspec.checker import ADAPTERS, subject_of
from attnspec.confinement import ConfinedThread
from attnspec.loader import LoadError, find
from attnspec.parts.required import REQUIRABLE
from attnspec.result import Options, Result
from attnspec.rules import Clause, catalogue
from attnspec.subject import Subject
from attnspec.verify.findings import findings
from attnspec.verify.judge import Judgement, judge_subject

REFERENCE = "attnref"
LATER_REFERENCE = str(ADAPTERS / "reference_modern.py")  # it is judged beside that one, and its variants are meant
SUBJECTS = pytest.StashKey[dict[str, Subject]]()  # by target
THREAD = pytest.StashKey[ConfinedThread]()
GAPS = pytest.StashKey[list[str]]()  # what of the subject the run leaves unchecked

T = TypeVar("T")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--subject", default=REFERENCE, help="what the clauses judge: any target of `attnspec check`")
    parser.addoption("--strict-paper", action="store_true", help="fail on variants and hazards too")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("update_snapshots") and config.getoption("subject") != REFERENCE:
        raise pytest.UsageError("only the reference may update the snapshots")
    # A subject has no use for the snapshots of parts that it lacks.
    config.option.warn_unused_snapshots |= config.getoption("subject") != REFERENCE
    torch.set_num_threads(1)
    storage = TemporaryDirectory()
    config.add_cleanup(storage.cleanup)
    configuration.set_hypothesis_home_dir(storage.name)
    settings.register_profile(
        "attnspec",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=20,
        phases=set(Phase) - {Phase.explain},  # it reruns a failure hundreds of times
        report_multiple_bugs=False,  # or a failure is a group of exceptions, and no AssertionError
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("attnspec")


class FixtureSnapshots(AmberSnapshotExtension):
    @classmethod
    def dirname(cls, *, test_location: PyTestLocation) -> str:
        return str(Path(attnspec_fixtures.__file__).parent / "snapshots")


@pytest.fixture
def snapshot(snapshot: SnapshotAssertion) -> SnapshotAssertion:
    return snapshot.use_extension(FixtureSnapshots)


@pytest.fixture(scope="session", autouse=True)
def subject(pytestconfig: pytest.Config) -> Iterator[Subject]:
    """The subject's code runs on a confined thread. pytest stays on its own, and so can write its reports."""
    target = pytestconfig.getoption("subject")
    try:
        with ConfinedThread(Path.cwd(), Path(find(target)[0])) as thread, pytest.MonkeyPatch.context() as patch:
            for name, value in thread.environment.items():
                patch.setenv(name, value)
            pytestconfig.stash[THREAD] = thread
            loading = ExitStack()
            try:
                yield _confined(pytestconfig, partial(_load, pytestconfig, target, loading))
            finally:
                _confined(pytestconfig, loading.close)
    except LoadError as error:
        pytest.exit(f"{target}: {error}", returncode=2)
    finally:
        gc.enable()


def _confined(config: pytest.Config, work: Callable[[], T]) -> T:
    """Garbage is collected only meanwhile, so that pytest's thread finalises none of the subject's objects."""
    gc.enable()
    try:
        return config.stash[THREAD].run(work)
    except (LoadError, AssertionError):
        raise
    except Exception as error:  # the checker reports the errors of the user's code, and raises none of them
        error.add_note("This is an internal error in attnspec. Please report it.")
        raise
    finally:
        gc.disable()


def _load(config: pytest.Config, target: str, loading: ExitStack) -> Subject:
    torch.set_num_threads(1)
    targets = {target: Options()}
    if target == REFERENCE:
        targets = {REFERENCE: Options(require=tuple(REQUIRABLE)), LATER_REFERENCE: Options()}
    subjects = {name: loading.enter_context(subject_of(name, options)) for name, options in targets.items()}
    for loaded in subjects.values():
        loading.callback(loaded.parts.clear)  # pytest keeps the fixture's value for longer
    gaps = [f"{c.name}: {c.reason}" for loaded in subjects.values() for c in loaded.components if not c.checked]
    config.stash[SUBJECTS] = subjects
    config.stash[GAPS] = gaps if gaps or subjects[target].parts else ["nothing to check"]
    return subjects[target]


def _clause(test: object) -> Clause:
    return catalogue()[test.__dict__["clause_id"]]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    clause = _clause(metafunc.function)
    if clause.kind:  # a placeholder: the call below puts each part in its place
        metafunc.parametrize(clause.kind, [None], ids=[clause.id])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    """Facts about torch or the paper say nothing of a user's subject, and must not pass on its behalf."""
    if config.getoption("subject") != REFERENCE:
        items[:] = [item for item in items if _clause(item.function).kind]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not _clause(pyfuncitem.function).kind:
        return None
    _confined(pyfuncitem.config, partial(_apply, pyfuncitem))
    return True


def _apply(pyfuncitem: pytest.Function) -> None:
    """Judge each of the subject's parts by one clause."""
    clause, config = _clause(pyfuncitem.function), pyfuncitem.config
    fixtures = {name: value for name, value in pyfuncitem.funcargs.items() if name in clause.parameters}
    examples: list[str] = []

    @wraps(pyfuncitem.function)
    def test(**arguments: object) -> None:
        try:
            pyfuncitem.function(**arguments)
        except AssertionError as error:
            examples.extend(getattr(error, "__notes__", ()))  # the sizes at which Hypothesis saw it fail
            raise

    judgements = {name: judge_subject(clause, test, each, **fixtures) for name, each in config.stash[SUBJECTS].items()}
    if lines := [line for target, judgement in judgements.items() for line in _failures(config, target, judgement)]:
        pytest.fail("\n".join(lines + examples), pytrace=False)
    if not any(judgement.applied for judgement in judgements.values()):
        pytest.skip("the subject has no such part")


def _failures(config: pytest.Config, target: str, judgement: Judgement) -> list[str]:
    strict = config.getoption("strict_paper") or config.getoption("subject") == REFERENCE
    result = Result("", strict, findings=findings([judgement]))
    failing = list(filter(result.fails, result.findings))
    if target == LATER_REFERENCE:
        failing = [finding for finding in failing if finding.level != "variant"]
    lines = [f"{f.file}:{f.line} {f.cause}: {f.message}\nhelp: {f.help}" for f in failing]
    return lines + [f"not checked: {part.place.component}: {reason}" for part, reason in judgement.unchecked]


def pytest_sessionfinish(session: pytest.Session) -> None:
    """A run that checked nothing, or left a component out, is incomplete."""
    if session.config.getoption("subject") != REFERENCE:  # its summary would advise a user to update our snapshots
        session.config.pluginmanager.unregister(name="syrupy")
    gaps = session.config.stash.get(GAPS, [])
    if gaps and session.exitstatus == pytest.ExitCode.OK:
        session.config.get_terminal_writer().line("\n\nincomplete: " + "\n".join(gaps))
        session.exitstatus = pytest.ExitCode.INTERRUPTED
