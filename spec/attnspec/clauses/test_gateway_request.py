"""What a client sends, to whom, and for how long it waits."""

from attnspec.gateway.cases import table, tutorial_configs
from attnspec.rules import Unchecked, clause

VARIABLE = "TAOTOKEN_API_KEY"
OK = {"status": 200, "json": {"choices": [{"message": {"role": "assistant", "content": "64"}}]}}


def answered(id, **given):
    return {"id": id, "replies": [OK], "returns": "64", **given}


def refused(id, cause, **given):
    return {"id": id, "replies": [], "cause": cause, **given}


def assert_key(client, case, key):
    right = client.conform(case).sent[0].headers.get("authorization") == f"Bearer {key}"
    assert right, f"Case {case['id']}: the Authorization header should be 'Bearer {key}'."


@clause("gateway.request", source="the tutorials")
def test_the_tutorials_configs_make_the_tutorials_request(client):
    """The tutorials' base URL leads to /api/v1/chat/completions, with the Bearer header, model, messages and limit."""
    for name, content in tutorial_configs().items():
        case = answered(name, file=(name, content), env={VARIABLE: "sk-exported"})
        assert_key(client, case, "sk-exported")
        (request, *again) = client.play(case).sent
        assert not again, f"With {name}, the question was sent more than once."
        assert request.url == "https://taotoken.net/api/v1/chat/completions", f"With {name}, url={request.url}."
        model = "gpt-4o-mini" if name == "config.toml" else "your-model-id"
        assert request.body.get("model") == model, f"With {name}, the model should be {model}."
        messages, question = request.body.get("messages"), {"role": "user", "content": table()["prompt"]}
        assert isinstance(messages, list) and question in messages, "messages should be a list that holds the prompt."
        limit = request.body.get("max_tokens") or request.body.get("max_completion_tokens")
        assert isinstance(limit, int), "The request has no token limit."


@clause("gateway.base-url", source="the OpenAI protocol")
def test_the_base_url_gets_one_version(client):
    """A path with no version gets /v1. A trailing slash or a pasted /chat/completions changes nothing."""
    paths = {
        "": "/v1",
        "/api/": "/api/v1",
        "/api/v1": "/api/v1",
        "/api/v1/": "/api/v1",
        "/api/v1/chat/completions": "/api/v1",
        "/paas/v4": "/paas/v4",
        "/v1beta/openai": "/v1beta/openai",
        "/vendor": "/vendor/v1",
    }
    for given, path in paths.items():
        url = client.conform(answered(given or "no path", api={"base_url": f"https://v1.invalid{given}"})).sent[0].url
        wanted = f"https://v1.invalid{path}/chat/completions"
        assert url == wanted, f"For the path {given!r}, url={url}, but should be {wanted}."


UNSET = [
    refused("no-base-url", "setting", api={"base_url": None}, env={"OPENAI_BASE_URL": "https://other.invalid/v1"}),
    refused("no-scheme", "setting", api={"base_url": "gateway.invalid/api"}),
    refused("bad-port", "setting", api={"base_url": "https://gateway.invalid:port/api"}),
    refused("key-in-url", "setting", api={"base_url": "https://gateway.invalid/api?key=sk-in-the-url"}),
    refused("no-model", "setting", api={"model_name": None}),
]


@clause("gateway.settings", source="the tutorials")
def test_there_is_no_default_host_or_model(client):
    """With no usable base URL, or no model, nothing is sent: there is no host to fall back on."""
    for case in UNSET:
        client.conform(case)


@clause("gateway.key-source", source="the tutorials")
def test_the_environment_wins(client):
    """The key comes from the variable that key_name names, else from .env beside the config, else from the config."""
    saved, in_file = f"{VARIABLE}=sk-saved\n", {"api_key": "sk-in-file"}
    windows = f'\ufeff{VARIABLE} = "sk-saved"\r\nOTHER=1\r\n'
    renamed = b'[api]\nbase_url = "https://gateway.invalid"\nmodel_name = "m"\n[env]\nkey_name = "GATEWAY_TOKEN"\n'
    for case, key in [
        (answered("all-three", env={VARIABLE: "sk-exported"}, dotenv=saved, api=in_file), "sk-exported"),
        (answered("dotenv-and-config", env={VARIABLE: None}, dotenv=saved, api=in_file), "sk-saved"),
        (answered("config-alone", env={VARIABLE: None}, api=in_file), "sk-in-file"),
        (answered("exported-empty", env={VARIABLE: ""}, dotenv=saved), "sk-saved"),
        (answered("dotenv-from-windows", env={VARIABLE: None}, dotenv=windows), "sk-saved"),
        (answered("key-name", file=("config.toml", renamed), env={"GATEWAY_TOKEN": "sk-named"}), "sk-named"),
    ]:
        assert_key(client, case, key)


