"""Read the first steps of one decoded sentence, and compare them with training where that was seen."""

from itertools import pairwise

import numpy as np
import torch

from attnspec.paper.oracle import Array
from attnspec.parts.watched import Reading, Sentence, Sight
from attnspec.subject import Place
from attnspec.trace.vocabulary import PICKS
from attnspec.trace.writes import memory_of
from attnspec.watch.batches import Trained, source_among
from attnspec.watch.masks import has_two_values
from attnspec.watch.replay import Probe, distance, grid_of, replay
from attnspec.watch.sight import Sequence, attentions_after, observe_sight
from attnspec.watch.steps import Step
from attnspec.watch.values import (
    Value,
    ancestors,
    descendants,
    dropout_of,
    ids_of,
    is_attention,
    key_count,
    table_of,
    token_lookups,
)

FEWEST = 3  # steps that make a sentence
_READ = 4  # steps that are experimented on


def begin_sentence(steps: list[Step]) -> Sentence:
    """What needs no experiment."""
    last = steps[:_READ][-1]
    call = last.tokens.lookup.call
    dropouts = [(value.place, dropout_of(value)[0]) for value in ancestors([last.head]) if dropout_of(value)[1]]
    sentence = Sentence(call.place if call else last.place, dropouts, bool(call and call.is_training))
    attentions = attentions_after(last.tokens.lookup, last.head)
    sentence.attention_at = attentions[0].place
    if [step.link for step in steps].count("stuck") >= 2:
        sentence.loses = "newest"
    elif all(step.link == "single" for step in steps[1:]) and key_count(attentions[0]) == 1:
        sentence.loses = "earlier"
    sentence.is_cached = last.link == "single" and not sentence.loses
    return sentence


def read_sentence(sentence: Sentence, steps: list[Step], trained: Trained | None) -> None:
    """Fill in the rest. Raises Unreadable, and keeps what it has by then."""
    following, steps = [*steps[2:], None], steps[:_READ]
    last = steps[-1]
    source = _source(steps)
    if trained and trained.target:
        _read_start(sentence, steps, trained.target, source is not None)
    if sentence.is_cached:
        _read_cache(sentence, steps)
    elif not sentence.loses:
        followed = zip(steps[1:], following, strict=False)
        readings = (_reading(step, after) for step, after in followed if step.link in ("grown", "slid", "filled"))
        sentence.readings = [reading for reading in readings if reading]
    sight = trained.batch.sight if trained else None
    if trained and sight and not sight.later and not sight.other_samples and not sentence.loses:
        if last.link == "grown" and _can_see_twice(last, source):
            sentence.sight = _earlier_sight(last)
        sentence.from_training = _from_training(steps, source, trained)


def _source(steps: list[Step]) -> Sequence | None:
    """The tokens that the first step reads through attention alone."""
    first = steps[0]
    lookups = [lookup for lookup in token_lookups(ancestors([first.head])) if lookup is not first.tokens.lookup]
    earliest = attentions_after(first.tokens.lookup, first.head)[0]
    return source_among(
        [each for each in lookups if attentions_after(each, first.head)[:1] != [earliest]], first.tokens
    )


def _read_start(sentence: Sentence, steps: list[Step], target: Sequence, has_source: bool) -> None:
    """A prompt may begin with anything; a lone token, or what follows a source, is a start token."""
    trained, given = target.ids, steps[0].tokens.ids
    if steps[1].link == "filled":
        given = given[:, : max(steps[1].newest, 1)]
    has_start = len(trained) >= 4 and len(set(trained[:, 0])) == 1
    if has_start and (has_source or given.shape[1] == 1):
        sentence.trained_start = int(trained[0, 0])
        sentence.start = sentence.trained_start if sentence.trained_start in given[0] else int(given[0, 0])


def _reading(step: Step, after: Step | None) -> Reading | None:
    """The gradient tells which positions reach the choice. If all do, the token that comes next tells."""
    lookup, classes = step.tokens.lookup, step.head.shape[-1]
    rows = step.tokens.upright(Probe(step.scores, [lookup], width=classes).owners()[lookup])
    is_read = rows >= 0
    if is_read.all():
        if (
            after is None
            or step.chosen is None
            or not step.is_one_for_each_row
            or len(step.chosen) != rows.size
            or len(after.tokens.ids) != len(rows)
        ):
            return None
        is_read = step.chosen[rows] == after.tokens.ids[:, [after.newest]]
        is_read &= is_read.mean(axis=0) > 0.5
    if not is_read.any():
        return None
    return Reading(_picked_at(step), step.newest, np.flatnonzero(is_read.any(axis=0)).tolist())


