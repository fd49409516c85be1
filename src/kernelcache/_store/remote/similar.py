"""The remote's entries that may explain a miss. No family is listed or read twice for that."""

from __future__ import annotations

import contextlib

from kernelcache._model.key import ARGUMENTS_LENGTH, Address
from kernelcache._store.local.neighbours import MAX_READ
from kernelcache._store.remote.backend import MAX_BATCHED, Listed
from kernelcache._store.remote.headers import read_starts
from kernelcache._store.remote.link import READ
from kernelcache._store.remote.reader import Reader

# A signature covers a whole entry, so with trusted keys a header alone will not do.
_MAX_WHOLE = 4


class Similar:
    def __init__(self, reader: Reader) -> None:
        self._link, self._needs_whole = reader.link, reader.keys.are_required
        self._listings: dict[str, list[Listed]] = {}
        self._read: dict[Address, bytes] = {}

    def to(self, address: Address) -> list[bytes]:
        """The newest for the same arguments, or else the newest. Raises Unavailable."""
        if address.family not in self._listings:
            self._listings[address.family] = []
            self._listings[address.family] = self._link.call(READ, lambda: self._list(address))
        others = [item for item in self._listings[address.family] if item.address != address]
        arguments = address.digest[:ARGUMENTS_LENGTH]
        chosen = [item for item in others if item.address.digest.startswith(arguments)] or others
        if self._needs_whole:
            chosen = [item for item in chosen if item.size <= MAX_BATCHED][:_MAX_WHOLE]
        chosen = chosen[:MAX_READ]
        if new := [item for item in chosen if item.address not in self._read]:
            self._read.update(dict.fromkeys((item.address for item in new), b""))
            # Only a reason depends on this, so a slow answer does not pause the remote.
            found = self._link.once(lambda: self._fetch(new))
            self._read.update(zip((item.address for item in new), found, strict=True))
        return [self._read[item.address] for item in chosen]

    def _list(self, address: Address) -> list[Listed]:
        with contextlib.suppress(Exception):  # a store may refuse only to list
            page = next(self._link.backend.pages(address.family), [])
            return sorted(page, key=lambda item: -item.written)
        return []

    def _fetch(self, items: list[Listed]) -> list[bytes]:
        backend = self._link.backend
        if self._needs_whole:
            return [data or b"" for data in backend.get_many([item.address for item in items])]
        return read_starts(backend, items)
