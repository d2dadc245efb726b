"""Formulas as plain functions, judged by their outputs. `attnspec vectors` exports the same cases."""

from functools import partial
from itertools import product
from math import sqrt

import numpy as np

from attnspec.paper.oracle import attention, feed_forward, layer_norm, merge, multi_head, softmax, split
from attnspec.paper.tolerance import difference, error
from attnspec.rules import NotApplicable, clause

EPSILON = 1e-6  # the cases are so large that any small epsilon gives the same result
norm = partial(layer_norm, epsilon=EPSILON)


def assert_computes(function, clause_id, formula, *equally_right):
    """On all of that clause's cases, the function's outputs are the formula's, or all are those of one other."""
    outputs = {case: output for case, output in function.outputs.items() if case.clause == clause_id}
    if not outputs:
        raise NotApplicable

    def first_difference(candidate):
        for case, output in outputs.items():
            expected = candidate(*case.inputs.values())
            if error(output, expected) > function.tolerance:
                return f"On {case.id}, {difference(output, expected, 'out')}."
        return None

    from_the_formula = first_difference(formula)
    assert not from_the_formula or not all(map(first_difference, equally_right)), from_the_formula


@clause("function.answers", paper="3")
def test_a_function_answers_every_valid_input(function):
    """A formula holds at every size: for one query or many, and for more keys than queries."""
    for case, failure in function.failures.items():
        assert failure.in_doubt, f"On {case.id} it {failure}."
    function.require_answers()


@clause("function.attention", paper="3.2.1 Eq. 1")
def test_attention_is_equation_1(function):
    """Attention(Q, K, V) = softmax(QKᵀ/√d_k)V, with the softmax over the keys."""

    def formula(q, k, v, nothing_hidden):
        d_k = q.shape[-1]
        return softmax(q @ k.swapaxes(-1, -2) / sqrt(d_k), axis=-1) @ v

    assert_computes(function, "function.attention", formula)


@clause("function.mask", paper="3.2.3")
def test_hidden_scores_are_minus_infinity(function):
    """The scores that the mask hides are −∞ before the softmax."""

    def formula(q, k, v, may_see):
        scores = q @ k.swapaxes(-1, -2) / sqrt(q.shape[-1])
        return softmax(np.where(may_see, scores, -np.inf)) @ v

    assert_computes(function, "function.mask", formula)


@clause("function.causal", paper="3.2.3")
def test_the_causal_mask_is_the_lower_triangle(function):
    """A decoder position may see up to and including itself."""

    def formula(length):
        return np.array([[key <= query for key in range(length)] for query in range(length)], float)

    assert_computes(function, "function.causal", formula)


@clause("function.multi-head", paper="3.2.2")
def test_heads_are_projected_concatenated_and_projected(function):
    """MultiHead(Q, K, V) = Concat(head_1 … head_h)W^O, where head_i = Attention(QW_i^Q, KW_i^K, VW_i^V).

    The paper has no biases here. Those that are handed in may be left out: of Q, K and V, of the output, or of all.
    """

    def formula(q, k, v, mask, w, h, without=()):
        w = w._replace(**dict.fromkeys(without, 0))
        q, k, v = split(q @ w.w_q + w.b_q, h), split(k @ w.w_k + w.b_k, h), split(v @ w.w_v + w.b_v, h)
        return merge(attention(q, k, v, mask)) @ w.w_o + w.b_o

    optional = ("b_q", "b_k", "b_v", "b_o"), ("b_q", "b_k", "b_v"), ("b_o",)
    assert_computes(function, "function.multi-head", formula, *(partial(formula, without=b) for b in optional))


@clause("function.feed-forward", paper="3.3 Eq. 2")
def test_the_feed_forward_is_equation_2(function):
    """FFN(x) = max(0, xW₁+b₁)W₂+b₂, at each position."""

    def formula(x, w_1, b_1, w_2, b_2):
        return np.maximum(0, x @ w_1 + b_1) @ w_2 + b_2

    assert_computes(function, "function.feed-forward", formula)


@clause("function.norm", paper="3.1")
def test_the_norm_is_over_one_positions_features(function):
    """LayerNorm gives each position's features mean 0 and variance 1, then applies a gain and a bias."""

    def formula(x, gain, bias):
        mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
        return gain * (x - mean) / np.sqrt(variance + EPSILON) + bias

    assert_computes(function, "function.norm", formula)


@clause("function.embedding", paper="3.4")
def test_embeddings_are_scaled(function):
    """A token's embedding is its row of the table, multiplied by √d_model."""

    def formula(tokens, table):
        d_model = table.shape[1]
        return table[tokens] * sqrt(d_model)

    assert_computes(function, "function.embedding", formula)


