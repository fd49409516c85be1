"""Reads thousands of bindings in microseconds, from the words of memory that hold them.

A cell or a function points to its value, and a dict has a version. NumPy fetches all those words
in one call, which is a hundred times faster than looking up each binding.
"""

from __future__ import annotations

import ctypes
import dataclasses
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
    "__closure__",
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
    # A built-in class ends before the word that holds a Python class's name.
    if offset is None or (kind is type and offset >= type.__sizeof__(owner)):
        return None
    is_there = (word_at(id(owner) + offset).value or id(None)) == id(*values)  # null reads as None
    return id(owner) + offset if is_there else None


def word_at(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


@functools.cache
def _offsets() -> dict[tuple[type, str], int]:
    """They differ between releases of Python, so they are found in samples."""

    def function(a: Any = 0, /, *, b: int = 0) -> Any:
        return samples  # so that it has a closure

    samples: list[tuple[Any, str]] = [(function, name) for name in _POINTERS]

    class Sample: ...

    field = object.__new__(dataclasses.Field)
    for name in dataclasses.Field.__slots__:
        setattr(field, name, object())
        samples.append((field, name))
    samples += [(CellType(function), "cell_contents"), (Sample, "__bases__"), (Sample, "__name__")]
    attribute = property(repr, lambda *_: None, function)
    samples += [(attribute, name) for name in ("fget", "fset", "fdel")]
    samples += [(kind(function), "__dict__") for kind in (staticmethod, classmethod)]
    found = {}
    for sample, name in samples:
        value, offsets = getattr(sample, name), range(0, type(sample).__basicsize__, _WORD)
        there = [at for at in offsets if word_at(id(sample) + at).value == id(value)]
        if len(there) == 1:
            found[type(sample), name] = there[0]
    return found
