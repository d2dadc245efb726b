"""Causes in a feed-forward, a norm, the embeddings and the positions."""

from collections.abc import Iterator
from dataclasses import replace
from math import isclose, sqrt

import numpy as np

from attnspec.diagnose.attention import ROOT
from attnspec.diagnose.common import said
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close, is_affine
from attnspec.parts.embeddings import Embedding, Logits
from attnspec.parts.layers import FeedForward, Norm
from attnspec.result import Picture
from attnspec.rules import Diagnosis

_POWER = r"^(?!.*0\.5).*(\*\*|pow(er)?\(|exp\(|log(space)?\()"
_OFFSETS = 8  # some count positions from 1, or from just after the padding id


def is_position_wise(function: Map, x: Array) -> bool:
    """Change one position, and only that one moves; and equal inputs give equal outputs."""
    changed = x.copy()
    changed[0, 1] = changed[-1, 0]
    expected = function(x).copy()
    expected[0, 1] = expected[-1, 0]
    return close(function(changed), expected)


def activation(network: FeedForward) -> Iterator[Diagnosis]:
    if not is_affine(network.ending, network.ending_width):
        yield said("ffn-activation-last", network.last_place, "applies an activation after its last linear map.")
    elif is_affine(network.activation, network.hidden_width):
        yield said("ffn-no-activation", network.place, "has no activation, so its two maps are one linear map.")
    elif network.normed:
        yield said("extra-norm", network.place, "has a norm between its two linear maps.")
    elif network.gated or _is_elementwise(network):
        yield said("ffn-other-activation", network.place, "has another activation than ReLU.")
    else:
        yield said("unexplained", network.place, "first differs at the activation, which mixes the hidden units.")


def _is_elementwise(network: FeedForward) -> bool:
    x = np.linspace(-3, 3, network.hidden_width)
    moved = network.activation(np.append(x[:-1], 1.0)) != network.activation(x)
    return bool(moved.sum() <= 1)


def gains(norm: Norm, normalised: Array, wide: Array) -> list[float]:
    """If the norm is gain · normalised + bias: its gain over each parameter that could be it. One should be 1."""
    x, y = (values.reshape(-1, values.shape[-1]) for values in (normalised, norm.run(wide)))
    if x.shape != y.shape:
        return []
    gain = ((x - x.mean(0)) * (y - y.mean(0))).mean(0) / x.var(0)
    if not close(y, gain * x + (y - gain * x).mean(0)):
        return []
    stated = [p + shift for p in norm.parameters if p.size in (1, gain.size) for shift in (0, 1)] + [np.ones(1)]
    return [float(np.median(gain / p)) for p in stated if p.all() and close(gain / p, float(np.median(gain / p)))]


def widened(norm: Norm) -> Array:
    """So large that no epsilon matters, with a mean to remove."""
    wide: Array = 30 * norm.input + 10
    return wide


def _response(norm: Norm, x: Array) -> float:
    """The size of the output, without the bias."""
    return float(np.linalg.norm(norm.run(x) - norm.run(-x)))


def has_epsilon_outside(norm: Norm) -> bool:
    """σ + ε and √(σ² + ε) part ways as σ shrinks."""
    unit = oracle.layer_norm(norm.input, np.ones(1), np.zeros(1), 0)

    full = _response(norm, 100 * unit)
    for sigma in 10.0 ** -np.arange(1, 13):
        if 0.02 < (first := _response(norm, sigma * unit) / full) < 0.9:
            return isclose((1 / first - 1) * 2, full / _response(norm, sigma / 2 * unit) - 1, rel_tol=0.02)
    return False


def large_epsilon(norm: Norm) -> float | None:
    """The ε, if it is a norm once the input is so large that even that ε does not matter."""
    unit = oracle.layer_norm(norm.input, np.ones(1), np.zeros(1), 0)
    vast = gains(norm, unit, 1e8 * unit)
    factors = [f for f in (1, sqrt(1 - 1 / unit.shape[-1])) if any(close(ratio, f) for ratio in vast)]
    if not factors:
        return None
    # Read as σ + ε and as √(σ² + ε), from how much of the output is left at two values of σ.
    left = {sigma: _response(norm, sigma * unit) / _response(norm, 1e8 * unit) for sigma in (1, 10)}
    for power in (2, 1) if all(left.values()) else ():
        first, second = ((sigma / factors[0]) ** power * (share**-power - 1) for sigma, share in left.items())
        if first > 0 and isclose(first, second, rel_tol=0.02):
            return first
    return None


