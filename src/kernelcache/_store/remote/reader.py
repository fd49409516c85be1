"""Reads through the remote into the cache folder, once for each host."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from kernelcache._host.settings.config import Settings
from kernelcache._model.entry import Entry
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store import signing
from kernelcache._store.local.lock import Got
from kernelcache._store.remote.link import READ, Link
from kernelcache._store.tiers import Store, directory_of

# One miss looks several times in a row. Whoever goes on to compile looks afresh.
REMEMBERED_FOR = 1.0
# No job waits for a batch: it asks by itself when it has waited for a lock in vain.
BATCH_TIMEOUT = 30.0
# Compiles lock the offsets below this one.
_FETCH_LOCKS = 1 << 61


class Answer(NamedTuple):
    """`entry` is sound, but may be untrusted."""

    entry: Entry | None = None
    is_usable: bool = False
    damage: str = ""
    was_downloaded: bool = False


class Reader:
    def __init__(self, link: Link, settings: Settings) -> None:
        self.link = link
        self.store = Store(directory_of(settings), settings)
        self.keys = signing.Keys(settings)
        self.downloaded: set[Address] = set()
        self._recent: dict[Address, tuple[float, Answer]] = {}

    def fetch(self, address: Address, *, afresh: bool = False) -> Answer:
        """Raises Unavailable."""
        started, timeout = time.monotonic(), self.link.timeout
        when, answer = self._recent.get(address, (-REMEMBERED_FOR, Answer()))
        if not afresh and started - when < REMEMBERED_FOR:
            return answer
        with self.host_lock(address.digest, 0.75 * timeout) as got:
            here = self._local(address)
            if here is not None:
                return Answer(here, is_usable=True)
            waited = time.monotonic() - started
            # Another rank has just asked in vain. After a long wait, it may have had no answer.
            if got is Got.AFTER_WAITING and not afresh and waited < timeout / 8:
                answer = Answer()
            else:
                answer = self.download(address, timeout - waited)
            entry = answer.entry if answer.is_usable else None
            if entry and self.store.put(address, signing.as_copy(entry)):
                self.forget(address)
                return answer
        recent = {a: r for a, r in self._recent.copy().items() if started - r[0] < REMEMBERED_FOR}
        self._recent = {
            **recent,
            address: (time.monotonic(), answer._replace(was_downloaded=False)),
        }
        return answer

    def fetch_many(self, addresses: list[Address]) -> list[Entry]:
        """Of those that are neither here nor on their way. Raises Unavailable.

        One thread does all but the requests: many would spend their time passing the GIL on.
        """
        directory, link, kept = self.store.directory, self.link, []
        with contextlib.ExitStack() as locks, contextlib.suppress(OSError, BadEntry):
            ours = [
                address
                for address in dict.fromkeys(addresses)
                if locks.enter_context(self.host_lock(address.digest, None)) is not Got.NOTHING
                and not directory.has(address)
            ]
            found = link.once(lambda: link.backend.get_many(ours), BATCH_TIMEOUT) if ours else []
            for address, data in zip(ours, found, strict=True):
                with contextlib.suppress(BadEntry):  # the job hears of it if it asks for this one
                    entry = Entry(data or b"", address)
                    if not self.keys.objection(entry):
                        directory.put(address, signing.as_copy(entry))
                        kept.append(entry)
        if kept:
            self.store.account(sum(len(entry.data) for entry in kept), len(kept))
        return kept

    def forget(self, address: Address) -> None:
        self._recent.pop(address, None)

    def download(self, address: Address, deadline: float | None = None) -> Answer:
        try:
            data = self.link.call(READ, lambda: self.link.backend.get(address), deadline)
            if data is None:
                return Answer()
            entry = Entry(data, address)
        except BadEntry as error:
            self.downloaded.add(address)
            return Answer(damage=str(error))
        self.downloaded.add(address)
        return Answer(entry, self.keys.objection(entry) is None, was_downloaded=True)

    def _local(self, address: Address) -> Entry | None:
        with contextlib.suppress(BadEntry):
            found = self.store.get(address)
            if found and not self.keys.objection(found.entry, is_local=True):
                return found.entry
        return None

    @contextlib.contextmanager
    def host_lock(self, digest: str, timeout: float | None) -> Iterator[Got | None]:
        """Yields None where the cache folder has no locks."""
        lock, got = None, None
        try:
            with contextlib.suppress(OSError):
                lock = self.store.directory.lock(_FETCH_LOCKS + int(digest[-15:], 16))
                got = lock.acquire(timeout)
            yield got
        finally:
            if lock is not None:
                lock.release()
