"""Tells in microseconds that none of many dicts has changed, by reading CPython's own counters.

Comparing the dicts' contents gives the same answers, and is the way from Python 3.13 on. But it
makes a disk hit of quack's softmax take 2.5 ms instead of 1.4.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_WORD = 8
# Up to 3.12, CPython counts changes in a field that follows a dict's length (PEP 509).
_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


def _counter(namespace: dict[Any, Any]) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(id(namespace) + _OFFSET)


def _counts_changes() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    trial = {"name": 0}
    counter, seen = _counter(trial), set()
    for number in range(1, 4):
        seen.add(counter.value)
        trial["name"] = number
    return len(seen) == 3


_WORKS = _counts_changes()


def address_of(namespace: dict[Any, Any]) -> int | None:
    """Of its version."""
    return id(namespace) + _OFFSET if _WORKS else None


def reader(addresses: Sequence[int], width: int = 1) -> Callable[[], bytes]:
    """Reads `width` words of memory at each address. The caller keeps their objects alive.

    NumPy fetches them in one call, ten times faster. Every DSL has imported it, and we never do.
    """
    numpy: Any = sys.modules.get("numpy")
    if not addresses or not hasattr(numpy, "frombuffer"):
        return functools.partial(
            b"".join, [*map((ctypes.c_uint64 * width).from_address, addresses)]
        )
    places, first = numpy.array(addresses), min(addresses)
    places = ((places[:, None] - first) // _WORD + numpy.arange(width)).ravel()
    # Nothing between them is touched.
    span = (ctypes.c_uint64 * (int(places.max()) + 1)).from_address(first)
    take = numpy.frombuffer(span, numpy.uint64).take
    return lambda: take(places).tobytes()


class Versions:
    """For the dicts of modules, classes and functions. `unchanged` may always say no."""

    def __init__(self, namespaces: Iterable[dict[Any, Any]]) -> None:
        self._namespaces = list(namespaces)
        places = map(_OFFSET.__add__, map(id, self._namespaces if _WORKS else ()))
        self._read = reader(list(places))
        self._seen: bytes | None = None

    def read(self) -> bytes | None:
        """Eight bytes a dict. Call this before a full check, and `accept` them if it passes."""
        return self._read() if _WORKS else None

    def accept(self, versions: bytes | None) -> None:
        self._seen = versions

    def unchanged(self, versions: bytes | None) -> bool:
        return versions is not None and versions == self._seen
