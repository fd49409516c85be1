"""What a remote store must do. Backends know bytes only, may raise anything, and may hang."""

from __future__ import annotations

import _thread
import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from kernelcache._host import environment
from kernelcache._host.settings import Secret
from kernelcache._model.errors import cause
from kernelcache._model.key import Address

LEASES = "leases-v1"
# A lease that was not renewed for this many seconds has lost its holder.
LEASE_EXPIRY = 10.0
# `link` keeps the real deadlines. This only ends the requests that it has abandoned.
LAST_RESORT = 600
# Requests at a time.
PARALLEL = 16

_T = TypeVar("_T")
_R = TypeVar("_R")


class Unavailable(Exception):
    """The remote cannot be used now. The text says why, and holds no credential."""


class Listed(NamedTuple):
    address: Address
    size: int
    written: float


class Held(NamedTuple):
    """A lease as it was read. `version` is the store's own name for that state."""

    text: str
    written: float
    version: str | None = None


class Backend(Protocol):
    def get(self, address: Address) -> bytes | None: ...

    def get_many(self, addresses: list[Address]) -> list[bytes | None]: ...

    def get_starts(self, wanted: list[tuple[Address, int]]) -> list[bytes]:
        """The first so many bytes of each entry, or none if it is absent. It is not a use."""

    def has(self, address: Address) -> bool: ...

    def put(self, address: Address, data: bytes) -> None: ...

    def remove(self, address: Address) -> None: ...

    def pages(self, family: str | None = None) -> Iterator[list[Listed]]:
        """Lists one family or everything, with about one request for each page."""

    def lease(self, name: str) -> Held | None: ...

    def claim(self, name: str, text: str, expired: Held | None) -> bool:
        """Writes the lease if there is none, or if it is still `expired`."""

    def renew(self, name: str, text: str) -> None: ...

    def release(self, name: str) -> None: ...


def in_background(work: Callable[..., object], *args: object) -> None:
    """Unlike `threading`, this does not wait for the thread to start, which takes 0.3 ms."""
    _thread.start_new_thread(work, args)


def each(request: Callable[[_T], _R], items: list[_T]) -> list[_R]:
    """For a store that has no request for many entries."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(PARALLEL) as pool:
        return list(pool.map(request, items))


def described(error: BaseException, url: Secret) -> str:
    """A library's error in a few words. Its own text quotes requests, and whole responses."""
    text = str(error) if isinstance(error, (Unavailable, ValueError)) else cause(error)
    status = re.search(r"status code: (\d{3}[ A-Za-z]*)", str(error))
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    system = re.search(r'Os \{[^}]*message: "([^"]+)"', str(error))
    if status:
        text = status[1].strip() + (f", {code[1]}" if code else "")
    elif system:
        text = system[1].lower()
    text = re.sub(r"^.*Error performing \w+ \S+ in .*? - ", "", text)
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=\w)\?\S+=\S*", "", text.partition("\n")[0])
    for password in re.findall(r"://[^@]*?([^:@]+)@|password=([^&]+)", url.text):
        for spelling in filter(None, (*password, *map(urllib.parse.unquote, password))):
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", text)
    return environment.redactor().text(text)[:300].rstrip(".")
