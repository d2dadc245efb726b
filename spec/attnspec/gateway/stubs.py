"""Play one case to a client: its own config, environment and clock, a stubbed gateway, and no sockets."""

import io
import json
import math
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any
from unittest import mock

from attnspec.gateway.cases import Case, table
from attnspec.rules import Unchecked

AMBIENT = re.compile(r"(?i).*_proxy|(openai|taotoken|gateway|ssl_cert)_.*")


@dataclass
class Sent:
    url: str
    headers: dict[str, str] = field(repr=False)  # names in lower case
    body: Any


@dataclass
class Outcome:
    value: Any = field(default=None, repr=False)
    error: BaseException | None = field(default=None, repr=False)
    message: str = field(default="", repr=False)  # the error's text, with FOLDER for the temporary folder
    printed: str = field(default="", repr=False)
    sent: list[Sent] = field(default_factory=list)
    waited: float = 0.0  # in sleeps and on a silent server; these seconds pass at once
    outlasted: bool = False  # it read a dripping reply to the end


def attempt(call: Callable[[Path], Any], name: str, contents: Mapping[str, bytes], outcome: Outcome) -> Outcome:
    """Write the files to a new folder, call with the path of the named one, and record what happens."""
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        for file, content in contents.items():
            Path(folder, file).write_bytes(content)
        try:
            outcome.value = call(Path(folder, name))
        except (Exception, SystemExit) as error:
            outcome.error, outcome.message = error, str(error).replace(folder + os.sep, "FOLDER/")
    outcome.printed = printed.getvalue()
    return outcome


def play(call: Callable[[Path], Any], case: Case) -> Outcome:
    name, content = case.get("file") or ("config.toml", _config(case.get("api", {})))
    dotenv = {".env": case["dotenv"].encode()} if "dotenv" in case else {}
    outcome = Outcome()
    with _environment(case.get("env", {})), _clock(outcome), _no_sockets(), _gateway(case["replies"], outcome):
        return attempt(call, name, {name: content, **dotenv}, outcome)


def _config(changes: Mapping[str, Any]) -> bytes:
    lines = []
    for section, values in table()["config"].items():
        changed = values | changes if section == "api" else values
        lines += [f"[{section}]", *(f"{key} = {json.dumps(v)}" for key, v in changed.items() if v is not None)]
    return "\n".join(lines).encode()


@contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    kept = {name: value for name, value in os.environ.items() if not AMBIENT.fullmatch(name)}
    # With any proxy variable set, Python does not go on to ask macOS or Windows for the user's proxy.
    # No stub needs the system's certificates, and loading them would be most of a case's time.
    variables = {**kept, "NO_PROXY": "nowhere.invalid", "SSL_CERT_DIR": "nowhere", **table()["env"], **changes}
    with mock.patch.dict(os.environ, {name: v for name, v in variables.items() if v is not None}, clear=True):
        yield


@contextmanager
def _clock(outcome: Outcome) -> Iterator[None]:
    def sleep(seconds: float) -> None:
        outcome.waited += seconds

    monotonic = time.monotonic
    with mock.patch.multiple(time, sleep=sleep, monotonic=lambda: monotonic() + outcome.waited):
        yield


@contextmanager
def _no_sockets() -> Iterator[None]:
    """`attnspec check` runs without pytest-socket, and a client may use a library that the stubs do not reach."""
    refuse = mock.Mock(side_effect=OSError("sockets are off"))
    with ExitStack() as stack:
        for name in ("getaddrinfo", "gethostbyname", "socket.connect", "socket.connect_ex"):
            stack.enter_context(mock.patch(f"socket.{name}", refuse))
        yield
    if refuse.called:
        raise Unchecked("it went round the stubs, which reach only requests and the synchronous openai 3 or httpx2")


class _Drip(io.RawIOBase):
    """A body of white space that keeps coming for some seconds."""

    def __init__(self, seconds: float, outcome: Outcome, over: Event) -> None:
        self._drops, self._outcome, self._over = round(seconds / 0.02), outcome, over

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._drops -= 1
        self._outcome.outlasted = self._drops < 0
        if self._outcome.outlasted or self._over.wait(0.02):
            return 0
        buffer[:16] = b" " * 16
        return 16


@contextmanager
def _gateway(replies: list[Case], outcome: Outcome) -> Iterator[None]:
    # Imported here, so that checking a model never pays for them. urllib3 probes for IPv6, and pytest-socket warns.
    with warnings.catch_warnings(action="ignore"):
        import responses
        from requests import exceptions

        from attnspec.gateway.bridge import bridged

    failures = {
        "connect": exceptions.ConnectionError("Connection refused"),
        "certificate": exceptions.SSLError("[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed"),
        "tunnel": exceptions.ProxyError("403 Forbidden"),
        "timeout": exceptions.ReadTimeout("timed out"),
    }
    over = Event()

    def answer(request: Any) -> Any:
        reply: Case = replies[min(len(outcome.sent), len(replies) - 1)] if replies else {"failure": "connect"}
        headers = {name.lower(): value for name, value in request.headers.items()}
        outcome.sent.append(Sent(request.url, headers, json.loads(request.body or "null")))
        if reply.get("failure") == "timeout":
            timeout = request.req_kwargs.get("timeout")
            outcome.waited += (timeout[-1] if isinstance(timeout, tuple) else timeout) or math.inf
        if "failure" in reply:
            return failures[reply["failure"]]
        body = reply["text"] if "text" in reply else json.dumps(reply.get("json"))
        stream = io.BufferedReader(_Drip(reply["drip"], outcome, over)) if "drip" in reply else body
        return reply["status"], {"content-type": "application/json", **reply.get("headers", {})}, stream

    with responses.RequestsMock(assert_all_requests_are_fired=False) as stubs, bridged():
        for method in ("POST", "GET"):
            stubs.add_callback(method, re.compile(".*"), answer, content_type=None)
        try:
            yield
        finally:
            over.set()
