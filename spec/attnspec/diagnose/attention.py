"""Causes in the projections, the heads, the scale and the softmax."""

from collections.abc import Iterator
from math import isclose, sqrt

import numpy as np

from attnspec.diagnose.common import remembered, said
from attnspec.paper import oracle
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close, is_affine
from attnspec.parts.attention import Attention, Projection
from attnspec.rules import Diagnosis

ROOT = r"sqrt|\*\*|pow\(|scal(?!ed)\w* = "


@remembered
def is_rotated(projection: Projection) -> bool:
    """Each position's vector is turned by its own angle and keeps its length."""
    rows = projection.uniform
    lengths = np.linalg.norm(rows, axis=-1)
    turned = not close(rows, np.broadcast_to(rows[:, :, :1], rows.shape))
    numbers = np.abs(projection.after(np.ones(projection.width)) - projection.after(np.zeros(projection.width)))
    mixes = not close(numbers, numbers.max())  # a rearrangement, right or wrong, would keep every number
    return turned and mixes and close(lengths, np.broadcast_to(lengths[:, :, :1], lengths.shape))


@remembered
def is_normalised(projection: Projection) -> bool:
    numbers = np.random.default_rng(0).normal(scale=50, size=projection.width)
    first, second = projection.after(numbers), projection.after(3 * numbers)
    return (
        close(first, second, 1e-2)
        and len(np.unique(first.round(2))) > 8
        and not close(projection.after(numbers + 25 * (numbers > 0)), first, 1e-2)
    )


@remembered
def is_plain(projection: Projection) -> bool:
    """Between the linear map and the product there are only rearrangements and a constant factor."""
    ones, zeros = (projection.after(np.full(projection.width, value)) for value in (1.0, 0.0))
    return is_affine(projection.after, projection.width) and close(ones - zeros, float((ones - zeros).mean()))


def has_positions(attention: Attention) -> bool:
    return is_rotated(attention.projections[0]) or not is_unbiased(attention)


def has_papers_scores(attention: Attention) -> bool:
    """No variant is at work between Q and K and the softmax."""
    variant = attention.scale_is_learned or "tanh" in attention.score_ops or is_normalised(attention.projections[0])
    return is_unbiased(attention) and not variant


def projections(attention: Attention) -> Iterator[Diagnosis]:
    q, k, _ = attention.projections
    for p in attention.projections:
        if not p.projected and needs_projections(attention):
            cause = "qkv-mixed-up" if any(other.projected for other in attention.projections) else "projection-missing"
            how = "and drops the projection that it computes" if p.dropped_at else "with no projection"
            yield said(cause, p.dropped_at or p.place, f"uses its input as {p.name}, {how}.")
            return
        if is_plain(p):
            continue
        if p.name != "V" and is_normalised(p):
            yield said("qk-norm", p.changed_at, "normalises its queries and keys before their product.")
        elif not is_affine(p.after, p.width):
            yield said("projection-nonlinear", p.changed_at, f"passes {p.name} through a function that is not linear.")
            return
        elif p.name != "V" and is_rotated(q) and is_rotated(k):
            yield said("pe-rotary", p.changed_at, "turns its queries and keys by their positions.")
        else:
            yield said(
                "unexplained", p.changed_at, f"first differs at the projections: {p.name} is changed after its map."
            )
            return
    if is_rotated(q) and is_rotated(k) and is_normalised(q):
        yield said("pe-rotary", q.changed_at, "turns its queries and keys by their positions.")


def needs_projections(attention: Attention) -> bool:
    """Eq. 1 alone has none. A model may project for its attention, so that is judged when the model is run."""
    return attention.role != "alone" or (not attention.partial and any(p.projected for p in attention.projections))


def may_be_handed_projections(attention: Attention) -> bool:
    """By itself, it projects its queries, and takes keys and values that are two more inputs as they come."""
    q, k, v = attention.projections
    as_given = not any(p.projected or p.dropped_at for p in (k, v)) and attention.takes_three
    return attention.role == "alone" and not attention.partial and q.projected and as_given


