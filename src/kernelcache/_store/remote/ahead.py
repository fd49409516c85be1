"""Fetches a family's entries before they are asked for, so that round trips overlap."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable

from kernelcache._host.settings.config import Settings
from kernelcache._model.entry import Entry, Header
from kernelcache._model.key import ARGUMENT, Address
from kernelcache._store.local.lock import Got
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.network.watch import in_background
from kernelcache._store.remote.backend import MAX_BATCHED, Listed
from kernelcache._store.remote.link import READ
from kernelcache._store.remote.reader import Reader

# A job that wants one or two kernels of a function should not pay for all of them.
AFTER_HITS = 3
# What a wrong guess may waste for one family. It takes a tenth of the cache folder at most.
MAX_BYTES, MAX_ENTRIES = 64 << 20, 512
MAX_LISTED = 5000
FIRST_BATCH, LARGEST_BATCH = 8, 64


def _situation(header: Header) -> dict[str, str]:
    return {name: value for name, value in header.parts.items() if not name.startswith(ARGUMENT)}


def _newest_first(item: Listed) -> float:
    return -item.written


class Ahead:
    """`announce` is told which entries are about to appear in the cache folder."""

    def __init__(
        self, reader: Reader, settings: Settings, announce: Callable[[list[Address]], None]
    ) -> None:
        self._reader, self._link, self._announce = reader, reader.link, announce
        self._max_bytes = min(MAX_BYTES, settings.max_size // 10)
        self._max_entries = min(MAX_ENTRIES, settings.max_files // 20)
        self._hits: collections.Counter[str] = collections.Counter()
        self._pointed_to: set[Address] = set()
        self._guard = threading.Lock()

    def note_hit(self, entry: Entry) -> None:
        header = entry.header
        with self._guard:
            if header.points_to:
                self._pointed_to.add(header.points_to)
            # Such an entry's family mixes all targets and versions. Shortcuts tell them apart.
            if header.address in self._pointed_to:
                return
            self._hits[header.address.family] += 1
            if self._hits[header.address.family] == AFTER_HITS:
                in_background(self._fetch_family, header)

    def _fetch_family(self, like: Header) -> None:
        family = like.address.family
        # One rank does it for the host, and none does if the folder cannot keep it.
        with self._reader.host_lock(family, None) as got, contextlib.suppress(Unavailable):
            here = set(self._reader.store.directory.family(family))
            if got is not Got.NOTHING and like.address.name in here:
                listed = itertools.islice(self._link.listing(family), MAX_LISTED)
                small = (item for item in listed if item.size <= MAX_BATCHED)
                wanted = [item for item in small if item.address.name not in here]
                wanted = sorted(wanted, key=_newest_first)[: self._max_entries]
                self._announce([item.address for item in wanted])
                self._fetch(wanted, _situation(like))

    def _fetch(self, wanted: list[Listed], situation: dict[str, str]) -> None:
        room, count = self._max_bytes, FIRST_BATCH
        while wanted and self._link.allows(READ):
            batch, wanted = wanted[:count], wanted[count:]
            sizes = itertools.accumulate(item.size for item in batch)
            fitting = [
                item.address for item, size in zip(batch, sizes, strict=True) if size <= room
            ]
            if not fitting:
                return
            started = time.monotonic()
            entries = self._reader.fetch_many(fitting)
            alike = (entry.header for entry in entries if _situation(entry.header) == situation)
            targets = [header.points_to for header in alike if header.points_to]
            self._pointed_to.update(targets)
            entries += self._reader.fetch_many(targets)
            room -= sum(len(entry.data) for entry in entries)
            # On a thin line, large batches would starve the job's own requests.
            is_quick = time.monotonic() - started < self._link.timeout / 3
            count = min(2 * count, LARGEST_BATCH) if is_quick else max(count // 4, 1)
