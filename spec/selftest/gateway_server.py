"""A server on loopback that stands in for a gateway or for a proxy, and a way to run the command against it."""

import json
import os
import socket
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from attnspec.cli import main
from attnspec.gateway.cases import table
from attnspec.gateway.stubs import AMBIENT

KEY, PASSWORD = table()["secrets"]


def reply(id):
    return next(case for case in table()["cases"] if case["id"] == id)["replies"][0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen, replies = self.server.seen, self.server.replies
        given = replies[min(len(seen), len(replies) - 1)]
        seen.append(SimpleNamespace(line=self.requestline, headers=self.headers, body=json.loads(body or "null")))
        self.send_response(given["status"])
        for name, value in given.get("headers", {}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):  # the client has hung up
            for _ in range(given.get("drops", 0)):
                self.wfile.write(b" ")
                time.sleep(0.02)
            self.wfile.write((given["text"] if "text" in given else json.dumps(given.get("json"))).encode())

    do_CONNECT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving(*replies):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.seen, server.host = replies, [], f"127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(name="gateway")
def gateway_fixture(tmp_path, monkeypatch, capsys):
    """Runs the command from an empty folder, with a clean environment and the key in .env beside the config."""
    for name in filter(AMBIENT.fullmatch, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "nowhere.invalid")
    monkeypatch.chdir(tmp_path)
    project = tmp_path / "project"
    project.mkdir()
    (project / ".env").write_text(f"TAOTOKEN_API_KEY={KEY}\n")

    def run(base_url, *options, **api):
        config = project / "config.json"
        config.write_text(json.dumps({"api": {"base_url": base_url, "model_id": "tiny", **api}}))
        status = main(["gateway", *(["--config", str(config)] if base_url else []), *options])
        out, err = capsys.readouterr()
        assert KEY not in out + err and PASSWORD not in out + err
        return SimpleNamespace(status=status, out=out, err=err)

    return run
