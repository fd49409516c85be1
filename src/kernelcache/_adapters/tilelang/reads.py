"""The files that a callback opens."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from kernelcache._config import setting
from kernelcache._sources import files

# The files that callbacks opened in one compile: a digest, or None if missing. True for one
# that was written anew, and False for one that was updated, which makes it state.
Read = dict[str, "str | bool | None"]
_opened: ContextVar[Read | None] = ContextVar("opened", default=None)


def watched(opened: Read | None, call: Callable[..., Any], *args: Any) -> Any:
    """Calls, and notes in `opened` what the call opens, apart from its imports."""
    _watch_files()
    with setting(_opened, opened):
        return call(*args)


@functools.cache
def _watch_files() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event != "open" or (opened := _opened.get()) is None or isinstance(args[0], int):
        return
    with setting(_opened, None), contextlib.suppress(OSError):
        path = os.fsdecode(args[0])
        if args[2] & os.O_ACCMODE != os.O_RDONLY:
            opened[path] = opened.get(path) in (None, True) and not args[2] & os.O_APPEND
        elif not (path in opened or path.startswith(("/proc/", "/sys/")) or _is_import()):
            opened[path] = files.content_digest(path)


def _is_import() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not watched.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
