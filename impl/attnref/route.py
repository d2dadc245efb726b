"""Where a request goes: the base URL, and the proxy on the way."""

import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from importlib.util import find_spec
from ipaddress import ip_address
from urllib.parse import unquote
from urllib.request import getproxies

import httpx2
from httpx2._utils import URLPattern, get_environment_proxies

from attnref.failures import BadSetting, PlainHttp, ProxyFailed, Socks, Tls


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)
    variable: str

    def __str__(self) -> str:
        return f"the proxy {self.url.partition('://')[2].rpartition('@')[2].rstrip('/')} set by {self.variable}"

    @property
    def secrets(self) -> list[str]:
        login = self.url.partition("://")[2].rpartition("@")[0]
        password = login.partition(":")[2]
        return [password, unquote(password), b64encode(unquote(login).encode()).decode()]


@dataclass(frozen=True)
class Route:
    url: httpx2.URL
    proxy: Proxy | None

    @property
    def via(self) -> str:
        return f" through {self.proxy}" if self.proxy else ""

    def transport(self) -> httpx2.HTTPTransport:
        """Given a transport, httpx2 ignores the proxy variables: the proxy that errors name is the one dialled."""
        try:
            return httpx2.HTTPTransport(proxy=self.proxy.url if self.proxy else None)
        except OSError:
            raise Tls("The certificates that SSL_CERT_FILE or SSL_CERT_DIR names cannot be read.") from None


def find_route(base_url: str | None, allow_http: bool) -> Route:
    url = _base(base_url)
    proxy = _proxy(url)
    if url.scheme == "http" and not allow_http:
        if not is_loopback(url.host):
            raise PlainHttp(f"base_url starts with http://, so the key would travel to {url.host} in clear.")
        if proxy and not is_loopback(httpx2.URL(proxy.url).host):
            raise PlainHttp(f"The key would travel in clear to {proxy}, since NO_PROXY does not list {url.host}.")
    return Route(url, proxy)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parsed(text: str, *schemes: str) -> httpx2.URL | None:
    try:
        url = httpx2.URL(text)
        return url if url.scheme in schemes and url.host and 0 <= (url.port or 0) < 2**16 else None
    except (httpx2.InvalidURL, UnicodeError):
        return None


def _base(text: str | None) -> httpx2.URL:
    """Drop a pasted endpoint and trailing slashes, and add /v1 to a path with no version."""
    if not text:
        raise BadSetting("No base URL is given, and there is no default.")
    url = _parsed(text.strip(), "http", "https")
    if not url:
        raise BadSetting("base_url is not an address that starts with https:// or http://.")
    if url.userinfo or url.query or url.fragment:
        raise BadSetting("base_url holds a login, a query or a fragment; the key travels in a header instead.")
    path = re.sub("/+", "/", url.path).rstrip("/").removesuffix("/chat/completions").removesuffix("/embeddings")
    return url.copy_with(path=path if re.search(r"/v\d+\w*(/|$)", path) else f"{path}/v1")


def _proxy_scheme(url: httpx2.URL) -> str | None:
    """The scheme whose proxy httpx2 would use: http, https or all. None if it would connect directly.

    httpx2 has no public way to ask, and its Client fails on a SOCKS proxy even where the request would not use it.
    """
    mounts = {URLPattern(pattern): address for pattern, address in get_environment_proxies().items()}
    chosen = min((pattern for pattern in mounts if pattern.matches(url)), default=None)  # the most specific
    return (chosen.scheme or "all") if chosen and mounts[chosen] else None


def _proxy(url: httpx2.URL) -> Proxy | None:
    scheme = _proxy_scheme(url)
    if scheme is None:
        return None
    proxies = getproxies()
    names = (
        name for name, value in os.environ.items() if (name.lower(), value) == (f"{scheme}_proxy", proxies[scheme])
    )
    address = proxies[scheme].strip()
    proxy = Proxy(address if "://" in address else f"http://{address}", "/".join(sorted(names)) or "the OS")
    if proxy.url.lower().startswith("socks") and not (_parsed(proxy.url, "socks5", "socks5h") and find_spec("socksio")):
        raise Socks(f"{proxy.variable} sets a SOCKS proxy, which cannot be used as it stands.")
    if not _parsed(proxy.url, "http", "https", "socks5", "socks5h"):
        raise ProxyFailed(f"{proxy.variable} sets a proxy that is not of the form http://USER:PASSWORD@HOST:PORT.")
    return proxy
