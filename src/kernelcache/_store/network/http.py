"""An HTTP client on the standard library: it keeps connections, streams, and follows redirects."""

from __future__ import annotations

import base64
import contextlib
import functools
import http.client
import ipaddress
import ssl
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from kernelcache._model.blob import Data
from kernelcache._store.network.failures import Denied, Unavailable
from kernelcache._store.network.watch import LAST_RESORT, watched

_MAX_REDIRECTS = 10
# For an answer that is not streamed. The largest is a listing of one function's entries.
_MAX_BODY = 32 << 20
_CHUNK = 128 << 10
_URL_SYNTAX = "%/:=&?~+!$,;'@()*[]"


class Server(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> Server:
        parts = urlsplit(url)
        return cls(parts.scheme, parts.hostname or "", parts.port or _default_port(parts))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_private(self) -> bool:
        """Whether nobody on the network can read or change what passes."""
        return self.scheme == "https" or self.is_loopback


def _default_port(parts: SplitResult) -> int:
    return 443 if parts.scheme == "https" else 80


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _login_in(parts: SplitResult) -> str | None:
    if parts.username is None:
        return None
    return basic(unquote(parts.username), unquote(parts.password or ""))


class Response:
    """`body` is empty for a streamed answer, which `chunks` reads instead."""

    def __init__(self, url: str, raw: http.client.HTTPResponse, finish: Callable[[], None]) -> None:
        self.url, self.status, self.headers, self.body = url, raw.status, raw.headers, b""
        self._raw, self._finish = raw, finish

    def chunks(self) -> Iterator[bytes]:
        with contextlib.closing(self._raw):
            try:
                while chunk := self._raw.read1(_CHUNK):
                    yield chunk
            except http.client.IncompleteRead:
                raise Unavailable("the answer is cut short") from None
            if self._raw.length:
                raise Unavailable("the answer is cut short")
        self._finish()

    def read_body(self) -> None:
        body = bytearray()
        for chunk in watched(self.chunks()):
            body += chunk
            if len(body) > _MAX_BODY:
                raise Unavailable(f"the answer is longer than {_MAX_BODY >> 20} MiB")
        self.body = bytes(body)

    def checked(self, advice: str = "") -> Response:
        """Raises unless the request succeeded. `advice` is added if it was not allowed."""
        if 200 <= self.status < 300:
            return self
        # The server's own words may quote the request.
        said = f"{self.status} {http.client.responses.get(self.status, '')}".strip()
        if advice and self.status in (401, 403):
            said += f"; {advice}"
        is_denial = 400 <= self.status < 500 and self.status not in (408, 429)
        raise (Denied if is_denial else Unavailable)(said)


class Client:
    """For the server at `url`. Threads may share it. Requests raise OSError or Unavailable.

    `authorization` goes to that server only: not to another host, port or scheme, and never over
    a network in the clear.
    """

    def __init__(self, url: str, token: str | None = None, *, checks_signatures: bool) -> None:
        self.origin, self._checks_signatures = Server.of(url), checks_signatures
        self.authorization = _login_in(urlsplit(url)) or (token and f"Bearer {token}")
        self._idle: dict[Server, list[http.client.HTTPConnection]] = {}
        self._check(self.origin)

    @property
    def advice(self) -> str:
        """For a request that was not allowed."""
        if not self.origin.is_private:
            return "credentials are not sent over plain http://, so use https://"
        return f"{'check' if self.authorization else 'set'} KERNELCACHE_HTTP_TOKEN or the login"

    def _check(self, origin: Server) -> None:
        if origin.scheme not in ("http", "https") or not origin.host:
            raise Denied("it leads to a URL that is not HTTP")
        is_local = origin.is_loopback and self.origin.is_loopback
        if origin.scheme == "http" and not (is_local or self._checks_signatures):
            raise Denied(
                f"entries are code, and anyone on the way to http://{origin.host} could change "
                "them; use https://, or set KERNELCACHE_TRUSTED_KEYS"
            )

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: Data | None = None,
        *,
        stream: bool = False,
        redirects: bool = True,
    ) -> Response:
        """With `stream`, the body of a successful answer is left to `chunks`.

        A request whose body holds a credential must follow no `redirects`.
        """
        is_home = True
        for _ in range(_MAX_REDIRECTS):
            origin = Server.of(url)
            self._check(origin)
            sent = {"User-Agent": "kernelcache", **(headers or {})}
            # Once another host has chosen the URL, not even the way back gets the credential.
            is_home &= origin == self.origin
            if self.authorization and is_home and origin.is_private:
                sent["Authorization"] = self.authorization
            response = self._exchange(method, url, sent, body)
            if not (stream and response.status in (200, 206)):
                response.read_body()
            location = redirects and response.headers.get("Location")
            is_moved = response.status in (301, 302, 307, 308)
            if not (location and (is_moved or (response.status == 303 and body is None))):
                return response
            url = urljoin(url, location)
        raise Unavailable(f"it redirects more than {_MAX_REDIRECTS} times")

    def _exchange(
        self, method: str, url: str, headers: dict[str, str], body: Data | None
    ) -> Response:
        origin, parts = Server.of(url), urlsplit(url)
        idle, proxy = self._idle.setdefault(origin, []), _proxy_for(origin)
        path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), _URL_SYNTAX)
        if proxy and origin.scheme == "http":
            path = f"http://{parts.netloc.rpartition('@')[2]}{path}"
            headers |= _proxy_login(proxy)
        if body is not None:
            headers["Content-Length"] = str(len(body))
        while True:
            try:
                connection, is_new = idle.pop(), False
            except IndexError:
                connection, is_new = _connect(origin, proxy), True
            try:
                raw = _send(connection, method, path, headers, body)
            except (ConnectionError, ssl.SSLEOFError):
                connection.close()
                if is_new:  # a kept one may have been closed by the server meanwhile
                    raise
            else:
                break
        return Response(url, raw, lambda: None if raw.will_close else idle.append(connection))


