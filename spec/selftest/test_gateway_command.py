"""`attnspec gateway` on real sockets, which show what the stubs hide: headers, proxy routing and TLS."""

import base64
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnref.keys import PIECE, Censor, cleaned
from gateway_server import KEY, PASSWORD, free_port, gateway_fixture, reply, serving  # noqa: F401


def test_it_prints_what_it_used_and_what_came_back(gateway):
    with serving(reply("plain")) as server:
        run = gateway(f"http://{server.host}/api")
    rows = dict(line.split(maxsplit=1) for line in run.out.splitlines())
    assert (run.status, run.err) == (0, "")
    assert (rows["host"], rows["model"], rows["answer"]) == (server.host, "tiny", "64")
    assert rows["key"].startswith("TAOTOKEN_API_KEY in ") and rows["key"].endswith(".env")
    assert rows["tokens"] == "24 prompt, 1 completion"
    (request,) = server.seen
    assert request.line == "POST /api/v1/chat/completions HTTP/1.1"
    assert request.body["max_tokens"] == 128 and "d_model=512" in request.body["messages"][0]["content"]


def test_logprobs_and_embeddings(gateway):
    rows = {"status": 200, "json": {"data": [{"index": i, "embedding": [0, 0.5]} for i in range(3)]}}
    with serving(reply("top"), rows) as server:
        run = gateway(f"http://{server.host}", "--logprobs", "--embeddings", embedding_model="wide")
    assert run.status == 0
    assert "sum 0.742  '64' 0.607  '8' 0.135" in run.out and "(3, 2), from wide" in run.out
    assert [request.body["model"] for request in server.seen] == ["tiny", "wide"]


def answering(content, **choice):
    return {"status": 200, "json": {"choices": [{"message": {"content": content}, **choice}]}}


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_an_answer_cut_short_names_the_limit_that_was_sent(gateway, limit):
    with serving(reply("cut-short")) as server:
        assert f"d_k is [cut short by {limit}]\n" in gateway(f"http://{server.host}", **{limit: 2}).out


def test_only_the_start_of_a_long_answer_is_printed(gateway):
    with serving(answering("x" * 200_000, finish_reason="length")) as server:
        run = gateway(f"http://{server.host}")
    assert run.status == 0
    assert f" {'x' * 1000}… [199,000 more characters] [cut short by max_tokens]\ntokens" in run.out


@pytest.mark.parametrize(
    ("top", "status"),
    [([{"token": "x" * 50_000, "logprob": -1}], 0), ([{"token": "x", "logprob": -1}] * 5000, 1)],
    ids=["long-token", "many-tokens"],
)
def test_nor_do_the_top_tokens_flood_the_terminal(gateway, top, status):
    with serving(answering("64", logprobs={"content": [{"top_logprobs": top}]})) as server:
        run = gateway(f"http://{server.host}", "--logprobs")
    assert run.status == status and len(run.out + run.err) < 2000


@pytest.mark.parametrize(("case", "cause"), [("401-echo", "unauthorized"), ("past-one", "not-softmax")])
def test_a_failure_exits_1_with_its_cause(gateway, case, cause):
    with serving(reply(case)) as server:
        run = gateway(f"http://{server.host}", "--logprobs")
    assert run.status == 1 and run.err.startswith(f"{cause}: ") and "\nhelp: " in run.err
    assert len(server.seen) == 1


def test_a_mistake_in_the_settings_exits_2(gateway):
    misspelt, absent = gateway("http://127.0.0.1", timeuot=3), gateway(None)
    assert (misspelt.status, absent.status) == (2, 2)
    assert misspelt.err.endswith("config.json: api.timeuot: unknown key; did you mean timeout?\n")
    assert absent.err.startswith("config.toml: ")


def test_a_key_in_the_config_earns_one_line(gateway):
    with serving(reply("plain")) as server:
        real = gateway(f"http://{server.host}", api_key="sk-in-file")
        placeholder = gateway(f"http://{server.host}", api_key="sk-your-key-here")
    assert real.err.startswith("notice: ") and real.err.count("\n") == 1 and "sk-in-file" not in real.err
    assert (real.status, placeholder.status, placeholder.err) == (0, 0, "")


def test_a_base_url_flag_borrows_no_key_from_an_unnamed_config(gateway, monkeypatch):
    Path("config.toml").write_text('[api]\napi_key = "sk-in-file"\n')
    with serving(reply("plain")) as server:
        flags = "--base-url", f"http://{server.host}", "--model", "m"
        assert gateway(None, *flags).err.startswith("no-key: ") and not server.seen
        monkeypatch.setenv("TAOTOKEN_API_KEY", KEY)
        assert gateway(None, *flags).status == 0


