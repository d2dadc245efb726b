"""A scale that the caller supplies is not the attention's to get wrong."""

from contextlib import suppress
from math import isclose

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.search import Found, Search
from attnspec.bind.slots import Choice
from attnspec.bind.trials import Exhausted, Trial
from attnspec.observe.scores import Scores


def innocent(search: Search, found: Found, plan: Plan) -> Found | None:
    """Where the caller supplies the scale, or the width to scale by: another reading, under which it is right."""
    sites, guess = found.trial.sites, found.trial.guess
    roles = ("scale",) if not sites or sites[0].feeds[0].denses else ("scale", "d_model", "hidden", "d_k", "unknown")
    slots = [slot for slot in search.slots if slot.role in roles]
    arguments = [argument for argument in plan.alternatives if names.setting(argument.name) in roles]
    if not sites or not (slots or arguments) or _is_scaled(search.attempt(guess, plan)):
        return None
    choices = [{**found.choice, s: o} for s in slots for o in (*s.options, "s.d_k", "s.d_k**0.5", "s.d_k**-0.5")]
    readings: list[tuple[Choice, Plan]] = [(choice, plan) for choice in choices]
    readings += [(found.choice, plan.given(a, option)) for a in arguments for option in plan.alternatives[a]]
    with suppress(Exhausted):
        for choice, other in readings:
            if _is_scaled(trial := search.attempt(search.guess(choice, guess.sizes, guess.settings), other)):
                return Found(other, trial, choice)
    return None


def _is_scaled(trial: Trial) -> bool:
    """Whether the scores are right, for projections that give ones. A rotation lowers all but the largest."""
    if not trial.sites:
        return False
    site = trial.sites[0]
    scores, starts = Scores(site), [node for feed in site.feeds[:2] for node in feed.denses or [feed.source]]
    (ones,) = site.read({node: node.value * 0 + 1 for node in starts}, scores.logits)
    logits, width = ones[scores.sees] - scores.bias[scores.sees], site.rows[0].index.shape[-1]
    return bool(logits.size) and isclose(float(logits.max()), width**0.5, rel_tol=1e-3)
