"""Passes over torch's own cache of winners while a bundle is made.

We store only a winner that we saw being timed. This runs in Inductor's compile workers too.
"""

from __future__ import annotations

import sys
from typing import Any

from kernelcache.adapter import is_bundling, is_on, require, wrap

_MODULE = "torch._inductor.runtime.autotune_cache"


def check() -> None:
    require(sys.modules[_MODULE], "AutotuneCache.read_best")


def install() -> None:
    wrap(sys.modules[_MODULE].AutotuneCache, "read_best", _read)


def _read(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if is_bundling() and is_on("inductor") else original(*args, **kwargs)
