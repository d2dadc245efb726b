"""Try one guess at an adapter, and say how well it went."""

import gc
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from attnspec.observe.members import tensor_members
from attnspec.observe.miscalls import MissingReturn
from attnspec.observe.sites import Site
from attnspec.observe.specimen import MOST_PARAMETERS, CoverageRun, Pass, Recipe, Specimen
from attnspec.observe.wiring import Wiring
from attnspec.paper.cases import INPUTS, SOURCES, Scenario, Sizes
from attnspec.trace.errors import Opaque, OwnError, Unreadable
from attnspec.trace.frames import GENERATED, users_frames
from attnspec.trace.graph import on_source_side
from attnspec.trace.tape import Node

BUDGET = 1200  # guesses for one class; a call that fails costs about a millisecond
_HEAVY = 5_000_000  # with more parameters or recorded numbers than this, the garbage is collected at once


class OutOfBudget(Exception):
    """Ends a search: its budget is spent, or no other guess could do better."""


@dataclass(frozen=True)
class Guess:
    """An adapter, as the Python text of its pieces."""

    name: str
    build: str  # an expression that builds the module
    body: tuple[str, ...] = ()  # the lines that call it
    sizes: Sizes = Sizes()  # noqa: RUF009 (it is frozen)
    overrides: tuple[str, ...] = ()  # the globals to set while it runs

    @property
    def inputs(self) -> list[str]:
        variables = set(re.findall(r"(?<![\w.])\w+\b(?!=)", " ".join(self.body)))
        return [name for name in INPUTS if name in variables]

    @property
    def sizes_for_building(self) -> dict[str, object]:
        """The sizes that the constructor and the overrides read."""
        read = re.findall(r"(?<![\w.])s\.(\w+)", " ".join([self.build, *self.overrides]))
        return {name: getattr(self.sizes, name, None) for name in read if name not in ("L", "S")}

    def resized(self, **sizes: int) -> "Guess":
        return replace(self, sizes=replace(self.sizes, **sizes))

    def function(self, name: str) -> str:
        return "\n    ".join([f"def {name}({', '.join(['module', *self.inputs])}):", *self.body])


class Rank(NamedTuple):
    """How well a guess went. Higher is better."""

    ran: bool
    readable: bool = False
    complete: bool = False  # an attention ran if the source has one, and all the inputs were used
    whole: bool = False  # every query meets all the keys, in heads wider than 1
    along_time: bool = False  # it works along the sequence, and not across the batch
    directed: bool = False  # the queries and the output belong to the main sequence
    progress: int = 0  # for a call that failed, how far the input got


GOOD = Rank(True, True, True, True, True, True)


