"""Try one guess at an adapter, and say how well it went."""

import gc
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from attnspec.observe.members import members
from attnspec.observe.sites import Site
from attnspec.observe.specimen import MOST_PARAMETERS, Pass, Recipe, Specimen, Tour
from attnspec.observe.wiring import Wiring
from attnspec.paper.cases import INPUTS, Scenario, Sizes
from attnspec.trace.errors import Mismatch, Opaque, Unreadable
from attnspec.trace.frames import GENERATED, users_frames
from attnspec.trace.graph import on_source_side

BUDGET = 1200  # guesses for one class; a call that fails costs about a millisecond


def numbers_in(error: BaseException | None) -> list[int]:
    """The whole numbers that its message shows, each once, in order."""
    return list(dict.fromkeys(map(int, re.findall(r"\d+", str(error)))))


class Exhausted(Exception):
    pass


@dataclass(frozen=True)
class Guess:
    """An adapter, as the Python text of its pieces."""

    name: str
    build: str
    body: tuple[str, ...] = ()
    sizes: Sizes = Sizes()  # noqa: RUF009 (it is frozen)
    settings: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[str]:
        return [name for name in INPUTS if re.search(rf"(?<![\w.]){name}\b(?!=)", " ".join(self.body))]

    def function(self, name: str) -> str:
        return "\n    ".join([f"def {name}({', '.join(['module', *self.inputs])}):", *self.body])


class Rank(NamedTuple):
    """How well a guess went. Higher is better."""

    ran: bool
    readable: bool = False
    complete: bool = False  # it has the attention that its source promises, and that reads all of its inputs
    whole: bool = False  # every query meets all the keys, in heads wider than 1
    along_time: bool = False  # and not along the batch
    directed: bool = False  # the queries and the output belong to the main sequence
    progress: int = 0


GOOD = Rank(True, True, True, True, True, True)


@dataclass
class Trial:
    guess: Guess
    error: BaseException | None = None
    run: Pass | None = None
    needs_attention: bool = False
    needs_memory: bool = False  # the call requires a second sequence, so leaving it unused is the code's doing

    @cached_property
    def sites(self) -> list[Site] | None:
        """None if it raised or cannot be read; `error` then says why."""
        try:
            return self.run.sites if self.run and not self.error and self.run.output else None
        except Unreadable as error:
            self.error = error
            return None

    @cached_property
    def wiring(self) -> Wiring:
        assert self.run
        return Wiring(self.run, None)

    @cached_property
    def progress(self) -> int:
        """How far the input got; −1 if nothing was built."""
        return sum(bool(node.roots and node.call.caller) for node in self.run.tape.nodes) if self.run else -1

    @cached_property
    def _frames(self) -> list[tuple[str, int]]:
        return [(frame.f_code.co_filename, line) for frame, line in users_frames(self.error)] if self.error else []

    @property
    def is_final(self) -> bool:
        """Whether no other guess could do better."""
        returns_nothing = isinstance(self.error, Mismatch) and self.error.cause == "return-missing"
        return returns_nothing or isinstance(self.error, Opaque)

    @property
    def obstacle(self) -> object:
        return self.error and (str(self.error), *self._frames[-1:])

    @property
    def built_up_to(self) -> list[int]:
        """How far a constructor that raised got: its line, then that of the one that it called, and so on."""
        return [] if self.run else [line for _, line in self._frames]

    @property
    def blamed(self) -> set[str]:
        """The names on the lines that led to the error."""
        return {word for frame in self._frames for word in re.findall(r"\w+", linecache.getline(*frame))}

    @property
    def folds_batch(self) -> bool:
        """Whether the samples come out as one long sequence, as they do from code for one sample."""
        sizes = self.guess.sizes
        return bool(self.run and self.sites and self.run.output.shape[:-1] == (sizes.B * sizes.L,))

    @cached_property
    def rank(self) -> Rank:
        if self.sites is None or self.run is None:
            return Rank(isinstance(self.error, Unreadable), progress=self.progress)
        sites, inputs, run = self.sites, set(self.guess.inputs), self.run
        sides = [[on_source_side(feed.source) for feed in site.feeds] for site in sites]
        complete, directed = bool(sites) or not self.needs_attention, True
        if inputs & {"values", "v"}:
            roots = [[min(feed.source.roots) for feed in site.feeds] for site in sites]
            complete = len(sites) == 1 and self.wiring.alone and (any(sides[0]) or self.needs_memory)
            directed = roots in ([["x", "memory", "values"]], [["q", "k", "v"]])
        elif inputs & {"memory", "source"}:
            reads = {side for feeds in sides for side in feeds}
            complete = len(reads) == 2 or (reads == {False} and len(sites) > 1 and self.needs_memory)
            last = run.graph.last_sequence(run.output)
            short = last is None or run.graph.sequence(last).shape[1] <= self.guess.sizes.L
            directed = short and not on_source_side(run.output) and not any(q and not k for q, k, _ in sides)
        whole = all(site.labels[1].shape[3] == site.S and site.rows[0].index.shape[-1] > 1 for site in sites)
        along_time = all((site.labels[1][0, 0, 0, :, 0] == 0).all() for site in sites)
        return Rank(True, True, complete, whole, along_time if sites else not _marks_samples(run), directed)


