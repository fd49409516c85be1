"""Brings Ctrl-C to worker threads, which Python does not tell, and to their compilers."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterable, Sequence

_POLL = 0.05
# A shell loses a signal that comes just before its `exec`.
_AGAIN = 2.0


def raise_in(threads: Iterable[int]) -> None:
    """Each stops where the main thread would: at its next line of Python."""
    for thread in threads:
        stop = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), stop)


def end_compilers(threads: Sequence[threading.Thread], since: float) -> None:
    """Until the threads have ended. A thread that waits for a compiler runs no line of Python.

    The terminal's signal misses a compiler that starts just after it. So this repeats it for the
    processes that the job has started in its own group after `since`, a CLOCK_BOOTTIME.
    """
    told: dict[int, float] = {}
    for thread in threads:
        while thread.is_alive():
            recent = {pid for pid, at in told.items() if time.monotonic() - at < _AGAIN}
            for pid in _descendants(int(since * os.sysconf("SC_CLK_TCK"))) - recent:
                told[pid] = time.monotonic()
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGINT)
            thread.join(_POLL)


def _descendants(since_ticks: int) -> set[int]:
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            parent, group, started = int(fields[1]), int(fields[2]), int(fields[19])
            if group == os.getpgrp() and started >= since_ticks:
                parents[int(name)] = parent
    found = {os.getpid()}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {os.getpid()}
