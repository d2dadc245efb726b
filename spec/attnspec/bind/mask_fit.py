"""How well one form of a mask works, by the cells that the attentions then hide."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from attnspec.bind.mask_forms import ADDITIVE, Form
from attnspec.bind.trials import Trial
from attnspec.observe.given_masks import asked
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.paper.masks import is_borrowed
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Node


class Fit(IntEnum):
    RAISES = 0
    NO_EFFECT = 1
    OTHER = 2  # it hides other cells than it should
    MISPLACED = 3  # the right grid, for another sample or transposed
    LEAKY = 4  # the right cells, though they keep some weight
    EXACT = 5


def marked(form: Form) -> str:
    """The mask's text with `.clone()` added. That step marks the mask on the tape, for `follows_mark` to find."""
    return f"({form.text}).clone()"


def follows_mark(nodes: list[Node], run: Pass) -> bool:
    """Whether any of these operations takes a value that is computed from the marked mask."""
    marks = [node for node in run.tape.nodes if node.op == "clone" and node.call is run.tape.stack.root]
    return any(constant.follows(mark) for node in nodes for constant in node.constants for mark in marks)


def grids(trial: Trial) -> list[Array]:
    """For each attention, which keys each query sees. The list is empty if that cannot be read."""
    try:
        return [Scores(site).sees for site in trial.sites or ()]
    except Unreadable:
        return []


def fit_of(form: Form, trial: Trial, usual: list[Site], before: list[Array], opened: Callable[[], list[Array]]) -> Fit:
    """The best fit that the form has in any one attention. This may raise Unreadable.

    `usual` and `before` are the attentions and their grids without it. `opened` gives the grids when it hides nothing.
    """
    if not trial.sites or not trial.run or [(s.h, s.L) for s in trial.sites] != [(s.h, s.L) for s in usual]:
        return Fit.RAISES
    best = Fit.NO_EFFECT
    for number, site in enumerate(trial.sites):
        scores = Scores(site)
        wanted, _ = asked(site, trial.run.inputs, {form.content})
        changed = not np.array_equal(scores.sees, before[number])
        if scores.sees.shape[-1] != site.S or not (changed or follows_mark(scores.maskings, trial.run)):
            continue
        if _runs_by_accident(form, scores, site, usual[number]):
            return Fit.RAISES
        _, real = asked(site, trial.run.inputs, {form.content, *trial.run.padding()})
        fit = _match(scores.sees, wanted, real, _other_masks(site, before[number], trial.run.inputs["keep"]))
        if fit is Fit.OTHER and not wanted.all() and len(own := opened()) > number and own[number].any():
            fit = _match(scores.sees, wanted, real, [own[number]])
        if fit is Fit.EXACT and scores.hides_properly:
            return fit
        best = max(best, _short_of_exact(fit, form, scores.sees, before[number]))
    return best


def _short_of_exact(match: Fit, form: Form, sees: Array, before: Array) -> Fit:
    """The fit of a form that does not properly hide the right cells, given how its grid matches."""
    if match is not Fit.OTHER:
        return min(match, Fit.LEAKY)
    if np.array_equal(sees, before):
        return Fit.NO_EFFECT
    return Fit.MISPLACED if form.by_name and _cuts_all_rows_alike(sees, before) else Fit.OTHER


def _runs_by_accident(form: Form, scores: Scores, site: Site, usual: Site) -> bool:
    """Whether the code takes this form without an error, though it is plainly meant for another."""
    # Code that expects 0 and 1 may hide the right cells when given 0 and −1e9, but it also shifts the visible scores.
    misused = form.polarity == ADDITIVE and scores.looks_like_a_mask and scores.bias[scores.sees].any()
    added_an_axis = len(site.mixes[0].shape) > len(usual.mixes[0].shape)
    return bool(misused or added_an_axis)


def _other_masks(site: Site, before: Array, keep: Array) -> list[Array]:
    """What else may hide cells here: the code itself, nothing, or another mask that has no polarity yet."""
    others = [before, np.ones((), bool)]
    if site.L == site.S == keep.shape[1]:
        order, keys = np.tri(site.L, dtype=bool), keep[:, None, None]
        others += [order, ~order, keys, ~keys]
    return others


def _match(sees: Array, wanted: Array, real: Array, others: list[Array]) -> Fit:
    """How what the queries see fits the wanted mask, joined to each of the `others` in turn.

    `real` marks the queries that are not padding.
    """
    if wanted.all() or not sees.any():
        return Fit.OTHER
    expected = [np.broadcast_to(wanted & other, sees.shape) for other in others]
    padding = ~real[:, None, :, None] & ~sees.any(-1, keepdims=True)  # a padded query may be given nothing to see
    if any(((sees == grid) | padding).all() and grid[0].any(-1).sum() > 1 for grid in expected):
        return Fit.EXACT
    for grid in expected[:2]:
        transposed = sees.shape[-1] == sees.shape[-2] and (sees == grid.swapaxes(-1, -2)).all()
        if transposed or (is_borrowed(sees, grid) and not sees.all()):
            return Fit.MISPLACED
    return Fit.OTHER


def _cuts_all_rows_alike(sees: Array, before: Array) -> bool:
    """Whether every query's row of keys is cut at the same place, as a length would cut it.

    There is only one way to pass lengths, so it is kept even if it hides the wrong keys.
    """
    edges = np.diff((sees | ~before).astype(int), axis=-1)
    return bool((np.abs(edges).sum(-1) <= 1).all() and (edges == edges[:, :, :1]).all())
