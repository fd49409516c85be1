"""FlashAttention 4. It calls `cute.compile` itself, so the CuTe adapter does the caching.

Its own disk cache would answer first, and its key misses the globals of a `score_mod`. So
that cache stays in memory while we are on.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from kernelcache._adapters import cute
from kernelcache.adapter import is_on, require, wrap

_DISK = ("_try_load_from_storage", "_try_export_to_storage")


def check(module: ModuleType) -> None:
    for name in _DISK:
        require(module, f"JITPersistentCache.{name}")
    cute.check(sys.modules["cutlass"])


def install(module: ModuleType) -> None:
    cute.install(sys.modules["cutlass"])
    for name in _DISK:
        wrap(module.JITPersistentCache, name, _unless_on)


def _unless_on(original: Any, *args: Any, **kwargs: Any) -> Any:
    return False if is_on("flash_attention") else original(*args, **kwargs)
