"""Causes in a greedy search or a beam search."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.once_per_part import once_per_part
from attnspec.paper import decoding as paper
from attnspec.paper.decoding import Score, Words, divided_by, papers_scores
from attnspec.paper.oracle import Array

if TYPE_CHECKING:
    from attnspec.loops.caches import Cache
    from attnspec.loops.searches import Run, Search

# The clauses that a beam search breaks by returning another ending than the best.
ENDING_CLAUSES = ("search.beam", "search.not-too-early", "search.many-endings")

cache_not_reordered = Cause(
    "cache-not-reordered",
    "fault",
    summary="Hypotheses change rows during beam search and their cached keys or values do not, so each reads "
    "another's past.",
    help="at every step, index every layer's keys and values by the rows that the tokens are indexed by.",
    wrong="tokens = tokens[rows]",
    right="tokens, cache = tokens[rows], [(k[rows], v[rows]) for k, v in cache]",
)


@cache_not_reordered.recogniser("cache.reorder")
def _keeps_its_old_past(cache: Cache) -> Sign | None:
    """After the reorder no hypothesis continues sample 1, so that sample's past should no longer matter."""
    targets = cache.target, cache.changed(1, slice(cache.turn))
    before, after = (cache.cached(target, cache.one_source, reordered=True) for target in targets)
    if cache.differ(before, after)[:, cache.turn :].any(axis=1).tolist() == [False, True, False]:
        return Sign(cache.reorder_place, f"leaves sample 1 with its own old past after a reorder by rows={cache.rows}.")
    return None


@cache_not_reordered.recogniser(*ENDING_CLAUSES, "search.length-penalty")
def _returns_what_the_model_never_saw(search: Search) -> Sign | None:
    for found, toy in map(search.run, paper.MAZES):
        if found and toy.rows_never_moved and not toy.asked(found):
            why = "when hypotheses change rows, the model's past stays where it was"
            return Sign(search.place, f"returns {toy.ids(found)}, which the model never saw: {why}.")
    return None


beam_stops_early = Cause(
    "beam-stops-early",
    "fault",
    summary="Beam search stops at a finished hypothesis while an unfinished one could still score more.",
    help="stop only when the best unfinished log-probability, divided by the penalty at the length cap, cannot win.",
    wrong="if token[0] == end_id: break",
    right="if log_p[0] / length_penalty(limit) <= best_score: break",
)


@beam_stops_early.recogniser(*ENDING_CLAUSES, "search.length-penalty")
def _stops_before_its_own_best(search: Search) -> Sign | None:
    """Judge a search by its own score if that is known, so that a wrong penalty is not taken for an early stop."""
    rankings = _fitting_rankings(search)
    score = rankings[0].score if rankings else papers_scores(search.alpha)[0]
    for script in paper.fork(*paper.FORKS[0], 0.3, 0.6), paper.OVERTAKE:
        if says := _early_stop_words(search.run(script), paper.exhaustive(script, score)):
            return Sign(search.place, f"{says}.")
    return None


def _early_stop_words(run: Run, best: Words) -> str | None:
    """What to say, if the search stopped while it was still following the best ending."""
    found, toy = run
    if found is None or found == best or toy.steps > len(best) or not toy.asked(best[: toy.steps - 1]):
        return None
    return (
        f"stops after {toy.steps} steps and returns {toy.ids(found)}, "
        f"though a hypothesis still in its beam would have scored more, as {toy.ids(best)}"
    )


length_penalty = Cause(
    "length-penalty",
    "fault",
    summary="The length penalty is missing or misapplied, so beam search does not return the best-scoring ending.",
    help="divide a finished hypothesis's whole log-probability, once, by ((5 + length) / 6) ** alpha.",
    wrong="score = log_p * ((5 + length) / 6) ** alpha",
    right="score = log_p / ((5 + length) / 6) ** alpha",
)


def _misapplied_penalties(alpha: float) -> dict[str, list[Score]]:
    def compounded(first: int, log_ps: Array) -> float:
        score = 0.0
        for length, log_p in enumerate(log_ps, first):
            score = (score + log_p) / paper.length_penalty(length, alpha)
        return score

    if not alpha:
        return {}
    return {
        "ranks finished hypotheses by log-probability alone": [np.sum],
        "multiplies by the length penalty, and so favours short outputs": papers_scores(-alpha),
        "divides by (5 + length/6)^α": divided_by(lambda length: (5 + length / 6) ** alpha),
        "divides the running score by the penalty again at every step": [partial(compounded, n) for n in (1, 0, 2)],
    }