def twins(attention: Attention) -> tuple[Projection, Projection] | None:
    """Two of Q, K and V that are the same function of their input."""
    for i, j in ((0, 1), (0, 2), (1, 2)):
        a, b = attention.projections[i], attention.projections[j]
        first, second = (p.uniform.reshape(-1, p.uniform.shape[-1]) for p in (a, b))
        if a.projected and b.projected and first.shape[1] == second.shape[1] > 1 and np.ptp(second[0]) > 0:
            nearest = np.abs(first - second[0]).max(-1).argmin()
            if close(first[nearest], second[0]):
                return a, b
    return None


def inputs(attention: Attention) -> Iterator[Diagnosis]:
    wrong = next((p for p in attention.projections if p.reads != p.should_read), None)
    if wrong:
        reads = ", ".join(f"{p.name} from {p.reads}" for p in attention.projections)
        crossed = attention.role == "cross" or attention.projections[1].reads == attention.projections[2].reads
        cause = (
            "cross-attention-wiring"
            if wrong.passed_at and attention.role in ("cross", "decoder") and crossed
            else "qkv-mixed-up"
        )
        text = f"computes {reads}; {wrong.name} should come from {wrong.should_read}."
        # A layer's output that is passed on as the memory no longer looks like one.
        unless = ["layers-not-chained"] * (attention.role == "decoder" and crossed)
        product = attention.places["product"]
        # A map that lies with the encoder is right to read the memory: the mistake is in how its result is used.
        afar = attention.role == "cross" and wrong.name == "Q" and wrong.place.component != product.component
        yield said(cause, wrong.passed_at or (product if afar else wrong.place), text, *unless)
    elif pair := twins(attention):
        first, second = pair
        if first.named_for == {second.name} and first.place != second.place:
            yield said("qkv-mixed-up", first.place, f"computes {first.name} with the weights of {second.name}.")
        else:
            yield said("qkv-mixed-up", second.parts_at, f"computes {second.name} with the weights of {first.name}.")


def is_split(attention: Attention, p: Projection) -> bool:
    """Each row holds its own position, and a head is the same map at every position."""
    s, length = attention.sizes, attention.sizes.L if p.name == "Q" else attention.sizes.S
    grid = np.stack(np.meshgrid(np.arange(s.B), np.arange(length), indexing="ij"), -1)
    expected = grid[:, None] if p.name == "Q" else grid[:, None, None]
    if p.positions.shape[-2] != length or not (p.positions == expected).all():
        return False
    lengths = p.lengths.reshape(s.B, s.h, -1)
    return not p.projected or not is_plain(p) or close(lengths, np.broadcast_to(lengths[:1, :, :1], lengths.shape))


def split(attention: Attention) -> Iterator[Diagnosis]:
    keys = attention.projections[1].positions[0, 0, 0]
    if len(keys) > 1 and keys[:, 0].tolist() == list(range(attention.sizes.B)) and len(set(keys[:, 1])) == 1:
        text = "attends across the samples of the batch: a query's keys are the same position of every sample."
        yield said("attention-batch-axis", attention.places["outer"], text)
        return
    wrong = [p for p in attention.projections if not is_split(attention, p)]
    p = next((p for p in wrong if p.name != "Q"), wrong[0])
    rows = p.positions[0, 0] if p.name == "Q" else p.positions[0, 0, 0]
    if (rows < 0).any():
        yield said("unexplained", p.changed_at, f"first differs at the projections: a row of {p.name} mixes positions.")
        return
    first = f"the first head's rows of {p.name} come from positions {rows[:, 1].tolist()[:8]}"
    evidence = first if rows[:, 1].tolist() != list(range(len(rows))) else f"a head's {p.name} is another's in places"
    yield said("heads-split", wrong[0].split_at, f"mixes positions with heads when it splits: {evidence}.")


def distinct_heads(p: Projection) -> int:
    firsts = p.uniform[0, :, 0]
    return sum(not any(close(row, other) for other in firsts[:i]) for i, row in enumerate(firsts))


