"""A component works at every size that it says that it takes."""

from attnspec.rules import NotApplicable, clause


@clause("heads.widths", paper="3.2.2")
def test_d_k_and_d_v_may_differ(resizable):
    """An attention that takes both d_k and d_v works when they differ: the scale has d_k, and W^O has h·d_v rows."""
    unequal = resizable.sizes.unequal_widths()
    if not resizable.takes_widths or all(map(resizable.is_refused, unequal)):
        raise NotApplicable
    assert any(resizable.failure(sizes) is None for sizes in unequal)


@clause("heads.lengths", paper="3.2.3")
def test_queries_and_keys_may_differ_in_length(resizable):
    """Queries and keys may come from sequences of different lengths."""
    if not resizable.two_sequences or resizable.failure(resizable.sizes.other_length()):
        raise NotApplicable
    if resizable.is_refused(resizable.unequal_lengths):
        raise NotApplicable
    assert resizable.takes(resizable.unequal_lengths)
