"""Try one guess at an adapter, and say how well it went."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attnspec.cases import INPUTS, Scenario, Sizes
from attnspec.observe.frames import GENERATED
from attnspec.observe.graph import Unreadable, on_source_side
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass, Recipe, Specimen

BUDGET = 900  # guesses for one class; a call that fails costs about a millisecond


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


@dataclass
class Trial:
    guess: Guess
    error: BaseException | None = None
    run: Pass | None = None

    @cached_property
    def sites(self) -> list[Site] | None:
        """None if it raised or cannot be read; `error` then says why."""
        try:
            return self.run.sites if self.run and not self.error and self.run.output else None
        except Unreadable as error:
            self.error = error
            return None

    @property
    def progress(self) -> int:
        """How far the input got; −1 if nothing was built."""
        return sum(bool(node.roots and node.place.file) for node in self.run.tape.nodes) if self.run else -1

    @cached_property
    def rank(self) -> tuple[int, ...]:
        """Higher is better, and GOOD needs no further search."""
        if self.sites is None or self.run is None:
            return (isinstance(self.error, Unreadable), 0, 0, 0, self.progress)
        sites, inputs = self.sites, set(self.guess.inputs)
        roots = [[feed.source.roots for feed in site.feeds] for site in sites]
        two = bool(inputs & {"memory", "source", "k"})
        sides = {on_source_side(feed.source) for site in sites for feed in site.feeds}
        reads_both = not two or len(sides) == 2
        if "values" in inputs or "v" in inputs:
            reads_both = len(sites) == 1
            directed = roots == [[{"x"}, {"memory"}, {"values"}]] or roots == [[{"q"}, {"k"}, {"v"}]]
        else:
            last = self.run.graph.last_sequence(self.run.output)
            directed = not two or (
                not on_source_side(self.run.output)
                and not any(on_source_side(s.feeds[0].source) and not on_source_side(s.feeds[1].source) for s in sites)
            )
            directed &= not two or last is None or self.run.graph.sequence(last).shape[1] <= self.guess.sizes.L
        along_time = all((site.labels[1][0, 0, 0, :, 0] == 0).all() for site in sites)
        whole = all(site.labels[1].shape[3] == site.S and site.rows[0].index.shape[-1] > 1 for site in sites)
        return (2, reads_both, along_time + whole, directed, 0)


GOOD = (2, 1, 2, 1, 0)


class Bench:
    """Evaluates guesses in an adapter's namespace. An instance is built once for all the calls tried on it."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope, self.left = scope, BUDGET
        self._built: tuple[object, Specimen | Exception] | None = None

    def evaluate(self, text: str) -> Any:
        return eval(compile(text, GENERATED, "eval"), self.scope)

    def call(self, guess: Guess) -> Callable[..., Any]:
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(guess.function("call"), GENERATED, "exec"), self.scope, defined)
        return defined["call"]

    def specimen(self, guess: Guess) -> Specimen:
        key = (guess.build, guess.settings, replace(guess.sizes, B=0, L=0, S=0))
        if not self._built or self._built[0] != key:
            self.left -= 4
            settings = self.evaluate(f"lambda s: [{', '.join(guess.settings)}]")
            recipe = Recipe(guess.name, self.evaluate(f"lambda s: {guess.build}"), print, guess.sizes, settings)
            try:
                self._built = key, Specimen(recipe, guess.sizes)
            except Exception as error:
                self._built = key, error
        if isinstance(self._built[1], Exception):
            raise self._built[1]
        return self._built[1].resized(guess.sizes)

    def attempt(self, guess: Guess, scenario: Scenario = "open", padding: dict[str, int] | None = None) -> Trial:
        self.left -= 1
        if self.left < 0:
            raise Exhausted
        try:
            specimen = self.specimen(guess)
        except Exception as error:
            return Trial(guess, error)
        run = specimen.record(self.call(guess), scenario, padding or {})
        return Trial(guess, run.error, run)
