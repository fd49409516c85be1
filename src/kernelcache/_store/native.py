"""Opens a shared library from verified bytes.

The copy lives in anonymous memory, so trimming, a network file system or a `noexec` mount
cannot take it away, and nothing is left behind by a kill.
"""

from __future__ import annotations

import _ctypes
import os
import sys
from collections.abc import Callable

from kernelcache._host.memory_file import memory_file, path_for_loader


class Library:
    """Stays loaded for as long as this object lives."""

    _handle = 0

    def __init__(self, data: bytes) -> None:
        descriptor = memory_file(data)
        try:
            self._handle = _ctypes.dlopen(path_for_loader(descriptor), os.RTLD_NOW | os.RTLD_LOCAL)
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
