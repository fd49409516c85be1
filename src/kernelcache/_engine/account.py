"""What has happened in one frame so far, and its time: the facts that its event reports.

The clocks see to it that no moment counts twice, as spent or as saved.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import threading
import time
from typing import NamedTuple

from kernelcache._host.environment import process_age
from kernelcache._host.imports import timer
from kernelcache._model.reason import Cause, Outcome, Reason

# When one call makes several compiles, its event tells of the costliest outcome.
COST = {outcome: cost for cost, outcome in enumerate(Outcome)}


class Explanation(NamedTuple):
    """An event's fields `reason`, `cause` and `changed`."""

    text: str = ""
    cause: str = ""
    changed: tuple[str, ...] = ()


class Account:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.compiled = self.timed_out = self.in_layer = False
        self.reason: Reason | None = None
        # Whether `reason` is why a shortcut missed, and not why a compiler ran.
        self.lost_shortcut = False
        # Whether its error is stored like a result, so that a recording is to ask for it too.
        self.has_known_failure = False
        # The digest of its entry, and what was wrong with the remote when it missed.
        self.entry = self.trouble = ""
        self.ms = {"trace": 0.0, "compile": 0.0, "wait": 0.0, "load": 0.0}
        # What the entries that it found had cost to compile.
        self.found_ms = 0.0
        # For each of them: when its compile ended, and how long it took.
        self.made: list[tuple[float, float]] = []

    def reached(self, outcome: Outcome) -> None:
        if self.outcome is None or COST[outcome] > COST[self.outcome]:
            self.outcome = outcome

    def forget_hit(self) -> None:
        self.outcome, self.found_ms, self.made, self.entry = None, 0.0, [], ""

    def add(self, inner: Account, outcome: Outcome) -> None:
        """A frame inside this one has ended with that outcome."""
        self.reached(outcome)
        self.compiled |= inner.compiled
        self.in_layer |= inner.in_layer
        self.found_ms += inner.found_ms
        self.made += inner.made

    def explanation(self, refusal: Reason | None) -> Explanation:
        """Why it missed, and then why its result was not stored."""
        reason, missed = self.reason, str(self.reason or "")
        if reason and self.lost_shortcut and not self.compiled:
            if reason.cause is not Cause.FIRST:
                missed = f"traced again: {missed}"
            elif refusal:  # every call is the first, and the refusal says why
                reason, missed = None, ""
            else:
                missed = "traced: first call with this key"
        if (first := reason or refusal) is None:
            return Explanation()
        said = dict.fromkeys(filter(None, [missed, self.trouble, str(refusal or "")]))
        changed = tuple(change.name for change in first.changes)
        return Explanation("; ".join(said), first.cause.value, changed)


class _Tree:
    """A frame and all those in it. Time goes in equal parts to those with none in them."""

    def __init__(self, started: float) -> None:
        self.pid, self.lock, self._last = os.getpid(), threading.RLock(), started
        self.innermost: set[Clock] = set()
        self._imports = timer.read()

    def tick(self) -> None:
        now, imported = time.perf_counter(), timer.read()
        ms, self._last = (now - self._last) * 1e3, now
        imports, self._imports = min(max(imported - self._imports, 0) * 1e3, ms), imported
        for clock in list(self.innermost):
            clock.alone += ms - imports
            clock.own += (ms - imports) / len(self.innermost)
            clock.imports += imports / len(self.innermost)


class Clock:
    """One frame's time in milliseconds.

    `alone` leaves out the frames in it, and `imports`. `own` is also divided with the frames on
    other threads.
    """

    # All the time that this process has put into events.
    reported = 0.0

    def __init__(self) -> None:
        self._made = time.perf_counter()
        self._parent: Clock | None = None
        self._tree: _Tree | None = None
        self._inner = 0
        self.alone = self.own = self.imports = 0.0
        self._paused_import: object = None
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
        self._made, self._paused_import = 0.0, timer.pause()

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
        timer.resume(self._paused_import)

    def read(self) -> float:
        """`alone`, up to now."""
        if (tree := self._tree) is not None and tree.pid == os.getpid():
            with tree.lock:
                tree.tick()
        return self.alone

    def report(self) -> None:
        """The frame has ended in an event."""
        Clock.reported += self.own

    def hand_back(self) -> None:
        """The frame has no event of its own, so its time is that of the one around it."""
        if self._parent is not None:
            self._parent.alone += self.alone
            self._parent.own += self.own
            self._parent.imports += self.imports
            self.alone = self.own = self.imports = 0.0


class Saved:
    """The stretches of time in which the entries that were hit had been made.

    Compiles that ran inside each other or side by side share a stretch. So what a job's hits save
    together is at most the time of the run that made their entries.
    """

    def __init__(self) -> None:
        # The start and the end of each stretch, ascending. A lock could hang a forked child.
        self._edges: list[float] = []

    def add(self, made_at: float, cost_ms: float) -> float:
        """Returns the milliseconds that no earlier entry has covered."""
        start, edges = made_at - cost_ms / 1e3, list(self._edges)
        first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, made_at)
        # An odd index means that the point lies within a stretch.
        inside = [start] * (first % 2) + edges[first:last] + [made_at] * (last % 2)
        covered = sum(end - begin for begin, end in zip(inside[::2], inside[1::2], strict=True))
        edges[first:last] = [start] * (1 - first % 2) + [made_at] * (1 - last % 2)
        self._edges = edges
        return max(cost_ms - covered * 1e3, 0)


saved = Saved()


def process_start() -> float:
    """In seconds since the epoch. 0 if the cache was not on from the start, to time the imports."""
    return timer.began and _process_start(timer.began)


@functools.cache
def _process_start(timer_began: float) -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return round(min(time.time() - process_age(), timer_began), 3)
    return round(timer_began, 3)
