"""A mistake that shows far from where it was made gives one finding, on the line to mend."""

from test_kinds_of_code import cause_of, each, rewritten, unchecked


@each("line")
def test_the_one_finding_is_on_the_line_to_mend(rewrite, tmp_path):
    result = rewritten(rewrite, tmp_path)
    faults = [finding for finding in result.findings if finding.level == "fault"]
    assert [(f.cause, rewrite["at"] in f.source) for f in faults] == [(cause_of(rewrite), True)], faults
    assert rewrite.get("says", "") in faults[0].message
    assert unchecked(result) == {}