@length_penalty.recogniser(*ENDING_CLAUSES)
@length_penalty.recogniser("search.length-penalty", before=("cache-not-reordered",))
def _misapplies_the_penalty(search: Search) -> Sign | None:
    return _penalty_sign(search, length_penalty)


length_penalty_other = Cause(
    "length-penalty-other",
    "variant",
    summary="The length penalty is a power of the length, or has another α than the paper's 0.6.",
    help="the authors' code divides by ((5 + length) / 6) ** 0.6; if another α is meant, say so with "
    "attnspec.decoding(alpha=...).",
    wrong="score = log_p / length**alpha",
    right="score = log_p / ((5 + length) / 6) ** alpha",
)


def _other_penalties(alpha: float) -> dict[str, list[Score]]:
    penalties = {}
    for other in sorted({alpha, 0.5, 0.6, 0.7, 0.75, 0.8, 1.0} - {0}):
        penalties[f"divides by length^{other:g}"] = divided_by(partial(pow, exp=other))
        if other != alpha:
            penalties[f"has α={other:g}, not {alpha:g}"] = papers_scores(other)
    return penalties


@length_penalty_other.recogniser("search.length-penalty", before=("cache-not-reordered",))
def _has_another_penalty(search: Search) -> Sign | None:
    return _penalty_sign(search, length_penalty_other)


class Ranking(NamedTuple):
    cause: Cause | None
    says: str
    score: Score


@once_per_part
def _fitting_rankings(search: Search) -> list[Ranking]:
    """The scores under which the subject's choices are the best: the paper's, or else any that a cause knows."""
    if right := [Ranking(None, "", score) for score in papers_scores(search.alpha) if search.ranks_by(score)]:
        return right
    known = {length_penalty: _misapplied_penalties(search.alpha), length_penalty_other: _other_penalties(search.alpha)}
    return [
        Ranking(cause, says, score)
        for cause, penalties in known.items()
        for says, scores in penalties.items()
        for score in filter(search.ranks_by, scores)
    ]


def _penalty_sign(search: Search, cause: Cause) -> Sign | None:
    """A sign, if every score that gives the subject's choices belongs to this cause."""
    if search.penalty is None or {ranking.cause for ranking in _fitting_rankings(search)} != {cause}:
        return None
    right = paper.length_penalty(6, search.alpha) / paper.length_penalty(2, search.alpha)
    measured = f"It penalises 6 tokens {search.penalty[0]:.2f} times as much as 2"
    expected = f"((5+length)/6)^{search.alpha:g} gives {right:.2f}"
    return Sign(search.place, f"{_fitting_rankings(search)[0].says}. {measured}; {expected}.")


beam_stops_when_full = Cause(
    "beam-stops-when-full",
    "variant",
    summary="Beam search stops once as many hypotheses have ended as the beam is wide, however poor they are.",
    help="to find the best ending, go on until no unfinished hypothesis can outscore it.",
    wrong="if len(finished) >= beam: break",
    right="if log_p[0] / length_penalty(limit) <= best_score: break",
)


@beam_stops_when_full.recogniser("search.many-endings")
def _stops_after_a_beam_of_endings(search: Search) -> Sign | None:
    run = search.run(paper.EXITS)
    says, ended = _early_stop_words(run, paper.LONG), run.toy.steps - 1
    if says and ended >= 4:  # the narrowest beam that an adapter may offer
        return Sign(search.place, f"{says}. By then {ended} hypotheses had ended.")
    return None


length_cap_other = Cause(
    "length-cap-other",
    "variant",
    summary="The output's length is capped otherwise than at the input's length + 50.",
    help="the paper allows the input's length + 50.",
    wrong="limit = 100",
    right="limit = source_length + 50",
)


@length_cap_other.recogniser("search.length-cap")
def _has_another_cap(search: Search) -> Sign:
    caps = map(search.steps_without_end, (3, 9))
    few, more = (cap if cap < paper.RUNAWAY else f"over {paper.RUNAWAY}" for cap in caps)
    return Sign(search.place, f"allows {few} tokens for an input of 3 and {more} for 9; the paper, 53 and 59.")


search_runs_to_cap = Cause(
    "search-runs-to-cap",
    "variant",
    summary="The search goes on to the length cap after its output is settled. That costs only time.",
    help="stop when every hypothesis has ended, or none that is left can win.",
    wrong="for _ in range(limit): step()",
    right="while not done.all(): step()",
)


@search_runs_to_cap.recogniser("search.stops")
def _stops_only_at_its_cap(search: Search) -> Sign | None:
    found, toy = search.run(paper.MAZES[0])
    if found is None:
        return None
    return Sign(search.place, f"takes {toy.steps} steps where all has ended after {toy.depth + 1}.")
