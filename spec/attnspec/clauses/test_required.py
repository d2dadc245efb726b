"""What an assignment asks for: `--require` and `--by-hand`."""

from attnspec.rules import Unchecked, clause


@clause("required.parts", source="--require")
def test_a_required_part_is_there(requirement):
    """A part of each required kind runs. Under `--by-hand`, its mathematics is the code's own."""
    if requirement.presence == "not checked":
        raise Unchecked(f"Some may be in what could not be run: {', '.join(requirement.unseen)}.")
    assert requirement.presence == "present"