def normalisation(norm: Norm) -> Iterator[Diagnosis]:
    wide, width = widened(norm), norm.input.shape[-1]
    ratios = gains(norm, oracle.layer_norm(wide, np.ones(1), np.zeros(1), 0), wide)
    if norm.op == "tanh":
        yield said("norm-tanh", norm.place, "has gain · tanh(αx) + bias in place of a norm.")
    elif norm.op in ("batch_norm", "instance_norm") or not is_position_wise(norm.run, norm.input):
        yield said(
            "norm-axis",
            norm.statistics_at,
            "normalises across positions or samples, not over each position's features.",
        )
    elif any(close(ratio, sqrt(1 - 1 / width)) for ratio in ratios):
        yield said("norm-unbiased-std", norm.statistics_at, "divides by the unbiased standard deviation.")
    elif any(close(ratio, 1) for ratio in ratios):
        yield said("norm-unbiased-std", norm.place, "adds its epsilon outside the square root.")
    elif gains(norm, wide / np.sqrt((wide**2).mean(-1, keepdims=True)), wide):
        yield said("rms-norm", norm.place, "divides by the root mean square and does not subtract the mean.")
    elif epsilon := large_epsilon(norm):
        yield said(
            "norm-epsilon-large", norm.built_at(), f"has a norm with ε = {epsilon:.3g}, which hardly normalises."
        )
    else:
        yield said("unexplained", norm.place, "first differs at the norm: it is not gain · (x − mean) / σ + bias.")


def no_epsilon(norm: Norm) -> Iterator[Diagnosis]:
    yield said("norm-no-epsilon", norm.place, "gives NaN for a position whose features are all equal.")


def embedding_scale(embedding: Embedding) -> Iterator[Diagnosis]:
    gain, root = embedding.gain or 0, sqrt(embedding.table.shape[-1])
    if embedding.shift:
        place, shift = embedding.shift
        text = f"adds {shift:.4g} to its embeddings; the paper multiplies them by √d_model = {root:.4g}."
        yield said("embedding-scale-wrong", place, text)
    elif isclose(gain, 1, rel_tol=1e-4):
        yield said("embedding-unscaled", embedding.place, "does not multiply its embeddings by √d_model.")
    else:
        text = f"multiplies its embeddings by {gain:.4g}; the paper multiplies by √d_model = {root:.4g}."
        yield said("embedding-scale-wrong", embedding.behind_gain(ROOT), text)


def rows_of(table: Array, reference: Array) -> list[int] | None:
    """For each row of the table, the position at which the reference has it."""
    distances = np.abs(table[:, None] - reference).max(-1)
    return distances.argmin(1).tolist() if (distances.min(1) < 1e-4).all() else None


def is_table(embedding: Embedding, reference: Array) -> bool:
    """Every sample gets consecutive rows of the reference; or, where the ids are typed in, different ones."""
    rows = rows_of(embedding.table[0], reference)
    if rows is None or not close(embedding.table, np.broadcast_to(embedding.table[0], embedding.table.shape)):
        return False
    return (np.diff(rows) == 1).all().item() or (embedding.fixed_length() and len(set(rows)) == len(rows))


def sinusoids(embedding: Embedding) -> Array:
    return oracle.sinusoids(embedding.table.shape[1] + _OFFSETS, embedding.table.shape[2])


def varies(embedding: Embedding) -> bool:
    return not close(embedding.table, np.broadcast_to(embedding.table[:1, :1], embedding.table.shape))


def no_positions(embedding: Embedding) -> Iterator[Diagnosis]:
    yield said(
        "pe-not-added", embedding.table_place, "gives a stack no positions, so it cannot tell the order of its tokens."
    )


