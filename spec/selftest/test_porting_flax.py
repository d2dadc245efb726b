"""Flax's attention, which shares nothing with the oracle, passes; the adapter's usual slips are named."""

from ports import check_edited, named


def test_flax_passes(tmp_path):
    result = check_edited("flax_attention.py", tmp_path, strict=True)
    assert (result.verdict, len(result.components)) == ("pass", 3)


def test_a_second_scaling_and_a_forgotten_mask_are_named(tmp_path):
    twice = ("nn.dot_product_attention(q,", "nn.dot_product_attention(q / q.shape[-1] ** 0.5,")
    result = check_edited("flax_attention.py", tmp_path, twice, ("}, q, k, v, mask=mask)", "}, q, k, v)"))
    assert named(result) == ["mask-ignored", "scale-wrong"]
