"""The timings by which Inductor decides to pad a matrix.

Another decision on another host would be another graph, and so a compile.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from kernelcache._adapters.inductor import benchmark
from kernelcache._adapters.inductor.benchmark import InductorTuner
from kernelcache.adapter import Miss, is_bundling, require, tune, wrap

_MODULE = "torch._inductor.fx_passes.pad_mm"


def check() -> None:
    require(sys.modules[_MODULE], "get_pad_cache")


def install() -> None:
    wrap(
        sys.modules[_MODULE],
        "get_pad_cache",
        lambda get: _Padding(get()) if benchmark.is_wanted() else get(),
    )


class _Decision(InductorTuner):
    """torch has timed it already. With no value, it is only looked up."""

    def __init__(self, key: str, value: Any) -> None:
        super().__init__("padding", f"padding {key}", {})
        self._value = value

    def search(self) -> tuple[Any, Any]:
        if self._value is None:
            raise Miss
        return self._value, self._value


class _Padding:
    """In place of torch's LocalCache."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def lookup(self, key: str) -> Any:
        with contextlib.suppress(Miss):
            return tune(_Decision(key, None))
        # What torch's folder supplies is not stored, so a bundle would lack it.
        return None if is_bundling() else self._cache.lookup(key)

    def set_value(self, key: str, *, value: Any) -> None:
        self._cache.set_value(key, value=value)
        with contextlib.suppress(Miss):
            tune(_Decision(key, value))
