"""The waiver that stands in the code itself: `# attnspec: allow CAUSE: reason`, on the line that a finding cites."""

import re

_COMMENT = re.compile(r"#\s*attnspec:\s*allow\s+([\w-]+)\s*:\s*([^#]*[^#\s])")


def comment_for(cause: str) -> str:
    return f"# attnspec: allow {cause}: REASON"


def reason_on(line: str, cause: str) -> str | None:
    """A line may have several waivers, each with its own `#`."""
    return dict(_COMMENT.findall(line)).get(cause)


def advice_on(line: str, cause: str) -> str:
    """For a line whose waiver does not hold for this cause."""
    if re.search(r"#\s*attnspec:", line):
        return f" The comment on this line does not waive it: write `{comment_for(cause)}`."
    return ""
