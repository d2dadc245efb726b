"""The outer loop of a search: try constructors, each chosen by how the best trial so far went."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, combinations, islice, permutations
from types import SimpleNamespace

from torch import nn
from torch.nn.parameter import is_lazy

from attnspec.bind.call_search import search_quickly, search_thoroughly
from attnspec.bind.lengths import at_full_length
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signals import search_signals, suggests_signals
from attnspec.bind.signatures import entry_points
from attnspec.bind.slot_options import (
    IMAGE_SIZES,
    SIZES,
    WIDTHS,
    Known,
    reconciled,
    slot_for,
    spare_sizes,
    unknown_sizes,
)
from attnspec.bind.slots import Picks, Template, combined_picks
from attnspec.bind.trials import GOOD, Guess, OutOfBudget, Trial
from attnspec.loader import as_absent_error
from attnspec.observe.specimen import TooLarge
from attnspec.paper.cases import Sizes

_COMMON_WIDTHS = ((96, 4), (128, 4), (512, 8), (768, 12))  # each with its number of heads
_MOST_CONSTRUCTORS = 120  # for each way of varying them


def run_search(search: Search, thorough: bool, is_a_crash: Callable[[Trial], object] | None = None) -> TriedCall | None:
    """The first guess that is good, or else the best. A search that is not thorough tries one constructor.

    `is_a_crash` tells an error that is the code's own. No other sizes are tried after one.
    """
    seen: set[Guess] = set()
    too_large: list[Picks] = []  # these picks made too large a model, which is slow to find out, so they are skipped
    asked: TriedCall | None = None  # the last of which `is_a_crash` was asked
    with suppress(OutOfBudget):
        for picks, guess in islice(_constructors(search), None if thorough else 1):
            if is_a_crash and search.best and search.best is not asked:
                asked = search.best
                if _can_only_change_sizes(search) and is_a_crash(asked.trial):
                    break
            if guess in seen or any(large.items() <= picks.items() for large in too_large):
                continue
            seen.add(guess)
            if isinstance(specimen := search.bench.build(guess), Exception):
                if picks and isinstance(specimen, TooLarge):
                    too_large.append(picks)
                search.note(TriedCall(None, Trial(guess, specimen), picks))
                continue
            if not entry_points(specimen.module, guess.sizes):
                return None
            _try_calls(search, picks, _at_built_width(guess, specimen.module), specimen.module, thorough)
            if _is_done(search):
                break
    return search.outcome


def _can_only_change_sizes(search: Search) -> bool:
    """Whether no other constructor would take another path through the code, as one with a part turned off may."""
    changeable = (slot for slot in search.slots if len(slot.options) > 1)
    return all(slot.meaning in SIZES and slot.meaning != "kv_heads" for slot in changeable)


def _try_calls(search: Search, picks: Picks, guess: Guess, built: object, thorough: bool) -> None:
    """Try the calls on one built instance.

    Images and frames come first if something suggests them. Otherwise they are tried last, and only with the first
    constructor that runs.
    """
    is_first, is_suggested = not (search.best and search.best.plan), thorough and suggests_signals(search, guess, built)
    tried = search_signals(search, picks, guess, built) if is_suggested else None
    if not tried or not tried.trial.rank.complete:
        _try_sequences(search, picks, guess, built, thorough)
    if thorough and is_first and not is_suggested and not (search.best and search.best.trial.rank.ran):
        tried = search_signals(search, picks, guess, built)
        tried = tried if tried and tried.trial.rank.ran else None
    if tried:
        search.note(tried)
        if tried.trial.rank.ran and search.best is tried and not search.has_meaning("unknown"):
            raise OutOfBudget  # it ran, and other sizes would not make it any easier to read


def _try_sequences(search: Search, picks: Picks, guess: Guess, built: object, thorough: bool) -> None:
    before = search.best
    for promising in _sizes_worth_trying(search, guess):
        if search.best is before:
            search_quickly(search, picks, promising, built)
    trial = search.best and search.best.trial
    # A run may show what its name and its source do not: that it attends, or that it adds positions on another axis.
    proved_to_be_a_part = trial and trial.sites is not None and (trial.sites or not trial.rank.along_time)
    if (thorough or proved_to_be_a_part) and search.best is not before and not search.width_in_error():
        with search.bench.holding_back():  # the constructor may be what is wrong
            search_thoroughly(search, picks, guess, built)


def _sizes_worth_trying(search: Search, guess: Guess) -> list[Guess]:
    """The guess at each set of sizes at which calls are to be tried: the usual ones, and those of the best call.

    The list is empty unless this constructor does better than the others with the best call so far.
    """
    best = search.best
    if not best or not best.plan or best.trial.progress <= 0:
        return [guess]
    known = best.trial.guess.sizes
    alike = guess.resized(B=known.B, L=known.L, S=known.S, max_len=known.max_len)
    if search.is_improved_by(search.attempt(alike, best.plan)):
        return list(dict.fromkeys([guess, alike]))
    # The input may have to be exactly max_len long. Try that if this constructor has a new width or a new max_len.
    wider = guess.sizes.d_model != known.d_model and "s.max_len" in guess.build
    is_told_length = guess.build.count("s.max_len") > best.trial.guess.build.count("s.max_len")
    full = at_full_length(guess)
    return [full] if (wider or is_told_length) and search.attempt(full, best.plan).sites else []


def _is_done(search: Search) -> bool:
    """Whether to stop.

    If a parameter's meaning is unknown, a call that runs is not enough: a single head, or heads of width 1, may mean
    that it was given the wrong size.
    """
    if not search.best or (trial := search.best.trial).sites is None:
        return bool(search.best and search.best.trial.is_final)
    return not search.has_meaning("unknown") or (trial.rank == GOOD and trial.has_several_heads)


def _at_built_width(guess: Guess, built: object) -> Guess:
    """The guess at the width that the weights have, if the constructor was not told d_model."""
    if "s.d_model" in guess.build or not isinstance(built, nn.Module):
        return guess
    tensors = (t for t in (*built.parameters(), *built.buffers()) if not is_lazy(t) and t.dim())
    widths = [module.in_features for module in built.modules() if isinstance(module, nn.Linear)]
    widths += [tensor.shape[-1] for tensor in tensors if tensor.is_floating_point()]
    widths = [width for width in widths if width > 1]  # a gain may be one number
    was_told_a_width = guess.sizes.d_model != Sizes.d_model or re.search(r"\bs\.d_", guess.build)
    if not widths or guess.sizes.d_model in (widths if was_told_a_width else widths[:1]):
        return guess
    return guess.resized(d_model=widths[0])


def _constructors(search: Search) -> Iterator[tuple[Picks, Guess]]:
    """The constructors to try: the likeliest, then with other globals, arguments and widths, then all the rest."""
    yield {}, search.guess({})
    yield from (({}, guess) for guess in _with_other_globals(search))
    if isinstance(search.template, str):
        return
    if width := search.width_in_error():
        before = search.best
        yield {}, search.guess({}, sizes := _sizes(width, 8))
        if search.best is not before:
            search.sizes = sizes
    if words := search.vocabulary_in_error():
        yield {}, search.guess({}, replace(search.sizes, vocab=words))
    yield from ((picks, search.guess(picks)) for picks in _other_arguments(search) if picks)
    if not search.fixed_sizes and search.has_meaning("d_model", "hidden"):
        yield from (({}, search.guess({}, _sizes(*common))) for common in _COMMON_WIDTHS)
    took_input = search.best and search.best.trial.progress > 0
    if not (took_input and all(slot.sure for slot in search.slots)):
        for picks in islice(combined_picks(search.slots, 3), _MOST_CONSTRUCTORS):
            yield picks, search.guess(picks)


def _sizes(d_model: int, h: int) -> Sizes:
    return Sizes(d_model=d_model, h=h, d_k=d_model // h, d_v=d_model // h)


def _with_other_globals(search: Search) -> Iterator[Guess]:
    """The first guess with stand-ins for helpers that could not read their data, and with the code's own numbers."""
    error = search.best and search.best.trial.error
    if error and (isinstance(error, OSError) or as_absent_error(error)) and search.globals.data_stand_ins:
        search.globals.needed += search.globals.data_stand_ins
        yield search.guess({})
    if search.globals.helpful:
        yield search.guess({}, overrides=tuple(search.globals.needed))


