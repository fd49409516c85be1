"""Whether scanned code may wait for others. Then they must not wait for its compile, or skip it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from itertools import chain
from types import FunctionType
from typing import Any

from kernelcache._host.ranks import has_several_ranks
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.bytecode import polling
from kernelcache._inputs.python.calls.reach import Reach
from kernelcache._inputs.python.local_imports import Follower
from kernelcache._inputs.python.scan import Scan, walk

_REENTRANT = (type(threading.RLock()), threading.Condition)
_SIGNALS = (threading.Event, threading.Condition, threading.Semaphore, threading.Barrier)
_OPEN_FILES = "/proc/self/fdinfo"


def for_ranks(scan: Scan) -> bool:
    """Whether there are other ranks, and the code can reach a call that may wait for them."""
    if scan.uncacheable or not has_several_ranks():
        return False
    try:
        return _reaches_others(scan) or in_output()
    except Exception:  # from a user's object
        return True


def _reaches_others(scan: Scan) -> bool:
    return for_files(scan, in_doubt=True) or not Reach(scan, (), scan.definitions).only_asks()


def for_files(scan: Scan, *, in_doubt: bool) -> bool:
    """`filelock` does not count, since it waits for a lock that a hit never takes."""
    if in_doubt and (scan.has_queue or _among(scan, _SIGNALS)):  # another thread may do the looking
        return True
    codes = (code for code in scan.codes if "/filelock/" not in code.co_filename)
    nested = [each for code in codes for each in bytecode.nested(code)]
    return polling.polls(nested, in_doubt=in_doubt)


def in_output() -> bool:
    """The same for the project's handlers of logs and prints, which a call's scan leaves out."""
    try:
        if not (own := _own_handlers()):
            return False
        (scan := walk.begin(Follower())).bind("output", own, "code")
        return bool(walk.finish(scan).uncacheable) or _reaches_others(scan)
    except Exception:  # from a user's object
        return True


def _own_handlers() -> list[object]:
    references = [*getattr(sys.modules.get("logging"), "_handlerList", ())]
    handlers = filter(None, (reference() for reference in references))
    parts = chain.from_iterable((one, one.formatter, *one.filters) for one in handlers)
    objects = [*parts, sys.stdout, sys.stderr, print, warnings.showwarning]
    code = (one if type(one) is FunctionType else type(one) for one in objects)
    return list(filter(internals.belongs_to_project, code))


def for_callers_lock(scan: Scan) -> bool:
    """Whether the code may take a lock that this thread or process holds already."""
    if any(lock._is_owned() for lock in _among(scan, _REENTRANT)):
        return True
    with contextlib.suppress(OSError):
        locks_files = not scan.names.isdisjoint(("flock", "lockf"))
        return locks_files and any(map(_is_locked, os.listdir(_OPEN_FILES)))
    return False


def _is_locked(descriptor: str) -> bool:
    """The kernel lists the cache's own locks as OFDLCK."""
    with contextlib.suppress(OSError), open(f"{_OPEN_FILES}/{descriptor}") as file:
        return any(line.startswith("lock:") and "OFDLCK" not in line for line in file)
    return False


def _among(scan: Scan, kinds: tuple[type, ...]) -> list[Any]:
    return [one for one in scan.objects() if issubclass(type(one), kinds)]
