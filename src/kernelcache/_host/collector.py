"""Holds off garbage collection, since a full one takes over 100 ms in a process with torch."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# Python 3.12 keeps some 400 immortal objects among the frozen. `gc.freeze()` adds thousands.
_FROZEN_BY_PYTHON = 1000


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
    """Around a large import. Its objects go straight to the oldest generation.

    The collector would search them all twice on their way there. They stay collectable, so
    finalizers run as they would have.
    """
    if not gc.isenabled():
        yield
        return
    gc.collect(1)  # garbage that is young now would otherwise wait for a full collection
    with collector_paused():
        try:
            yield
        finally:
            if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:  # or we would thaw the program's own
                gc.freeze()
                gc.unfreeze()


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: set[object] = set()
os.register_at_fork(after_in_child=_resume_in_child)