@clause("function.positions", paper="3.5")
def test_sinusoids_are_added(function):
    """Column 2i of position pos gains sin(pos/10000^(2i/d_model)), and column 2i+1 the cosine of that angle.

    The embeddings may be multiplied by √d_model here, just before.
    """

    def formula(x):
        _, length, d_model = x.shape
        pos, column = np.indices((length, d_model))
        angle = pos / 10000 ** (2 * (column // 2) / d_model)
        return x + np.where(column % 2 == 0, np.sin(angle), np.cos(angle))

    assert_computes(function, "function.positions", formula, lambda x: formula(x * sqrt(x.shape[-1])))


@clause("function.encoder-layer", paper="3.1")
def test_an_encoder_layer_has_two_sublayers(function):
    """Self-attention, then the feed-forward network, each as LayerNorm(x + Sublayer(x))."""

    def formula(x, mask, w, h):
        x = norm(x + multi_head(x, x, x, mask, w.attention, h), *w.norms[0])
        return norm(x + feed_forward(x, *w.feed_forward), *w.norms[1])

    assert_computes(function, "function.encoder-layer", formula)


@clause("function.decoder-layer", paper="3.1")
def test_a_decoder_layer_has_three_sublayers(function):
    """Causal self-attention, attention to the memory, then feed-forward, each as LayerNorm(x + Sublayer(x))."""

    def formula(x, memory, memory_mask, w, h):
        causal = np.tri(x.shape[1], dtype=bool)
        x = norm(x + multi_head(x, x, x, causal, w.attention, h), *w.norms[0])
        x = norm(x + multi_head(x, memory, memory, memory_mask, w.cross_attention, h), *w.norms[1])
        return norm(x + feed_forward(x, *w.feed_forward), *w.norms[2])

    assert_computes(function, "function.decoder-layer", formula)


def rotate(x, positions, base, halves, direction):
    d_k = x.shape[-1]
    i = np.arange(d_k // 2)
    first, second = (i, i + d_k // 2) if halves else (2 * i, 2 * i + 1)
    angle = direction * positions[:, None] / base ** (2 * i / d_k)
    turned = np.empty_like(x)
    turned[..., first] = x[..., first] * np.cos(angle) - x[..., second] * np.sin(angle)
    turned[..., second] = x[..., first] * np.sin(angle) + x[..., second] * np.cos(angle)
    return turned


ROTATIONS = [partial(rotate, halves=halves, direction=way) for halves, way in product((False, True), (1, -1))]


@clause("function.rotary", source="Su et al. 2021")
def test_each_pair_turns_by_its_position(function):
    """Pair i of a head turns by the angle position · base^(−2i/d_k).

    A pair is two neighbouring columns, or two that are half a head apart. All turn one way, which may be either.
    """
    assert_computes(function, "function.rotary", *ROTATIONS)


@clause("function.rotary-attention", source="Su et al. 2021")
def test_queries_and_keys_turn_and_values_do_not(function):
    """Queries and keys are turned alike, each by its own position, and the values are left as they are."""

    def formula(turn, q, k, v, mask, base):
        positions = np.arange(k.shape[2])
        return attention(turn(q, positions[-q.shape[2] :], base), turn(k, positions, base), v, mask)

    assert_computes(function, "function.rotary-attention", *(partial(formula, turn) for turn in ROTATIONS))


@clause("function.grouped-attention", source="Ainslie et al. 2023")
def test_a_head_takes_keys_and_values_from_one_group(function):
    """Each query head attends to the keys and the values of one group.

    A group serves h/g neighbouring heads, or every g-th head.
    """

    def formula(q, k, v, mask, neighbouring=True):
        h, g = q.shape[1], k.shape[1]
        group = np.arange(h) // (h // g) if neighbouring else np.arange(h) % g
        return attention(q, k[:, group], v[:, group], mask)

    assert_computes(function, "function.grouped-attention", formula, partial(formula, neighbouring=False))


@clause("function.rms-norm", source="Zhang and Sennrich 2019")
def test_rms_norm_divides_by_the_root_mean_square(function):
    """RMSNorm divides each position's features by their root mean square, then applies a gain."""

    def formula(x, gain):
        return gain * x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON)

    assert_computes(function, "function.rms-norm", formula)


@clause("function.gated-feed-forward", source="Shazeer 2020")
def test_a_gate_multiplies_the_hidden_units(function):
    """FFN(x) = (SiLU(xW_gate) ⊙ xW_up)W_down, at each position."""

    def formula(x, w_gate, w_up, w_down):
        gate = x @ w_gate
        return (gate / (1 + np.exp(-gate)) * (x @ w_up)) @ w_down

    assert_computes(function, "function.gated-feed-forward", formula)


@clause("function.large-scores", source="PyTorch")
def test_large_scores_do_not_overflow(function):
    """The softmax stays finite when the exponential of a score would overflow."""
    assert function.is_finite_on("attention/large-scores")


@clause("function.no-variance", source="PyTorch")
def test_a_constant_vector_can_be_normalised(function):
    """The norm stays finite on a vector with no variance."""
    assert function.is_finite_on(f"{function.name}/zeros")


@clause("function.odd-width", paper="3.5")
def test_sinusoids_exist_at_an_odd_width(function):
    """Positions can be added when d_model is odd, where the last sine has no cosine."""
    assert function.is_finite_on("positions/odd-width")
