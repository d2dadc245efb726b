"""Causes in what is hidden, and in how it is hidden."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnspec.diagnose.common import said
from attnspec.paper import oracle
from attnspec.paper.cases import Scenario
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention, MaskBuilder, Masking
from attnspec.result import Picture
from attnspec.rules import ANY_FAULT, Diagnosis
from attnspec.subject import Place

_FILL = r"\de-?\d|inf\b|finfo|\d{3}"


def drawn(diagnosis: Diagnosis, expected: Array, observed: Array) -> Diagnosis:
    """With the who-sees-whom grids of the first head and sample in which they differ."""
    expected, observed = (grid.reshape(-1, *grid.shape[-2:]) for grid in np.broadcast_arrays(expected, observed))
    first = int((expected != observed).any((1, 2)).argmax())
    grids = (grid[first, :12, :12].astype(float).tolist() for grid in (expected, observed))
    return replace(diagnosis, picture=Picture("who sees whom", "mask", *grids))


def built_in(attention: Attention) -> Array:
    """What it hides when the caller hides nothing: everything that comes later, or nothing."""
    sees = attention.masking("open").sees
    return np.ones(sees.shape[-2:], bool) if sees.all() else np.tri(*sees.shape[-2:], dtype=bool)


def triangle(sees: Array) -> tuple[str, str] | None:
    """The cause, if a square grid is a triangle other than the causal one."""
    n = sees.shape[-1]
    if sees.any() and sees.shape[-2] != n:
        return None
    if not sees.any() or (sees == ~oracle.causal(n)).all():
        return "mask-inverted", "hides what it should show and shows what it should hide"
    for k in range(-n + 1, n - 1):
        if k and (sees == np.tri(n, k=k, dtype=bool)).all():
            if k > 0:
                return "causal-sees-future", f"lets position i see position i+{k}"
            return "causal-hides-self", "hides each position from itself, so the first one sees nothing"
        if (sees == np.tri(n, k=k, dtype=bool).T).all():
            return "causal-flipped", "lets each position see the later ones and not the earlier"
    return None


def _inverted_at(attention: Attention, masking: Masking) -> Place:
    """The attention's line if it reads every mask the wrong way round, else the line that builds this one."""
    masks = [peer.masking("masked") for peer in attention.peers]
    hiding = [m for m in masks if m.applied_at == masking.applied_at and m.how != "none"]
    everywhere = all(not m.sees[0, 0, -1, 0] for m in hiding) and len({m.built_at() for m in hiding}) > 1
    return masking.applied_at if everywhere or attention.role == "alone" else masking.built_at()


def own_pattern(attention: Attention) -> Iterator[Diagnosis]:
    masking = attention.masking("open")
    sees, expected = masking.sees, built_in(attention)
    found = triangle(sees)
    if attention.role in ("cross", "encoder") or (not sees.any() and attention.role == "alone"):
        expected = np.ones_like(expected)
    distance = np.abs(np.subtract.outer(*map(np.arange, sees.shape[-2:])))
    band = distance <= distance[sees[0, 0]].max(initial=0)
    if found and found[0] == "mask-inverted":
        diagnosis = said(found[0], _inverted_at(attention, masking), f"{found[1]}.")
    elif attention.role == "cross":
        place = attention.places["call"]
        diagnosis = said("cross-attention-mask", place, "hides real source positions in its cross-attention.")
    elif (
        band.sum() > len(band)
        and any((sees == grid).all() for grid in (band, band & expected))
        and not found
        and not band.all()
    ):
        diagnosis = said("attention-window", masking.built_at(), "lets a position see only those near it.")
    elif attention.role == "encoder":
        diagnosis = said("encoder-masked", attention.places["call"], "hides real positions from the encoder.")
    elif found:
        diagnosis = said(found[0], masking.built_at(), f"{found[1]}.")
    else:
        diagnosis = said("unexplained", masking.built_at(), "first differs at the mask: it hides a pattern of its own.")
    yield drawn(diagnosis, expected, sees)


def must_be_causal(attention: Attention) -> bool:
    """A decoder under an encoder is; so is a stack that is declared to be, or some of whose layers are."""
    if attention.role in ("cross", "encoder"):
        return False
    peers = [peer for peer in attention.peers if peer.role == attention.role]
    return (
        attention.meant_causal
        or (attention.role == "decoder" and attention.from_tokens)
        or any(not built_in(peer).all() and peer.masking("open").sees[0, 0, -1].all() for peer in peers)
        or attention.masking("open").drops_triangle
    )


def _open_future(attention: Attention, place: Place, *unless: str) -> Diagnosis:
    """Code that decodes one token at a time needs no mask then, and may apply it in training alone."""
    if attention.is_causal_in_training():
        return said("causal-only-in-training", place, "hides the future in training mode, and not in evaluation mode.")
    return said("causal-missing", place, "lets every position see the whole future.", *unless)


