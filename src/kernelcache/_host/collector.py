"""Holds off garbage collection, since a full one takes over 100 ms in a process with torch."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# Python 3.12 keeps some 400 immortal objects among the frozen. `gc.freeze()` adds thousands.
_FROZEN_BY_PYTHON = 1000
# This many new objects still fit in the CPU's cache. The older generations never come due.
_ONLY_YOUNG = 10_000, 1 << 30, 1 << 30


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
    """Around a large import. Each new object is searched once, and joins the oldest generation.

    That search makes all later ones a third quicker, among them Python's four at exit. The objects
    stay collectable, so finalizers run as they would have.
    """
    usual = gc.get_threshold()
    if not gc.isenabled() or not usual[0] or usual[1] >= _ONLY_YOUNG[1]:
        yield
        return
    gc.collect(1)  # garbage that is young now would otherwise wait for a full collection
    _usual_thresholds.append(usual)
    gc.set_threshold(max(usual[0], _ONLY_YOUNG[0]), *_ONLY_YOUNG[1:])
    try:
        yield
    finally:
        if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:  # or we would thaw the program's own
            gc.freeze()
            gc.unfreeze()
        _restore_thresholds()


def _restore_thresholds() -> None:
    """Except those that the program has set meanwhile."""
    with contextlib.suppress(IndexError):  # a forked child has done it already
        usual = _usual_thresholds.pop()
        each = zip(gc.get_threshold(), _ONLY_YOUNG, usual, strict=True)
        gc.set_threshold(*(before if now == ours else now for now, ours, before in each))


def _resume_in_child() -> None:
    _restore_thresholds()
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: set[object] = set()
_usual_thresholds: list[tuple[int, int, int]] = []
os.register_at_fork(after_in_child=_resume_in_child)
