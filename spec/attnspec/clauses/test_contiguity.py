"""Splitting and merging heads moves no data until something has to. What goes wrong there, and when it hides."""

from itertools import product

import torch
from torch.nn import functional as F

from attnspec.paper.tolerance import assert_close
from attnspec.porting.library import noise, refusal, works
from attnspec.rules import clause


def merge_by_view(heads):
    b, h, length, d_v = heads.shape
    return heads.transpose(1, 2).view(b, length, h * d_v)


def can_view(heads):
    try:
        merge_by_view(heads)
    except RuntimeError:
        return False
    return True


@clause("contiguity.view-fails", source="PyTorch")
def test_view_fails_after_a_transpose(snapshot):
    """Merging heads by `transpose` and then `view` raises, since a position's heads do not lie side by side."""
    assert refusal(merge_by_view, noise(2, 8, 10, 64)) == snapshot


@clause("contiguity.view-hides", source="PyTorch")
def test_the_failure_hides_at_sizes_of_one():
    """That `view` succeeds exactly when h, L or d_v is 1. A batch of 1 does not hide it."""
    for b, h, length, d_v in product((1, 2), (1, 3), (1, 4), (1, 5)):
        assert can_view(noise(b, h, length, d_v)) == (1 in (h, length, d_v))


@clause("contiguity.view-after-sdpa", source="PyTorch")
def test_the_failure_hides_after_the_fused_kernel():
    """It also succeeds after the fused kernel, whose output lies as its query did; but not after Eq. 1 written out."""
    q = noise(2, 4, 3 * 8).view(2, 4, 3, 8).transpose(1, 2)
    fused, explicit = F.scaled_dot_product_attention(q, q, q), (q @ q.mT / 8**0.5).softmax(-1) @ q
    assert_close(fused.detach().numpy(), explicit.detach().numpy(), "output")
    assert can_view(fused) and not can_view(explicit)


@clause("contiguity.reshape-scrambles", source="PyTorch")
def test_a_reshape_alone_keeps_the_shape_and_loses_the_meaning(snapshot):
    """Merging heads by `reshape` without the transpose gives the right shape, and rows made of other positions."""
    heads = 10 * torch.arange(1, 3).view(1, 2, 1, 1) + torch.arange(3).view(1, 1, 3, 1)  # 21 is head 2, position 1
    right, wrong = heads.transpose(1, 2).reshape(1, 3, 2), heads.reshape(1, 3, 2)
    assert right[0].tolist() == [[10, 20], [11, 21], [12, 22]]
    assert wrong.shape == right.shape and not torch.equal(wrong, right)
    assert "\n".join(f"position {i}: {row}" for i, row in enumerate(wrong[0].tolist())) == snapshot


@clause("contiguity.inputs", source="PyTorch")
def test_the_layout_of_an_input_does_not_matter(library):
    """A transposed, strided or expanded input or mask gives what its contiguous copy gives."""
    mha = library.attention(12, 3, 5, 7).eval()
    inputs = noise(4, 2, 12).transpose(0, 1), noise(2, 12, 4).mT, noise(2, 8, 24)[:, ::2, ::2]
    mask = torch.ones(4, 4, dtype=torch.bool).triu().T
    for x, need_weights in product((*inputs, noise(4, 12).expand(2, 4, 12)), (True, False)):
        out, _ = works(mha, x, mask=mask, need_weights=need_weights)
        copy, _ = works(mha, x.contiguous(), mask=mask.contiguous(), need_weights=need_weights)
        assert_close(out.detach().numpy(), copy.detach().numpy(), f"At strides {x.stride()}, output")
