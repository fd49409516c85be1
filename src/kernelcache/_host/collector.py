"""Holds off garbage collection, since a full one takes over 100 ms in a process with torch."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator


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


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: set[object] = set()
os.register_at_fork(after_in_child=_resume_in_child)
