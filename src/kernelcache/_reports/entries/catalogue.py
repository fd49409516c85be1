"""Finds entries by key or by name, and the version before one."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property

from kernelcache._model.entry import RESULT, SHORTCUT, SOURCES, Entry, Header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._model.reason import TUNING
from kernelcache._reports.entries import folder, tiers
from kernelcache._reports.entries.names import matcher
from kernelcache._reports.entries.tiers import Stored
from kernelcache._reports.failure import Failure

# So many digits are a key before they are a name. Fewer may spell one, as "add" does.
_KEY = re.compile("[0-9a-f-]{8,}", re.IGNORECASE)
# The entry that an author wants is nearly always among the latest few.
_FIRST_BATCH = 256
# A manifest may lead to a shortcut, and that to a result.
_MAX_LINKS = 3
# The codec of a candidate that does not compile.
_FAILURE = "failure"


class Catalogue:
    """The entries of some tiers: by default, the cache folder and its layers."""

    def __init__(self, among: list[Stored] | None = None) -> None:
        self._among = tiers.listed(tiers.local()) if among is None else among
        self._unread = sorted(self._among, key=lambda stored: stored.used)
        self._read: list[tuple[Stored, Header]] = []

    @cached_property
    def _by_digest(self) -> dict[str, Stored]:
        return {stored.address.digest: stored for stored in self._among}

    def newest_first(self) -> Iterator[tuple[Stored, Header]]:
        """Reads no more headers than the caller comes to need."""
        index = 0
        while index < len(self._read) or self._unread:
            if index == len(self._read):
                count = max(_FIRST_BATCH, 3 * index)
                batch, self._unread = self._unread[-count:], self._unread[:-count]
                found = [(stored, header) for stored, header in tiers.described(batch) if header]
                self._read += sorted(found, key=lambda one: -one[0].used)
            else:
                yield self._read[index]
                index += 1

    def stored(self, entry: Entry) -> Stored:
        return self._by_digest[entry.header.address.digest]

    def entry_at(self, address: Address) -> Entry | None:
        """None if it is gone or damaged."""
        with contextlib.suppress(BadEntry, OSError):
            if stored := self._by_digest.get(address.digest):
                return Entry(stored.tier.get(address) or b"", address)
        return None

    def result_with(self, digest: str) -> Entry | None:
        stored = self._by_digest.get(digest)
        return self.followed(self.entry_at(stored.address)) if stored else None

    def followed(self, entry: Entry | None) -> Entry | None:
        """The result that a shortcut or a manifest leads to."""
        for _ in range(_MAX_LINKS):
            if entry is not None and (target := entry.header.points_to):
                entry = self.entry_at(target)
        return entry

    def shortcut_to(self, entry: Entry) -> Entry | None:
        """The one that was used last, if it is among the latest entries."""
        for stored, header in itertools.islice(self.newest_first(), _FIRST_BATCH):
            if header.kind == SHORTCUT and header.points_to == entry.header.address:
                return self.entry_at(stored.address)
        return None

    def _results(self, wanted: Callable[[Header], bool]) -> Iterator[Entry]:
        """Also by their shortcuts, since another function may have compiled the kernel first."""
        for stored, header in self.newest_first():
            if header.kind != SOURCES and wanted(header):
                entry = self.followed(self.entry_at(stored.address))
                if entry and entry.header.kind == RESULT and entry.header.codec != _FAILURE:
                    yield entry

    def open(self, word: str) -> Entry:
        """The entry with that key, or the newest of that name. Whole words match best."""
        word = word.strip()
        if _KEY.fullmatch(os.path.basename(word)) and (entry := self._with_key(word)):
            return entry
        if word and (entry := self._named(word, strict=True) or self._named(word, strict=False)):
            return entry
        if entry := self._with_key(word):
            return entry
        raise Failure(
            f"no entry in {folder.current().path} has the name or key {word!r}. "
            "`kernelcache ls` lists them."
        )

    def _named(self, name: str, *, strict: bool) -> Entry | None:
        start = TUNING if name.startswith(TUNING) else ""
        matches = matcher(name.removeprefix(start), strict=strict)
        found = self._results(lambda header: header.op.startswith(start) and matches(header.op))
        return next(found, None)

    def _with_key(self, key: str) -> Entry | None:
        stored = folder.with_key(key, self._among)
        try:
            data = stored.tier.get(stored.address) if stored else None
            return Entry(data, stored.address) if stored and data is not None else None
        except BadEntry as error:
            raise Failure(
                f"the entry {key} is damaged: {error}. `kernelcache verify --repair` removes it."
            ) from None
        except OSError as error:
            raise Failure(f"cannot read the entry {key} ({cause(error)}).") from None

    def kernel_tuned_by(self, tuning: Header) -> Entry | None:
        name = tuning.op.removeprefix(TUNING)
        ops = (name, f"_helion_{name.rpartition('.')[2]}")
        return next(self._results(lambda header: header.op in ops), None)

    def before(self, entry: Entry) -> Iterator[Header]:
        """The earlier results of its function, the newest first."""
        header, used = entry.header, self.stored(entry).used
        for stored, other in self.newest_first():
            is_alike = (other.op, other.kind, other.codec) == (header.op, RESULT, header.codec)
            if is_alike and stored.used <= used and other.address != header.address:
                yield other
