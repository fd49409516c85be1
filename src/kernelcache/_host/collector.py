"""Holds off garbage collection, since a full one takes over 100 ms in a process with torch."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# Python 3.12 keeps some 400 immortal objects among the frozen. `gc.freeze()` adds thousands.
_FROZEN_BY_PYTHON = 1000
_NEVER = 1 << 30


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Around work that makes many small objects and little garbage."""
    if not gc.isenabled():  # perhaps by another thread, which may enable it at any moment
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Around a large import: no full collection runs in it, or soon after it.

    The young generations are still searched. That is cheap, and leaves the objects in an order
    that makes each later collection a third quicker, among them Python's four at exit.
    """
    usual = gc.get_threshold()
    if not gc.isenabled() or not usual[0] or usual[2] == _NEVER:
        yield
        return
    _usual_thresholds.append(usual[2])
    gc.set_threshold(*usual[:2], _NEVER)
    try:
        yield
    finally:
        if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:  # or we would thaw the program's own
            gc.collect(1)  # garbage that is young now would otherwise wait for a full collection
            gc.freeze()  # this resets the collector's counts, and all stays collectable
            gc.unfreeze()
        _restore_threshold()


def _restore_threshold() -> None:
    """Unless the program has set its own meanwhile."""
    with contextlib.suppress(IndexError):  # a forked child has done it already
        usual, now = _usual_thresholds.pop(), gc.get_threshold()
        if now[2] == _NEVER:
            gc.set_threshold(*now[:2], usual)


def _resume_in_child() -> None:
    _restore_threshold()
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: set[object] = set()
_usual_thresholds: list[int] = []
os.register_at_fork(after_in_child=_resume_in_child)
