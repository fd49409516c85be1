"""What a remote store must do. Backends know bytes only, may raise anything, and may hang."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from kernelcache._model.blob import Data
from kernelcache._model.key import Address
from kernelcache._store.network.failures import Unavailable

LEASES = "leases-v1"
# A lease that was not renewed for this many seconds has lost its holder.
LEASE_EXPIRY = 10.0
# The largest entry that is fetched in a batch. For a larger one, round trips hardly matter.
MAX_BATCHED = 2 << 20
# Requests at a time.
PARALLEL = 16

_T = TypeVar("_T")
_R = TypeVar("_R")


class NoListing(Unavailable):
    """The store serves entries by name only."""


class Listed(NamedTuple):
    address: Address
    size: int
    written: float


class HeldLease(NamedTuple):
    """A lease as it was read. `version` is the store's own name for that state."""

    text: str
    written: float
    version: str | None = None


class Backend(Protocol):
    def read(self, address: Address) -> Iterable[bytes] | None:
        """An entry's bytes as they arrive, or None if it is absent."""

    def get_many(self, addresses: list[Address]) -> list[bytes | None]:
        """An entry that is larger than MAX_BATCHED is None, or cut short."""

    def get_starts(self, wanted: list[tuple[Address, int]]) -> list[bytes]:
        """The first so many bytes of each entry, or none if it is absent. It is not a use."""

    def has(self, address: Address) -> bool: ...

    def put(self, address: Address, data: Data) -> None:
        """A large entry goes through `watched`, so that its upload is seen to move."""

    def remove(self, address: Address) -> None: ...

    def pages(self, family: str | None = None) -> Iterator[list[Listed]]:
        """Lists one family or everything, with about one request for each page."""

    def lease(self, name: str) -> HeldLease | None: ...

    def claim(self, name: str, text: str, expired: HeldLease | None) -> bool:
        """Writes the lease if there is none, or if it is still `expired`."""

    def renew(self, name: str, text: str) -> None: ...

    def release(self, name: str) -> None: ...


def each(request: Callable[[_T], _R], items: list[_T]) -> list[_R]:
    """For a store that has no request for many entries."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(PARALLEL) as pool:
        return list(pool.map(request, items))


def get_each(backend: Backend, addresses: list[Address]) -> list[bytes | None]:
    """`get_many`, with a request for each."""

    def get(address: Address) -> bytes | None:
        data = bytearray()
        for chunk in backend.read(address) or ():
            data += chunk
            if len(data) > MAX_BATCHED:
                return None
        return bytes(data) or None

    return each(get, addresses)
