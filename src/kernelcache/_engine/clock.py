"""Shares out time among frames that run inside each other, so that no moment counts twice."""

from __future__ import annotations

import os
import threading
import time


class _Tree:
    """A frame and all those in it. Time goes in equal parts to those with none in them."""

    def __init__(self, started: float) -> None:
        self.pid, self.lock, self._last = os.getpid(), threading.RLock(), started
        self.innermost: set[Clock] = set()

    def tick(self) -> None:
        now = time.perf_counter()
        ms, self._last = (now - self._last) * 1e3, now
        for clock in list(self.innermost):
            clock.alone += ms
            clock.own += ms / len(self.innermost)


class Clock:
    """One frame's time in milliseconds.

    `alone` leaves out the frames in it. `own` is also divided with those on other threads.
    """

    # All the time that this process has put into events.
    reported = 0.0

    def __init__(self) -> None:
        self._made = time.perf_counter()
        self._parent: Clock | None = None
        self._tree: _Tree | None = None
        self._inner = 0
        self.alone = self.own = self.inner_saved = 0.0
        # Whether another frame's event covers the time around this one.
        self.is_nested = self.is_in_worker = False

    def start(self, parent: Clock | None, is_in_worker: bool) -> None:
        tree = parent._tree if parent else None
        is_forked = tree is not None and tree.pid != os.getpid()
        self.is_in_worker = is_forked or is_in_worker or bool(parent and parent.is_in_worker)
        self.is_nested = tree is not None or self.is_in_worker
        if tree is None or is_forked:
            self._parent, self._tree = None, _Tree(self._made or time.perf_counter())
            self._tree.innermost.add(self)
        elif parent is not None:
            self._parent, self._tree = parent, tree
            with tree.lock:
                tree.tick()
                parent._inner += 1
                tree.innermost.discard(parent)
                tree.innermost.add(self)
        self._made = 0.0

    def stop(self) -> None:
        tree, parent = self._tree, self._parent
        if tree is not None and tree.pid == os.getpid():
            with tree.lock:
                tree.tick()
                tree.innermost.discard(self)
                self._tree = None
                if parent is not None:
                    parent._inner -= 1
                    if not parent._inner and parent._tree is tree:
                        tree.innermost.add(parent)

    def read(self) -> float:
        """`alone`, up to now."""
        if (tree := self._tree) is not None and tree.pid == os.getpid():
            with tree.lock:
                tree.tick()
        return self.alone

    def report(self, saved_ms: float) -> None:
        """The frame has ended in an event."""
        Clock.reported += self.own
        if self._parent is not None:
            self._parent.inner_saved += self.inner_saved + saved_ms

    def hand_back(self) -> None:
        """The frame has no event of its own, so its time is that of the one around it."""
        if self._parent is not None:
            self._parent.alone += self.alone
            self._parent.own += self.own
            self._parent.inner_saved += self.inner_saved
            self.alone = self.own = self.inner_saved = 0.0