def _some_future(attention: Attention, masking: Masking) -> Iterator[Diagnosis]:
    """A wrong triangle, or a mask that is disobeyed, is reported by the clause that it breaks."""
    sees = masking.sees[0]
    is_own_pattern = (sees == attention.masking("open").sees[0]).all() and not triangle(sees)
    ahead = max(int(key - query) for query, key in np.argwhere(sees.any(0)))
    text, unless = f"lets position i see position i+{ahead}.", () if is_own_pattern else ANY_FAULT
    yield drawn(said("causal-sees-future", masking.built_at(), text, *unless), np.tril(sees), sees)


def in_training(attention: Attention) -> Iterator[Diagnosis]:
    usual, training = attention.masking("masked"), attention.masking_in_training()
    assert training
    if (training.sees & ~usual.sees)[0].any():  # sample 0 has no padding
        diagnosis = said("causal-missing", training.lost("causal")[1], "sees the future in training mode alone.")
    else:
        diagnosis = said("padding-leaks", training.lost("padding")[1], "sees padding in training mode alone.")
    yield drawn(diagnosis, usual.sees, training.sees)


def future(attention: Attention) -> Iterator[Diagnosis]:
    masking = attention.masking("masked")
    if not masking.sees[0].all():
        yield from _some_future(attention, masking)
        return
    inside, place = masking.lost("causal")
    if inside and not attention.is_causal_in_training():
        diagnosis = said("mask-ignored", place, "has a causal mask that does not reach its softmax.")
    else:
        diagnosis = _open_future(attention, place, "cross-attention-wiring")
    yield drawn(diagnosis, oracle.causal(masking.sees.shape[-1]), masking.sees)


def disobeyed(attention: Attention) -> Iterator[tuple[Scenario, Masking, Array]]:
    """The scenarios in which a real query sees other keys than the caller allows, with what it should see."""
    own = attention.masking("open").sees
    for scenario in attention.scenarios:
        if scenario not in ("open", "empty"):
            masking = attention.masking(scenario)
            expected = np.where(masking.real[:, None, :, None], masking.given & own, masking.sees)
            if (masking.sees != expected).any():
                yield scenario, masking, expected


def is_borrowed(sees: Array, allowed: Array) -> bool:
    """Whether every head has the grid of some sample, be it its own or not."""
    return bool((sees[:, :, None] == allowed[:, 0]).all((-1, -2)).any(-1).all())


def given(attention: Attention) -> Iterator[Diagnosis]:
    _, masking, expected = next(disobeyed(attention))
    sees, own = masking.sees, attention.masking("open").sees
    allowed = masking.given & own
    future_leaks = (sees & ~expected)[0].any()  # sample 0 has no padding
    borrowed = is_borrowed(sees, allowed)
    too_little = (expected & ~sees).any()
    if triangle(own) or (attention.role in ("cross", "encoder") and not own.all()):
        yield from own_pattern(attention)
        return
    if borrowed and (sees != own).any() and not (attention.role == "cross" and masking.from_target):
        diagnosis = said("mask-wrong-sample", masking.spread_at, "gives some heads the mask of another sample.")
    elif (sees == own).all() or (future_leaks and sees[0].all()):
        inside, place = masking.lost("causal" if future_leaks and attention.role != "alone" else "padding")
        if own.all() and attention.role != "alone" and attention.is_causal_in_training():
            diagnosis = _open_future(attention, place)
        elif inside or attention.role == "alone":
            diagnosis = said("mask-ignored", place, "is given a mask that does not reach its softmax.")
        elif future_leaks:
            diagnosis = _open_future(attention, place)
        else:
            unless = ["causal-missing", "causal-sees-future"] * (
                attention.role == "decoder" or must_be_causal(attention)
            )
            unless += ["cross-attention-wiring"] * any(p.reads != p.should_read for p in attention.projections)
            diagnosis = said(
                "padding-leaks", place, "lets real positions see padding, though there is a mask for it.", *unless
            )
    elif attention.role == "cross" and (too_little or masking.from_target):
        inside, place = masking.lost("padding")  # the line that had the source's mask, and passed on the target's
        place = place if masking.from_target and attention.padded and not inside else attention.places["call"]
        diagnosis = said(
            "cross-attention-mask",
            masking.own_mask_at or place,
            "hides real source positions in its cross-attention.",
            "padding-leaks",
        )
    elif attention.role == "encoder" and too_little and not sees[0].all():
        diagnosis = said("encoder-masked", attention.places["call"], "hides real positions from the encoder.")
    elif found := triangle(sees[0, 0]):
        diagnosis = said(
            found[0], masking.applied_at if attention.role == "alone" else masking.built_at(), f"{found[1]}."
        )
    elif not too_little and not future_leaks:
        place = masking.built_at() if not sees.any(-1).all() else masking.lost("padding")[1]
        text = "lets real positions see padding, though there is a mask for it."
        diagnosis = said("padding-leaks", place, text, "mask-fill-near-zero")
    else:
        diagnosis = said(
            "unexplained",
            masking.applied_at,
            "first differs at the mask: it hides other keys than it is told to.",
            "causal-missing",
            "cross-attention-mask",
        )
    yield drawn(diagnosis, expected, sees)


