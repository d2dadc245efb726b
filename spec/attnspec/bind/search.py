"""The state of a search for one definition's adapter: what can be varied, and the best trial so far."""

from copy import copy
from dataclasses import dataclass, replace

from attnspec.bind.calls import UNBATCHED, Plan
from attnspec.bind.failed_steps import numbers_in
from attnspec.bind.global_values import GlobalValues
from attnspec.bind.mask_forms import Attempt
from attnspec.bind.signatures import Argument
from attnspec.bind.slot_options import with_numbers
from attnspec.bind.slots import Picks, Slot, Template
from attnspec.bind.trials import Bench, Guess, OutOfBudget, Trial
from attnspec.paper.cases import Scenario, Sizes

_WIDEST = 1024
_LARGEST_VOCABULARY = 100_000


@dataclass
class TriedCall:
    """A way to build and call a component, and how that ran."""

    plan: Plan | None  # None if the constructor raised
    trial: Trial
    picks: Picks


class Search:
    def __init__(self, name: str, template: Template | str, global_values: GlobalValues, bench: Bench) -> None:
        self.name, self.template, self.globals, self.bench = name, template, global_values, bench
        self.slots: list[Slot] = template.all_slots() if isinstance(template, Template) else []
        self.fixed_sizes = global_values.fixed_sizes()
        self.sizes = self.fixed_sizes or Sizes()
        self.best: TriedCall | None = None
        self.first: TriedCall | None = None  # the best with the likeliest constructor
        self.unreadable_transposed: TriedCall | None = None  # the first transposed call that ran and could not be read
        self.pinned: dict[Argument, str] = {}  # what every call is to pass
        self.hopeless_obstacles: set[object] = set()  # the obstacles at which trying other masks is of no use

    def restarted(self) -> "Search":
        """The same search with a full budget. It holds no trial and no built module, so it is cheap to keep."""
        other = copy(self)
        other.bench = Bench(self.bench.scope, self.bench.needs_attention)
        other.best, other.first, other.unreadable_transposed, other.hopeless_obstacles = None, None, None, set()
        return other

    def has_meaning(self, *meanings: str) -> bool:
        return any(slot.meaning in meanings for slot in self.slots)

    def guess(self, picks: Picks, sizes: Sizes | None = None, overrides: tuple[str, ...] | None = None) -> Guess:
        sizes = sizes or self.sizes
        build = self.template if isinstance(self.template, str) else self.template.text(picks)
        if self.fixed_sizes:  # as numbers, so that no clause can change them
            build = with_numbers(build, sizes, r"d_\w+|h")
        return Guess(self.name, build, (), sizes, self.globals.overrides if overrides is None else overrides)

    def rebuilt(self, guess: Guess, picks: Picks) -> Guess:
        """This guess with other arguments to its constructor."""
        return replace(guess, build=self.guess(picks, guess.sizes).build)

    def attempt(
        self, guess: Guess, plan: Plan, scenario: Scenario = "open", padding: dict[str, int] | None = None
    ) -> Trial:
        guess = guess.resized(B=1) if plan.layout == UNBATCHED else guess
        trial = self.bench.attempt(replace(guess, body=plan.body()), scenario, padding)
        trial.needs_memory = plan.needs_memory
        ran_before = self.best and self.best.trial.sites
        if plan.is_transposed and not ran_before and trial.sites and not trial.rank.along_time:
            return Trial(trial.guess, ValueError("it ran by chance, since in this layout it attends across the batch"))
        if trial.wants_real_angles:
            return Trial(trial.guess, ValueError("it takes a table of angles, whose layout is not known"))
        if plan.is_transposed and trial.drops_batch:
            return Trial(trial.guess, ValueError("it ran by chance, since in this layout it pools the samples"))
        if plan.layout == UNBATCHED and trial.gains_an_axis:
            return Trial(trial.guess, ValueError("it ran by chance, since it spreads one sample over a table's rows"))
        return trial

    def attempts_of(self, guess: Guess, padding: dict[str, int] | None = None) -> Attempt:
        return lambda plan, scenario: self.attempt(guess, plan, scenario, padding)

    def note(self, tried: TriedCall) -> None:
        """Keep this call if it is the best so far, and end the search if no other could do better."""
        if tried.plan and tried.plan.is_transposed and tried.trial.sites is None and tried.trial.rank.ran:
            self.unreadable_transposed = self.unreadable_transposed or tried
        if self.is_improved_by(tried.trial):
            self.best = tried
            if not tried.picks:
                self.first = tried
            if tried.trial.is_final:
                raise OutOfBudget

    @property
    def outcome(self) -> TriedCall | None:
        """The best call. If that attends only across the batch, a call in another layout that ran is preferred."""
        if self.unreadable_transposed and self.best and self.best.trial.attends_only_across:
            return self.unreadable_transposed
        return self.best

    def is_improved_by(self, trial: Trial) -> bool:
        if not self.best:
            return True
        best = self.best.trial
        if _merit(trial) <= _merit(best):
            return False
        # A deeper model gets further before the same error, and is no better for that.
        rebuilt = trial.guess.build != best.guess.build and bool(trial.run and best.run)
        return not (rebuilt and trial.error and trial.obstacle == best.obstacle)

    def width_in_error(self) -> int | None:
        """A number that is written in the code, and is beside d_model in the error. It may be a hard-coded width."""
        shown = numbers_in(self.best.trial.error) if self.best and not self.fixed_sizes else []
        widths = (n for n in shown if n in self.globals.literals and n % 8 == 0 and Sizes.d_model < n <= _WIDEST)
        return next(widths, None) if Sizes.d_model in shown else None

    def vocabulary_in_error(self) -> int | None:
        """A number in the code that is too large to be a width, and at which a call of tokens stopped."""
        if not self.best or not self.best.trial.run or "s.vocab" not in self.best.trial.guess.build:
            return None
        shown = (n for n in numbers_in(self.best.trial.error) if n in self.globals.literals)
        return next((n for n in shown if _WIDEST < n <= _LARGEST_VOCABULARY), None)


def _merit(trial: Trial) -> tuple[object, ...]:
    return trial.rank, trial.has_several_heads, trial.constructor_lines
