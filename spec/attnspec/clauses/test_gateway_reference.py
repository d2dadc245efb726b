"""What `make spec` asks of the reference and of itself.

Another client is free to word its messages otherwise, to retry or not, and to know nothing of one gateway's habits.
"""

import socket
import time
import warnings
from email.utils import formatdate

import pytest
from pytest_socket import SocketBlockedError

from attnspec.clauses.test_gateway_request import IN_CLEAR, OK, UNSET, answered, refused
from attnspec.gateway.cases import table
from attnspec.rules import clause


def error(status, message, code=None):
    return {"status": status, "json": {"error": {"message": message, "code": code}}}


def failed(id, reply, cause, *mentions, **given):
    return {"id": id, "replies": [reply], "cause": cause, "mentions": mentions, **given}


@clause("gateway.relays", source="one-api and new-api")
def test_a_relays_refusal_is_named_by_its_meaning(subject):
    """A model with no channel is unknown, though the status is 503. A spent quota is no wrong key or forbidden call."""
    (reference,) = subject.of("client")
    replies = {
        "unknown-model": [
            error(503, "当前分组 default 下对于模型 gpt-4o-mini 无可用渠道"),
            error(503, "分組 default 下模型 gpt-4o-mini 無可用管道（distributor）"),
            error(503, "No available channel for model gpt-4o-mini under group default (distributor)"),
            error(503, "Failed to get available channel", "model_not_found"),
        ],
        "quota": [
            error(403, "token quota is not enough, token remain quota: $0.01, need quota: $0.02"),
            error(403, "user quota is not enough"),
            error(403, "", "pre_consume_token_quota_failed"),
            error(403, "", "insufficient_user_quota"),
            error(403, "subscription quota insufficient"),
            error(401, "该令牌额度已用尽"),
            error(401, "該令牌額度已用盡"),
            error(401, "This token quota is exhausted"),
            error(400, "Your credit balance is too low"),
            error(403, "账户已欠费"),
        ],
        "unauthorized": [error(401, "该令牌已过期")],
        "forbidden": [error(403, "该令牌无权使用模型：gpt-4o-mini"), error(403, "该渠道已被禁用")],
        "rate-limit": [error(429, "当前分组上游负载已饱和，请稍后再试")],
        "server-error": [error(500, "No available channel keys"), error(500, "", "get_user_quota_failed")],
    }
    for cause, examples in replies.items():
        for reply in examples:
            sent = reference.conform(failed(str(reply), reply, cause)).sent
            assert len(sent) == (3 if cause in ("rate-limit", "server-error") else 1), (
                f"{reply} took {len(sent)} tries."
            )


WANTS_OTHER_LIMIT = failed(
    "reasoning-model",
    error(400, "Unsupported parameter: 'max_tokens' is not supported with this model.", "unsupported_parameter"),
    "rejected",
    "max_completion_tokens",
)


@clause("gateway.token-limit", source="the OpenAI protocol")
def test_the_limit_is_sent_under_the_name_that_the_config_gives_it(subject):
    """`max_completion_tokens` is sent in place of `max_tokens`, and is the remedy when a model rejects that."""
    (reference,) = subject.of("client")
    for api in ({}, {"max_tokens": 50}, {"max_completion_tokens": 4000}):
        body = reference.conform(answered("limit", api=api)).sent[0].body
        assert {key: value for key, value in body.items() if key.startswith("max_")} == (api or {"max_tokens": 128})
    reference.conform(WANTS_OTHER_LIMIT)


def with_message(**message):
    return {"status": 200, "json": {"choices": [{"message": message, "finish_reason": "stop"}]}}


DECLINED = failed("declined", with_message(content=None, refusal="I cannot help."), "empty-answer", '"I cannot help."')


@clause("gateway.declined", source="the OpenAI protocol")
def test_a_models_refusal_is_quoted(subject):
    """A message with a `refusal` and no content is an empty answer, and the error quotes the refusal."""
    (reference,) = subject.of("client")
    reference.conform(DECLINED)
    echo = with_message(content="", refusal=f"Not with {table()['secrets'][0]}")
    reference.conform(failed("declined-with-the-key", echo, "empty-answer", '"Not with [hidden]"'))
    reference.conform(answered("no-refusal", replies=[with_message(content="64", refusal=None)]))


