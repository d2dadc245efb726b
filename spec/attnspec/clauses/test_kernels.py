"""Attention in float32, float16 and bfloat16, at lengths on both sides of every tile edge up to 1025."""

from attnspec.paper.oracle import attention, multi_head
from attnspec.paper.tolerance import bound, difference, error
from attnspec.rules import NotApplicable, clause


@clause("kernel.answers", paper="3.2.1 Eq. 1")
def test_a_kernel_answers_at_every_length(kernel):
    """A kernel takes every length that it supports, whether or not the length fills its last tile."""
    for trial, failure in kernel.failures.items():
        assert failure.in_doubt or not kernel.answers_on_both_sides_of(trial), f"At {trial} it {failure}."
    kernel.require_answers()


@clause("kernel.rows", paper="3.2.1 Eq. 1")
def test_every_row_is_within_the_types_tolerance(kernel):
    """Every row of the output is the float64 result, to within a fixed multiple of the type's epsilon."""
    if not kernel.outputs:
        raise NotApplicable
    for trial, output in kernel.outputs.items():
        (q, k, v), mask = kernel.qkv(trial), kernel.visible(trial)
        expected = multi_head(q, k, v, mask, kernel.weights, trial.h) if kernel.weights else attention(q, k, v, mask)
        assert error(output, expected) <= bound(kernel.dtype), f"At {trial}, {difference(output, expected, 'out')}."


@clause("kernel.dependence", paper="3.2.3")
def test_a_key_moves_exactly_the_rows_that_see_it(kernel):
    """Changing one key and its value moves every row that may see it, and no other.

    One key in a thousand weighs less than the rounding of bfloat16, so no tolerance can show that it was lost.
    A kernel that gives other numbers on every call moves a row or leaves it whatever it sees, and is not judged here.
    """
    if not kernel.outputs:
        raise NotApplicable
    for probe in kernel.probes():
        where = f"At {probe.trial}, key {probe.key}"
        assert not probe.moved_though_hidden.any() or kernel.is_random, f"{where} moves a row that may not see it."
        assert not probe.still_though_visible.any() or kernel.is_random, f"{where} leaves a row that sees it unmoved."


@clause("kernel.half-fill", source="PyTorch")
def test_the_masks_fill_fits_in_float16(kernel):
    """The number that stands for −∞ in hidden scores fits in float16."""
    if kernel.dtype != "float16" or not kernel.support.takes_masks:
        raise NotApplicable
    assert kernel.overflow is None, f"It {kernel.overflow}."
