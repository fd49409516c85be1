"""Tells in microseconds that none of many dicts has changed."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Iterable
from typing import Any

# Up to 3.12, CPython counts changes in a field that follows a dict's length (PEP 509).
_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
_value = operator.attrgetter("value")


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


class Versions:
    """For the dicts of modules, classes and functions. `unchanged` may always say no."""

    def __init__(self, namespaces: Iterable[dict[Any, Any]]) -> None:
        self._namespaces = list(namespaces) if _WORKS else []
        self._counters = list(map(_counter, self._namespaces))
        self._seen: list[int] | None = None

    def read(self) -> list[int] | None:
        """Call this before a full check, and `accept` what it gave if the check passes."""
        return list(map(_value, self._counters)) if _WORKS else None

    def accept(self, versions: list[int] | None) -> None:
        self._seen = versions

    def unchanged(self, versions: list[int] | None) -> bool:
        return versions is not None and versions == self._seen
