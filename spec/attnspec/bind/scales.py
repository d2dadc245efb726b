"""If an attention takes its scale from the caller, find the right value to pass, so that it is not blamed for ours."""

from contextlib import suppress
from math import isclose

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.slots import Picks
from attnspec.bind.trials import OutOfBudget, Trial
from attnspec.observe.scores import Scores

_BY_D_K = ("s.d_k", "s.d_k**0.5", "s.d_k**-0.5")


def with_right_scale(search: Search, tried: TriedCall, plan: Plan) -> TriedCall | None:
    """Another call under which the scale is right, where the caller supplies the scale or the width to scale by."""
    sites, guess = tried.trial.sites, tried.trial.guess
    if not sites:
        return None
    has_projections = sites[0].feeds[0].linear_maps  # then a width sizes them, and cannot be changed freely
    meanings = ("scale",) if has_projections else ("scale", "d_model", "hidden", "d_k", "unknown")
    slots = [slot for slot in search.slots if slot.meaning in meanings]
    arguments = [argument for argument in plan.options if names.meaning(argument.name) in meanings]
    if not (slots or arguments) or _is_scaled(search.attempt(guess, plan)):
        return None
    readings: list[tuple[Picks, Plan]] = []
    readings += [({**tried.picks, slot: option}, plan) for slot in slots for option in (*slot.options, *_BY_D_K)]
    readings += [(tried.picks, plan.given(a, option)) for a in arguments for option in plan.options[a]]
    with suppress(OutOfBudget):
        for picks, other in readings:
            if _is_scaled(trial := search.attempt(search.rebuilt(guess, picks), other)):
                return TriedCall(other, trial, picks)
    return None


def _is_scaled(trial: Trial) -> bool:
    """Whether queries and keys of all ones score √d_k. Only the largest score counts: a rotation lowers the rest."""
    if not trial.sites:
        return False
    site = trial.sites[0]
    scores, starts = Scores(site), [node for feed in site.feeds[:2] for node in feed.linear_maps or [feed.source]]
    (ones,) = site.read({node: node.value * 0 + 1 for node in starts}, scores.logits)
    logits, width = ones[scores.sees] - scores.bias[scores.sees], site.rows[0].index.shape[-1]
    return bool(logits.size) and isclose(float(logits.max()), width**0.5, rel_tol=1e-3)
