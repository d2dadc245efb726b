"""The lengths and batch sizes at which a search calls a component, whose code may have fixed them."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.failed_steps import numbers_in
from attnspec.bind.search import Search
from attnspec.bind.slots import Picks
from attnspec.bind.trials import Guess, Trial
from attnspec.observe.members import members
from attnspec.paper.cases import Sizes
from attnspec.trace.errors import is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.source import text_at

_FULL_LENGTH = 9  # the length and the max_len, for code that needs them to be equal
_LONGEST_HELD = 128  # for a length that is found in a global, an attribute or a table
_LONGEST_LITERAL = 256  # for one that is found in an error
_LONGEST_LIMIT = 512  # for one that the code states as its limit


def lengths(search: Search, guess: Guess, built: object) -> Iterator[Guess]:
    """The guess at the usual lengths and batch size, and then at those that the code may have fixed."""
    yield guess
    if search.best and search.best.trial.rank.ran and has_ambiguous_axes(search.best.trial):
        yield lengthened(guess)
    overrides = tuple(dict.fromkeys([*guess.overrides, *search.globals.lengths]))
    if "s.max_len" in f"{guess.build}{overrides}":
        yield (full := at_full_length(replace(guess, overrides=overrides)))
        if search.best and {"source", "memory"} & set(search.best.trial.guess.inputs):
            yield full.resized(L=_FULL_LENGTH - 1)  # teacher forcing drops one token of the target
    yield from (guess.resized(L=length, S=length) for length in _held_lengths(search, guess.sizes, built)[:2])
    for _ in range(2):  # the first error shows one sequence's length, and the next the other's
        yield from _at_lengths_in_error(search, guess)
    error = search.best and search.best.trial.error
    if error and (is_refusal(error) or names.says_cache(text_at(raised_at(error, "")))):
        yield guess.resized(B=1)  # after any other error, a batch of one would hide a fault


def has_ambiguous_axes(trial: Trial) -> bool:
    """Whether the code has shortened a sequence to the batch size, so that the two axes cannot be told apart."""
    sizes = trial.guess.sizes
    shapes = (node.shape for node in trial.run.graph.live) if trial.run and sizes.B > 1 else ()
    return (sizes.B, sizes.B, sizes.d_model) in shapes


def lengthened(guess: Guess) -> Guess:
    """The guess at lengths that, even if halved or quartered, are not the batch size."""
    return guess.resized(L=17, S=17 if guess.sizes.L == guess.sizes.S else 19)


def at_full_length(guess: Guess) -> Guess:
    return guess.resized(L=_FULL_LENGTH, S=_FULL_LENGTH, max_len=_FULL_LENGTH)


def stated_lengths(values: dict[str, object]) -> list[int]:
    """The whole numbers among these values whose names say that they are lengths."""
    return [value for name, value in values.items() if names.meaning(name) == "max_len" and type(value) is int]


def _held_lengths(search: Search, sizes: Sizes, built: object) -> list[int]:
    """The globals and attributes that are named as lengths, and the sides of the constant tensors."""
    modules = built.modules() if isinstance(built, nn.Module) else ()
    held = search.globals.values | {name: value for module in modules for name, value in vars(module).items()}
    named = stated_lengths(held)
    sides = [side for *_, t in members(built) if isinstance(t, Tensor) and not t.requires_grad for side in t.shape]
    return [n for n in dict.fromkeys(named + sides) if 1 < n <= _LONGEST_HELD and n not in (sizes.d_model, sizes.B)]


def _at_lengths_in_error(search: Search, guess: Guess) -> Iterator[Guess]:
    """The guess at each length that is both a number in the code and one in the best trial's error.

    Each is tried for both sequences, and then for one at a time.
    """
    if not search.best:
        return
    best = search.best.trial
    known = guess.resized(L=best.guess.sizes.L, S=best.guess.sizes.S)
    shown = [n for n in numbers_in(best.error) if n in search.globals.literals and Sizes.S < n <= _LONGEST_LITERAL]
    for length in shown[:2]:
        roomy = known.resized(max_len=max(length, guess.sizes.max_len))
        if length == roomy.sizes.d_model and "s.d_model" in guess.build:  # or the two axes could not be told apart
            d_k = roomy.sizes.d_k + 4
            roomy = roomy.resized(d_model=roomy.sizes.h * d_k, d_k=d_k, d_v=d_k)
        yield from (roomy.resized(L=length, S=length), roomy.resized(L=length), roomy.resized(S=length))


def longest(search: Search, picks: Picks) -> int | None:
    """The longest sequence that the code says that it takes: the lowest of its limits, after we have shrunk them."""
    shortened = (slot for slot in search.slots if slot.text(picks) == "s.max_len")
    limits = {slot.name: min(slot.usual or Sizes.max_len, Sizes.max_len) for slot in shortened}
    for name, value in search.globals.values.items():
        is_shortened = any(f"{name!r}, s.max_len" in override for override in search.globals.overrides)
        if type(value) is int:
            limits[name] = Sizes.max_len if is_shortened else value
    limit = min((length for name, length in limits.items() if names.is_a_limit_on_length(name)), default=0)
    return limit if Sizes.S < limit <= _LONGEST_LIMIT else None
