"""Read one batch of training: which token each row of logits is scored against, and which tokens it sees."""

from collections.abc import Iterator
from functools import partial
from math import isfinite

import numpy as np
from torch import Tensor

from attnspec.paper.oracle import Array
from attnspec.parts.watched import Batch, Labels, Padding
from attnspec.subject import Place, Subject
from attnspec.trace.errors import Unreadable
from attnspec.watch import tokens as ids
from attnspec.watch.losses import Scoring, heads_of, is_vocabulary
from attnspec.watch.masks import compared_id, find_mend, is_made_from, makings
from attnspec.watch.replay import Changes, Probe, grid_of, replay
from attnspec.watch.sight import Sequence, attentions_after, observe_sight
from attnspec.watch.values import Value, ancestors, is_attention, key_count, token_lookups


class Trained:
    """A forward pass that a loss was computed from. `read` fills in what it can establish."""

    def __init__(self, loss: Value, head: Value, number: float) -> None:
        self.loss, self.head, self.hidden = loss, head, head.live_parents[0]
        self.values = ancestors([head])
        self.lookups = token_lookups(self.values)
        self.attentions = list(filter(is_attention, self.values))
        self.call = self.lookups[-1].call
        self.batch = Batch(self.call.place if self.call else head.place, number)
        self.subject = Subject(parts=[("batch", self.batch)])
        self.target: Sequence | None = None
        self.source: Sequence | None = None
        self.rows = np.zeros((0, 0), int)  # for each of the target's tokens, its row of logits
        self.predicts_next = self.scores_every_token = False
        self.padding: dict[Value, Array] = {}  # by lookup, as (batch, time)

    def read(self) -> None:
        """Raises Unreadable, and keeps what it has by then."""
        if not isfinite(self.batch.loss):
            self._find_nan()
            return
        scoring = Scoring(self.loss, self.head)
        if labels := scoring.observe():
            self.subject.parts.append(("labels", labels))
        labels = labels or Labels(self.loss.place)
        probe = Probe(self.hidden, self.lookups)
        self._find_sequences(probe, scoring, labels)
        if labels.shift != 1 and len(heads_of(self.loss)) > 1:  # one of several may be meant to look further ahead
            labels.shift = None
        if labels.shift is None and not labels.mixes_rows_at:
            self._note_other_labels()
        if labels.shift is not None:
            self._read_masks(probe, scoring.labels, labels)

    def _note_other_labels(self) -> None:
        self.subject.notes.append(
            f"The labels of the loss at {self.loss.place.cited} are not the model's input tokens, so the shift, "
            "and what the true masks hide, were not checked."
        )

    def _find_nan(self) -> None:
        def is_finite_with(changes: Changes) -> bool:
            return bool(replay(self.loss, changes).isfinite().all())

        places: list[Place] = []

        def noting(value: Value, tensor: Tensor) -> Tensor:
            if tensor.isnan().any():
                places.append(value.place)
            return tensor

        live = [value for value in ancestors([self.loss]) if value.is_live]
        if is_finite_with({value: partial(noting, value) for value in live}):
            raise Unreadable("its loss is not finite, though it is in float32 and without dropout")
        self.batch.first_nan_at = places[0] if places else self.loss.place
        self.batch.nan_mend = find_mend(self.attentions, is_finite_with)

    def _find_sequences(self, probe: Probe, scoring: Scoring, labels: Labels) -> None:
        owners = probe.owners()
        own = [lookup for lookup in self.lookups if (owners[lookup] >= 0).any()]
        if not own:
            raise Unreadable("no skip connection leads from a token to its logits")
        lookup = max(own, key=lambda each: (is_vocabulary(self.head, [each]), len(np.unique(grid_of(each)))))
        rows = owners[lookup]
        time = None
        if scoring.has_labels and len(np.unique(rows[rows >= 0])) == (rows >= 0).sum():
            time = _relate(grid_of(lookup), np.where(rows >= 0, scoring.labels[rows], -1), labels)
        self.target = Sequence(lookup, _time_axis(probe, lookup, rows) if time is None else time)
        self.rows = self.target.upright(rows)
        others = [each for each in self.lookups if each not in own and each.shape[-1] > 1]
        self.source = source_among(others, self.target)

    def _read_masks(self, probe: Probe, row_labels: Array, labels: Labels) -> None:
        assert self.target
        given = np.where(self.rows >= 0, row_labels[self.rows], -1)
        stated = set(_stated_ids(ancestors([self.loss])))
        labels.padding_id = ids.padding_id(self.target.ids, stated)
        padding = _cells(self.target, labels.padding_id)
        self.padding[self.target.lookup] = padding
        if labels.is_transposed:
            return
        if cell := _telling_cell((given >= 0) & ~padding, padding):
            length = int((~padding[cell[0]]).sum())
            self.batch.sight = observe_sight(probe, self.hidden, self.target, self.rows[cell], cell, length)
        if labels.shift != 1:
            if not self.source and not (self.batch.sight and not self.batch.sight.later):
                labels.shift = self.batch.sight = None  # an encoder may be taught to copy or to move its input
                self._note_other_labels()
            return
        self.predicts_next, self.scores_every_token = True, bool((given[:, 0] >= 0).any())
        _count_edges(self.target.ids, given, padding, labels)
        sight = self.batch.sight
        if sight and sight.other_samples:
            return
        scored = self.rows[(given >= 0) & ~padding]
        seen = probe.seen_by(scored) if self.source or padding[:, 0].any() else {}
        if self.source:
            source_id = ids.padding_id(self.source.ids, stated | {labels.padding_id or 0})
            self.padding[self.source.lookup] = _cells(self.source, source_id)
            if source_id is not None:
                self.batch.padding.append(self._observe_padding(probe, self.source, source_id, scored, seen))
        if labels.padding_id is not None and padding[:, 0].any() and not (sight and sight.later):
            self.batch.padding.append(self._observe_padding(probe, self.target, labels.padding_id, scored, seen))

    def _observe_padding(
        self, probe: Probe, tokens: Sequence, id_: int, rows: Array, seen: dict[Value, Array]
    ) -> Padding:
        cells, lookup = self.padding[tokens.lookup], tokens.lookup
        attentions = [a for a in attentions_after(lookup, self.hidden) if key_count(a) == cells.shape[1]]

        def is_hidden_with(changes: Changes) -> bool:
            now = tokens.upright(Probe(self.hidden, self.lookups, changes).seen_by(rows)[lookup])
            return not now[cells].any() and now[~cells].mean() > 0.5

        bare = [a for a in attentions if not any(is_made_from(value, tokens.ids, cells) for value in makings([a]))]
        suspects = [a for a in bare if not makings([a])] or bare or attentions or self.attentions
        count = int(tokens.upright(seen[lookup])[cells].sum())
        place = suspects[0].none_passed_at if bare else None
        padding = Padding(place or suspects[0].place, id_, int(cells.sum()), count, len(bare) < len(attentions))
        if count:
            padding.moved = probe.moved(rows, lookup, tokens.upright(cells))
        if count and padding.is_masked:
            padding.mend = find_mend(attentions, is_hidden_with, id_)
        return padding