def _other_arguments(search: Search) -> Iterator[Picks]:
    """Other values for the arguments. Some can only change together, so those groups come first."""
    slots = search.slots
    for_all_heads = {slot: "s.d_model" for slot in slots if slot.meaning in ("d_k", "d_v")}
    vocabularies = {slot: slot.options[1] for slot in slots if slot.options[0] == "s.vocab" and slot.options[1]}
    optionals = {slot: slot.options[1] for slot in slots if slot.meaning == "optional"}
    own_widths = {s: s.options[1] for s in slots if s.shrunk and s.meaning in (*WIDTHS, "hidden", "kv_heads")}
    own_images = {slot: slot.options[1] for slot in slots if slot.shrunk and slot.meaning in IMAGE_SIZES}
    for_unknown_names = list(islice(_sizes_for_unknown_names(search), _MOST_CONSTRUCTORS // 2))
    groups: list[Picks] = [*for_unknown_names, for_all_heads, vocabularies, optionals]
    return chain(groups, _single_changes(search), [own_widths, own_images])


def _sizes_for_unknown_names(search: Search) -> Iterator[Picks]:
    """Each way to give the unused sizes to the parameters of unknown meaning. d_model and h are never left over."""
    slots, spare = unknown_sizes(search.slots), spare_sizes(search.slots)
    needed = [size for size in spare if size in ("s.d_model", "s.h")]
    rest = sorted((size for size in spare if size not in needed), key=lambda size: size != "s.dropout")
    for more in combinations(rest, max(len(slots) - len(needed), 0)):
        yield from (dict(zip(slots, order, strict=True)) for order in permutations([*needed, *more], len(slots)))


def _single_changes(search: Search) -> Iterator[Picks]:
    """The best picks so far with one argument changed, again and again until no change helps.

    The arguments that are named on the lines of the error are changed first.
    """
    for _ in range(_MOST_CONSTRUCTORS):
        best = search.best
        picks = best.picks if best else {}
        if best and _add_missing_field(search, best.trial.error):
            search.best = None
            # `_constructors` skips empty picks, so pick the option that the first slot has anyway.
            yield picks or {search.slots[0]: search.slots[0].options[0]}
            continue
        names_near_error = best.trial.names_near_error if best else set()
        slots = sorted(search.slots, key=lambda slot: (slot.name not in names_near_error, slot.sure))
        changes = ({**picks, slot: option} for slot in slots for option in slot.others(picks))
        for changed in islice(changes, _MOST_CONSTRUCTORS):
            yield changed
            if search.best is not best:
                break
        else:
            return


def _add_missing_field(search: Search, error: BaseException | None) -> bool:
    """If the error is about a field that our made-up configs lack, add it to them. Returns whether it was added."""
    match error:
        case AttributeError(obj=SimpleNamespace(), name=str(field)):
            callee = "SimpleNamespace"
        case KeyError(args=[str(field)]) if field.isidentifier():
            callee = "dict"
        case _:
            return False
    calls = [option for slot in search.slots if isinstance(option := slot.options[0], Template)]
    lacking = [call for call in calls if call.callee == callee and all(slot.name != field for slot in call.slots)]
    for config in lacking:
        config.slots = reconciled([*config.slots, slot := slot_for(field, Known())])
        search.slots.append(slot)
    return bool(lacking)
