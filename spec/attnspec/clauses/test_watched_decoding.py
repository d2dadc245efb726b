"""§3.1 and §6.1, on a real run: a decoding loop uses the model as training taught it."""

from attnspec.rules import NotApplicable, clause

SAME = 1e-3  # two passes of different shapes through a whole model, relative to the size of the result


@clause("decoding.dropout", paper="5.4")
def test_decoding_drops_nothing(sentence):
    """Dropout is off while a sentence is decoded."""
    assert not sentence.dropouts, f"{len(sentence.dropouts)} dropouts were at work."


@clause("decoding.newest", paper="3.1")
def test_the_next_token_is_read_at_the_newest_position(sentence):
    """Each step chooses its token from the logits of the newest position."""
    if len(sentence.readings) < 2:
        raise NotApplicable
    misses = [reading.read for reading in sentence.readings if reading.newest not in reading.read]
    assert len(misses) < 2, f"It read {misses}."  # one may be chance, where it is told by the token that came next


@clause("decoding.start", paper="3.1")
def test_decoding_starts_from_the_token_that_training_did(sentence):
    """If every target of training begins with one token, decoding begins with it too."""
    if sentence.trained_start is None:
        raise NotApplicable
    assert sentence.start == sentence.trained_start, f"start={sentence.start}, but should be {sentence.trained_start}."


@clause("decoding.context", paper="3.1")
def test_each_step_is_given_the_tokens_so_far(sentence):
    """Each step reads the newest token and those before it. A cropped context keeps the latest ones."""
    assert sentence.loses is None, f"It is not given the {sentence.loses} tokens."


@clause("decoding.cache", source="follows from §3.2.3")
def test_a_cached_step_goes_on_from_the_last(sentence):
    """With a cache, a new token sees the one before it, and has another position than that."""
    if not sentence.is_cached:
        raise NotApplicable
    assert sentence.sees_previous, "The gradient from a step's logits to the token before is 0."
    assert sentence.same_position_at is None, "Two steps in a row get equal positions."


@clause("decoding.causal", paper="3.2.3")
def test_decoding_hides_the_future_as_training_did(sentence):
    """The earlier positions of a prefix see no later ones, since the newest position is computed from them."""
    if sentence.sight is None:
        raise NotApplicable
    assert not sentence.sight.later, f"Position {sentence.sight.position} sees {sentence.sight.later}."


@clause("decoding.as-trained", source="follows from §3.1")
def test_a_prefix_gives_what_it_gave_in_training(sentence):
    """A prefix gives the same result as training's own pass, with its masks, gives for the same tokens."""
    if sentence.from_training is None:
        raise NotApplicable
    assert sentence.from_training < SAME, f"They differ by {sentence.from_training:.2g} of their size."
