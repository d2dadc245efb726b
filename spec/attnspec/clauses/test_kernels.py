"""Attention in float32, float16 and bfloat16, at lengths on both sides of every tile edge up to 1025."""

from attnspec.porting.kernel import Kernel
from attnspec.rules import clause


@clause("kernel.answers", paper="3.2.1 Eq. 1", why=Kernel.crashes)
def test_a_kernel_answers_at_every_length(kernel):
    """A kernel takes every length that it supports, whether or not the length fills its last tile."""
    assert not kernel.crashes()


@clause("kernel.rows", paper="3.2.1 Eq. 1", why=Kernel.causes)
def test_every_row_is_within_the_types_tolerance(kernel):
    """Every row of the output is the float64 result, to within a fixed multiple of the type's epsilon."""
    assert not kernel.wrong_rows()


@clause("kernel.dependence", paper="3.2.3", why=Kernel.causes)
def test_a_key_moves_exactly_the_rows_that_see_it(kernel):
    """Changing one key and its value moves every row that may see it, and no other.

    One key in a thousand weighs less than the rounding of bfloat16, so no tolerance can show that it was lost.
    """
    assert not kernel.wrong_dependence()


@clause("kernel.half-fill", source="PyTorch", why=Kernel.overflows)
def test_the_masks_fill_fits_in_float16(kernel):
    """The number that stands for −∞ in hidden scores fits in float16."""
    assert not kernel.overflows()
