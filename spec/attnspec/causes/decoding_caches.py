"""Causes in the mask and the positions of tokens that come after cached ones."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.mask_code import is_triangle
from attnspec.causes.rotary_code import do_as_for_the_queries
from attnspec.causes.stepping_signs import CACHE_CLAUSES, WHAT_IT_SEES, symptom_sign
from attnspec.paper.oracle import Array, causal
from attnspec.parts.steppings import Stepping
from attnspec.parts.watched import Sentence
from attnspec.result import Picture

if TYPE_CHECKING:
    from attnspec.loops.caches import Cache
    from attnspec.mending.code import Code, Edit


cache_causal_top_left = Cause(
    "cache-causal-top-left",
    "fault",
    summary="With a cache there are more keys than queries, and a causal mask aligned top-left hides the recent ones.",
    help="move the diagonal right by the number of cached keys; is_causal=True is only right while the cache is empty.",
    wrong="mask = torch.ones(l_q, l_k, dtype=torch.bool).tril()",
    right="mask = torch.ones(l_q, l_k, dtype=torch.bool).tril(l_k - l_q)",
)


def _is_top_left(seen: Array, feed: tuple[int, ...]) -> bool:
    """Whether the i-th token of each call sees just the first i + 1 keys, and itself by the skip connection."""
    triangle = causal(len(seen))
    always = triangle[np.concatenate([np.arange(size) for size in feed])] | np.eye(len(seen), dtype=bool)
    is_alone = np.repeat(feed, feed)[:, None] == 1  # some code gives a lone token no mask
    return np.array_equal(seen, always) or np.array_equal(seen, np.where(is_alone, triangle, always))


@cache_causal_top_left.recogniser("cache.equals-uncached", alongside=True)
def _sees_only_the_first_keys(cache: Cache) -> Iterator[Sign]:
    for feed, seen in cache.dependence.items():
        triangle = causal(len(seen))
        if not np.array_equal(seen, triangle) and _is_top_left(seen, feed):
            picture = Picture("Cached decoding", "mask", (triangle * 1.0).tolist(), (seen * 1.0).tolist())
            says = "lets a new token see only the first keys, as if there were no cached ones before it."
            yield Sign(cache.place, says, picture)


@cache_causal_top_left.recogniser("decoding.cache", alongside=True)
def _misses_the_cached_token(sentence: Sentence) -> Sign | None:
    says = "hides the token of the step before, which is in the cache: the gradient from the logits to it is 0."
    return None if sentence.sees_previous else Sign(sentence.attention_at or sentence.place, says)


@cache_causal_top_left.recogniser(*CACHE_CLAUSES)
def _steps_see_the_first_keys(stepping: Stepping) -> Sign | None:
    says = f"aligns its causal mask to the first key: with a cache, {WHAT_IT_SEES}."
    return symptom_sign(stepping, "top-left", says)


@cache_causal_top_left.mend
def be_causal_for_several_queries(code: Code) -> Iterator[Edit]:
    for kernel in (part for part in code.in_function() if part.is_call("scaled_dot_product_attention")):
        if (flag := kernel.argument(5, "is_causal")) and code in (flag, flag.definition):
            yield code.becomes(f"{kernel.arguments[0].operand}.size(-2) > 1")


@cache_causal_top_left.mend
def _align_the_triangle_at_the_bottom(code: Code) -> Iterator[Edit]:
    if is_triangle(code) and len(sizes := code.arguments[0].arguments) == 2:
        cached = f"{sizes[1]} - {sizes[0].term}"
        yield code.with_argument(1, "diagonal", cached if "tril" in code.name else f"{cached} + 1")


cache_position_offset = Cause(
    "cache-position-offset",
    "fault",
    summary="With a cache, new tokens get their positions as if they began the sequence.",
    help="start the positions at the number of tokens already in the cache.",
    wrong="x = x + table[: x.size(1)]",
    right="x = x + table[past : past + x.size(1)]",
)


@cache_position_offset.recogniser("cache.equals-uncached")
def _puts_the_second_token_first(cache: Cache) -> Sign | None:
    """Repeat one token. If the second copy gets position 0 too, its logits are the same as the first one's."""
    singly = cache.feeds[0]
    seen = cache.dependence[singly]
    if not np.array_equal(seen, causal(len(seen))) and not _is_top_left(seen, singly):
        return None  # an unknown mask could give the same sign
    repeated = cache.target[:, :1].repeat(1, len(seen))
    uncached, cached = cache.uncached(repeated), cache.cached(repeated)
    position_matters = cache.differ(uncached[:, 1], uncached[:, 0]).all()
    if position_matters and not cache.differ(cached[:, :2], uncached[:, :1]).any():
        return Sign(
            cache.place, "gives the second token position 0, like the first: the cached tokens are not counted."
        )
    return None


@cache_position_offset.recogniser("decoding.cache")
def _repeats_a_position(sentence: Sentence) -> Sign | None:
    says = "gives 2 cached steps in a row the same position: the cached tokens are not counted."
    return Sign(sentence.same_position_at, says) if sentence.same_position_at else None


@cache_position_offset.recogniser(*CACHE_CLAUSES)
def _steps_have_other_positions(stepping: Stepping) -> Sign | None:
    says = "gives the token at position {position} another position."
    return symptom_sign(stepping, "position", says)


cache_position_offset.deviation(
    "rotary_attention",
    "turns its queries as if they began the sequence",
    query_positions=lambda of_keys, count: of_keys[:count],
)


cache_position_offset.mend(do_as_for_the_queries)


@cache_position_offset.mend
def _start_after_the_cached_tokens(code: Code) -> Iterator[Edit]:
    starts = [name for name in code.parameters if re.search("start|offset", name)]
    match code.node:
        case ast.Subscript(_, ast.Slice(None, ast.expr() as length) as rows):
            yield from (code.at(rows).becomes(f"{start} : {start} + {code.at(length)}") for start in starts)