def positions(embedding: Embedding) -> Iterator[Diagnosis]:
    table, place = embedding.table, embedding.table_place
    _, length, width = table.shape
    paper = sinusoids(embedding)
    angles = np.arange(len(paper))[:, None] * 10000.0 ** (-np.arange(width // 2) / max(width // 2 - 1, 1))
    halves = [np.hstack([paper[:, 0::2], paper[:, 1::2]]), np.hstack([np.sin(angles), np.cos(angles)])]
    if embedding.turned:
        diagnosis = said("pe-rotary", embedding.place, "turns its embeddings, not its queries and keys, by position.")
    elif close(table, np.broadcast_to(table[:, :1], table.shape)) and not close(table[0], table[-1]):
        text = "takes positions along the axis that its attention treats as the batch: a sample's tokens all get one."
        diagnosis = said("pe-batch-axis", place, text)
    elif embedding.learned:
        diagnosis = said("pe-learned", place, "learns its positions.")
    elif any(half.shape[1] == width and is_table(embedding, half) for half in halves):
        diagnosis = said("pe-concatenated", place, "puts all the sines before all the cosines.")
    elif is_table(replace(embedding, table=table / sqrt(width)), paper):
        diagnosis = said(
            "embedding-scale-wrong", embedding.place, "multiplies the positions by √d_model along with the embeddings."
        )
    elif len(embedding.sums) > 1 and is_table(replace(embedding, table=table / 2), paper):
        diagnosis = said("pe-added-twice", embedding.sums[-1], "adds the positions to vectors that have them already.")
    else:
        diagnosis = _frequencies(embedding)
    shown = (paper[:length, :32].tolist(), np.nan_to_num(table[0, :, :32]).tolist())
    yield replace(diagnosis, picture=Picture("positions by column", "positions", *shown))


def _starts_with_other_waves(embedding: Embedding, waves: Array) -> bool:
    """Frequencies that grow are soon lost in rounding: only the first can be read, though each pair is on a circle."""
    table = embedding.table[0]
    first, paper = table[:, :4], sinusoids(embedding)[: len(table), :4]
    radii = np.hypot(table[:, 0:-1:2], table[:, 1::2])
    return close(radii, 1) and close(first, waves[:, :4], 2e-2) and not close(first, paper, 2e-2)


def _frequencies(embedding: Embedding) -> Diagnosis:
    """If each column is a sine or cosine of position times a frequency, what is wrong with the frequencies."""
    table = embedding.table[0]
    length, width = table.shape
    place = embedding.behind(embedding.table_place, _POWER)
    columns = np.arange(width)
    for sine in (columns % 2 == 0, columns < width // 2):
        # sin(2ω) = 2 sin(ω) cos(ω), and cos(ω) is itself the second row.
        with np.errstate(invalid="ignore", divide="ignore"):
            rates = np.where(sine, np.arctan2(table[1], table[2] / (2 * table[1])), np.arccos(np.clip(table[1], -1, 1)))
        rates = np.nan_to_num(rates)
        angles = np.arange(length)[:, None] * rates
        waves = np.where(sine, np.sin(angles), np.cos(angles))
        if close(table, waves, 2e-2) or _starts_with_other_waves(embedding, waves):
            break
    else:
        sines_are_right = close(table[:, 0::2], sinusoids(embedding)[:length, 0::2])
        place = embedding.behind(embedding.table_place, r"1::2|\+ ?1\]|cos\(" if sines_are_right else r"(sin|cos)\(")
        place = embedding.behind(place, r"sin\(") if place is embedding.table_place else place
        no_cosines = sines_are_right and close(table[:, 1::2], table[:, 0 : width - 1 : 2])
        what = "the odd columns hold sines, not cosines" if no_cosines else "they are not the paper's sinusoids"
        return said("unexplained", place, f"first differs at the positions: {what}.")
    sines, cosines = rates[sine][: width // 2], rates[~sine][: width // 2]
    base = float(np.abs(sines[1])) ** (-width / 2) if width > 3 and 1e-9 < abs(sines[1]) < 1 else 0.0
    geometric = (
        base and close(sines, base ** (-2 * np.arange(len(sines)) / width), 1e-3) and close(cosines, sines, 2e-3)
    )
    written = embedding.behind(place, r"\b(10_?000(\.0*)?|1e\+?0?4)\b(?![\d_])")
    as_papers = written is not place  # then the base is right, and it is the exponent that makes it look like another
    if geometric and not as_papers:
        return said(
            "pe-base", embedding.behind(place, r"\b\d{2,}|\de\d"), f"has sinusoids of base {base:.4g}, not 10000."
        )
    if close(sines, oracle.frequencies(width)[0::2][: len(sines)], 1e-3):  # only the cosines are wrong
        cosine = embedding.behind(embedding.table_place, r"cos\(")
        place = embedding.behind(cosine, _POWER) if cosine is not embedding.table_place else place
    elif close(sines, oracle.frequencies(width)[0::2][: len(sines)] ** 2, 1e-3):  # the exponent is doubled
        place = embedding.behind(place, r"(?<![\w.])2(\.0?)? ?\*(?!\*)|(?<!\*)\* ?2\b")
    found, paper = (", ".join(f"{rate:.3g}" for rate in row[:4]) for row in (rates, oracle.frequencies(width)))
    return said("pe-exponent", place, f"gives its first columns the frequencies {found}; the paper's are {paper}.")


def embedding_norm(embedding: Embedding) -> Iterator[Diagnosis]:
    yield said("embedding-norm", embedding.norm or embedding.place, "normalises its embeddings before the first layer.")


def loose_table(embedding: Embedding) -> Iterator[Diagnosis]:
    text = "keeps its table as a plain attribute, which `.to(device)` leaves behind."
    yield said("pe-not-buffer", embedding.loose or embedding.place, text)


def embedding_dropout(embedding: Embedding) -> Iterator[Diagnosis]:
    yield said("dropout-placement", embedding.table_place, "has no dropout on the sum of embeddings and positions.")


def untied(logits: Logits) -> Iterator[Diagnosis]:
    yield said("embedding-untied", logits.place, f"has {logits.matrices} matrices for its embeddings and logits.")


def scaled(logits: Logits) -> Iterator[Diagnosis]:
    yield said("logits-scaled", logits.scaled_at or logits.place, "multiplies its logits by a constant.")


def probabilities(logits: Logits) -> Iterator[Diagnosis]:
    text = "returns probabilities; cross-entropy would take the softmax of them again."
    yield said("output-is-probabilities", logits.last_place, text)