def test_the_headers_on_the_wire(gateway, monkeypatch):
    monkeypatch.setenv("TAOTOKEN_API_KEY", f"Bearer {KEY} \n")
    monkeypatch.setenv("OPENAI_ORG_ID", "ambient组织")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Host: ambient\nAuthorization: ambient\nX-Team: ambient 组")
    with serving(reply("plain")) as server:
        assert gateway(f"http://{server.host}").status == 0
    headers = server.seen[0].headers
    assert headers.get_all("authorization") == [f"Bearer {KEY}"] and "ambient" not in str(headers)


def test_an_outage_is_retried_twice(gateway):
    with serving(reply("500"), reply("plain")) as brief, serving(reply("500")) as lasting:
        assert (gateway(f"http://{brief.host}").status, len(brief.seen)) == (0, 2)
        assert (gateway(f"http://{lasting.host}").status, len(lasting.seen)) == (1, 3)


def test_a_dripping_reply_times_out(gateway):
    with serving({**reply("plain"), "drops": 500}) as server:
        assert gateway(f"http://{server.host}", timeout=0.3).err.startswith("timeout: ")


def test_a_dead_server_and_one_without_tls(gateway):
    assert gateway(f"http://127.0.0.1:{free_port()}").err.startswith("unreachable: ")
    with serving(reply("plain")) as server:
        assert gateway(f"https://{server.host}").err.startswith("tls: ")


def test_the_proxy_is_dialled_unless_the_host_is_exempt(gateway, monkeypatch):
    with serving(reply("plain")) as server, serving(reply("local-502")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.host)
        run = gateway(f"http://{server.host}")
        assert run.err.startswith("local-proxy: ") and "set by http_proxy" in run.err
        assert proxy.seen[0].line == f"POST http://{server.host}/v1/chat/completions HTTP/1.1" and not server.seen
        monkeypatch.setenv("NO_PROXY", "localhost, 127.0.0.1")
        assert (gateway(f"http://{server.host}").status, len(proxy.seen)) == (0, 1)


@pytest.mark.parametrize(
    "no_proxy",
    ["127.0.0.0/8", "127.0.0.2/32", "localhost,*", "http://127.0.0.1", ".0.0.1", "127.0.0.1:PORT", "[::1], a:b:c"],
)
def test_the_command_takes_the_route_that_httpx2_takes(gateway, monkeypatch, no_proxy):
    with serving(reply("plain")) as server, serving(reply("plain")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.host)
        monkeypatch.setenv("NO_PROXY", no_proxy.replace("PORT", str(server.server_port)))
        httpx2.post(f"http://{server.host}")
        run = gateway(f"http://{server.host}")
    assert (len(server.seen), len(proxy.seen)) == ((0, 2) if "through the proxy" in run.out else (2, 0))


def test_a_dead_proxy_is_named(gateway, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://reader:{PASSWORD}@127.0.0.1:{free_port()}")
    with serving(reply("plain")) as server:
        run = gateway(f"http://{server.host}")
    assert run.err.startswith("proxy: ") and "ALL_PROXY" in run.err and not server.seen


def test_a_proxy_that_refuses_the_tunnel_never_sees_the_key(gateway, monkeypatch):
    with serving(reply("plain")) as server, serving({"status": 407}) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://reader:{PASSWORD}@{proxy.host}")
        run = gateway(f"https://{server.host}")
    (request,) = proxy.seen
    assert run.err.startswith("proxy: ") and "HTTPS_PROXY" in run.err and "407" in run.err
    assert request.line.startswith(f"CONNECT {server.host}") and KEY not in str(request.headers)
    assert base64.b64decode(request.headers["proxy-authorization"].split()[1]).decode() == f"reader:{PASSWORD}"


@pytest.mark.skipif(bool(find_spec("socksio")), reason="with socksio, a SOCKS5 proxy is used")
def test_socks_matters_only_when_it_would_be_used(gateway, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{free_port()}")
    with serving(reply("plain")) as proxy:
        assert gateway(f"http://{proxy.host}").err.startswith("socks: ALL_PROXY")
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.host}")
        assert gateway(f"http://{proxy.host}").status == 0


def test_reading_a_config_does_not_import_openai():
    code = "import sys, attnspec.cli.gateway, attnspec.gateway.client, attnref.config"
    code += "; sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


keys = st.binary(min_size=16, max_size=48).map(lambda raw: "sk-" + base64.b64encode(raw, b"-_").decode())


@given(keys, st.text("ab \n\x1b组"), st.text("ab \n\x1b组"), st.integers(0, 10), st.integers(PIECE, 70))
def test_no_long_piece_of_a_key_is_quoted(key, before, after, start, length):
    quoted = Censor([key]).quote(before + key[start : start + length] + after)
    assert not any(key[at : at + PIECE] in quoted for at in range(len(key) - PIECE + 1))
    assert "\x1b" not in quoted and "\n" not in quoted


@given(keys)
def test_a_real_key_is_no_placeholder(key):
    assert cleaned(f" Bearer {key}\r\n") == key
