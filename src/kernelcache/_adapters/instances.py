"""Finds the monkeypatches of a compiler's own objects, which no module or class shows."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from kernelcache.adapter import Tables, copies, is_library

_SCALARS = (bool, int, float, str)
_kind: Callable[[object], Any] = type  # mypy does not take a class for hashable


def held_by(package: str, names: dict[str, Any]) -> dict[str, Any]:
    """The instances of the package's classes among these."""
    return {name: one for name, one in [*names.items()] if _is_of(package, _kind(one))}


@functools.cache
def _is_of(package: str, kind: Any) -> bool:
    is_plain = kind.__dictoffset__ and not issubclass(kind, type)
    return bool(is_plain) and str(kind.__module__).partition(".")[0] == package


def _fields(value: object) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def replaced_methods(package: str, roots: Iterable[Any]) -> Iterator[tuple[str, object]]:
    """Of these objects, and of those that they hold. Each comes after its class and name."""
    for root in roots:
        for one in (root, *held_by(package, _fields(root)).values()):
            fields, kind = _fields(one), _kind(one)
            for name in sorted(_methods(kind).intersection(fields)):
                place, value = f"{kind.__module__}.{kind.__qualname__}.{name}", fields[name]
                if Tables.outside_code([getattr(value, "__func__", value)], is_library):
                    yield place, value.__func__ if type(value) is MethodType else value
                elif type(value) is MethodType and value.__name__ != name:
                    yield place, value.__qualname__


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    held = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(n for n, one in held if type(one) in (FunctionType, staticmethod, classmethod))


def changed_fields(name: str, value: Any) -> dict[str, object]:
    """Of a module's object: the plain fields that only `__init__` sets, but a program has set."""
    found: dict[str, object] = {}
    for field, now in [*_fields(value).items()]:
        if type(now) in _SCALARS:
            if (has_changed := copies.has_changed(value, field)) is None:
                has_changed = _may_be_set(name, field, len(sys.modules))
            found |= {field: now} if has_changed and _is_set_once(_kind(value), field) else {}
    return found


@functools.lru_cache(maxsize=4096)
def _may_be_set(name: str, field: str, module_count: int) -> bool:
    """By the program's text. An empty `field` stands for any, and spares most of the searches."""
    from kernelcache._adapters import outside_sources

    if field and not _may_be_set(name, "", module_count):
        return False
    words = f"{name}.{field}", f"setattr({name},", f"object({name},"
    return any(outside_sources.may_name("", word) for word in words)


@functools.cache
def _is_set_once(kind: type, field: str) -> bool:
    from kernelcache._adapters import as_written

    bodies = "".join(map(as_written.body_of, kind.__mro__))
    later = re.sub(r"\n    def __(post_)?init__\(.*?(?=\n    (def |@)|\Z)", "", bodies, flags=re.S)
    assignment = re.compile(rf"\.{re.escape(field)}(: .*)? [-+|]?= ")
    # Any other field, such as a cached property's, is made as the compiler runs.
    is_initial = assignment.search(bodies) or field in getattr(kind, "__dataclass_fields__", ())
    return bool(is_initial) and not assignment.search(later)
