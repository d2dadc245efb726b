"""Let `responses` stub the openai SDK. It patches requests alone, and the SDK sends through httpx2."""

from contextlib import AbstractContextManager
from unittest import mock

import httpx2
import requests

ERRORS = {
    requests.exceptions.ProxyError: httpx2.ProxyError,
    requests.exceptions.ReadTimeout: httpx2.ReadTimeout,
}


def bridged() -> AbstractContextManager[object]:
    """Everything above the socket still runs: the SDK's retries, redirects and error classes."""
    return mock.patch.object(httpx2.HTTPTransport, "handle_request", _through_requests)


def _through_requests(_: httpx2.HTTPTransport, request: httpx2.Request) -> httpx2.Response:
    prepared = requests.Request(request.method, str(request.url), dict(request.headers), data=request.read()).prepare()
    timeout = request.extensions.get("timeout", {}).get("read")
    try:
        raw = requests.adapters.HTTPAdapter().send(prepared, stream=True, timeout=timeout).raw
    except requests.RequestException as error:
        raise ERRORS.get(type(error), httpx2.ConnectError)(str(error)) from None
    return httpx2.Response(raw.status, headers=list(raw.headers.items()), content=raw.stream(16, decode_content=False))