def _send(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    headers: dict[str, str],
    body: Data | None,
) -> http.client.HTTPResponse:
    if body is None or len(body) <= _CHUNK:
        connection.request(method, path, None if body is None else body[:], headers)
        return connection.getresponse()
    chunks = (body[at : at + _CHUNK] for at in range(0, len(body), _CHUNK))
    try:
        connection.request(method, path, watched(chunks), headers)
    except (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
        if connection.sock is None:
            raise
        # A server may refuse a large upload and hang up before it has all of it.
    return connection.getresponse()


@functools.cache
def _proxy_for(origin: Server) -> SplitResult | None:
    proxy = urllib.request.getproxies().get(origin.scheme)
    host = f"{origin.host}:{origin.port}"
    if not proxy or origin.is_loopback or urllib.request.proxy_bypass(host):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    return {"Proxy-Authorization": login} if (login := _login_in(proxy)) else {}


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _connect(origin: Server, proxy: SplitResult | None) -> http.client.HTTPConnection:
    host, port = (proxy.hostname or "", proxy.port or _default_port(proxy)) if proxy else origin[1:]
    if origin.scheme == "http":
        return http.client.HTTPConnection(host, port, timeout=LAST_RESORT)
    connection = http.client.HTTPSConnection(host, port, timeout=LAST_RESORT, context=_tls())
    if proxy:
        connection.set_tunnel(origin.host, origin.port, _proxy_login(proxy))
    return connection


def put_file(client: Client, url: str, data: Data, headers: Mapping[str, str] = {}) -> Response:
    """A strict WebDAV server takes a file only once its folders exist, so they are made."""
    headers = {"Content-Type": "application/octet-stream", **headers}
    response = client.request("PUT", url, headers, data)
    # The standard asks for 409. nginx says 500, and older Apaches 403.
    if response.status in (403, 404, 409, 500) and _make_folder(client, urljoin(url, ".")):
        response = client.request("PUT", url, headers, data)
    return response


def _make_folder(client: Client, url: str) -> bool:
    """Whether it may exist now. 405 says that it did already, as when another host made it."""
    status, parent = client.request("MKCOL", url).status, urljoin(url, "..")
    if status in (404, 409) and parent != url and _make_folder(client, parent):
        status = client.request("MKCOL", url).status
    return status in (201, 405)
