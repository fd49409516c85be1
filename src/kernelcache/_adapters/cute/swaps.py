"""Finds where one of CuTe DSL's own functions, classes or constants was swapped for another.

`arith.mulf = arith.addf` brings in no outside code, so the search for monkeypatches passes over it.
"""

from __future__ import annotations

import functools
import re
import sys
import types
from typing import Any

from kernelcache._adapters import constants
from kernelcache._adapters.cute import toolchain
from kernelcache.adapter import copies, functions, remembered

# quack's compile workers add a stand-in for the GPU that they cannot see.
STAND_INS = "quack.cache.async_compile"
_OF_PYTHON = ("_abc_impl", "_fields", "_field_defaults")
# How a class gets an attribute after its definition.
_ASSIGNMENTS = (r"(?<!self)\.(\w+) [-+|]?= ", r"setattr\(.*?[\"'](\w+)")
_ABSENT = object()
_CONSTANTS = (bool, int, float, str, tuple, frozenset)


def since(copy: copies.Copy) -> dict[Any, object]:
    """By name, what has taken the place of a value that the DSL's import left."""
    owner, now, found = copy.owner, copy.live.copy(), {}
    # A new name in a class may hide one of a base's.
    added = now.keys() - copy.first.keys() if isinstance(owner, type) else set()
    bases = [vars(base) for base in owner.__mro__[:0:-1]] if added else []
    hidden = {name: base[name] for base in bases for name in added if name in base}
    for name, old in (copy.first | hidden).items():
        if (value := now.get(name, _ABSENT)) is not old:
            value, old = functions.unhooked(value), functions.unhooked(old)
            if value is not old and _counts(copy, name, value, old):
                found[name] = _description(value)
    new = sorted(name for name in added if name not in found and _is_data(name, now[name]))
    if new:  # searching the source would add a quarter to a first hit
        question = f"foreign {toolchain.compiler()} {copy.label} {new}"
        foreign = (name for name in new if _is_foreign(owner, name))
        found |= {
            name: now[name] for name in remembered(question, lambda: " ".join(foreign)).split()
        }
    return found


def _counts(copy: copies.Copy, name: Any, value: object, old: object) -> bool:
    if getattr(value, "__module__", "") == STAND_INS:
        return False
    if callable(old) or type(old) is property:
        return True
    if type(name) is not str or name[-1:] == "_":
        return False
    if type(old) in _CONSTANTS and name.isupper() and name[0] != "_":
        return True
    is_submodule = value is sys.modules.get(f"{copy.place}.{name}")
    return not (is_submodule or type(copy.owner) is dict or constants.is_state(copy, name))


def _is_data(name: object, value: object) -> bool:
    """Names such as `__doc__` and `_member_map_` are Python's."""
    is_code = callable(value) or hasattr(type(value), "__get__")
    return type(name) is str and name[-1] != "_" and name not in _OF_PYTHON and not is_code


def _is_foreign(cls: type, name: str) -> bool:
    """Whether no module that defines the class, its bases or its metaclass assigns that name."""
    if cls.__module__.endswith("_enum_gen") and type(vars(cls)[name]) is cls:
        return False  # the DSL gives some members of these a second name
    homes = (one.__module__ for one in (*cls.__mro__, *type.mro(type(cls))))
    return not any(name in _assigned(home) for home in homes)


@functools.cache
def _assigned(module: str) -> set[str]:
    from kernelcache._adapters import as_written

    return {name for way in _ASSIGNMENTS for name in re.findall(way, as_written.text_of(module))}


def _description(value: Any) -> object:
    if type(value) is types.FunctionType or isinstance(value, type):
        from kernelcache.adapter import outlines

        return outlines.text_of(value)
    return "deleted" if value is _ABSENT else value
