"""Causes that make a cached call, or a decoding loop, depart from the whole pass."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.decoding_caches import be_causal_for_several_queries
from attnspec.causes.general import unexplained
from attnspec.causes.module_code import build_each_anew
from attnspec.causes.stepping_signs import (
    CACHE_CLAUSES,
    LEFT_PADDING_CLAUSES,
    WHAT_IT_SEES,
    stepping_sign,
    symptom_sign,
)
from attnspec.parts.steppings import Stepping, Symptom, Way

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _declare_symptom(
    cause: Cause, clauses: tuple[str, ...], symptom: Symptom, says: str, way: Way | None = None
) -> None:
    """Declare that this symptom is a sign of the cause, in any way of decoding or only in the given one."""

    @cause.recogniser(*clauses)
    def recognise(stepping: Stepping) -> Sign | None:
        return symptom_sign(stepping, symptom, says) if way in (None, stepping.way) else None


cache_sees_future = Cause(
    "cache-sees-future",
    "fault",
    summary="The causal mask is left out when there is a cache, so the tokens of a prompt see later ones.",
    help="mask whenever a call has more than one token. Only a single new token may go without.",
    wrong="is_causal = cache is None",
    right="is_causal = q.size(2) > 1",
    defect=True,
)
_declare_symptom(
    cache_sees_future, CACHE_CLAUSES, "future", f"lets a prompt see its future when it fills a cache: {WHAT_IT_SEES}."
)


cache_sees_future.mend(be_causal_for_several_queries)


cache_mask_wrong = Cause(
    "cache-mask-wrong",
    "fault",
    summary="With a cache, a token sees other keys than in the whole pass: too few, too many, or slots that are empty.",
    help="take the mask's rows at the new tokens' positions, and hide the slots that have not been written.",
    wrong="k, v = self.keys, self.values",
    right="k, v = self.keys[:, :, :end], self.values[:, :, :end]",
    defect=True,
)
_declare_symptom(
    cache_mask_wrong, CACHE_CLAUSES, "empty", "lets position {position} see slots of the cache that hold no token yet."
)
_declare_symptom(cache_mask_wrong, CACHE_CLAUSES, "mask", f"has another mask with a cache: {WHAT_IT_SEES}.")

cache_overwritten = Cause(
    "cache-overwritten",
    "fault",
    summary="New keys and values take the place of the earlier ones, and are not added to them.",
    help="join the new keys and values to the cached ones and store the result, or write them at their own positions.",
    wrong="self.keys[:, :, :length] = k",
    right="self.keys[:, :, start : start + length] = k",
    defect=True,
)
_declare_symptom(
    cache_overwritten, CACHE_CLAUSES, "dropped", f"does not keep every token in its cache: {WHAT_IT_SEES}."
)
_declare_symptom(cache_overwritten, CACHE_CLAUSES, "cut", f"loses tokens from its cache here: {WHAT_IT_SEES}.")

cache_corrupted = Cause(
    "cache-corrupted",
    "fault",
    summary="Keys or values come out of the cache changed: swapped, doubled, in another order or rotated again.",
    help="store each key and value once, as the attention is to use it, and change nothing that is read back.",
    wrong="k = rotate(torch.cat([past_k, k], 2))\npast_k = k",
    right="k = torch.cat([past_k, rotate(k, start)], 2)\npast_k = k",
    defect=True,
)
_declare_symptom(
    cache_corrupted,
    CACHE_CLAUSES,
    "changed",
    "reads other keys or values from its cache than it computed for those tokens.",
)

cache_shared = Cause(
    "cache-shared",
    "fault",
    summary="Several layers use one cache, so each attends to the keys and values of another.",
    help="give each layer a cache of its own. `[cache] * n` repeats one object.",
    wrong="caches = [{}] * len(self.layers)",
    right="caches = [{} for _ in self.layers]",
    defect=True,
)
_declare_symptom(
    cache_shared, CACHE_CLAUSES, "shared", "gives two layers one cache: the values that one stores, the other reads."
)


@cache_shared.mend
def _give_each_layer_its_own(code: Code) -> Iterator[Edit]:
    yield from build_each_anew(code)
    yield from code.with_other_indices()


cache_not_reset = Cause(
    "cache-not-reset",
    "fault",
    summary="A new sequence finds the keys, the values or the position that the last one left behind.",
    help="empty every layer's cache, and set the position to 0, before each new sequence.",
    wrong="def generate(self, tokens):\n    logits = self(tokens, use_cache=True)",
    right="def generate(self, tokens):\n    self.reset_cache()\n    logits = self(tokens, use_cache=True)",
    defect=True,
)
_declare_symptom(
    cache_not_reset, CACHE_CLAUSES, "stale", "starts a sequence with keys and values that an earlier one has left."
)


@cache_not_reset.recogniser("cache.reset")
def _remembers_the_last_sequence(stepping: Stepping) -> Sign:
    return stepping_sign(stepping, stepping.place, "starts a sequence with what the one before has left in its cache.")


@cache_not_reset.mend
def _reset_it_first(code: Code) -> Iterator[Edit]:
    """Call the class's own method for emptying its cache."""
    if isinstance(code.node, ast.FunctionDef):
        methods = (part.node.name for part in code.in_class() if isinstance(part.node, ast.FunctionDef))
        resets = (name for name in methods if re.match("_?(reset|clear).*cache", name) and name != code.node.name)
        yield from (code.first_statement.with_line_before(f"self.{name}()") for name in resets)


