"""Find the first attention that computes something else in a cached call than in the whole pass, and say how.

Rows are told apart by their numbers: a slot of the cache holds position j if its value equals the whole pass's j-th.
So no layout, and no form of cache, needs a case of its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnspec.observe import cache_stores as stores
from attnspec.observe import departure_places as places
from attnspec.observe.looks import NO_MATCH, Look, are_among, looks_on, matches
from attnspec.paper.oracle import Array
from attnspec.parts.steppings import SAME, Departure, Symptom
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.lines import Lines
from attnspec.trace.tape import Node, Tape


@dataclass
class Turn:
    """One call of the model, after which it has been given the positions before `end`."""

    start: int  # the first position that no earlier call was given
    end: int
    count: int  # how many tokens it is given, with any padding
    line: Place | None = None  # where the code's own loop makes it


@dataclass
class Recording:
    tape: Tape
    lines: Lines
    turns: list[Turn]
    wholes: list[Tape]  # the whole pass for each turn. Record them first, since each one resets the module
    is_padded: bool = False
    blames_loop: bool = False  # the model's cache has been seen to be right when it is called in another way


def first_departure(run: Recording) -> Departure | None:
    """How the first attention that differs from the whole pass does so.

    None if none differs, if it shows no known symptom, or if the attentions cannot be read.
    """
    try:
        looks = looks_on(run.tape)
        wholes = [looks_on(whole) for whole in run.wholes]
    except Unreadable:
        return None
    count = len(wholes[0])
    if not count or len(looks) % count or any(len(whole) != count for whole in wholes):
        return None
    for number, look in enumerate(looks[: count * len(run.turns)]):
        call, layer = divmod(number, count)
        whole = wholes[call][layer]
        rows = slice(-1, None) if run.is_padded else slice(None)  # the results at padding do not matter
        is_newest_right = are_among(look.results[-1:], whole.results[-1:], SAME)
        if is_newest_right and are_among(look.results[rows], whole.results, SAME):
            continue
        if call and not _can_be_cached(wholes[call - 1][layer], whole):
            return None
        others = [other for at, other in enumerate(looks[:number]) if at % count != layer]
        before = looks[number - count] if call else None
        return _Comparison(run, run.turns[call], look, whole, rows, others, before, layer).departure()
    return None


def _can_be_cached(shorter: Look, longer: Look) -> bool:
    """Whether the whole pass leaves the keys and values of a prefix as they were, when tokens are added to it."""
    filled = shorter.is_filled
    return are_among(shorter.values[filled], longer.values, SAME) and are_among(shorter.keys[filled], longer.keys, SAME)


@dataclass
class _Comparison:
    run: Recording
    turn: Turn
    look: Look
    whole: Look  # the same attention in the whole pass
    rows: slice  # the queries to compare
    others: list[Look]  # all that other attentions have computed so far
    before: Look | None  # the same attention in the call before
    layer: int

    def departure(self) -> Departure | None:
        if np.isnan(self.look.results).any():
            return self._found("nan", self.look.mix.node.place)
        return self._in_the_slots() or self._in_the_new_tokens() or self._in_the_old_keys() or self._in_the_weights()

    @cached_property
    def held(self) -> Array:
        """The position that each slot holds, or NONE."""
        return matches(self.look.values, self.whole.values)

    @cached_property
    def is_unknown(self) -> Array:
        """Which slots are seen by a query, and hold no value of the whole pass."""
        unknown: Array = (self.held == NO_MATCH) & self.look.is_filled & self.look.sees[self.rows].any(axis=0)
        return unknown

    @cached_property
    def rows_in_whole(self) -> Array:
        """For each query, its row in the whole pass."""
        return matches(self.look.queries[self.rows], self.whole.queries)

    @property
    def missing(self) -> list[int]:
        """The positions that the newest token should see, and that no slot holds."""
        return [int(position) for position in np.flatnonzero(self.whole.sees[-1]) if position not in self.held]

    def _found(self, symptom: Symptom, place: Place | None, row: int = -1) -> Departure | None:
        should_see = np.flatnonzero(self.whole.sees[self.rows_in_whole[row]]).tolist()
        sees = [int(position) for position in self.held[self.look.sees[self.rows][row]] if position != NO_MATCH]
        position = self.turn.end - 1 if row == -1 else max(should_see)
        return Departure(symptom, place, position, sees, should_see) if place and place.file else None

    def _in_the_slots(self) -> Departure | None:
        """The departure, unless the cache holds each earlier token once and nothing else."""
        look, turn, unknown = self.look, self.turn, self.look.values[self.is_unknown]
        for other in reversed(self.others) if len(unknown) else ():
            if (matches(unknown, other.values) != NO_MATCH).any():
                return self._found("shared", stores.shared_at(look, other, self.run.lines))
        filled = int(look.is_filled.sum())
        if not self.before:
            is_stale = len(unknown) > 0 and filled > max(turn.count, len(self.whole.values))
            return self._found("stale", turn.line or stores.stored_at(look, self.run.lines)) if is_stale else None
        if turn.count > turn.end - turn.start and filled > turn.end and not self.run.is_padded:
            return self._found("fed twice", turn.line and places.tokens_chosen_at(turn.line))
        known = self.held[self.held != NO_MATCH]
        if (len(unknown) > turn.count and not self.run.is_padded) or len(set(known)) < len(known):
            return self._found("changed", stores.changed_at(look, look.value_node, self.run.lines))
        if old := [position for position in self.missing if position < turn.start]:
            return self._lost(old[0])
        return None

    def _lost(self, position: int) -> Departure | None:
        line = self.turn.line
        if cut := stores.cut_at(self.look.value_node, self.whole.values[position]):
            is_misplaced = NO_MATCH in self.rows_in_whole or self.run.blames_loop  # a wrong offset also cuts rows
            return self._found("position" if is_misplaced else "cut", self._blamed(places.offset_at(cut)))
        assert self.before
        stored = None if self.run.blames_loop else stores.stored_at(self.before, self.run.lines)
        return self._found("dropped", stored) if stored else self._found("not kept", line)

    def _in_the_new_tokens(self) -> Departure | None:
        look, is_new = self.look, self.held >= self.turn.start
        if NO_MATCH in self.rows_in_whole:
            has_right_input = self.layer == 0 or bool(is_new.any())
            return self._misplaced(look.query_node) if has_right_input else None
        if self.before and self._has_mismatched_slot():
            moved = look.key_node if (np.diff(self.held[self.held != NO_MATCH]) > 0).all() else look.value_node
            return self._found("changed", stores.changed_at(look, moved, self.run.lines))
        if self._has_wrong_key(is_new):
            return self._misplaced(look.key_node) or self._changed_keys()
        return self._lost(self.missing[0]) if self.missing and self.before else None

    def _has_mismatched_slot(self) -> bool:
        """Whether a slot has the key of one position and the value of another."""
        keys = matches(self.look.keys, self.whole.keys)
        return bool(((keys != self.held) & (keys != NO_MATCH) & (self.held != NO_MATCH)).any())

    def _blamed(self, place: Place) -> Place:
        """This place, or the loop's line if the model is right when it is called in another way."""
        line = self.turn.line
        return line if line and self.run.blames_loop and not places.are_in_one_function(place, line) else place

    def _misplaced(self, node: Node) -> Departure | None:
        if self.turn.count > self.turn.end and not self.run.is_padded:
            return None  # the loop pads the sequence to a fixed length, and the whole pass has no rows for that
        if not (chooser := places.position_step(self.look, node, self.turn.count, self.turn.end)):
            return None
        return self._found("position", chooser.place if self.run.is_padded else self._blamed(places.offset_at(chooser)))

    def _has_wrong_key(self, slots: Array) -> bool:
        """Whether the key in one of these slots is not that of the position whose value it holds."""
        return bool((matches(self.look.keys[slots], self.whole.keys) != self.held[slots]).any())

    def _in_the_old_keys(self) -> Departure | None:
        is_old = (self.held != NO_MATCH) & (self.held < self.turn.start)
        return self._changed_keys() if NO_MATCH not in self.rows_in_whole and self._has_wrong_key(is_old) else None

    def _changed_keys(self) -> Departure | None:
        if not self.before:
            return None
        return self._found("changed", stores.changed_at(self.look, self.look.key_node, self.run.lines))

    def _in_the_weights(self) -> Departure | None:
        """The departure in the mask or in a bias, where each query and key is right."""
        if NO_MATCH in self.rows_in_whole or self.missing:
            return None
        sees = self.look.sees[self.rows]
        should_see = self.whole.sees[self.rows_in_whole][:, self.held] & (self.held != NO_MATCH)
        if np.array_equal(sees, should_see):
            bias = places.bias_position_step(self.look, self.turn.count, self.turn.end)
            return self._found("position", places.offset_at(bias)) if bias else None
        row = int(np.flatnonzero((sees != should_see).any(axis=1))[0])
        symptom = self._mask_symptom(sees[row], should_see[row])
        if symptom == "padding":
            return self._found(symptom, self.turn.line, row)
        if symptom == "future" and not places.mask_step(self.whole):
            found = self._found(symptom, self.turn.line, row)
            return found and replace(found, symptom="unmasked")
        return self._found(symptom, places.mask_at(self.look, self.whole, self.run.lines), row)

    def _mask_symptom(self, sees: Array, should_see: Array) -> Symptom:
        extra, position = sees & ~should_see, self.held[should_see].max(initial=0)
        if (extra & ~self.look.is_filled).any():
            return "empty"
        if (self.held[extra] > position).any():
            return "future"
        if (extra & self.is_unknown).any() and self.run.is_padded:
            return "padding"
        first_slots = np.arange(len(sees)) <= position - self.turn.start
        return "top-left" if np.array_equal(sees, first_slots) else "mask"
