"""Hold a key/value cache, a greedy search or a beam search to the clauses."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnspec.callables import Parts, offered_at
from attnspec.loops.caches import Cache
from attnspec.loops.searches import Search
from attnspec.loops.toys import VOCABULARY, Tokens
from attnspec.subject import Offer, Part


def decoding(
    *,
    greedy: Callable[[Any, Tensor], Any] | None = None,
    beam: Callable[[Any, Tensor], Any] | None = None,
    alpha: float = 0.6,
    uncached: Callable[[Tensor, Tensor], Tensor] | None = None,
    cached: Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]] | None = None,
    reorder: Callable[[Any, Tensor], Any] | None = None,
    chunks: bool = False,
    pad_id: int = 0,
    start_id: int = 1,
    end_id: int = 2,
) -> Offer:
    """Offer any of these. docs/training.md has an example of each.

    greedy(model, source) and beam(model, source) give the ids of one output. model(prefixes) takes (N, t) ids that
        begin with the start token, and gives (N, V) log-probabilities of the next. The beam is 4 or wider, and
        `alpha` says what its length penalty was set up with.
    uncached(source, target) gives (B, T, V) logits, and cached(source, new_tokens, state) gives the new tokens'
        logits and the next state; the first state is None. `chunks` says that it takes several tokens at a time.
    reorder(state, rows) makes sample i go on from what was sample rows[i], and gives the new state or None.
    """
    tokens = Tokens(pad_id, start_id, end_id)
    if any(token not in range(VOCABULARY) for token in tokens) or start_id == end_id:
        given = f"pad_id={pad_id!r}, start_id={start_id!r}, end_id={end_id!r}"
        raise ValueError(f"{given}, but should be ids from 0 to {VOCABULARY - 1}, and the last two should differ")
    if not 0 <= alpha <= 1.5:
        raise ValueError(f"alpha={alpha!r}, but should be from 0 to 1.5")
    parts: list[tuple[str, Part]] = [
        ("search", Search(offered_at(function, role), function, role, tokens, alpha))
        for role, function in (("greedy", greedy), ("beam", beam))
        if function is not None
    ]
    if uncached is not None and cached is not None:
        parts.append(("cache", Cache(offered_at(cached, "cached"), uncached, cached, reorder, chunks, tokens)))
    elif (uncached, cached, reorder) != (None, None, None):
        raise ValueError("a cache is checked by comparing two ways to decode: give both uncached= and cached=")
    return Parts(parts)
