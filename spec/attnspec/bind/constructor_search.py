"""The order in which a search tries constructors. Each step goes by the best trial so far."""

from collections.abc import Iterator
from itertools import chain, combinations, islice, permutations
from types import SimpleNamespace
from typing import TYPE_CHECKING

from attnspec.bind.slot_options import WIDTHS, Known, nameless, reconciled, slot_for, spare_sizes
from attnspec.bind.slots import Choice, Template
from attnspec.bind.trials import Guess, numbers_in
from attnspec.loader import AbsentError
from attnspec.paper.cases import Sizes

if TYPE_CHECKING:
    from attnspec.bind.search import Found, Search

_WIDER = [{"d_model": d, "h": h, "d_k": d // h, "d_v": d // h} for d, h in ((96, 4), (128, 4), (512, 8), (768, 12))]
_WIDEST = 1024
_CONSTRUCTORS = 120


def builds(search: "Search") -> Iterator[tuple[Choice, Guess]]:
    yield {}, search.guess({})
    if search.best and isinstance(search.best.trial.error, OSError | AbsentError) and search.globals.readers:
        search.globals.needed += search.globals.readers
        yield {}, search.guess({})
    if search.globals.helpful:
        yield {}, search.guess({}, settings=tuple(search.globals.needed))
    if isinstance(search.template, str):
        return
    for sizes in widths_in_the_error(search):
        before = search.best
        yield {}, search.guess({}, sizes)
        search.sizes = search.sizes if search.best is before else sizes
    # A key's and a value's width may be meant for all the heads together.
    totals = {slot: "s.d_model" for slot in search.slots if slot.role in ("d_k", "d_v")}
    vocabularies = {
        slot: slot.options[1] for slot in search.slots if slot.options[:1] == ["s.vocab"] and slot.options[1]
    }
    widths = (*WIDTHS, "hidden", "kv_heads")
    own = {slot: slot.options[1] for slot in search.slots if slot.own and slot.role in widths}
    filled = {slot: slot.options[1] for slot in search.slots if slot.role == "optional"}
    first: list[Choice] = [*islice(_orders(search), _CONSTRUCTORS // 2), totals, vocabularies, filled]
    yield from ((choice, search.guess(choice)) for choice in chain(first, _steps(search), [own]) if choice)
    if not search.own_sizes and any(slot.role in ("d_model", "hidden") for slot in search.slots):
        yield from (({}, search.guess({}, Sizes(**wider))) for wider in _WIDER)
    if not (search.best and search.best.trial.progress > 0 and all(slot.sure for slot in search.slots)):
        yield from ((choice, search.guess(choice)) for choice in islice(search.template.choices(3), _CONSTRUCTORS))


def widths_in_the_error(search: "Search") -> list[Sizes]:
    """Where d_model meets a number that is typed in the code, some part keeps that width whatever it is told."""
    error = search.best.trial.error if search.best and not search.own_sizes else None
    shown = numbers_in(error)
    widths = [n for n in shown if n in search.globals.typed and n % 8 == 0 and Sizes.d_model < n <= _WIDEST]
    return [Sizes(d_model=n, h=8, d_k=n // 8, d_v=n // 8) for n in widths[:1] if Sizes.d_model in shown]


def _steps(search: "Search") -> Iterator[Choice]:
    """The best choice so far, with one argument changed: first those that are named where it raised."""
    for _ in range(_CONSTRUCTORS):
        best = search.best
        base = best.choice if best else {}
        if best and _takes_field(search, best.trial.error):
            search.best = None
            yield base or {search.slots[0]: search.slots[0].options[0]}
            continue
        blamed = best.trial.blamed if best else set()
        slots = sorted(search.slots, key=lambda slot: (slot.name not in blamed, slot.sure))
        changes = ((slot, o) for slot in slots for o in slot.options if o != base.get(slot, slot.options[0]))
        for slot, option in islice(changes, _CONSTRUCTORS):
            yield {**base, slot: option}
            if search.best is not best:
                break
        if search.best is best:
            return


def _takes_field(search: "Search", error: BaseException | None) -> bool:
    """Add to the configs a field that the code missed in one: it may read them under any name."""
    by_attribute = isinstance(error, AttributeError) and type(error.obj) is SimpleNamespace
    field = error.name if isinstance(error, AttributeError) else str(error).strip("'")
    if not (field and field.isidentifier() and (by_attribute or isinstance(error, KeyError))):
        return False
    inner = [option for slot in search.slots if isinstance(option := slot.options[0], Template)]
    lacking = [t for t in inner if t.callee == ("SimpleNamespace" if by_attribute else "dict")]
    lacking = [template for template in lacking if all(slot.name != field for slot in template.slots)]
    for template in lacking:
        template.slots = reconciled([*template.slots, slot := slot_for(field, Known())])
        search.slots.append(slot)
    return bool(lacking)


def _orders(search: "Search") -> Iterator[Choice]:
    """The spare sizes, dealt to the parameters whose names say nothing. The width and the heads always are."""
    slots, spare = nameless(search.slots), spare_sizes(search.slots)
    needed = [size for size in spare if size in ("s.d_model", "s.h")]
    rest = sorted((size for size in spare if size not in needed), key=lambda size: size != "s.dropout")
    for hand in combinations(rest, max(len(slots) - len(needed), 0)):
        yield from (dict(zip(slots, order, strict=True)) for order in permutations([*needed, *hand], len(slots)))


def run_search(search: "Search", thorough: bool) -> "Found | None":
    return search.run(thorough)