def leaky(attention: Attention) -> Iterator[Masking]:
    """The scenarios in which a hidden key has weight, or the visible ones have lost some to it."""
    for scenario in attention.scenarios:
        masking = attention.masking(scenario)
        rows = masking.sees.any(-1) & ~masking.sees.all(-1)
        weighted = ((np.abs(masking.weights) > 1e-20) | np.isposinf(masking.bias)) & ~masking.sees
        short = masking.how == "after" and (np.abs(masking.weights.sum(-1) - 1) > 1e-4)[rows].any()
        if weighted[rows].any() or short:
            yield masking


def hiding(attention: Attention) -> Iterator[Diagnosis]:
    masking = next(leaky(attention))
    place, hidden = masking.applied_at, ~masking.sees & masking.sees.any(-1, keepdims=True)
    weight, fill = np.abs(masking.weights[hidden]).max(), masking.bias[hidden].max()
    if masking.how == "after":
        least = masking.weights.sum(-1)[hidden.any(-1)].min()
        diagnosis = said("mask-after-softmax", place, f"masks after the softmax: a row's weights sum to {least:.2g}.")
    elif masking.how == "product":
        text = f"multiplies its scores by the mask; a score of 0 is not hidden, and gets weight {weight:.2f}."
        diagnosis = said("mask-multiplied", place, text)
    elif abs(fill) < 50:
        text = f"sets hidden scores to {fill:.3g}, not −∞, so a hidden key still gets weight {weight:.2g}."
        diagnosis = said("mask-fill-near-zero", attention.behind(place, _FILL), text)
    elif fill > 0:
        text = f"sets hidden scores to {fill:+.3g}, not −∞, so the hidden keys take all the weight."
        diagnosis = said("mask-fill-positive", attention.behind(place, _FILL), text)
    else:
        text = f"first differs at the mask: hidden scores become {fill:.3g}, and get weight {weight:.2g}."
        diagnosis = said("unexplained", place, text, *ANY_FAULT)
    yield drawn(diagnosis, masking.sees, masking.sees | (np.abs(masking.weights) > 1e-20))


def no_padding(attention: Attention) -> Iterator[Diagnosis]:
    place = next(peer for peer in attention.peers if not peer.padded).places["top"]
    yield said("no-padding-mask", place, "has no padding mask, so in a padded batch the padding moves real outputs.")


def padded_queries(attention: Attention) -> Iterator[Diagnosis]:
    text = "hides padding as queries and not as keys, which is harmless only when the padding is on the right."
    yield said("padding-on-queries", attention.masking("masked").padding_at, text)


def half_overflow(attention: Attention) -> Iterator[Diagnosis]:
    masking = attention.masking("masked")
    text = f"fills with {masking.fill:g}, which raises in float16, whose lowest number is −65504."
    yield said("fill-overflows-half", attention.behind(masking.applied_at, _FILL), text)


def empty_row(attention: Attention) -> Iterator[Diagnosis]:
    place = attention.masking("masked").applied_at
    yield said("empty-row-nan", place, "gives NaN for a query that may see no key, as left padding makes one.")


def valid_masks(builder: MaskBuilder) -> list[Array]:
    order, keys = oracle.causal(builder.keep.shape[1]), builder.keep[:, None, :]
    return [np.broadcast_to(mask, builder.allows.shape) for mask in (order, keys, order & keys)]


def is_valid(builder: MaskBuilder, allows: Array) -> bool:
    return any((allows == mask)[builder.keep].all() for mask in valid_masks(builder))


def built(builder: MaskBuilder) -> Iterator[Diagnosis]:
    allows, place = builder.allows, builder.place
    expected = valid_masks(builder)[1 if (allows[0] == allows[0, 0, 0]).all() else 0]
    if builder.has_triangle and allows[0].all():
        diagnosis = said("causal-missing", builder.joined_at, "makes a triangle, yet its mask hides no later position.")
        expected = valid_masks(builder)[0]
    elif is_valid(builder, ~allows):
        diagnosis = said(
            "mask-inverted", place, "marks the positions the other way round than the attention reads them."
        )
    elif found := triangle(allows[0]):
        diagnosis = said(found[0], place, f"{found[1]}.")
    elif allows[0].all() and not allows.all():
        diagnosis = said("padding-leaks", place, "leaves padding visible to real positions.")
    else:
        diagnosis = said("unexplained", place, "builds a mask that is neither causal nor a padding mask.")
    yield drawn(replace(diagnosis, unless=ANY_FAULT) if builder.composite else diagnosis, expected, allows)
