"""Causes in a key/value cache and in a search."""

from attnspec.causes.cause import Cause

cache_position_offset = Cause(
    "cache-position-offset",
    "fault",
    summary="With a cache, new tokens get their positions as if they began the sequence.",
    help="start the positions at the number of tokens already in the cache.",
    wrong="x = x + table[: x.size(1)]",
    right="x = x + table[past : past + x.size(1)]",
)

cache_causal_top_left = Cause(
    "cache-causal-top-left",
    "fault",
    summary="With a cache there are more keys than queries, and a causal mask aligned top-left hides the recent ones.",
    help="move the diagonal right by the number of cached keys; is_causal=True is only right while the cache is empty.",
    wrong="mask = torch.ones(l_q, l_k, dtype=torch.bool).tril()",
    right="mask = torch.ones(l_q, l_k, dtype=torch.bool).tril(l_k - l_q)",
)

cache_not_reordered = Cause(
    "cache-not-reordered",
    "fault",
    summary="Hypotheses change rows during beam search and their cached keys or values do not, so each reads "
    "another's past.",
    help="at every step, index every layer's keys and values by the rows that the tokens are indexed by.",
    wrong="tokens = tokens[rows]",
    right="tokens, cache = tokens[rows], [(k[rows], v[rows]) for k, v in cache]",
)

length_penalty = Cause(
    "length-penalty",
    "fault",
    summary="The length penalty is missing or misapplied, so beam search does not return the best-scoring ending.",
    help="divide a finished hypothesis's whole log-probability, once, by ((5 + length) / 6) ** alpha.",
    wrong="score = log_p * ((5 + length) / 6) ** alpha",
    right="score = log_p / ((5 + length) / 6) ** alpha",
)

length_penalty_other = Cause(
    "length-penalty-other",
    "variant",
    summary="The length penalty is a power of the length, or has another α than the paper's 0.6.",
    help="the authors' code divides by ((5 + length) / 6) ** 0.6; if another α is meant, say so with "
    "attnspec.decoding(alpha=...).",
    wrong="score = log_p / length**alpha",
    right="score = log_p / ((5 + length) / 6) ** alpha",
)

beam_stops_early = Cause(
    "beam-stops-early",
    "fault",
    summary="Beam search stops at a finished hypothesis while an unfinished one could still score more.",
    help="stop only when the best unfinished log-probability, divided by the penalty at the length cap, cannot win.",
    wrong="if token[0] == end_id: break",
    right="if log_p[0] / length_penalty(limit) <= best_score: break",
)

beam_stops_when_full = Cause(
    "beam-stops-when-full",
    "variant",
    summary="Beam search stops once as many hypotheses have ended as the beam is wide, however poor they are.",
    help="to find the best ending, go on until no unfinished hypothesis can outscore it.",
    wrong="if len(finished) >= beam: break",
    right="if log_p[0] / length_penalty(limit) <= best_score: break",
)

length_cap_other = Cause(
    "length-cap-other",
    "variant",
    summary="The output's length is capped otherwise than at the input's length + 50.",
    help="the paper allows the input's length + 50.",
    wrong="limit = 100",
    right="limit = source_length + 50",
)

search_runs_to_cap = Cause(
    "search-runs-to-cap",
    "variant",
    summary="The search goes on to the length cap after its output is settled. That costs only time.",
    help="stop when every hypothesis has ended, or none that is left can win.",
    wrong="for _ in range(limit): step()",
    right="while not done.all(): step()",
)
