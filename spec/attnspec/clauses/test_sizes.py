"""A component works at every size that it says that it takes."""

from dataclasses import replace

from attnspec.diagnose import model as whole
from attnspec.rules import NotApplicable, clause


@clause("heads.widths", paper="3.2.2", why=whole.widths)
def test_d_k_and_d_v_may_differ(resizable):
    """An attention that takes both d_k and d_v works when they differ: the scale has d_k, and W^O has h·d_v rows."""
    if not resizable.takes_widths or all(map(resizable.is_refused, resizable.sizes.unequal_widths())):
        raise NotApplicable
    assert not all(whole.width_failures(resizable))


@clause("heads.lengths", paper="3.2.3", why=whole.unequal_lengths)
def test_queries_and_keys_may_differ_in_length(resizable):
    """Queries and keys may come from sequences of different lengths."""
    s = resizable.sizes
    unequal = replace(s, S=s.L + 2) if s.S == s.L else s
    if not resizable.two_sequences or resizable.failure(s.other_length()) or resizable.is_refused(unequal):
        raise NotApplicable
    assert resizable.failure(unequal) is None
