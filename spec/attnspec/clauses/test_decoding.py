"""Greedy and beam search, and the key/value cache that makes them quick.

§6.1 gives the beam's width, α, the length cap, and that the search stops early when it can. The penalty's formula and
the rule for stopping are in the authors' code. The paper has neither a greedy search nor a cache.
"""

from attnspec.paper.decoding import EXITS, LONG, MAZES, OVERTAKE, divided_by, exhaustive, likeliest_steps, papers_scores
from attnspec.rules import NotApplicable, clause


def assert_finds(search, script, best):
    found, toy = search.run(script)
    assert found is not None, "It does not stop."
    assert found == best, f"output={toy.ids(found)}, but should be {toy.ids(best)}."


@clause("cache.equals-uncached", source="follows from §3.2.3")
def test_a_cache_changes_nothing(cache):
    """Decoding with a cache gives the logits that decoding the whole target at once gives."""
    for feed in cache.feeds:
        wrong = cache.differ(cache.cached(cache.target, feed=feed), cache.uncached(cache.target)).any(axis=0)
        assert not wrong.any(), f"Fed {feed} tokens at a time, the logits first differ at position {wrong.argmax()}."


@clause("cache.reorder", source="follows from §3.2.3")
def test_a_cache_follows_its_hypotheses(cache):
    """After a reorder, sample i goes on as if its earlier tokens had been those of sample rows[i]."""
    if cache.reorder is None:
        raise NotApplicable
    rows, turn = cache.rows, cache.turn
    spliced = cache.target.clone()
    spliced[:, :turn] = cache.target[rows, :turn]
    moved = cache.cached(cache.target, cache.one_source, reordered=True)
    direct = cache.cached(spliced, cache.one_source)
    wrong = cache.differ(moved, direct)[:, turn:].any(axis=1)
    assert not wrong.any(), f"After a reorder by rows={rows}, sample {wrong.argmax()} has another past."


@clause("search.greedy", source="the authors' code")
def test_greedy_search_takes_the_likeliest_token(search):
    """Greedy search takes the likeliest next token, given all before it, until that is the end token."""
    search.only("greedy")
    for script in MAZES:
        assert_finds(search, script, likeliest_steps(script))


@clause("search.beam", paper="6.1")
def test_beam_search_equals_exhaustive_search(search):
    """Where the best ending's prefixes all fit in a beam of 4, beam search finds what exhaustive search finds."""
    search.only("beam")
    for script in MAZES:
        assert_finds(search, script, exhaustive(script, papers_scores(search.alpha)[0]))


@clause("search.length-penalty", source="the authors' code; α from §6.1")
def test_endings_are_ranked_with_the_length_penalty(search):
    """Finished hypotheses are ranked by log-probability divided by ((5+length)/6)^α.

    The start and end tokens may be counted in the length or not.
    """
    search.only("beam")
    assert search.penalty is not None, "Given two endings, it does not follow both and return one."
    scores = divided_by(lambda length: ((5 + length) / 6) ** search.alpha)
    assert any(map(search.ranks_by, scores)), f"It penalises 6 tokens {search.penalty[0]:.2f} times as much as 2."


@clause("search.not-too-early", source="the authors' code")
def test_a_finished_hypothesis_can_still_be_overtaken(search):
    """Beam search goes on while an unfinished hypothesis could still outscore the best finished one."""
    search.only("beam")
    best = exhaustive(OVERTAKE, papers_scores(search.alpha)[0])
    assert_finds(search, OVERTAKE, best)


@clause("search.many-endings", source="the authors' code")
def test_poor_endings_do_not_stop_the_search(search):
    """However many poor hypotheses have ended, beam search goes on with a better one."""
    search.only("beam")
    assert_finds(search, EXITS, LONG)


@clause("search.stops", paper="6.1")
def test_the_search_stops_early_when_it_can(search):
    """The search stops once nothing is left to find, long before the length cap."""
    toy = search.run(MAZES[0]).toy
    assert toy.steps <= 2 * toy.depth, f"It takes {toy.steps} steps where all has ended after {toy.depth + 1}."


@clause("search.length-cap", paper="6.1")
def test_an_output_is_at_most_50_longer_than_its_input(search):
    """If the model never ends, the search stops at the input's length + 50, give or take the start or end token."""
    for length in 3, 9:
        steps = search.steps_without_end(length)
        assert abs(steps - (length + 50)) <= 1, f"For an input of {length} it takes {steps} steps."