def _picked_at(step: Step) -> Place:
    """The last line before the choice that picks some of the positions."""
    last = attentions_after(step.tokens.lookup, step.head)[-1]
    picks = [value for value in descendants(last, ancestors([step.scores])) if value.op in PICKS]
    return picks[-1].place if picks else step.place


def _read_cache(sentence: Sentence, steps: list[Step]) -> None:
    previous, last = steps[-2:]
    if previous.tokens.lookup in ancestors([last.head]):
        probe = Probe(last.head.live_parents[0], [previous.tokens.lookup, last.tokens.lookup])
        is_cut = any(value.op == "detach" for value in descendants(previous.tokens.lookup, ancestors([last.head])))
        if not is_cut:
            sentence.sees_previous = bool(probe.seen_by(np.arange(len(probe.rows)))[previous.tokens.lookup].any())
    before, now = _positions(previous), _positions(last)
    if previous.link == "single" and now and len(before) == len(now):
        tensors = ((replay(old), replay(new)) for (old, _), (new, _) in zip(before, now, strict=True))
        if all(old.shape == new.shape and torch.equal(old, new) for old, new in tensors):
            sentence.same_position_at = now[0][1].place


def _positions(step: Step) -> list[tuple[Value, Value]]:
    """What is added to or multiplied into a step's values, and is neither a weight nor made from tokens.

    Each comes with the value that it goes into.
    """
    values = ancestors([step.head])
    from_tokens = {
        value
        for lookup in token_lookups(values)
        if _is_tokens(lookup, step)
        for value in (lookup, *descendants(lookup, values))
    }
    return [
        (parent, value)
        for value in descendants(step.tokens.lookup, values)
        if value.op in ("add", "mul", "baddbmm", "scaled_dot_product_attention")
        for parent in value.parents
        if parent not in from_tokens and parent.op != "weight" and parent.shape and not has_two_values(replay(parent))
    ]


def _is_tokens(lookup: Value, step: Step) -> bool:
    """Those of the sentence, or of a source. Positions may be looked up by a number that was not seen to be counted."""
    is_same_table = table_of(lookup).held is table_of(step.tokens.lookup).held
    return is_same_table or grid_of(lookup).size > step.tokens.ids.size


def _can_see_twice(step: Step, source: Sequence | None) -> bool:
    """What an earlier position sees matters to the newest one only through a second self-attention."""
    depths = {step.tokens.lookup: 0}
    for value in descendants(step.tokens.lookup, ancestors([step.head])):
        depths[value] = max(depths.get(parent, 0) for parent in value.parents) + is_attention(value)
    return depths[step.head] > (2 if source else 1)


def _earlier_sight(step: Step) -> Sight | None:
    """At the last value that still has a row for each token."""
    tokens, width = step.tokens, step.head.live_parents[0].shape[-1]
    values = descendants(attentions_after(tokens.lookup, step.head)[-1], ancestors([step.head]))
    whole = [v for v in values if v.shape[-1:] == (width,) and np.prod(v.shape[:-1]) == tokens.ids.size]
    if not whole:
        return None
    probe = Probe(whole[-1], [tokens.lookup])
    cell = (0, step.newest - 1)
    row = tokens.upright(probe.owners()[tokens.lookup])[cell]
    return observe_sight(probe, whole[-1], tokens, row, cell, step.newest + 1) if row >= 0 else None


