"""The tutorials' seven pitfalls, each shown to bite; and their claims that do not hold, each with a counterexample.

These are facts about torch. The clauses of the other topics look for the same mistakes in a subject.
"""

import math

import torch
from torch.nn import functional as F

from attnspec.paper import oracle
from attnspec.paper.tolerance import close
from attnspec.porting.library import noise, refusal
from attnspec.rules import clause

B, L, H, D_K, D_MODEL = 2, 10, 8, 64, 512
X = noise(B, L, D_MODEL)


def split(x, h=H):
    return x.view(*x.shape[:2], h, -1).transpose(1, 2)


def merge(heads, width=D_MODEL):
    return heads.transpose(1, 2).contiguous().view(B, L, width)


def scores(q, k, width=None):
    return q @ k.mT / math.sqrt(width or q.size(-1))


def masked_weights(mask):
    return scores(split(X), split(X.flip(-1))).masked_fill(~mask, -math.inf).softmax(-1)


def sums_to_one(weights):
    return close(weights.sum(-1), 1)


@clause("pitfall.heads-without-width", source="the tutorials")
def test_changing_h_without_d_k():
    """With h changed and d_k left, the heads no longer add up to d_model, and a merge viewed as d_model raises."""
    assert "is invalid for input of size" in refusal(merge, noise(B, 4, L, D_K))
    assert merge(noise(B, 4, L, 2 * D_K)).shape == X.shape


@clause("pitfall.view-after-transpose", source="the tutorials")
def test_view_after_transpose_without_contiguous():
    """`view` after `transpose` raises "view size is not compatible"; `contiguous` between them mends it."""
    heads = split(X).contiguous()  # as a matrix product leaves them
    assert "view size is not compatible" in refusal(heads.transpose(1, 2).view, B, L, D_MODEL)
    assert torch.equal(merge(heads), X)


@clause("pitfall.split-order", source="the tutorials")
def test_view_and_transpose_in_the_wrong_order():
    """Viewing straight to (B, h, L, d_k) keeps the shape and mixes positions; with no transpose, heads meet heads."""
    untransposed, direct = X.view(B, L, H, D_K), X.view(B, H, L, D_K)
    assert scores(untransposed, untransposed).shape == (B, L, H, H)
    assert direct.shape == split(X).shape
    assert torch.equal(split(X)[0, 0, 1], X[0, 1, :D_K])  # head 0 at position 1
    assert torch.equal(direct[0, 0, 1], X[0, 0, D_K : 2 * D_K])  # which here holds head 1 of position 0


@clause("pitfall.softmax-axis", source="the tutorials")
def test_softmax_over_the_queries():
    """Softmax over `dim=-2` raises nothing and keeps the shape, but its columns sum to 1 and its rows do not."""
    right, wrong = (scores(split(X), split(X.flip(-1))).softmax(dim) for dim in (-1, -2))
    assert wrong.shape == right.shape
    assert sums_to_one(right) and sums_to_one(wrong.mT) and not sums_to_one(wrong)


@clause("pitfall.dk-dv", source="the tutorials")
def test_d_k_and_d_v_confused():
    """The scale needs d_k and the merge needs d_v. Where they differ, one slip is silent and the other raises."""
    d_k, d_v = 16, 64
    q, k, v = noise(B, H, L, d_k), noise(B, H, L, d_k).flip(-1), noise(B, H, L, d_v)
    right = F.scaled_dot_product_attention(q, k, v)
    assert close(scores(q, k, d_k).softmax(-1) @ v, right)
    assert not close(scores(q, k, d_v).softmax(-1) @ v, right)
    assert merge(right, H * d_v).shape == (B, L, H * d_v)
    assert "is invalid for input of size" in refusal(merge, right, H * d_k)


@clause("pitfall.positions-misaligned", source="the tutorials")
def test_positions_added_along_the_batch():
    """A sequence-first table added to a batch-first input broadcasts, and gives a whole sample one position."""
    table = torch.tensor(oracle.sinusoids(512, D_MODEL), dtype=torch.float32)
    x = torch.zeros(B, L, D_MODEL)
    right, wrong = x + table[:L], x + table[:, None][: x.size(0)]
    assert wrong.shape == right.shape
    assert torch.equal(right[0], right[1]) and len(right[0].unique(dim=0)) == L
    assert not torch.equal(wrong[0], wrong[1]) and len(wrong[0].unique(dim=0)) == 1


@clause("pitfall.zero-mask", source="the tutorials")
def test_an_all_zero_decoder_mask():
    """Added to the scores, an all-zero mask hides nothing: the last token moves every earlier output."""
    later = X.index_fill(1, torch.tensor(L - 1), 1.0)

    def moved(mask):
        a, b = (F.scaled_dot_product_attention(split(x), split(x), split(x), mask) for x in (X, later))
        return (a != b).any(-1).any(1).any(0).tolist()

    assert moved(torch.zeros(L, L)) == [True] * L
    assert moved(torch.full((L, L), -math.inf).triu(diagonal=1)) == [False] * (L - 1) + [True]


@clause("myth.weights-sum-to-one", source="the tutorials")
def test_weights_after_dropout_do_not_sum_to_one():
    """Checking `attn.sum(-1)` fails on a correct module that is in training and returns its weights after dropout."""
    weights = masked_weights(torch.ones(L, L, dtype=torch.bool))
    assert sums_to_one(weights) and sums_to_one(F.dropout(weights, 0.1, training=False))
    assert not sums_to_one(F.dropout(weights, 0.1, training=True))


@clause("myth.heads-must-fill-d-model", source="the tutorials")
def test_h_times_d_k_need_not_be_d_model():
    """With h·d_k ≠ d_model no `view` fails, so long as the merge is viewed as h·d_v and W^O maps that to d_model."""
    h, d_k = 4, 64
    q, k, v = (split(X @ w, h) for w in noise(3, D_MODEL, h * d_k))
    out = merge(scores(q, k).softmax(-1) @ v, h * d_k) @ noise(h * d_k, D_MODEL)
    assert h * d_k != D_MODEL and out.shape == X.shape


@clause("myth.contiguous-always", source="the tutorials")
def test_contiguous_can_be_left_out():
    """`reshape` merges heads without `contiguous`; with one head even `view` does, so a test there proves nothing."""
    assert torch.equal(split(X).contiguous().transpose(1, 2).reshape(B, L, D_MODEL), X)
    assert torch.equal(split(X, h=1).contiguous().transpose(1, 2).view(B, L, D_MODEL), X)


@clause("myth.negated-triu", source="the tutorials")
def test_negating_triu_needs_diagonal_one():
    """Without `diagonal=1`, a negated `triu` hides each position from itself, and row 0 becomes NaN."""
    ones = torch.ones(L, L, dtype=torch.bool)
    assert (~ones.triu(diagonal=1)).tolist() == oracle.causal(L).tolist()
    weights = masked_weights(~ones.triu())
    assert weights[:, :, 0].isnan().all()
    assert (weights.diagonal(dim1=-2, dim2=-1)[..., 1:] == 0).all()
