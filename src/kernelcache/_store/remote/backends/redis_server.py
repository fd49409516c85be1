"""Redis and Valkey. Every key expires.

<prefix>:entries-v1:<family>-<key>   the entry
<prefix>:families-v1:<family>        its entries' keys by time, since SCAN reads everything
<prefix>:leases-v1:<family>-<key>
"""

from __future__ import annotations

import functools
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.exceptions import MasterDownError, ReadOnlyError
from redis.retry import Retry

from kernelcache._host.settings.quantities import parse_age
from kernelcache._model.blob import Data
from kernelcache._model.key import Address
from kernelcache._store.local.directory import ENTRIES
from kernelcache._store.network.watch import LAST_RESORT, watched
from kernelcache._store.remote.backend import LEASE_EXPIRY, LEASES, MAX_BATCHED, HeldLease, Listed

DEFAULT_EXPIRY = "30d"
_PAGE = 1000
# A range doubles while it takes less than _QUICK seconds. Most entries fit in the first.
_FIRST_RANGE, _LARGEST_RANGE, _QUICK = 256 << 10, 4 << 20, 0.25
# What a killed writer has sent of a large entry goes after this many milliseconds.
_UNFINISHED_FOR = 3_600_000

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _checked(results: list[Any]) -> list[Any]:
    """redis-py would raise with the whole command in its message, an entry included."""
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def _following_failover(
    request: Callable[Concatenate[RedisServer, _P], _T],
) -> Callable[Concatenate[RedisServer, _P], _T]:
    """After a failover, open connections lead to a replica, and new ones to the primary."""

    @functools.wraps(request)
    def following(server: RedisServer, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return request(server, *args, **kwargs)
        except (ReadOnlyError, MasterDownError):
            # A whole new pool, since other threads will put old connections back in this one.
            server._client = server._connect()
            return request(server, *args, **kwargs)

    return following


class RedisServer:
    def __init__(self, url: str, *, writes: bool) -> None:
        base, _, query = url.partition("?")
        options = dict(urllib.parse.parse_qsl(query))
        try:
            self._expiry_ms = int(parse_age(options.pop("expiry", DEFAULT_EXPIRY)) * 1000)
        except ValueError as error:
            raise ValueError(f"bad expiry in the URL: {error}") from None
        if self._expiry_ms < 1:
            raise ValueError("bad expiry in the URL: expected a time above 0")
        self._prefix = options.pop("prefix", "kernelcache")
        if not re.fullmatch(r"[\w.:/-]+", self._prefix):
            raise ValueError("bad prefix in the URL: expected letters, digits and . : / - _")
        if not re.fullmatch(r"/?\d*", urllib.parse.urlsplit(base).path):
            raise ValueError("the URL's path must be a database number; use ?prefix= for a name")
        self._writes = writes
        self._url = f"{base}?{urllib.parse.urlencode(options)}"
        self._client = self._connect()

    def _connect(self) -> Any:
        return redis.Redis.from_url(
            self._url,
            socket_timeout=LAST_RESORT,
            socket_connect_timeout=LAST_RESORT,
            retry=Retry(NoBackoff(), 1),  # for a connection that the server has dropped
        )

    def _entry(self, address: Address) -> str:
        return f"{self._prefix}:{ENTRIES}:{address.name}"

    def _family(self, family: str) -> str:
        return f"{self._prefix}:families-v1:{family}"

    def _lease(self, name: str) -> str:
        return f"{self._prefix}:{LEASES}:{name}"

    def read(self, address: Address) -> Iterator[bytes] | None:
        (start,) = self._use([address], _FIRST_RANGE)
        return self._ranges(self._entry(address), start) if start else None

    def _ranges(self, key: str, chunk: bytes) -> Iterator[bytes]:
        """Redis answers a command all at once, so a range must be short enough to show movement."""
        at, size, wanted = 0, _FIRST_RANGE, 2 * _FIRST_RANGE
        while len(chunk) == size:
            yield chunk
            at, size, started = at + size, wanted, time.monotonic()
            chunk = self._client.getrange(key, at, at + size - 1)
            is_quick = time.monotonic() - started < _QUICK
            wanted = min(2 * size, _LARGEST_RANGE) if is_quick else max(size // 2, _FIRST_RANGE)
        yield chunk

    def get_many(self, addresses: list[Address]) -> list[bytes | None]:
        return [start or None for start in self._use(addresses, MAX_BATCHED)]

    @_following_failover
    def _use(self, addresses: list[Address], size: int) -> list[bytes]:
        """The first `size` bytes of each entry."""
        batch = self._client.pipeline(transaction=False)
        for address in addresses:
            batch.getrange(self._entry(address), 0, size - 1)
        if self._writes:  # what is in use stays
            for address in addresses:
                batch.pexpire(self._entry(address), self._expiry_ms)
            for family in {address.family for address in addresses}:
                used = {a.digest: time.time() for a in addresses if a.family == family}
                batch.zadd(self._family(family), used, xx=True)
                batch.pexpire(self._family(family), self._expiry_ms)
        # A replica answers the reads, and refuses the rest.
        return _checked(batch.execute(raise_on_error=False)[: len(addresses)])

    @_following_failover
    def get_starts(self, wanted: list[tuple[Address, int]]) -> list[bytes]:
        batch = self._client.pipeline(transaction=False)
        for address, size in wanted:
            batch.getrange(self._entry(address), 0, size - 1)
        return _checked(batch.execute(raise_on_error=False))

    @_following_failover
    def has(self, address: Address) -> bool:
        return bool(self._client.exists(self._entry(address)))

    @_following_failover
    def put(self, address: Address, data: Data) -> None:
        family, now = self._family(address.family), time.time()
        batch = self._client.pipeline(transaction=False)
        if isinstance(data, bytes):
            batch.set(self._entry(address), data, px=self._expiry_ms)
        else:
            batch.rename(self._sent(data.chunks()), self._entry(address))
            batch.pexpire(self._entry(address), self._expiry_ms)
        batch.zadd(family, {address.digest: now})
        batch.zremrangebyscore(family, 0, now - self._expiry_ms / 1000)
        batch.pexpire(family, self._expiry_ms)
        _checked(batch.execute(raise_on_error=False))

    def _sent(self, chunks: Iterable[bytes]) -> str:
        """A new key that holds them. The server refuses a value over 512 MiB by default."""
        key, at = f"{self._prefix}:uploads-v1:{os.urandom(8).hex()}", 0
        try:
            for chunk in watched(chunks):
                batch = self._client.pipeline(transaction=False)
                # Unlike APPEND, this does no harm if it is sent again on a new connection.
                batch.setrange(key, at, chunk).pexpire(key, _UNFINISHED_FOR)
                at += len(chunk)
                _checked(batch.execute(raise_on_error=False))
        except redis.ResponseError:
            self._client.delete(key)
            raise
        return key

    @_following_failover
    def remove(self, address: Address) -> None:
        self._client.delete(self._entry(address))
        self._client.zrem(self._family(address.family), address.digest)

    def pages(self, family: str | None = None) -> Iterator[list[Listed]]:
        if family:
            newest = self._client.zrevrange(self._family(family), 0, _PAGE - 1)
            yield self._listed(f"{family}-{os.fsdecode(key)}" for key in newest)
            return
        cursor = None
        while cursor != 0:
            cursor, keys = self._client.scan(cursor or 0, f"{self._prefix}:{ENTRIES}:*", _PAGE)
            yield self._listed(os.fsdecode(key).rpartition(":")[2] for key in keys)

    def _listed(self, names: Iterable[str]) -> list[Listed]:
        found = list(filter(None, map(Address.parse, names)))
        batch = self._client.pipeline(transaction=False)
        for address in found:
            batch.strlen(self._entry(address))
            batch.zscore(self._family(address.family), address.digest)
        answers = batch.execute()
        rows = zip(found, answers[::2], answers[1::2], strict=True)
        return [Listed(address, size, at or 0.0) for address, size, at in rows if size]

    @_following_failover
    def lease(self, name: str) -> HeldLease | None:
        text = self._client.get(self._lease(name))
        return None if text is None else HeldLease(os.fsdecode(text), time.time())

    @_following_failover
    def claim(self, name: str, text: str, expired: HeldLease | None) -> bool:
        return bool(self._client.set(self._lease(name), text, nx=True, px=int(LEASE_EXPIRY * 1000)))

    @_following_failover
    def renew(self, name: str, text: str) -> None:
        self._client.set(self._lease(name), text, px=int(LEASE_EXPIRY * 1000))

    @_following_failover
    def release(self, name: str) -> None:
        self._client.delete(self._lease(name))