def busy(headers):
    return {**error(429, "Slow down"), "headers": headers}


@clause("gateway.retry-after", source="HTTP and the openai SDK")
def test_a_retry_waits_as_long_as_the_reply_asks(subject):
    """`Retry-After` may be seconds, a fraction or a date. A wait too long to sit through is reported instead."""
    (reference,) = subject.of("client")
    noon = {"date": "Sat, 01 Jan 2000 12:00:00 GMT"}  # a date is read by the server's clock, which may not be ours
    unusable = ("soon", "", "-3", "nan", "Sat, 01 Jan 2000 11:00:00 GMT", "Sat, 41 Jan 2000 12:00:00 GMT")
    for headers, seconds in [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after-ms": "1200", "retry-after": "2"}, 1.2),
        ({"retry-after": "Sat, 01 Jan 2000 12:00:03 GMT", **noon}, 3),
        ({"retry-after": "Saturday, 01-Jan-00 12:00:03 GMT", **noon}, 3),
        ({"retry-after": "Sat Jan  1 12:00:03 2000", **noon}, 3),
        *(({"retry-after": text, **noon}, 0.25) for text in unusable),
    ]:
        assert reference.conform(answered(str(headers), replies=[busy(headers), OK])).waited == seconds, headers
    for text, mention in [("90.5", "a wait of 90.5 s"), (formatdate(time.time() + 3600, usegmt=True), "a wait of 3")]:
        outcome = reference.conform(failed(text, busy({"retry-after": text}), "rate-limit", mention))
        assert (len(outcome.sent), outcome.waited) == (1, 0)


@clause("gateway.no-proxy", source="httpx2")
def test_no_proxy_means_what_it_means_to_the_sdk(subject):
    """`NO_PROXY` exempts the hosts that httpx2 exempts, so a call takes the route of the user's own SDK code."""
    (reference,) = subject.of("client")
    for host, no_proxy, exempt in [
        ("api.gateway.invalid", "gateway.invalid", True),
        ("gateway.invalid", ".gateway.invalid", False),
        ("gateway.invalid", "localhost,*", True),
        ("gateway.invalid", "https://gateway.invalid", True),
        ("gateway.invalid", "http://gateway.invalid", False),
        ("127.0.0.1:8443", "127.0.0.0/8", True),
        ("[::1]:8443", "::1", True),
    ]:
        env = {"HTTPS_PROXY": "http://proxy.invalid:7890", "NO_PROXY": no_proxy}
        cause, api = "unreachable" if exempt else "proxy", {"base_url": f"https://{host}"}
        reference.conform(failed(f"{host} with NO_PROXY={no_proxy}", {"failure": "connect"}, cause, env=env, api=api))


@clause("gateway.messages", source="the tutorials")
def test_each_message_names_the_cause_and_the_remedy(subject, snapshot):
    """Each of the reference's failures is one line that says what happened and what to do."""
    (reference,) = subject.of("client")
    no_certificates = refused("no-certificates", "tls", env={"SSL_CERT_FILE": "no-such-file.pem"})
    cases = [case for case in (*table()["cases"], *UNSET, *IN_CLEAR, no_certificates) if "cause" in case]
    cases += [WANTS_OTHER_LIMIT, DECLINED, failed("no-channel", error(503, "无可用渠道"), "unknown-model")]
    outcomes = {case["id"]: reference.conform(case) for case in cases}
    assert all(outcome.message.isprintable() for outcome in outcomes.values())
    assert {id: outcome.message for id, outcome in outcomes.items()} == snapshot


@clause("gateway.offline", source="pytest-socket")
def test_the_clauses_run_with_sockets_off():
    """No clause can open a connection, even to a port that is listening on this machine."""
    listener = socket.SocketType()  # the guard replaces socket.socket, and leaves its base class
    try:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        with warnings.catch_warnings(action="ignore"), pytest.raises(SocketBlockedError):
            socket.create_connection(listener.getsockname(), timeout=5).close()
    finally:
        listener.close()
