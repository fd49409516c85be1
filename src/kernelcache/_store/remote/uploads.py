"""Uploads, several at a time, so that a slow or refused one holds up no other."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable

from kernelcache._model.blob import Data
from kernelcache._model.entry import Entry, parse_header
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store import signing
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.network.watch import in_background
from kernelcache._store.remote.link import WRITE, EntryFailed, Link

# What may wait in memory for a paused remote. Later entries are left to `kernelcache push`.
MAX_QUEUED_BYTES = 256 << 20
# A large entry waits as an open file. It counts as this many bytes, which bounds those too.
_OPEN_FILE = 1 << 20
# Entries from this size on take turns of their own, so that they cannot occupy every turn.
_LARGE = 1 << 20
_AT_ONCE = {False: 8, True: 2}
MAX_ATTEMPTS = 2
_LOOK_EVERY = 0.25


class _Upload:
    def __init__(self, address: Address, data: Data, replace: bool) -> None:
        self.address, self.data, self.replace = address, data, replace
        self.is_large, self.is_started = len(data) >= _LARGE, False
        self.weight = len(data) if isinstance(data, bytes) else _OPEN_FILE
        # A shortcut arrives after the entry that it leads to, and an entry after its older self.
        self.follows = {address, parse_header(data)[0].points_to}


def _is_signed(read: Callable[[], Data | None], address: Address) -> bool:
    try:
        return signing.is_signed(Entry(read() or b"", address))
    except BadEntry:
        return False


class Uploads:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._queue: list[_Upload] = []
        self._changed = threading.Condition()
        self._weight = 0

    def add(self, address: Address, data: Data, *, replace: bool) -> None:
        with self._changed:
            if self._weight >= MAX_QUEUED_BYTES:
                self._link.warn(
                    f"uploads to {self._link.name} have fallen behind, so some are left out. "
                    "`kernelcache push` makes up for them."
                )
                return
            self._queue.append(upload := _Upload(address, data, replace))
            self._weight += upload.weight
            self._start_those_ready()

    def wait(self, timeout: float, address: Address | None = None) -> bool:
        """Until that entry or all are uploaded, or there is no hope. False after the timeout."""

        def is_over() -> bool:
            is_queued = any(address in (None, upload.address) for upload in self._queue)
            return not (is_queued and self._link.allows(WRITE))

        with self._changed:
            return self._changed.wait_for(is_over, timeout)

    def last_try(self) -> None:
        """The job has ended, and the remote may be back though its pause is not over."""
        link = self._link
        with contextlib.suppress(Unavailable, BadEntry):
            for upload in [] if link.allows(WRITE) else list(self._queue):
                limit = link.limit_for_upload(len(upload.data))
                link.once(functools.partial(self._send, upload), limit)

    def _start_those_ready(self) -> None:
        turns, earlier = dict(_AT_ONCE), set[Address]()
        for upload in self._queue:
            turns[upload.is_large] -= upload.is_started
        for upload in self._queue:
            if not upload.is_started and turns[upload.is_large] and not upload.follows & earlier:
                upload.is_started = True
                turns[upload.is_large] -= 1
                in_background(self._work, upload)
            earlier.add(upload.address)

    def _send(self, upload: _Upload) -> None:
        link, address = self._link, upload.address
        if not upload.replace:
            is_kept = link.backend.has(address)
        else:  # a signed entry serves hosts that an unsigned one would not
            is_kept = not _is_signed(lambda: upload.data, address) and _is_signed(
                lambda: link.get(address), address
            )
        if not is_kept:
            link.backend.put(address, upload.data)

    def _work(self, upload: _Upload) -> None:
        link, limit = self._link, self._link.limit_for_upload(len(upload.data))
        for attempt in range(1, MAX_ATTEMPTS + 1):
            while not link.allows(WRITE):
                time.sleep(_LOOK_EVERY)
            try:
                link.transfer(WRITE, lambda: self._send(upload), limit)
                break
            except (EntryFailed, BadEntry) as error:
                if attempt == MAX_ATTEMPTS:
                    link.warn(
                        f"the remote {link.name} did not take an entry of {len(upload.data):,} "
                        f"bytes ({error}). It stays on this host, and the others are uploaded."
                    )
            except Unavailable:  # it is paused now, so nobody is to wait for it
                with self._changed:
                    self._changed.notify_all()
        with self._changed:
            self._queue.remove(upload)
            self._weight -= upload.weight
            self._start_those_ready()
            self._changed.notify_all()
