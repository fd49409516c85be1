"""Reads thousands of bindings in microseconds, from the words of memory that hold them.

A cell or a function points to its value, and a dict has a version. NumPy fetches all those words
in one call, which is a hundred times faster than looking up each binding.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from types import CellType
from typing import Any

from kernelcache._inputs.python import dict_versions
from kernelcache._inputs.python.guards import ATTRIBUTE, FIELD, ITEM, MEMBERS, NAMES, Read

_WORD = 8
_IS_USUAL = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * _WORD
_POINTERS = (
    "__code__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
    "__name__",
)


def are_readable() -> bool:
    """Without NumPy, lookups are as quick."""
    return _IS_USUAL and hasattr(sys.modules.get("numpy"), "frombuffer")


def address_of(read: Read) -> int | None:
    """Of a word that changes when the value that was read does, if there is one."""
    how, owner, name, values = read
    if not _IS_USUAL:
        return None
    if how != ATTRIBUTE:
        is_of_dict = type(owner) is dict and how in (ITEM, FIELD, NAMES, MEMBERS)
        return dict_versions.address_of(owner) if is_of_dict else None
    kind = type if isinstance(owner, type) else type(owner)
    offset = _WORD if name == "__class__" else _offsets().get((kind, name))
    if offset is None or word_at(id(owner) + offset).value != id(*values):
        return None
    return id(owner) + offset


def word_at(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


@functools.cache
def _offsets() -> dict[tuple[type, str], int]:
    """They differ between releases of Python, so they are found in samples."""

    def function(a: Any = 0, /, *, b: int = 0) -> None: ...

    samples: list[tuple[Any, str]] = [(function, name) for name in _POINTERS]
    samples += [(CellType(function), "cell_contents"), (type("Sample", (), {}), "__bases__")]
    samples += [(kind(function), "__dict__") for kind in (staticmethod, classmethod)]
    found = {}
    for sample, name in samples:
        value, offsets = getattr(sample, name), range(0, type(sample).__basicsize__, _WORD)
        there = [at for at in offsets if word_at(id(sample) + at).value == id(value)]
        if len(there) == 1:
            found[type(sample), name] = there[0]
    return found