tokens_fed_twice = Cause(
    "tokens-fed-twice",
    "fault",
    summary="A decoding loop feeds tokens again that are already in the cache.",
    help="once the prompt is in the cache, feed only the newest token.",
    wrong="logits = self(tokens, cache)",
    right="logits = self(tokens[:, -1:], cache)",
    defect=True,
)
_declare_symptom(tokens_fed_twice, CACHE_CLAUSES, "fed twice", "feeds the model tokens that its cache already holds.")


@tokens_fed_twice.mend
def _feed_the_newest_token_alone(code: Code) -> Iterator[Edit]:
    if code.arguments and code.arguments[0].is_variable:
        yield code.arguments[0].followed_by("[:, -1:]")


positions_count_padding = Cause(
    "positions-count-padding",
    "fault",
    summary="A decoding loop takes prompts that are padded on the left, and their positions count the padding.",
    help="count only real tokens, in the prompt and in every step.",
    wrong="positions = torch.arange(length)",
    right="positions = (mask.cumsum(-1) - 1).clamp(min=0)",
    defect=True,
)
COUNTS_PADDING = "counts padding on the left among the positions."
_declare_symptom(positions_count_padding, LEFT_PADDING_CLAUSES, "position", COUNTS_PADDING, way="generate padded")

right_padding_only = Cause(
    "right-padding-only",
    "hazard",
    summary="A decoder with a cache counts padding among its positions, so prompts that are padded on the left, as a "
    "batch of them is, give other outputs than alone.",
    help="take the positions from the padding mask, or as an argument.",
    wrong="positions = torch.arange(length)",
    right="positions = (mask.cumsum(-1) - 1).clamp(min=0)",
)
_declare_symptom(right_padding_only, LEFT_PADDING_CLAUSES, "position", COUNTS_PADDING, way="padded")

cache_single_steps_only = Cause(
    "cache-single-steps-only",
    "hazard",
    summary="Single tokens after a prompt are right, and several at once are silently wrong. That breaks a second "
    "turn of a chat, a prompt in chunks, and speculative decoding.",
    help="align the causal mask to the last key, or refuse several tokens once the cache holds some.",
    wrong="y = F.scaled_dot_product_attention(q, k, v, is_causal=l_q > 1)",
    right="y = F.scaled_dot_product_attention(q, k, v, torch.ones(l_q, l_k, dtype=torch.bool).tril(l_k - l_q))",
)


@cache_single_steps_only.recogniser("cache.chunks")
def _is_wrong_in_chunks(stepping: Stepping) -> Sign:
    departure = stepping.departure()
    says = "is right for one token after a prompt, and wrong for several."
    return Sign(departure.place if departure else stepping.place, f"{says} {stepping.measured}")


@unexplained.recogniser(*CACHE_CLAUSES, *LEFT_PADDING_CLAUSES)
def _departs_otherwise(stepping: Stepping) -> Sign | None:
    departure = stepping.departure()
    says = "computes something else here than its whole pass."
    return stepping_sign(stepping, departure.place, says) if departure else None
