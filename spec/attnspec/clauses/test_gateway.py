"""What a client makes of each reply. The cases are in attnspec_fixtures/gateway.json."""

from traceback import format_exception

from attnspec.gateway.cases import table
from attnspec.rules import clause


def conform(client, topic):
    cases = [case for case in table()["cases"] if case["topic"] == topic]
    assert cases, f"gateway.json has no case on {topic}"
    return [client.conform(case) for case in cases]


@clause("gateway.answer", source="the OpenAI protocol")
def test_the_answer_is_the_first_choice(client):
    """The answer is the content of the first choice's message, whatever it says."""
    conform(client, "answer")


@clause("gateway.no-key", source="the tutorials")
def test_without_a_key_nothing_is_sent(client):
    """Without a usable key nothing is sent, and the error names the variable. A placeholder is no key."""
    conform(client, "no-key")


@clause("gateway.refusal", source="the OpenAI protocol")
def test_each_refusal_has_its_own_cause(client):
    """A wrong key, an OAuth token, a spent quota, a wrong path, an unknown model and an outage are told apart."""
    conform(client, "refusal")


@clause("gateway.connection", source="the tutorials")
def test_a_failed_connection_says_how_it_failed(client):
    """An unreachable server, a silent one and an untrusted certificate are told apart."""
    conform(client, "connection")


@clause("gateway.proxy", source="the tutorials")
def test_a_proxy_is_blamed_only_when_it_was_used(client):
    """A proxy that fails is named by its variable. One that the request did not use is not blamed."""
    conform(client, "proxy")


@clause("gateway.choices", source="the tutorials")
def test_status_200_is_not_yet_an_answer(client):
    """A reply with status 200 and no answer is an error that says what came instead, and quotes any `error` field."""
    conform(client, "choices")


@clause("gateway.logprobs", source="the OpenAI protocol")
def test_top_logprobs_are_a_piece_of_a_softmax(client):
    """`top_logprobs` is asked for together with `logprobs`, and its probabilities sum to at most 1."""
    for outcome in conform(client, "logprobs"):
        body = outcome.sent[0].body
        asked = body.get("logprobs"), body.get("top_logprobs")
        wanted = True, table()["top_logprobs"]
        assert asked == wanted, f"(logprobs, top_logprobs)={asked}, but should be {wanted}."


@clause("gateway.embeddings", source="the OpenAI protocol")
def test_embeddings_are_one_row_for_each_input(client):
    """Embeddings have the shape (inputs, width), with the rows in the order of the inputs."""
    for outcome in conform(client, "embeddings"):
        request = outcome.sent[0]
        assert request.url.endswith("/api/v1/embeddings"), f"The request went to {request.url}."
        assert request.body.get("input") == table()["inputs"], "The request does not hold the inputs."


def visible(outcome):
    """All that a user, a log or a crash reporter could show, down to errors that `from None` only hides."""
    texts, error = [outcome.printed, repr(outcome.value)], outcome.error
    while error is not None:
        texts += [repr(error), *format_exception(error, chain=False)]
        error = error.__cause__ or error.__context__
    return "".join(texts)


@clause("gateway.secrets", source="the tutorials")
def test_no_secret_is_ever_shown(client):
    """Neither the key nor a proxy's password appears in a result, a message, a traceback or the output."""
    key = table()["secrets"][0]
    echo = {"choices": [{"message": {"content": f"Your key is {key}."}}]}
    cases = [*table()["cases"], {"id": "key-in-answer", "call": "chat", "replies": [{"status": 200, "json": echo}]}]
    for case in cases:
        if case["call"] in client.calls:
            shown = visible(client.expect(case) if case["replies"] else client.play(case))
            leaked = any(secret[:16] in shown or secret[-16:] in shown for secret in table()["secrets"])
            assert not leaked, f"Case {case['id']} shows a secret."
