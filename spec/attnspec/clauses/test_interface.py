"""A library with the tutorials' interface: what it returns, what it accepts and what it refuses."""

import re
from itertools import product

import torch

from attnspec.paper.tolerance import close
from attnspec.porting.library import noise, refusal, works
from attnspec.rules import NotApplicable, clause

B, H, L_Q, L_K, D_K, D_V, D_MODEL = 2, 3, 4, 9, 5, 7, 12
QUERY, MEMORY = noise(B, L_Q, D_MODEL), noise(B, L_K, D_MODEL)
TINY = {"vocab_size": 11, "d_model": D_MODEL, "n_heads": H, "n_layers": 1, "d_ff": 20, "max_seq_len": 8}


def small(library, dropout=0.0):
    return library.attention(D_MODEL, H, D_K, D_V, dropout=dropout)


def some_mask(*shape):
    """Hides about a third of the keys, and never the first."""
    return (noise(*shape) > -0.4).index_fill(-1, torch.tensor(0), True)


def mistakes(library):
    """By name: a call that should be refused, and the numbers or words that its error should give."""
    mha, build, ids = small(library), library.namespace.MultiHeadAttention, torch.ones(B, 5, dtype=torch.long)
    yield "heads that do not divide d_model", lambda: build(512, 7), [512, 7]
    yield "a negative width", lambda: build(512, 8, -64, 64), [-64]
    yield "an input of another width", lambda: mha(noise(B, L_Q, 13)), [13, D_MODEL]
    yield "an input without a batch", lambda: mha(QUERY[0]), [L_Q, D_MODEL]
    yield "one query sample for two of memory", lambda: mha(QUERY[:1], MEMORY, MEMORY), [1, B]
    yield "fewer values than keys", lambda: mha(QUERY, MEMORY, MEMORY[:, :8]), [L_K, 8]
    yield "a transposed mask", lambda: mha(QUERY, MEMORY, MEMORY, mask=some_mask(L_K, L_Q)), [L_Q, L_K]
    yield "a mask of floats", lambda: mha(QUERY, mask=torch.zeros(L_Q, L_Q)), ["float32"]
    if hasattr(library.namespace, "Transformer"):
        model = library.transformer(**TINY)
        yield "a source that is too long", lambda: model(ids.repeat(1, 2), ids), [10, 8]
        yield "a target that is too long", lambda: model(ids, ids.repeat(1, 3)), [15, 8]
        yield "a target without a batch", lambda: model(ids, ids[0]), [5]


@clause("interface.script", source="the tutorials")
def test_the_first_tutorials_script_runs(library):
    """`MultiHeadAttention(d_model, n_heads, d_k, d_v)` has w_q, w_k, w_v and w_o, and `mha(x)` gives (out, attn)."""
    for n_heads, d_k in (8, 64), (4, 128):
        mha = library.attention(d_model=512, n_heads=n_heads, d_k=d_k, d_v=d_k, dropout=0.1)
        for name in "w_q", "w_k", "w_v", "w_o":
            linear = getattr(mha, name, None)
            assert isinstance(linear, torch.nn.Linear) and linear.bias is not None, f"{name} is no biased nn.Linear."
        returned = works(mha, noise(2, 10, 512))
        shapes = [tuple(x.shape) for x in returned]
        assert shapes == [(2, 10, 512), (2, n_heads, 10, 10)], f"With h={n_heads} it returns shapes {shapes}."


@clause("interface.default-widths", paper="3.2.2")
def test_the_heads_share_d_model_unless_told_otherwise(library):
    """Left out, d_k and d_v are each d_model/h, whatever the other is."""
    for given, widths in ({}, (12, 12)), ({"d_k": 5}, (15, 12)), ({"d_v": 7}, (12, 21)):
        mha = library.attention(12, 3, **given)
        assert (mha.w_k.out_features, mha.w_v.out_features) == widths, f"Given {given}, h·d_k and h·d_v ≠ {widths}."


@clause("interface.free-widths", paper="6.2 Table 3")
def test_the_heads_need_not_add_up_to_d_model(library):
    """When d_k and d_v are stated, h·d_k and h·d_v may differ from d_model and from each other, as in rows B."""
    for d_model, n_heads, d_k, d_v in (64, 8, 2, 8), (10, 3, 5, 7):
        out, _ = works(library.attention(d_model, n_heads, d_k, d_v), noise(B, L_Q, d_model))
        assert out.shape == (B, L_Q, d_model), f"out.shape={tuple(out.shape)}, but should be {(B, L_Q, d_model)}."


