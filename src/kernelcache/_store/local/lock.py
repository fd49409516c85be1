"""One compile across threads and processes.

Each key has one byte in a permanent file, locked through an open file description. So lock
files never pile up, a dead holder frees its lock, and waiters sleep in the kernel. Locks
only save work: whoever cannot get one compiles anyway.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import fcntl
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator

_F_OFD_SETLK, _F_OFD_SETLKW = 37, 38
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

# Reentrant, since a signal handler or a finaliser may fork while this thread is inside.
_guard = threading.RLock()
_descriptors: set[int] = set()
_flights: dict[object, _Flight] = {}


class Got(enum.Enum):
    AT_ONCE = enum.auto()
    AFTER_WAITING = enum.auto()
    TIMED_OUT = enum.auto()
    NOTHING = enum.auto()  # locks do not work here, or waiting could deadlock


class _Flight:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0


@contextlib.contextmanager
def thread_lock(name: object, timeout: float | None) -> Iterator[Got]:
    """Excludes other threads of this process. A timeout of None never waits."""
    with _guard:
        flight = _flights.setdefault(name, _Flight())
        flight.users += 1
    got, pid = Got.NOTHING, os.getpid()
    try:
        if flight.lock.acquire(blocking=False):
            got = Got.AT_ONCE
        elif timeout is not None:
            granted = flight.lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
            got = Got.AFTER_WAITING if granted else Got.TIMED_OUT
        yield got
    finally:
        if os.getpid() == pid:
            if got in (Got.AT_ONCE, Got.AFTER_WAITING):
                flight.lock.release()
            with _guard:
                flight.users -= 1
                if not flight.users:
                    del _flights[name]


class FileLock:
    """One attempt to lock one byte. `release` is safe whatever became of the attempt."""

    def __init__(self, open_file: Callable[[], int], offset: int) -> None:
        self._offset = offset
        self._pid = os.getpid()
        self._waiting = False
        self._abandoned = False
        self._error: OSError | None = None
        with _guard:
            self.descriptor = open_file()
            _descriptors.add(self.descriptor)

    def _set(self, command: int, kind: int) -> None:
        fcntl.fcntl(self.descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, self._offset, 1, 0))

    def acquire(self, timeout: float | None) -> Got:
        """A timeout of None never waits. Raises OSError where locks do not work."""
        try:
            self._set(_F_OFD_SETLK, fcntl.F_WRLCK)
            return Got.AT_ONCE
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
        if not timeout:
            return Got.NOTHING if timeout is None else Got.TIMED_OUT
        # The system call has no timeout, so a thread makes it.
        done = threading.Event()
        self._waiting = True
        try:
            threading.Thread(
                target=self._wait, args=(done,), name="kernelcache-lock", daemon=True
            ).start()
        except RuntimeError:  # no more threads, or the interpreter is shutting down
            self._waiting = False
            return self.poll(timeout)
        if not done.wait(min(timeout, threading.TIMEOUT_MAX)):
            return Got.TIMED_OUT
        if self._error:
            raise self._error
        return Got.AFTER_WAITING

    def poll(self, timeout: float) -> Got:
        """Waits with no thread, and so leaves none behind if the holder never lets go."""
        deadline, pause = time.monotonic() + timeout, 1e-4
        while time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.01))
            if self.acquire(None) is Got.AT_ONCE:
                return Got.AFTER_WAITING
        return Got.TIMED_OUT

    def _wait(self, done: threading.Event) -> None:
        try:
            self._set(_F_OFD_SETLKW, fcntl.F_WRLCK)
        except OSError as error:
            self._error = error
        with _guard:
            self._waiting = False
            if self._abandoned:
                self.release()
        done.set()

    def release(self) -> None:
        if os.getpid() != self._pid:
            return  # the parent's lock, and closed here since the fork
        with _guard:
            if self._waiting:
                self._abandoned = True
                return
            # Closing is not enough while a child forked by C code has the descriptor.
            with contextlib.suppress(OSError):
                self._set(_F_OFD_SETLK, fcntl.F_UNLCK)
            _descriptors.discard(self.descriptor)
            with contextlib.suppress(OSError):
                os.close(self.descriptor)


def _forget_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    _flights.clear()
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())


def _release_in_parent() -> None:
    # Another thread may import this module during a fork, which has then not taken the guard.
    with contextlib.suppress(RuntimeError):
        _guard.release()


os.register_at_fork(
    before=lambda: _guard.acquire(),
    after_in_parent=_release_in_parent,
    after_in_child=_forget_in_child,
)
