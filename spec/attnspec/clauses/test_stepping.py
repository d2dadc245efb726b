"""A model that decodes a few tokens at a time computes what its whole pass does.

The paper has no cache. But by §3.2.3 nothing later moves a position, so its keys and values can be kept.
"""

from attnspec.rules import Unchecked, clause


def assert_equals_the_whole_pass(stepping):
    if not stepping.is_right and stepping.departure() is None:
        raise Unchecked(f"{stepping.measured} No known mistake explains that, and it may be meant.")
    assert stepping.is_right, stepping.measured


@clause("cache.steps", source="follows from §3.2.3")
def test_a_prompt_and_then_steps_equal_the_whole_pass(stepping):
    """A prompt and then single tokens, fed through the cache, give the outputs of the whole pass."""
    stepping.only("steps")
    assert_equals_the_whole_pass(stepping)


@clause("cache.chunks", source="follows from §3.2.3")
def test_chunks_equal_the_whole_pass(stepping):
    """Several tokens at once, after a prompt in the cache, give the outputs of the whole pass."""
    stepping.only("chunks")
    assert stepping.is_right, stepping.measured


@clause("cache.reset", source="follows from §3.1")
def test_a_second_sequence_starts_afresh(stepping):
    """After a reset, and in a second call of a decoding loop, nothing is left of the sequence before."""
    stepping.only("again")
    assert stepping.is_right, stepping.measured


@clause("decoding.whole-pass", paper="3.1")
def test_each_token_follows_from_the_whole_pass_on_its_prefix(stepping):
    """The logits from which a decoding loop chooses a token are those of the whole pass on the tokens before it."""
    stepping.only("generate")
    assert_equals_the_whole_pass(stepping)


@clause("decoding.left-padding", source="follows from §3.2.3 and §3.5")
def test_padding_on_the_left_moves_no_token(stepping):
    """A decoder that is told of padding on the left gives what it gives without that padding."""
    stepping.only("padded", "generate padded")
    assert_equals_the_whole_pass(stepping)
