"""Uploads, one after the other: so an entry arrives before its shortcut and its lease's end."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kernelcache._model.entry import Entry
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store import signing
from kernelcache._store.remote.backend import Unavailable, in_background
from kernelcache._store.remote.link import WRITE, Link

# What waits for a paused remote. Later entries are left to `kernelcache push`.
MAX_QUEUED_BYTES = 256 << 20
# An upload that the remote refuses while it takes others must not block them.
MAX_ATTEMPTS = 2
_LOOK_EVERY = 0.25


class _Upload(NamedTuple):
    address: Address
    data: bytes
    replace: bool


def _is_signed(read: Callable[[], bytes | None], address: Address) -> bool:
    try:
        return signing.is_signed(Entry(read() or b"", address))
    except BadEntry:
        return False


class Uploads:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._queue: collections.deque[_Upload] = collections.deque()
        self._changed = threading.Condition()
        self._size = 0
        self.added = self.done = 0
        in_background(self._work)

    def add(self, address: Address, data: bytes, *, replace: bool) -> None:
        with self._changed:
            if self._size < MAX_QUEUED_BYTES:
                self._queue.append(_Upload(address, data, replace))
                self._size += len(data)
                self.added += 1
                self._changed.notify_all()

    def wait(self, count: int, timeout: float) -> bool:
        """Until the first `count` are done, or there is no hope. False after the timeout."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.done >= count or not self._link.allows(WRITE), timeout
            )

    def last_try(self) -> None:
        """The job has ended, and the remote may be back though its pause is not over."""
        if not self._link.allows(WRITE):
            with contextlib.suppress(Unavailable):
                for upload in list(self._queue):
                    self._link.once(functools.partial(self._send, upload), self._deadline(upload))

    def _deadline(self, upload: _Upload) -> float:
        return self._link.deadline_for(len(upload.data))

    def _send(self, upload: _Upload) -> None:
        backend, address = self._link.backend, upload.address
        if not upload.replace:
            is_kept = backend.has(address)
        else:  # a signed entry serves hosts that an unsigned one would not
            is_kept = not _is_signed(lambda: upload.data, address) and _is_signed(
                lambda: backend.get(address), address
            )
        if not is_kept:
            backend.put(address, upload.data)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                upload = self._queue[0]
            for _ in range(MAX_ATTEMPTS):
                if self._attempt(upload):
                    break
            with self._changed:
                self._size -= len(self._queue.popleft().data)
                self.done += 1
                self._changed.notify_all()

    def _attempt(self, upload: _Upload) -> bool:
        while not self._link.allows(WRITE):
            time.sleep(_LOOK_EVERY)
        try:
            self._link.call(WRITE, lambda: self._send(upload), self._deadline(upload))
        except Unavailable:
            with self._changed:
                self._changed.notify_all()
            return False
        return True