def _marks_samples(run: Pass) -> bool:
    """Whether what it adds to its input differs from sample to sample, and not from position to position."""
    starts = [node for node in run.graph.live if not node.live_parents]
    if not run.graph.axes(run.output):
        return False
    (table,) = run.graph.replay({node: 0 * node.value for node in starts}, [run.output])
    added = run.graph.sequence(run.output, table)
    return bool((added == added[:, :1]).all() and (added != added[:1]).any())


class Bench:
    """Evaluates guesses in an adapter's namespace. An instance is built once for all the calls tried on it."""

    def __init__(self, scope: dict[str, Any], needs_attention: bool = False) -> None:
        self.scope, self.needs_attention, self.left = scope, needs_attention, BUDGET
        self._weight = 0
        self._built: tuple[object, Specimen | Exception] | None = None

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Keeps half of the guesses that are left for after the block."""
        kept = self.left // 2
        self.left -= kept
        with suppress(Exhausted):
            yield
        self.left = max(self.left, 0) + kept

    def evaluate(self, text: str) -> Any:
        return eval(compile(text, GENERATED, "eval"), self.scope)

    def call(self, guess: Guess) -> Callable[..., Any]:
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(guess.function("call"), GENERATED, "exec"), self.scope, defined)
        return defined["call"]

    def specimen(self, guess: Guess) -> Specimen:
        key = (guess.build, guess.settings, replace(guess.sizes, L=0, S=0, **{} if "s.B" in guess.build else {"B": 0}))
        if not self._built or self._built[0] != key:
            most = MOST_PARAMETERS // (2 if self._built else 1)  # only the first guess is worth a long wait
            if self._built and self._weight > 5_000_000:
                self._built = None
                gc.collect()  # its tapes hold it in cycles
            self.left -= 4
            settings = self.evaluate(f"lambda s: [{', '.join(guess.settings)}]")
            recipe = Recipe(guess.name, self.evaluate(f"lambda s: {guess.build}"), print, guess.sizes, settings)
            try:
                self._built = key, (specimen := Specimen(recipe, guess.sizes, most))
                self._weight = sum(
                    t.numel() for *_, t in members(specimen.module) if isinstance(t, Tensor) and not is_lazy(t)
                )
                self.left -= self._weight // 200_000
            except Exception as error:
                self._built = key, error
        if isinstance(self._built[1], Exception):
            raise self._built[1]
        return self._built[1].resized(guess.sizes)

    def tour(self, guess: Guess) -> Tour:
        """Raises what the constructor raises."""
        return Tour(self.specimen(guess), self.call(guess))

    def attempt(self, guess: Guess, scenario: Scenario = "open", padding: dict[str, int] | None = None) -> Trial:
        self.left -= 1 + self._weight // 10_000_000
        if self.left < 0:
            raise Exhausted
        try:
            specimen = self.specimen(guess)
        except Exception as error:
            return Trial(guess, error)
        run = specimen.record(self.call(guess), scenario, padding or {})
        return Trial(guess, run.error, run, self.needs_attention)
