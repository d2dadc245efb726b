"""The paper's formulas as plain functions, judged by their outputs. `attnspec vectors` exports the same cases."""

from attnspec.porting.function import Function, hazard
from attnspec.rules import clause


@clause("function.answers", paper="3", why=Function.crashes)
def test_a_function_answers_every_valid_input(function):
    """A formula holds at every size: for one query or many, and for more keys than queries."""
    assert not function.crashes()


@clause("function.attention", paper="3.2.1 Eq. 1", why=Function.causes)
def test_attention_is_equation_1(function):
    """Attention(Q, K, V) = softmax(QKᵀ/√d_k)V, with the softmax over the keys."""
    assert not function.wrong("function.attention")


@clause("function.mask", paper="3.2.3", why=Function.causes)
def test_hidden_scores_are_minus_infinity(function):
    """The scores that the mask hides are −∞ before the softmax."""
    assert not function.wrong("function.mask")


@clause("function.causal", paper="3.2.3", why=Function.causes)
def test_the_causal_mask_is_the_lower_triangle(function):
    """A decoder position may see up to and including itself."""
    assert not function.wrong("function.causal")


@clause("function.multi-head", paper="3.2.2", why=Function.causes)
def test_heads_are_projected_concatenated_and_projected(function):
    """MultiHead(Q, K, V) = Concat(head_1 … head_h)W^O, where head_i = Attention(QW_i^Q, KW_i^K, VW_i^V)."""
    assert not function.wrong("function.multi-head")


@clause("function.feed-forward", paper="3.3 Eq. 2", why=Function.causes)
def test_the_feed_forward_is_equation_2(function):
    """FFN(x) = max(0, xW₁+b₁)W₂+b₂, at each position."""
    assert not function.wrong("function.feed-forward")


@clause("function.norm", paper="3.1", why=Function.causes)
def test_the_norm_is_over_one_positions_features(function):
    """LayerNorm gives each position's features mean 0 and variance 1, then applies a gain and a bias."""
    assert not function.wrong("function.norm")


@clause("function.embedding", paper="3.4", why=Function.causes)
def test_embeddings_are_scaled(function):
    """A token's embedding is its row of the table, multiplied by √d_model."""
    assert not function.wrong("function.embedding")


@clause("function.positions", paper="3.5", why=Function.causes)
def test_sinusoids_are_added(function):
    """Column 2i of position pos gains sin(pos/10000^(2i/d_model)), and column 2i+1 the cosine of that angle."""
    assert not function.wrong("function.positions")


@clause("function.encoder-layer", paper="3.1", why=Function.causes)
def test_an_encoder_layer_has_two_sublayers(function):
    """Self-attention, then the feed-forward network, each as LayerNorm(x + Sublayer(x))."""
    assert not function.wrong("function.encoder-layer")


@clause("function.decoder-layer", paper="3.1", why=Function.causes)
def test_a_decoder_layer_has_three_sublayers(function):
    """Causal self-attention, attention to the memory, then feed-forward, each as LayerNorm(x + Sublayer(x))."""
    assert not function.wrong("function.decoder-layer")


@clause("function.large-scores", source="PyTorch", why=hazard("softmax-unstable", "overflows on scores above 1000"))
def test_large_scores_do_not_overflow(function):
    """The softmax stays finite when the exponential of a score would overflow."""
    assert function.survives("softmax-unstable")


@clause("function.no-variance", source="PyTorch", why=hazard("norm-no-epsilon", "is not finite on a vector of zeros"))
def test_a_constant_vector_can_be_normalised(function):
    """The norm stays finite on a vector with no variance."""
    assert function.survives("norm-no-epsilon")


@clause("function.odd-width", paper="3.5", why=hazard("pe-odd-width", "fails when d_model is 7"))
def test_sinusoids_exist_at_an_odd_width(function):
    """Positions can be added when d_model is odd, where the last sine has no cosine."""
    assert function.survives("pe-odd-width")