@dataclass
class Trial:
    """How one guess ran."""

    guess: Guess
    error: BaseException | None = None
    run: Pass | None = None
    needs_attention: bool = False
    needs_memory: bool = False  # the code requires a second sequence, so it is no wrong guess if that goes unused

    @cached_property
    def sites(self) -> list[Site] | None:
        """The attentions that ran. None if the call raised or cannot be read, and `error` then says why."""
        try:
            return self.run.sites if self.run and not self.error and self.run.output else None
        except Unreadable as error:
            self.error = error
            return None

    @property
    def guessed_rotary_tables(self) -> list[Node]:
        """The complex tables of rotary positions that the call made up."""
        nodes = self.run.tape.nodes if self.run and "1j" in "".join(self.guess.body) else []
        return [node for node in nodes if node.value.is_complex() and not node.call.caller]

    @property
    def wants_real_angles(self) -> bool:
        """Whether it took the cosine of our complex rotary table, and so expects a table of angles instead."""
        cosines = (node for node in self.run.tape.nodes if node.op == "cos") if self.run else ()
        return bool(turns := self.guessed_rotary_tables) and any(node.follows(turns[-1]) for node in cosines)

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
    def is_one_attention(self) -> bool:
        """Whether it is an attention with no layer around it."""
        return len(self.sites or ()) == 1 and self.wiring.alone

    @property
    def has_several_heads(self) -> bool:
        return all(site.h > 1 for site in self.sites or ())

    @property
    def attends_only_across(self) -> bool:
        """Whether every attention runs across the batch. If only some do, the code is wrong in any layout."""
        return bool(self.sites) and not any(map(_is_along_time, self.sites or ()))

    @property
    def is_final(self) -> bool:
        """Whether no other guess could do better."""
        return isinstance(self.error, MissingReturn | Opaque)

    @property
    def obstacle(self) -> object:
        """Equal for two trials that stopped at the same error on the same line."""
        return self.error and (str(self.error), *self._frames[-1:])

    @property
    def constructor_lines(self) -> list[int]:
        """How far a constructor that raised got: its line, then that of the one that it called, and so on."""
        return [] if self.run else [line for _, line in self._frames]

    @property
    def names_near_error(self) -> set[str]:
        """The names on the lines that led to the error."""
        return {word for frame in self._frames for word in re.findall(r"\w+", linecache.getline(*frame))}

    @property
    def folds_batch(self) -> bool:
        """Whether the samples come out as one long sequence, as they do from code for one sample."""
        sizes = self.guess.sizes
        return bool(self.run and self.sites and self.run.output.shape[:-1] == (sizes.B * sizes.L,))

    @property
    def drops_batch(self) -> bool:
        """Whether the output has a row for each position and none for each sample, so that samples were pooled."""
        sizes, shape = self.guess.sizes, self.run.output.shape if self.run and self.sites else ()
        return sizes.B > 1 and len(shape) <= 2 and shape[:1] == (sizes.L,) and sizes.B not in shape

    @property
    def gains_an_axis(self) -> bool:
        """Whether a sum with a table gives the input a further axis, as one that is made for a batch does."""
        sums = (node for node in self.run.graph.live if node.op == "add") if self.run and self.sites == [] else ()
        return any(node.constants and len(node.shape) > len(node.live_parents[0].shape) for node in sums)

    @cached_property
    def rank(self) -> Rank:
        if self.sites is None or self.run is None:
            return Rank(isinstance(self.error, Unreadable), progress=self.progress)
        sites, inputs = self.sites, set(self.guess.inputs)
        complete, directed = bool(sites) or not self.needs_attention, True
        if inputs & {"values", "v"}:
            complete, directed = self._use_of_three_sequences(sites)
        elif inputs & SOURCES:
            complete, directed = self._use_of_two_sequences(sites, self.run)
        whole = all(site.labels[1].shape[3] == site.S and site.rows[0].index.shape[-1] > 1 for site in sites)
        along_time = all(map(_is_along_time, sites)) if sites else not _adds_positions_across_batch(self.run)
        return Rank(True, True, complete, whole, along_time, directed)

    def _use_of_three_sequences(self, sites: list[Site]) -> tuple[bool, bool]:
        """`complete` and `directed`, for a call with queries, keys and values."""
        reads_memory = any(on_source_side(feed.source) for site in sites for feed in site.feeds)
        roots = [[min(feed.source.roots) for feed in site.feeds] for site in sites]
        complete = self.is_one_attention and (reads_memory or self.needs_memory)
        return complete, roots in ([["x", "memory", "values"]], [["q", "k", "v"]])

    def _use_of_two_sequences(self, sites: list[Site], run: Pass) -> tuple[bool, bool]:
        """`complete` and `directed`, for a call with a source and a target."""
        from_source = [[on_source_side(feed.source) for feed in site.feeds] for site in sites]
        sides = {side for feeds in from_source for side in feeds}
        complete = len(sides) == 2 or (sides == {False} and len(sites) > 1 and self.needs_memory)
        if len(sites) == 1 and len(sites[0].feeds[1].source.roots) > 1:
            complete = False  # its keys join both sequences, so the one that asks would pass for either
        last = run.graph.last_sequence(run.output)
        has_targets_length = last is None or run.graph.sequence(last).shape[1] <= self.guess.sizes.L
        source_asks_target = any(query and not key for query, key, _ in from_source)
        return complete, has_targets_length and not on_source_side(run.output) and not source_asks_target


def _is_along_time(site: Site) -> bool:
    """Whether all the keys of the first sample's first query are that sample's."""
    return bool((site.labels[1][0, 0, 0, :, 0] == 0).all())


