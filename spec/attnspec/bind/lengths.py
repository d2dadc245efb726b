"""The lengths and batch sizes at which a search calls a component, whose code may have fixed them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.slots import Choice
from attnspec.bind.trials import Guess, numbers_in
from attnspec.observe.members import members
from attnspec.paper.cases import Sizes
from attnspec.trace.errors import is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.source import text_at

if TYPE_CHECKING:
    from attnspec.bind.search import Search

_TIED_LENGTH = 9
_LONGEST = 256
_LONGEST_TRIED = 512


def lengths(search: "Search", guess: Guess, built: object) -> Iterator[Guess]:
    """The usual lengths and batch size; then those that the code may have fixed."""
    sizes, modules = guess.sizes, list(built.modules()) if isinstance(built, nn.Module) else []
    yield guess
    settings = tuple(dict.fromkeys([*guess.settings, *search.globals.lengths]))
    if "s.max_len" in f"{guess.build}{settings}":
        tied = tied_lengths(sizes)
        yield replace(guess, sizes=tied, settings=settings)
        if search.best and {"source", "memory"} & set(search.best.trial.guess.inputs):  # the target is shifted
            yield replace(guess, sizes=replace(tied, L=_TIED_LENGTH - 1), settings=settings)
    held = search.globals.values | {name: value for module in modules for name, value in vars(module).items()}
    known_lengths = [value for name, value in held.items() if names.setting(name) == "max_len" and type(value) is int]
    known_lengths += [
        side for *_, t in members(built) if isinstance(t, Tensor) and not t.requires_grad for side in t.shape
    ]
    for length in [
        n for n in dict.fromkeys(known_lengths) if 1 < n <= _LONGEST // 2 and n not in (sizes.d_model, sizes.B)
    ][:2]:
        yield replace(guess, sizes=replace(sizes, L=length, S=length))
    for _ in range(2):  # a length that is typed in shows in the error; the other sequence's, in the next one
        best = search.best and search.best.trial
        known = replace(sizes, L=best.guess.sizes.L, S=best.guess.sizes.S) if best else sizes
        shown = numbers_in(best.error if best else None)
        for length in [n for n in shown if n in search.globals.typed and 7 < n <= _LONGEST][:2]:
            for axes in ("LS", "L", "S"):
                longer = dict.fromkeys(axes, length) | {"max_len": max(length, sizes.max_len)}
                yield replace(guess, sizes=replace(known, **longer))
    error = search.best and search.best.trial.error
    if error and (is_refusal(error) or "cache" in text_at(raised_at(error, ""))):
        yield replace(guess, sizes=replace(sizes, B=1))  # any other failure on a batch is not to be hidden


def tied_lengths(sizes: Sizes) -> Sizes:
    return replace(sizes, L=_TIED_LENGTH, S=_TIED_LENGTH, max_len=_TIED_LENGTH)


def longest(search: "Search", choice: Choice) -> int | None:
    """The longest sequence that the code says that it takes. Of several limits, the lowest; a long one is shortened."""
    stated = {
        slot.name: min(slot.usual or Sizes.max_len, Sizes.max_len)
        for slot in search.slots
        if slot.text(choice) == "s.max_len"
    }
    for name, value in search.globals.values.items():
        is_shortened = any(f"{name!r}, s.max_len" in setting for setting in search.globals.settings)
        if type(value) is int:
            stated[name] = Sizes.max_len if is_shortened else value
    limit = min((length for name, length in stated.items() if names.is_a_limit_on_length(name)), default=0)
    return limit if Sizes.S < limit <= _LONGEST_TRIED else None
