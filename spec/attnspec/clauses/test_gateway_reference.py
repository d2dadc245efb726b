"""What `make spec` asks of the reference and of itself. Another client is free to word its messages otherwise."""

import socket
import warnings

import pytest
from pytest_socket import SocketBlockedError

from attnspec.clauses.test_gateway_request import IN_CLEAR, UNSET, refused
from attnspec.offers.stage import table
from attnspec.rules import clause


@clause("gateway.messages", source="the tutorials")
def test_each_message_names_the_cause_and_the_remedy(subject, snapshot):
    """Each of the reference's failures is one line that says what happened and what to do."""
    (reference,) = subject.of("client")
    no_certificates = refused("no-certificates", "tls", env={"SSL_CERT_FILE": "no-such-file.pem"})
    cases = [case for case in (*table()["cases"], *UNSET, *IN_CLEAR, no_certificates) if "cause" in case]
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
