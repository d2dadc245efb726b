"""Every config and gateway clause fails for some planted fault, and passes only on what it ran."""

import json
import os
import socket
import subprocess
import sys
import time
import tomllib
from importlib import import_module

import openai
import pytest
import requests
from dotenv import dotenv_values

import attnspec
from attnref import client as reference_client
from attnref import config as reference_config
from attnspec.adapters.reference import gateway as reference
from attnspec.checker import check_subject
from attnspec.result import Options
from attnspec.rules import catalogue
from attnspec.verify.judge import judge

CLAUSES = {clause.id: clause for clause in catalogue().values() if clause.kind in ("client", "config")}


def judged(id, **functions):
    clause = CLAUSES[id]
    parts = attnspec.client(**functions).subject(Options()).of(clause.kind)
    return judge(clause, getattr(import_module(clause.module), clause.test), parts)


def naive_config(path):
    text = path.read_text("utf-8")
    return json.loads(text) if path.suffix == ".json" else tomllib.loads(text)


def naive_sdk(path):
    """A client as the tutorials write it: the three settings handed straight to the SDK."""
    config = naive_config(path)
    key = (dotenv_values(path.parent / ".env") | dict(os.environ)).get("TAOTOKEN_API_KEY")
    api = config["api"]
    return openai.OpenAI(api_key=key, base_url=api.get("base_url"), timeout=api.get("timeout")), api.get("model_name")


def naive_chat(path, prompt):
    sdk, model = naive_sdk(path)
    reply = sdk.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}])
    return reply.choices[0].message.content


def naive_logprobs(path, prompt, top):
    sdk, model = naive_sdk(path)
    reply = sdk.chat.completions.create(model=model, messages=[], logprobs=True, top_logprobs=top)
    return [[(t.token, t.logprob) for t in position.top_logprobs] for position in reply.choices[0].logprobs.content]


def naive_embed(path, texts):
    sdk, model = naive_sdk(path)
    return [row.embedding for row in sdk.embeddings.create(model=model, input=texts).data]


def loud_config(path):
    try:
        return reference.sizes(path)
    except reference_config.ConfigError as error:
        raise ValueError(f"{error} in {path.read_text()!r}") from None


NAIVE = {
    "chat": naive_chat,
    "logprobs": naive_logprobs,
    "embed": naive_embed,
    "config": lambda path: naive_config(path)["model"],
}
# What the naive code gets right, and a fault for each.
PLANTED = {
    "gateway.answer": {"chat": lambda path, prompt: reference.chat(path, prompt).partition(":")[0]},
    "config.tutorials": {"config": lambda path: reference.sizes(path) | {"N": 6}},
    "config.secrets": {"config": loud_config},
}


@pytest.mark.parametrize("id", CLAUSES)
def test_every_clause_can_fail(id):
    assert judged(id, **PLANTED.get(id, NAIVE)).status == "broken"


def test_the_naive_client_is_not_blamed_for_what_it_gets_right():
    assert judged("gateway.answer", **NAIVE).status == "passed"


@pytest.mark.parametrize(
    ("id", "target", "fault"),
    [
        ("gateway.other-keys", "attnref.client._Sdk", openai.OpenAI),
        ("gateway.other-keys", "attnref.client._usual_variable", lambda host: "TAOTOKEN_API_KEY"),
        ("gateway.secrets", "attnref.keys.Censor.__call__", lambda self, text: text),
        ("gateway.proxy", "attnref.route.URLPattern.matches", lambda pattern, url: not pattern.host),
        ("gateway.plain-http", "attnref.route.is_loopback", lambda host: host.startswith(("127.", "local", "::"))),
        ("gateway.logprobs", "attnref.replies.ROUNDING", 0.0),
    ],
)
def test_one_fault_in_the_reference_is_found(id, target, fault, monkeypatch):
    monkeypatch.setattr(target, fault)
    assert judged(id, chat=reference.chat, logprobs=reference.logprobs).status == "broken"


def test_a_timeout_for_each_read_is_no_deadline(monkeypatch):
    monkeypatch.setattr(reference_client.Thread, "start", reference_client.Thread.run)
    monkeypatch.setattr(reference_client.Thread, "join", lambda self, timeout: None)
    (diagnosis,) = judged("gateway.deadline", chat=reference.chat).diagnoses
    assert "dripping" in diagnosis.sign.says


def test_a_client_that_sends_nothing_does_not_pass():
    for id in ("gateway.answer", "gateway.secrets", "gateway.deadline"):
        (diagnosis,) = judged(id, chat=lambda path, prompt: "64").diagnoses
        assert "Nothing was sent" in diagnosis.sign.says


def test_a_client_on_requests_is_stubbed_too():
    def chat(path, prompt):
        reply = requests.post(naive_config(path)["api"]["base_url"], json={}, timeout=1)
        return reply.json()["choices"][0]["message"]["content"]

    assert judged("gateway.answer", chat=chat).status == "passed"


def test_a_client_that_goes_round_the_stubs_is_stopped_and_unchecked():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def chat(path, prompt):
            with socket.socket() as connection:
                connection.connect(listener.getsockname())

        result = check_subject("raw", attnspec.client(chat).subject(Options()), Options())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert result.verdict == "incomplete" and "passed" not in result.clauses.values()


def test_a_check_runs_every_clause_of_what_is_offered_and_no_other():
    sleep = time.sleep
    result = check_subject("mine", attnspec.client(reference.chat).subject(Options()), Options())
    wanted = {id for id in CLAUSES if id.startswith("gateway.")} - {"gateway.logprobs", "gateway.embeddings"}
    assert (result.verdict, set(result.clauses)) == ("pass", wanted)
    assert time.sleep is sleep


def test_checking_the_reference_adapter_imports_no_openai_and_claims_nothing():
    code = f"""
import sys
from attnspec.checker import check_target
from attnspec.result import Options
result = check_target({reference.__file__!r}, Options())
print("openai" in sys.modules, result.verdict)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["False", "incomplete"]
