"""The locks that a program holds. Whoever compiles what it asks for may be waiting for one."""

from __future__ import annotations

import contextlib
import os
import threading

REENTRANT = (type(threading.RLock()), threading.Condition)
_OPEN_FILES = "/proc/self/fdinfo"


def has_file_lock() -> bool:
    """One from `flock` or `lockf`. The kernel lists the cache's own as OFDLCK."""
    with contextlib.suppress(OSError):
        return any(map(_is_locked, os.listdir(_OPEN_FILES)))
    return False


def _is_locked(descriptor: str) -> bool:
    with contextlib.suppress(OSError), open(f"{_OPEN_FILES}/{descriptor}") as file:
        return any(line.startswith("lock:") and "OFDLCK" not in line for line in file)
    return False