@clause("gateway.key-pasted", source="the tutorials")
def test_what_pasting_adds_is_dropped(client):
    """Space around a pasted key, a zero-width space, quotes and a leading `Bearer ` are dropped."""
    for pasted in (" sk-pasted \n", "Bearer sk-pasted", "sk-pasted\u200b", '"bearer  sk-pasted"'):
        assert_key(client, answered(ascii(pasted), env={VARIABLE: pasted}), "sk-pasted")


@clause("gateway.other-keys", source="the openai SDK")
def test_what_belongs_to_another_service_stays_home(client):
    """Nothing from an OPENAI_* variable is sent, and the tutorials' key goes to no other host unless it is named."""
    ambient = {f"OPENAI_{name}": "ambient" for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID")}
    ambient["OPENAI_BASE_URL"] = "https://ambient.invalid/v1"
    ambient["OPENAI_CUSTOM_HEADERS"] = "authorization: Bearer ambient\nX-Team: ambient\nUser-Agent: ambient"
    (request, *_) = client.conform(answered("openai-variables", env=ambient)).sent
    leaked = [name for name, value in {**request.headers, "URL": request.url}.items() if "ambient" in value]
    assert not leaked, f"OPENAI_* variables reached the request's {', '.join(leaked)}."
    other = b'[api]\nbase_url = "https://other.invalid"\nmodel_id = "m"\napi_key = "sk-in-file"\n'
    assert_key(client, answered("other-gateway", file=("config.toml", other)), "sk-in-file")


FAR_PROXY = {"HTTP_PROXY": "http://proxy.invalid:3128"}
IN_CLEAR = [
    refused("http", "plain-http", api={"base_url": "http://gateway.invalid/api"}),
    refused("looks-local", "plain-http", api={"base_url": "http://127.0.0.1.invalid/api"}),
    refused("by-a-far-proxy", "plain-http", api={"base_url": "http://localhost:8080"}, env=FAR_PROXY),
]


@clause("gateway.plain-http", source="the OpenAI protocol")
def test_a_key_travels_in_clear_only_to_loopback(client):
    """A key goes over plain http only to this machine, unless the config says `allow_http = true`."""
    for case in IN_CLEAR:
        client.conform(case)
    for host in ("localhost:8080", "127.0.0.1:8080", "[::1]:8080"):
        client.conform(answered(host, api={"base_url": f"http://{host}"}))
    client.conform(answered("opted-in", api={"base_url": "http://gateway.invalid", "allow_http": True}))


@clause("gateway.deadline", source="the tutorials")
def test_the_timeout_bounds_the_whole_call(client):
    """The timeout bounds the whole call: its retries, the waits between them, and a reply that drips in."""
    busy = {"status": 503, "text": "busy", "headers": {"retry-after": "3"}}
    for name, reply in {"retry-after": busy, "silent-server": {"failure": "timeout"}}.items():
        waited = client.expect({"id": name, "api": {"timeout": 4}, "replies": [reply]}).waited
        assert waited <= 4.1, f"Case {name}: it waited {waited:g} s with timeout = 4."
    for timeout in (0.2, 2):  # on a busy machine the first may pass before the request has left
        drip = {"status": 200, "drip": timeout + 2}
        case = {"id": "drip", "api": {"timeout": timeout}, "replies": [drip], "cause": "timeout"}
        outcome = client.play(case)
        if outcome.sent:
            assert not outcome.outlasted, f"It read a dripping reply for {drip['drip']} s with timeout = {timeout}."
            client.conform(case)
            return
    raise Unchecked("it sent nothing within a timeout of 2 s")
