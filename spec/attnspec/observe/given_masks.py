"""What a call's masks and padding ask an attention to hide."""

from collections.abc import Collection

import numpy as np

from attnspec.observe.scores import Scores
from attnspec.observe.site_ends import Feed
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import FRAMES
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import on_source_side

_SLACK = 2  # by how many positions implementations may differ on where merged frames end


def padding_inputs(of_source: bool) -> set[str]:
    """The inputs through which a sequence's padding can arrive."""
    if of_source:
        return {"memory_mask", "source_keep", "source_lengths", "source"}
    return {"mask", "keep", "lengths", "tokens"}


def offered(run: Pass, padding: Collection[str]) -> set[str]:
    """The inputs that can hide something in this call. Tokens can, once their padding id is known."""
    return {name for name in run.tensors if name not in ("tokens", "source") or name in padding}


def is_padded(site: Site, names: set[str]) -> bool:
    return bool(names & padding_inputs(on_source_side(site.feeds[1].source)))


def asked(site: Site, inputs: dict[str, Array], names: set[str]) -> tuple[Array, Array]:
    """What these inputs allow each query to see, (B, 1, L, S), and which queries are real, (B, L)."""
    queries_of_source, keys_of_source = (on_source_side(feed.source) for feed in site.feeds[:2])

    def real(feed: Feed, length: int) -> Array:
        of_source = on_source_side(feed.source)
        if not names & padding_inputs(of_source):
            return np.ones((site.B, length), bool)
        keep = inputs["source_keep" if of_source else "keep"]
        if feed.source.roots <= set(FRAMES) and length < keep.shape[1]:
            return _real_after_merging(keep, length, site)
        if length > keep.shape[1]:  # a class token, in front
            keep = np.pad(keep, ((0, 0), (1, 0)), constant_values=True)
        return _cropped(keep, (length,))

    allowed = np.repeat(real(site.feeds[1], site.S)[:, None], site.L, axis=1)
    if not queries_of_source:
        for name in names & ({"memory_mask"} if keys_of_source else {"mask", "causal"}):
            allowed = allowed & _cropped(inputs[name], (site.L, site.S))
    return allowed[:, None], real(site.feeds[0], site.L)


def _real_after_merging(keep: Array, length: int, site: Site) -> Array:
    """Which positions are real once the frames have been merged into fewer.

    A position at the end may cover both frames and padding, so the attention's own count is used if it is near.
    """
    share = length * keep.mean(1)
    own = Scores(site).sees.any((1, 2)).sum(1)
    counts = own if (np.abs(own - share) <= _SLACK).all() and not keep.all() else np.ceil(share)
    real: Array = np.arange(length) < counts[:, None]
    return real


def _cropped(mask: Array, lengths: tuple[int, ...]) -> Array:
    """A model may drop its input's last token, as teacher forcing does."""
    if any(have - need not in (0, 1) for have, need in zip(mask.shape[-len(lengths) :], lengths, strict=True)):
        raise Unreadable("its attention runs over a sequence of another length than its input's")
    return mask[..., : lengths[0]] if len(lengths) == 1 else mask[..., : lengths[0], : lengths[1]]
