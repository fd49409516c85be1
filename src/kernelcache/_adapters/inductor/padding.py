"""The timings by which Inductor decides to pad a matrix.

Another decision on another host would be another graph, and so a compile.
"""

from __future__ import annotations

import sys
from typing import Any

from kernelcache._adapters.inductor import measured
from kernelcache._adapters.inductor.measured import Measured
from kernelcache.adapter import SplitLookup, require, wrap

_MODULE = "torch._inductor.fx_passes.pad_mm"


def check() -> None:
    require(sys.modules[_MODULE], "get_pad_cache")


def install() -> None:
    wrap(
        sys.modules[_MODULE],
        "get_pad_cache",
        lambda get: _Padding(get()) if measured.is_wanted() else get(),
    )


class _Padding:
    """In place of torch's LocalCache."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def _ask(self, key: str, own: Any, *, is_new: bool) -> Any:
        def measure(lookup: SplitLookup) -> tuple[Any, Any]:
            if is_new:
                lookup.tuning()
            elif own is not None:
                lookup.found_elsewhere("from torch's own cache")
            return own, own

        return Measured("padding", f"padding {key}", {}).result(measure, lock=False)

    def lookup(self, key: str) -> Any:
        return self._ask(key, self._cache.lookup(key), is_new=False)

    def set_value(self, key: str, *, value: Any) -> None:
        self._cache.set_value(key, value=value)
        self._ask(key, value, is_new=True)
