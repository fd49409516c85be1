"""Reads through the remote into the cache folder, once for each host."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelcache._host.settings.config import Settings
from kernelcache._model.entry import Entry
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store import signing
from kernelcache._store.local.lock import Got
from kernelcache._store.network.watch import LAST_RESORT
from kernelcache._store.remote.link import READ, EntryFailed, Link
from kernelcache._store.tiers import Store, directory_of

# One miss looks several times in a row. Whoever goes on to compile looks afresh.
REMEMBERED_FOR = 1.0
# No job waits for a batch: it asks by itself when it has waited for a lock in vain.
BATCH_TIMEOUT = 30.0
# A miss asks several times, and an entry that the remote fails to send must cost one time limit.
FAILURE_REMEMBERED_FOR = 60.0
# Compiles lock the offsets below these. Whoever asks the remote for an entry holds the first kind
# of lock, and takes the second too while a slow download is moving.
_FETCH_LOCKS, _MOVING_LOCKS = 1 << 61, 1 << 62


class Answer(NamedTuple):
    """`entry` is sound, but may be untrusted."""

    entry: Entry | None = None
    is_usable: bool = False
    damage: str = ""
    was_downloaded: bool = False
    failure: str = ""


class Reader:
    def __init__(self, link: Link, settings: Settings) -> None:
        self.link = link
        self.store = Store(directory_of(settings), settings)
        self.keys = signing.Keys(settings)
        self.downloaded: set[Address] = set()
        self._failed: dict[Address, tuple[float, Answer]] = {}
        self._recent: dict[Address, tuple[float, Answer]] = {}

    def fetch(self, address: Address, *, afresh: bool = False) -> Answer:
        """Raises Unavailable."""
        started, timeout = time.monotonic(), self.link.timeout
        when, answer = self._recent.get(address, (-REMEMBERED_FOR, Answer()))
        if not afresh and started - when < REMEMBERED_FOR:
            return answer
        when, answer = self._failed.get(address, (-FAILURE_REMEMBERED_FOR, Answer()))
        if started - when < FAILURE_REMEMBERED_FOR:
            return answer
        with contextlib.ExitStack() as locks:
            got = locks.enter_context(self.host_lock(address.digest, 0.75 * timeout))
            if got is Got.TIMED_OUT:
                with self.host_lock(address.digest, LAST_RESORT, _MOVING_LOCKS):
                    pass
            if (here := self._local(address)) is not None:
                return Answer(here, is_usable=True)
            # Another rank has just asked in vain. After a long wait, it may have had no answer.
            if got is Got.AFTER_WAITING and not afresh and time.monotonic() - started < timeout / 8:
                answer = Answer()
            else:
                moving = self.host_lock(address.digest, None, _MOVING_LOCKS)
                answer = self._download(
                    address, functools.cache(lambda: locks.enter_context(moving))
                )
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
        """Of the small ones that are neither here nor on their way. Raises Unavailable.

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

    def _download(self, address: Address, is_moving: Callable[[], object]) -> Answer:
        link = self.link
        try:
            data = link.transfer(READ, lambda: link.get(address), is_moving=is_moving)
            if data is None:
                return Answer()
            entry = Entry(data, address)
        except BadEntry as error:
            self.downloaded.add(address)
            return Answer(damage=str(error))
        except EntryFailed as error:
            self._failed[address] = (time.monotonic(), answer := Answer(failure=str(error)))
            return answer
        self.downloaded.add(address)
        return Answer(entry, self.keys.objection(entry) is None, was_downloaded=True)

    def _local(self, address: Address) -> Entry | None:
        with contextlib.suppress(BadEntry):
            found = self.store.get(address)
            if found and not self.keys.objection(found.entry, is_local=True):
                return found.entry
        return None

    @contextlib.contextmanager
    def host_lock(
        self, digest: str, timeout: float | None, kind: int = _FETCH_LOCKS
    ) -> Iterator[Got | None]:
        """Yields None where the cache folder has no locks."""
        lock, got = None, None
        try:
            with contextlib.suppress(OSError):
                lock = self.store.directory.lock(kind + int(digest[-15:], 16))
                got = lock.acquire(timeout)
            yield got
        finally:
            if lock is not None:
                lock.release()