def _adds_positions_across_batch(run: Pass) -> bool:
    """Whether what it adds to its input differs from sample to sample, and not from position to position."""
    starts = [node for node in run.graph.live if not node.live_parents]
    if not run.graph.axes(run.output):
        return False
    (table,) = run.graph.replay({node: 0 * node.value for node in starts}, [run.output])
    added = run.graph.sequence(run.output, table)
    return bool((added == added[:, :1]).all() and (added != added[:1]).any())


@lru_cache(maxsize=1024)
def _compiled(text: str, mode: str) -> CodeType:
    code: CodeType = compile(text, GENERATED, mode)
    return code


class Bench:
    """Evaluates guesses in an adapter's namespace. An instance is built once for all the calls tried on it."""

    def __init__(self, scope: dict[str, Any], needs_attention: bool = False) -> None:
        self.scope, self.needs_attention = scope, needs_attention
        self.budget = BUDGET  # how many guesses may still be tried
        self._parameter_count = 0  # of the instance that was last built
        self._recorded = 0  # how many numbers were recorded since the garbage was last collected
        self._key: object = None
        self._built: Specimen | Exception | None = None

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Keep half of the remaining guesses for after the block."""
        kept = self.budget // 2
        self.budget -= kept
        with suppress(OutOfBudget):
            yield
        self.budget = max(self.budget, 0) + kept

    def evaluate(self, text: str) -> Any:
        return eval(_compiled(text, "eval"), self.scope)

    def call(self, guess: Guess) -> Callable[..., Any]:
        defined: dict[str, Callable[..., Any]] = {}
        exec(_compiled(guess.function("call"), "exec"), self.scope, defined)
        return defined["call"]

    def build(self, guess: Guess) -> Specimen | Exception:
        """The instance, or what its constructor raised."""
        key = (guess.build, guess.overrides, guess.sizes_for_building)
        if self._built is None or key != self._key:
            most = MOST_PARAMETERS // (2 if self._key else 1)  # only the first guess is worth a long wait
            self._key, self._built = key, None
            if self._parameter_count > _HEAVY:
                gc.collect()  # the last instance is large, and reference cycles in its tapes keep it alive
            self._built = self._build(guess, most)
        return self._built if isinstance(self._built, Exception) else self._built.resized(guess.sizes)

    def _build(self, guess: Guess, most: int) -> Specimen | Exception:
        self.budget -= 4
        overrides = self.evaluate(f"lambda s: [{', '.join(guess.overrides)}]")
        build = self.evaluate(f"lambda s: {guess.build}")
        recipe = Recipe(guess.name, build, print, guess.sizes, overrides)  # `print` stands in for the unused call
        try:
            specimen = Specimen(recipe, guess.sizes, most)
        except OwnError:
            raise
        except Exception as error:  # a constructor that is given a wrong guess may raise anything
            return error
        self._parameter_count = sum(tensor.numel() for tensor in tensor_members(specimen.module) if not is_lazy(tensor))
        self.budget -= self._parameter_count // 200_000
        return specimen

    def specimen(self, guess: Guess) -> Specimen:
        """The instance. This raises whatever the constructor raises."""
        if isinstance(built := self.build(guess), Exception):
            raise built
        return built

    def coverage_of(self, guess: Guess) -> CoverageRun:
        """Run the guess in each mode, to see which lines run. This raises whatever the constructor raises."""
        return CoverageRun(self.specimen(guess), self.call(guess))

    def attempt(self, guess: Guess, scenario: Scenario = "open", padding: dict[str, int] | None = None) -> Trial:
        """Run one guess, and charge it to the budget. A large model uses that up sooner."""
        self.budget -= 1 + self._parameter_count // 10_000_000
        if self.budget < 0:
            raise OutOfBudget
        if isinstance(specimen := self.build(guess), Exception):
            return Trial(guess, specimen)
        if self._recorded > _HEAVY:
            self._recorded = 0
            gc.collect()  # tapes hold reference cycles, and a few large tensors do not trigger a collection
        run = specimen.record(self.call(guess), scenario, padding or {})
        self._recorded += run.tape.size
        self.budget -= run.tape.size // 500_000
        return Trial(guess, run.error, run, self.needs_attention)