def source_among(lookups: list[Value], target: Sequence) -> Sequence | None:
    """The other tokens of the same samples. If both of their axes fit, they are laid out as the target is."""
    for lookup in sorted(lookups, key=lambda each: -len(np.unique(grid_of(each)))):
        for time in (target.time, 1 - target.time):
            if len((source := Sequence(lookup, time)).ids) == len(target.ids):
                return source
    return None


def _relate(tokens: Array, given: Array, labels: Labels) -> int | None:
    """Fill in the shift, and give the axis along which it runs. A shift of 0 runs along neither."""
    shifts = {1: ids.shift_of(tokens, given), 0: ids.shift_of(tokens.T, given.T)}
    for wanted in (1, 2, -1):
        for time, shift in shifts.items():
            if shift == wanted:
                labels.shift = shift
                return time
    if 0 in shifts.values():
        labels.shift = 0
        return None
    for time, (upright, its_labels) in {1: (tokens, given), 0: (tokens.T, given.T)}.items():
        if ids.is_transposed(upright, its_labels):
            labels.shift, labels.is_transposed = 1, True
            return time
    return None


def _time_axis(probe: Probe, lookup: Value, rows: Array) -> int:
    """Where the labels do not tell: the axis that pooling removes, or else the one that attention runs along."""
    count = len(np.unique(rows[rows >= 0]))
    if count in rows.shape and rows.shape[0] != rows.shape[1] and count < rows.size:
        return int(count == rows.shape[0])
    cells = np.argwhere(rows >= 0)
    first, second = cells[np.abs(cells - np.array(rows.shape) // 2).sum(1).argmin()]
    seen = probe.seen_by([rows[first, second]])[lookup]
    return int(seen[first].sum() >= seen[:, second].sum())


def _cells(tokens: Sequence, padding_id: int | None) -> Array:
    return np.zeros(tokens.ids.shape, bool) if padding_id is None else ids.padding_cells(tokens.ids, padding_id)


def _stated_ids(values: list[Value]) -> Iterator[int]:
    """The ids that a mask, an embedding or the loss singles out."""
    for value in values:
        for id_ in (compared_id(value), value.kwargs.get("padding_idx"), value.kwargs.get("ignore_index")):
            if isinstance(id_, int):
                yield id_


def _telling_cell(is_scored: Array, padding: Array) -> tuple[int, int] | None:
    """A scored position with real tokens on both sides, in the last of the samples that have the most such."""
    has_next = is_scored[:, :-1] & ~padding[:, 1:]
    counts = has_next.sum(1)
    if not counts.any():
        return None
    sample = int(np.flatnonzero(counts == counts.max())[-1])
    positions = np.flatnonzero(has_next[sample])
    return sample, int(positions[len(positions) // 3])


def _count_edges(tokens: Array, given: Array, padding: Array, labels: Labels) -> None:
    """Where one id both ends and pads a sentence, the first of a run is the end, and may be scored."""
    labels.end_id = ids.end_id(tokens, padding)
    is_padding_label = (given == labels.padding_id) & padding
    labels.scored_padding = int(is_padding_label.sum())
    is_before_end = (tokens[:, 2:] == labels.end_id) & (given[:, :-2] >= 0)
    labels.ends, labels.scored_ends = int(is_before_end.sum()), int((given[:, 1:-1] >= 0)[is_before_end].sum())