@clause("interface.weights-before-dropout", source="the tutorials")
def test_the_weights_are_returned_before_dropout(library):
    """In training, dropout changes the output, and the returned weights still sum to 1 over the keys."""
    mha = small(library, dropout=0.5)
    with torch.no_grad():
        (calm, _), (out, attn) = works(mha.eval(), MEMORY), works(mha.train(), MEMORY)
    sums = attn.sum(-1)
    assert close(sums, 1), f"The rows sum to {sums.min():.2f} to {sums.max():.2f}."
    assert not close(out, calm), "Dropout does nothing."


@clause("interface.fused", source="PyTorch")
def test_the_fused_path_equals_the_explicit_one(library):
    """`need_weights=False` changes neither the output nor its gradient, under any mask, causal or not."""
    mha = small(library, dropout=0.5).eval()
    empty_row = some_mask(B, 1, L_K, L_K).index_fill(2, torch.tensor(1), False)
    cases = [(MEMORY, None), (MEMORY, empty_row), (QUERY, None), (QUERY, some_mask(B, 1, 1, L_K))]
    for (query, mask), causal in product(cases, (False, True)):
        paths = []
        for need_weights in True, False:
            x, memory = query.clone().requires_grad_(), MEMORY.clone().requires_grad_()
            out, _ = works(mha, x, memory, memory, mask=mask, causal=causal, need_weights=need_weights)
            paths.append((out.detach(), *torch.autograd.grad(out.square().sum(), (x, memory))))
        case = f"L_q={query.size(1)}, causal={causal}, mask={mask if mask is None else tuple(mask.shape)}"
        assert all(map(close, *paths)), f"They differ for {case}."
    in_training, calm = works(mha.train(), MEMORY, need_weights=False)[0], mha.eval()(MEMORY)[0]
    assert not close(in_training.detach(), calm.detach()), "It has no dropout."


@clause("interface.causal", paper="3.2.3")
def test_causal_hides_later_keys_as_well_as_masked_ones(library):
    """With `causal=True` the last query sees every key that the mask allows, and each earlier query one key fewer."""
    mask = some_mask(B, 1, 1, L_K)
    for query in MEMORY, QUERY:
        _, attn = works(small(library), query, MEMORY, MEMORY, mask=mask, causal=True)
        triangle = torch.ones(L_K, L_K, dtype=torch.bool).tril()[-query.size(1) :]
        assert torch.equal(attn > 0, (mask & triangle).expand_as(attn)), f"Not so for L_q={query.size(1)}, L_k={L_K}."


@clause("interface.mask-shapes", source="PyTorch")
def test_a_mask_broadcasts(library):
    """A mask may be (L_q, L_k) or (B, h, L_q, L_k), and a size of 1 stands for all."""
    mha = small(library)
    for shape in [(L_Q, L_K), (1, L_K), *product((1, B), (1, H), (1, L_Q), [L_K])]:
        mask = some_mask(*shape)
        _, attn = works(mha, QUERY, MEMORY, MEMORY, mask=mask)
        assert torch.equal(attn > 0, mask.expand_as(attn)), f"A mask of shape {shape} hides other keys than it says."


@clause("interface.ambiguous-mask", source="PyTorch")
def test_a_mask_with_three_axes_is_refused(library):
    """A mask with three axes is refused: when B equals h, broadcasting would give each head another sample's mask."""
    for shape, need_weights in product([(H, L_Q, L_Q), (H, 1, L_Q)], (True, False)):
        refusal(small(library), noise(H, L_Q, D_MODEL), mask=some_mask(*shape), need_weights=need_weights)


@clause("interface.errors", source="the tutorials")
def test_errors_name_the_values(library):
    """Bad sizes, inputs, masks and lengths raise an error that gives the values at fault."""
    for mistake, attempt, values in mistakes(library):
        try:
            message = refusal(attempt)
        except AssertionError as error:
            raise AssertionError(f"It accepts {mistake}.") from error
        missing = [value for value in values if str(value) not in re.findall(r"-?\w+", message)]
        assert not missing, f"For {mistake} it says {message!r}, without {missing}."


@clause("interface.messages", source="the tutorials")
def test_the_errors_keep_their_wording(library, snapshot):
    """A library that promises the reference's error messages gives them word for word."""
    if not library.same_messages:
        raise NotApplicable
    assert {mistake: refusal(attempt) for mistake, attempt, _ in mistakes(library)} == snapshot


@clause("interface.small-model", source="the tutorials")
def test_the_tutorials_small_model_runs(library):
    """With N=1, d_model=64 and h=2, the model takes (B, S) and (B, T) ids and gives (B, T, vocab_size) logits."""
    model = library.transformer(vocab_size=32000, d_model=64, n_heads=2, n_layers=1, d_ff=2048, max_seq_len=512)
    logits = works(model, torch.full((2, 10), 31999), torch.full((2, 7), 5))
    assert logits.shape == (2, 7, 32000), f"logits.shape={tuple(logits.shape)}, but should be (2, 7, 32000)."
