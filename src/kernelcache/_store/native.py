"""Opens a shared library from verified bytes.

The copy lives in anonymous memory, so trimming, a network file system or a `noexec` mount
cannot take it away, and nothing is left behind by a kill.
"""

from __future__ import annotations

import _ctypes
import itertools
import os
import sys
from collections.abc import Callable

from kernelcache._runtime.memory_file import memory_file

_serial = itertools.count(1)


class Library:
    """Stays loaded for as long as this object lives."""

    _handle = 0

    def __init__(self, data: bytes) -> None:
        descriptor = memory_file()
        try:
            written = os.write(descriptor, data)
            while written < len(data):
                written += os.write(descriptor, data[written:])
            # The loader knows a library by its path, and descriptors are reused. So each
            # library gets its own spelling of the path, or it would be taken for the last.
            spelling = format(next(_serial), "b").replace("1", "./").replace("0", "/")
            # A debugger would take "self" for its own process.
            path = f"/proc/{os.readlink('/proc/self')}/fd/{spelling}{descriptor}"
            self._handle = _ctypes.dlopen(path, os.RTLD_NOW | os.RTLD_LOCAL)
        finally:
            os.close(descriptor)

    def lookup(self, symbol: str) -> int | None:
        try:
            return int(_ctypes.dlsym(self._handle, symbol))
        except OSError:
            return None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._handle and not is_finalizing():
            _ctypes.dlclose(self._handle)
