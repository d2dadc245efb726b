"""Dosovitskiy et al. 2020, §3.1: an image is cut into patches, which are the positions of a sequence."""

import numpy as np

from attnspec.paper.tolerance import assert_close
from attnspec.parts.model import NOTHING
from attnspec.rules import NotApplicable, clause


@clause("patches.regions", source="Dosovitskiy et al. 2020, §3.1")
def test_a_patch_is_one_region(patches):
    """Each position is made of one rectangle of one image, with all its channels; or of one stretch of the frames."""
    if not patches.cuts:
        raise NotApplicable
    for cut in patches.cuts:
        assert not (wrong := cut.scattered_rows).any(), f"{wrong.sum()} of {wrong.size} positions are not."


@clause("patches.positions", source="Dosovitskiy et al. 2020, §3.1 Eq. 1")
def test_each_patch_has_its_own_position(patches):
    """On a blank image, no two patches give the first layer the same vector."""
    if not patches.positions:
        raise NotApplicable
    count, distinct = patches.positions.table.shape[1], patches.positions.distinct
    assert distinct == count, f"{count} patches get {distinct} different vectors."


@clause("patches.same-positions", source="Dosovitskiy et al. 2020, §3.1 Eq. 1")
def test_all_samples_get_the_same_positions(patches):
    """The positions and the class token do not depend on where an image stands in the batch."""
    if not patches.positions:
        raise NotApplicable
    blank = patches.positions.blank
    assert_close(blank, np.broadcast_to(blank[:1], blank.shape), "positions")


@clause("patches.samples", source="Dosovitskiy et al. 2020, §3.1")
def test_samples_are_independent(patches):
    """From the pixels to the output, a sample does not depend on the other samples of its batch."""
    if not (measured := patches.by_other_samples()):
        raise NotApplicable
    _, moved = measured
    assert np.isfinite(moved), "The output has a row for each position, and none for each sample."
    assert moved <= 10 * NOTHING, f"The others move the first sample's output by {moved:.2g} of its size."