def own_matrices(attention: Attention) -> Iterator[Diagnosis]:
    h = attention.sizes.h
    q, k, v = attention.projections
    if sliced := [p for p in attention.projections if not p.whole]:
        first = min(sliced, key=lambda p: p.place.line or 0)
        text = "cuts its input into heads before projecting it, so each head sees only a slice of d_model."
        yield said("heads-share-projection", first.place, text)
    elif distinct_heads(q) < h:
        yield said("heads-share-projection", q.made_at(), f"has {h} heads but {distinct_heads(q)} different W^Q.")
    elif distinct_heads(k) != distinct_heads(v):
        text = f"first differs at the heads: {h} of them have {distinct_heads(k)} keys and {distinct_heads(v)} values."
        yield said("unexplained", attention.places["mix" if distinct_heads(v) < h else "product"], text)
    else:
        yield said("grouped-query", k.place, f"shares {distinct_heads(k)} keys and values among {h} query heads.")


def measured_factor(attention: Attention) -> float:
    visible = attention.factor[attention.visible]
    return float(np.median(visible)) if visible.size else 0.0


def scale(attention: Attention) -> Iterator[Diagnosis]:
    s, factor = attention.sizes, measured_factor(attention)
    if any(is_affine(p.after, p.width) and not is_plain(p) and not is_rotated(p) for p in attention.projections[:2]):
        yield from projections(attention)  # the factor cannot be told from what is done to Q or K
        return
    place = attention.places["scale"]
    if place == attention.places["first scale"]:  # scaled once, so the mistake is in the number
        place = attention.behind(place, ROOT)
    q, k = attention.q, attention.k
    products = (q @ k.swapaxes(-1, -2))[attention.visible]
    linear = all(close(attention.score(q * n, k)[attention.visible], factor * n * products) for n in (1, 4))
    paper = f"the paper divides by √d_k = {sqrt(s.d_k):.4g}."
    if attention.scale_is_learned:
        yield said("scale-learned", place, "multiplies its scores by a learned factor.")
    elif not linear:
        small = close(attention.score(q / 10, k)[attention.visible], factor * products / 10, 1e-2)
        if small and "tanh" in attention.score_ops:
            yield said("scores-capped", attention.places["scores"], "caps its scores with tanh.")
        else:
            yield said(
                "unexplained", attention.places["scores"], "first differs at the scores: they are no multiple of QKᵀ."
            )
            return
    if attention.scale_is_learned or isclose(factor, s.d_k**-0.5, rel_tol=2e-3 if not linear else 1e-4):
        return
    if attention.bias_is_learned and any(isclose(factor, (n * s.d_k) ** -0.5, rel_tol=1e-4) for n in (2, 3)):
        yield said("pe-relative", place, "adds terms for the positions to its scores, and scales for their number.")
    elif is_normalised(attention.projections[0]):
        yield said("qk-norm", place, "normalises its queries and keys, and has a scale of its own.")
    elif isclose(factor, 1, rel_tol=1e-4):
        yield said(
            "scale-missing", attention.places["scale"], f"does not scale its scores; {paper}", "scale-after-softmax"
        )
    elif any(isclose(factor, width**-0.5, rel_tol=1e-4) for width in (s.d_model, s.h * s.d_k)):
        yield said("scale-d-model", place, f"divides its scores by {1 / factor:.4g} = √d_model; {paper}")
    else:
        rivals = {"d_k": s.d_k, "√d_v": sqrt(s.d_v), "√h": sqrt(s.h), "h": s.h, "√L": sqrt(s.L), "√L_k": sqrt(s.S)}
        rivals |= {
            "1/√d_k": s.d_k**-0.5,
            "d_model": s.d_model,
            "d_k/2": s.d_k / 2,
            "d_k²": s.d_k**2,
            "⁴√d_k": s.d_k**0.25,
        }
        name = next((f" = {name}" for name, value in rivals.items() if isclose(factor * value, 1, rel_tol=1e-4)), "")
        yield said(
            "scale-wrong",
            place,
            f"divides its scores by {1 / factor if factor else np.inf:.4g}{name}; {paper}",
            "state-mutated",
        )


