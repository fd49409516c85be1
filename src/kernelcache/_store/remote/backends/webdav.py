"""An HTTP server that takes GET, PUT and DELETE. It is laid out like a bucket.

WebDAV's other methods are used where the server has them: MKCOL for folders, MOVE to take a lease
and PROPFIND to list.
"""

from __future__ import annotations

import email.utils
import os
import time
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

from kernelcache._model.blob import Data
from kernelcache._model.key import Address
from kernelcache._store.local.directory import ENTRIES
from kernelcache._store.network import http
from kernelcache._store.remote.backend import (
    LEASES,
    PARALLEL,
    HeldLease,
    Listed,
    NoListing,
    each,
    get_each,
)

_PROPERTIES = (
    b'<?xml version="1.0"?><propfind xmlns="DAV:">'
    b"<prop><getcontentlength/><getlastmodified/></prop></propfind>"
)
# A proxy must not answer from its own cache.
_AFRESH = {"Cache-Control": "no-cache"}


def _seconds(date: str | None, otherwise: float) -> float:
    parsed = email.utils.parsedate_tz(date)
    return email.utils.mktime_tz(parsed) if parsed else otherwise


class WebDav:
    def __init__(self, url: str, token: str | None, *, checks_signatures: bool) -> None:
        self._client = http.Client(url, token, checks_signatures=checks_signatures)
        self._root = url.rstrip("/")
        self._can_move = True

    def _entry(self, address: Address) -> str:
        return f"{self._root}/{ENTRIES}/{address.family}/{address.digest}"

    def _lease(self, name: str) -> str:
        return f"{self._root}/{LEASES}/{name}"

    def _found(self, response: http.Response) -> http.Response | None:
        return None if response.status in (404, 410) else response.checked(self._client.advice)

    def _put(self, url: str, data: Data) -> None:
        http.put_file(self._client, url, data).checked(self._client.advice)

    def read(self, address: Address) -> Iterator[bytes] | None:
        response = self._found(self._client.request("GET", self._entry(address), stream=True))
        return response.chunks() if response else None

    def get_many(self, addresses: list[Address]) -> list[bytes | None]:
        return get_each(self, addresses)

    def get_starts(self, wanted: list[tuple[Address, int]]) -> list[bytes]:
        def start(one: tuple[Address, int]) -> bytes:
            (address, size), data = one, b""
            if size:  # an empty range is an error
                headers = {"Range": f"bytes=0-{size - 1}"}
                asked = self._client.request("GET", self._entry(address), headers, stream=True)
                for chunk in asked.chunks() if self._found(asked) else ():
                    data += chunk
                    if len(data) > size:  # the server has ignored the range
                        break
            return data[:size]

        return each(start, wanted)

    def has(self, address: Address) -> bool:
        return bool(self._found(self._client.request("HEAD", self._entry(address), _AFRESH)))

    def put(self, address: Address, data: Data) -> None:
        self._put(self._entry(address), data)

    def remove(self, address: Address) -> None:
        self._found(self._client.request("DELETE", self._entry(address)))

    def pages(self, family: str | None = None) -> Iterator[list[Listed]]:
        if family:
            try:
                yield self._family(family)
            except NoListing:  # a job lists only to fetch ahead and to find older versions
                return
            return
        names = (name for name, _, _ in self._below(f"{self._root}/{ENTRIES}/"))
        families = [name for name in names if Address.parse(f"{name}-{'0' * 64}")]
        for at in range(0, len(families), PARALLEL):
            found = each(self._family, families[at : at + PARALLEL])
            yield [item for items in found for item in items]

    def _family(self, family: str) -> list[Listed]:
        return [
            Listed(address, size, written)
            for name, size, written in self._below(f"{self._root}/{ENTRIES}/{family}/")
            if (address := Address.parse(f"{family}-{name}"))
        ]

    def _below(self, url: str) -> Iterator[tuple[str, int, float]]:
        """The name, size and time of all that is in a folder, and of the folder itself."""
        headers = {"Depth": "1", "Content-Type": "application/xml"}
        response = self._client.request("PROPFIND", url, headers, _PROPERTIES)
        if response.status in (200, 400, 403, 405, 501):
            raise NoListing(f"the server does not list its files (PROPFIND: {response.status})")
        for item in ElementTree.fromstring(response.body) if self._found(response) else ():
            yield (
                unquote(item.findtext("{DAV:}href", "")).strip().rstrip("/").rpartition("/")[2],
                int(item.findtext(".//{DAV:}getcontentlength") or 0),
                _seconds(item.findtext(".//{DAV:}getlastmodified"), 0.0),
            )

    def lease(self, name: str) -> HeldLease | None:
        response = self._found(self._client.request("GET", self._lease(name), _AFRESH))
        if response is None:
            return None
        written = _seconds(response.headers.get("Last-Modified"), time.time())
        return HeldLease(os.fsdecode(response.body[:1024]), written)

    def claim(self, name: str, text: str, expired: HeldLease | None) -> bool:
        held = self.lease(name)
        if held is not None:
            if expired is None or held.text != expired.text:
                return False
            self.renew(name, text)  # two hosts may both get here, and both compile
            return True
        url = self._lease(name)
        if self._can_move:  # nginx ignores the condition of a PUT, but not that of a MOVE
            own = f"{name}.{os.urandom(8).hex()}"
            self._put(self._lease(own), text.encode())
            headers = {"Destination": urlsplit(url).path, "Overwrite": "F"}
            status = self._client.request("MOVE", self._lease(own), headers).status
            if status in (201, 204):
                return True
            self._client.request("DELETE", self._lease(own))
            if status == 412:
                return False
            self._can_move = False
        response = http.put_file(self._client, url, text.encode(), {"If-None-Match": "*"})
        return response.status != 412 and bool(response.checked(self._client.advice))

    def renew(self, name: str, text: str) -> None:
        self._put(self._lease(name), text.encode())

    def release(self, name: str) -> None:
        self._found(self._client.request("DELETE", self._lease(name)))