def _from_training(steps: list[Step], source: Sequence | None, trained: Trained) -> float | None:
    """Write the sentence so far into a sample of the training batch whose masks fit it, and run that pass again.

    None unless the two passes are sure to have been given the same.
    """
    last, target = steps[-1], trained.target
    assert target
    prefix = _prefix(steps)
    if prefix is None or bool(source) != bool(trained.source) or not _has_only_tokens(trained, last):
        return None
    own = Probe(last.head.live_parents[0], [last.tokens.lookup]).owners()[last.tokens.lookup]
    own_row = last.tokens.upright(own)[0, last.newest]
    written = {target.lookup: (target, prefix)}
    if source and trained.source:
        written[trained.source.lookup] = trained.source, source.ids[0]
    sample = _fitting_sample(trained, written)
    if own_row < 0 or sample is None:
        return None
    row = trained.rows[sample, len(prefix) - 1]
    given = {ids_of(lookup): _with_row(tokens, sample, new) for lookup, (tokens, new) in written.items()}
    if len(given) < len(written) or not _sees_just(trained, row, sample, written):
        return None
    table = {lookup: replay(lookup, given={ids_of(lookup): given[ids_of(lookup)]}) for lookup in written}
    expected = replay(trained.hidden, given=table).reshape(-1, trained.hidden.shape[-1])[row]
    hidden = last.head.live_parents[0]
    return distance(replay(hidden).reshape(-1, hidden.shape[-1])[own_row], expected)


def _prefix(steps: list[Step]) -> Array | None:
    """The tokens of the first sample, up to the newest."""
    last = steps[-1]
    if last.link in ("grown", "slid", "filled"):
        return last.tokens.ids[0, : last.newest + 1]
    is_one_hypothesis = all(step.is_one_for_each_row for step in steps)
    is_whole = all(before.tokens.lookup in ancestors([step.head]) for before, step in pairwise(steps))
    if is_one_hypothesis and is_whole and all(step.link == "single" for step in steps[1:]):
        return np.concatenate([step.tokens.ids[0] for step in steps])
    return None


def _has_only_tokens(trained: Trained, step: Step) -> bool:
    """Whether training's pass read nothing but its tokens, masks, and what the decoding step reads too."""
    known = {sequence.lookup for sequence in (trained.target, trained.source) if sequence}
    shared = {memory_of(value.tensor) for value in ancestors([step.head]) if value.held is not None}
    computed = [value for value in ancestors([trained.hidden]) if value.held is None]
    constants = {parent for value in computed if value not in known for parent in value.parents if parent.is_constant}

    def is_the_same_for_any_tokens(constant: Value) -> bool:
        roots = [value for value in ancestors([constant]) if not value.parents]
        is_fixed = all(root.op == "arange" or not root.shape or memory_of(root.tensor) in shared for root in roots)
        return not constant.is_decided and (is_fixed or (has_two_values(constant.tensor) and constant not in looked_up))

    looked_up = {ids_of(value) for value in computed if value.op == "lookup"}
    matrices = ancestors(parent for parent in trained.head.parents if not parent.is_live)
    is_same_head = any(memory_of(value.tensor) in shared for value in matrices if value.op == "weight")
    return is_same_head and all(map(is_the_same_for_any_tokens, constants))


Written = dict[Value, tuple[Sequence, Array]]  # by lookup of training: its tokens, and those to write in their place


def _fitting_sample(trained: Trained, written: Written) -> int | None:
    """One whose target is long enough, and whose source has as many real tokens."""
    fits = np.ones(len(trained.rows), bool)
    for lookup, (tokens, new) in written.items():
        if lookup not in trained.padding or len(new) > tokens.ids.shape[1]:
            return None
        padding = trained.padding[lookup]
        fits &= ~padding[:, : len(new)].any(axis=1) & ~np.isin(new[1:], tokens.ids[padding]).any()
        if tokens is trained.source:
            fits &= padding[:, len(new) :].all(axis=1)
    return int(fits.argmax()) if fits.any() else None


def _with_row(tokens: Sequence, sample: int, new: Array) -> torch.Tensor:
    old, changed = ids_of(tokens.lookup).tensor, tokens.ids.copy()
    changed[sample, : len(new)] = new
    return torch.tensor(tokens.upright(changed).copy()).to(old).reshape(old.shape)


def _sees_just(trained: Trained, row: int, sample: int, written: Written) -> bool:
    """Whether that row of training saw the written cells and no others. With packed sentences it may not."""
    seen = Probe(trained.hidden, list(written)).seen_by([row])
    for lookup, (tokens, new) in written.items():
        wanted = np.zeros(tokens.ids.shape, bool)
        wanted[sample, : len(new)] = True
        if not np.array_equal(tokens.upright(seen[lookup]), wanted):
            return False
    return True
