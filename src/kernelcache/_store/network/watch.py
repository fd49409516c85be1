"""Time limits for silence. A transfer that is moving takes as long as it needs."""

from __future__ import annotations

import _thread
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from kernelcache._store.network.failures import Late

_T = TypeVar("_T")

# The libraries' own time limit, in seconds. It only ends the requests that we have abandoned.
LAST_RESORT = 6 * 3600
# An upload is seen to move only as buffers and parts empty, so it may be silent for as long as
# this many bytes take at this many bytes a second.
_MAX_UNSEEN, _SLOWEST_RATE = 16 << 20, 128 << 10

_local = threading.local()


def in_background(work: Callable[..., object], *args: object) -> None:
    """Unlike `threading`, this does not wait for the thread to start, which takes 0.3 ms."""
    _thread.start_new_thread(work, args)


def unseen_time(size: int) -> float:
    """How long an upload of this size may move without a sign of it."""
    return min(size, _MAX_UNSEEN) / _SLOWEST_RATE


class Watch(Generic[_T]):
    """A request in a thread of its own, for a hung mount or name server has no timeout."""

    _value: _T

    def __init__(self, request: Callable[[], _T]) -> None:
        self.done, self.has_moved = threading.Event(), False
        self.error: BaseException | None = None
        self._latest, self._is_abandoned = time.monotonic(), False
        in_background(self._make, request)

    def _make(self, request: Callable[[], _T]) -> None:
        _local.watch = self
        try:
            self._value = request()
        except BaseException as error:  # a panic in Rust is no Exception
            self.error = error
        self.done.set()

    @property
    def silent_for(self) -> float:
        return time.monotonic() - self._latest

    def moved(self) -> None:
        if self._is_abandoned:
            raise Late("it was given up")
        self._latest, self.has_moved = time.monotonic(), True

    def result(self, limit: float) -> _T:
        """Raises what the request raised, or Late after `limit` seconds of silence."""
        while not self.done.wait(max(limit - self.silent_for, 0)):
            if self.silent_for >= limit:
                self._is_abandoned = True
                raise Late(f"no answer in {limit:.3g} s")
        if self.error is not None:
            raise self.error
        return self._value


def movement() -> Callable[[], None]:
    """A function that notes movement of this thread's request, whichever thread calls it."""
    watch: Watch[object] | None = getattr(_local, "watch", None)
    return watch.moved if watch else lambda: None


def watched(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Each chunk counts as movement."""
    moved = movement()

    def passing() -> Iterator[bytes]:
        for chunk in chunks:
            moved()
            yield chunk

    return passing()