def _row_centred(attention: Attention) -> Array:
    bias = np.where(attention.visible, attention.bias, -np.inf)
    top = bias.max(-1, keepdims=True)
    return np.where(attention.visible, bias - np.where(np.isfinite(top), top, 0), 0)


def is_unbiased(attention: Attention) -> bool:
    """A constant in a row changes no weight."""
    return bool((np.abs(_row_centred(attention)) < 1e-5).all())


def bias(attention: Attention) -> Iterator[Diagnosis]:
    centred, seen = _row_centred(attention), attention.visible
    slopes = np.diff(centred, axis=-1)[..., :-1, :-1], np.diff(centred, axis=-1)[..., 1:, 1:]
    both = seen[..., :-1, :-2] & seen[..., :-1, 1:-1] & seen[..., 1:, 1:-1] & seen[..., 1:, 2:]
    by_distance = close(slopes[0][both], slopes[1][both])
    if np.isfinite(centred).all() and (attention.bias_is_learned or by_distance):
        yield said("pe-relative", attention.places["scores"], "adds a position bias to its scores.")
    else:
        yield said(
            "unexplained", attention.places["scores"], "first differs at the scores: something is added to them."
        )


def softmax(attention: Attention) -> Iterator[Diagnosis]:
    place, weights = attention.places["softmax"], attention.softmax
    axes = {"the queries": 2, "the heads": 1, "the batch": 0}
    over = next((name for name, axis in axes.items() if close(weights, oracle.softmax(attention.logits, axis))), None)
    q, k, seen = attention.q, attention.k, attention.visible
    if not attention.softmax_ops and close(attention.score(-2 * q, k)[seen], -2 * attention.score(q, k)[seen]):
        yield said("softmax-missing", attention.places["mix"], "multiplies V by its scores, with no softmax.")
    elif np.isposinf(attention.logits).any():
        yield said("unexplained", place, "first differs at the weights: a score is infinite.", "mask-fill-positive")
    elif over or (attention.softmax_ops == ["softmax"] and not close(weights.sum(-1), 1)):
        sums = weights.sum(-1)
        evidence = f"a query's weights sum to between {np.nanmin(sums):.2f} and {np.nanmax(sums):.2f}, not to 1."
        yield said("softmax-axis", place, f"takes the softmax over {over or 'another axis than the keys'}: {evidence}")
    else:
        yield said("unexplained", place, "first differs at the weights: they are not the softmax of the scores.")


def weights(attention: Attention) -> Iterator[Diagnosis]:
    seen = attention.visible & (attention.softmax > 1e-6)
    ratios, place = attention.weights[seen] / attention.softmax[seen], attention.places["weights"]
    if np.isposinf(attention.logits).any():
        yield from softmax(attention)
    elif ratios.size and close(ratios, float(ratios.mean())):
        text = f"multiplies its weights by {ratios.mean():.4g} after the softmax, so they no longer sum to 1."
        yield said("scale-after-softmax", place, text)
    else:
        yield said("unexplained", place, "first differs at the weights: they are changed after the softmax.")


def merge(attention: Attention) -> Iterator[Diagnosis]:
    text = "mixes positions with heads when it joins them: an output position is not made of its own heads, in order."
    yield said("heads-merge", attention.places["merge"], text)


def output(attention: Attention) -> Iterator[Diagnosis]:
    shape, place = attention.heads.shape, attention.places["output"]
    if not is_affine(lambda flat: attention.combine(flat.reshape(shape)), attention.heads.size):
        yield said("projection-nonlinear", place, "passes its output through a function that is not linear.")
    elif not attention.has_w_o:
        yield said(
            "output-projection-missing", place, f"has {shape[1]} heads and no W^O to combine them.", "heads-merge"
        )
    else:
        text = "first differs at the concatenation: the heads do not each have their own rows of W^O."
        yield said("unexplained", attention.places["merge"], text, "heads-merge")


def unstable(attention: Attention) -> Iterator[Diagnosis]:
    text = "gives NaN once a score passes about 88, since it takes exp without subtracting the maximum."
    yield said("softmax-unstable", attention.places["softmax"], text)
