"""Finds the monkeypatches of a compiler's own objects, which no module or class shows."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from kernelcache.adapter import Tables, copies, copies_of, functions, is_library

_SCALARS = (bool, int, float, str)
_kind: Callable[[object], Any] = type  # mypy does not take a class for hashable


def _held_by(package: str, names: dict[str, Any]) -> dict[str, Any]:
    """The instances of the package's classes among these."""
    return {name: one for name, one in [*names.items()] if _is_of(package, _kind(one))}


@functools.cache
def _is_of(package: str, kind: Any) -> bool:
    is_plain = kind.__dictoffset__ and not issubclass(kind, type)
    return bool(is_plain) and str(kind.__module__).partition(".")[0] == package


def replaced_methods(package: str, roots: Iterable[Any]) -> Iterator[tuple[str, object]]:
    """Of these objects, and of those that they hold. Each comes after its class and name."""
    for root in roots:
        for one in (root, *_held_by(package, copies.fields_of(root)).values()):
            fields, kind = copies.fields_of(one), _kind(one)
            for name in sorted(_methods(kind).intersection(fields)):
                place = f"{kind.__module__}.{kind.__qualname__}.{name}"
                value = functions.unhooked(fields.get(name))  # another thread may have removed it
                if Tables.outside_code([getattr(value, "__func__", value)], is_library):
                    yield place, value.__func__ if type(value) is MethodType else value
                elif type(value) is MethodType and value.__name__ != name:
                    yield place, value.__qualname__


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    held = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(n for n, one in held if type(one) in (FunctionType, staticmethod, classmethod))


def changed_fields(package: str) -> dict[str, str]:
    """The plain fields of its modules' objects that a program has set, after `__init__` did."""
    return {
        f"{copy.place}.{field}": repr(now)
        for copy in copies.changed(copies_of(package).objects)
        for field, now in [*copy.live.items()]
        if type(now) in _SCALARS and repr(now) != _plain(copy.first.get(field))
        if _is_set_once(_kind(copy.owner), field)
    }


def _plain(value: object) -> str:
    return repr(value) if type(value) in _SCALARS else ""


@functools.cache
def _is_set_once(kind: type, field: str) -> bool:
    from kernelcache._adapters import as_written

    bodies = "".join(map(as_written.body_of, kind.__mro__))
    later = re.sub(r"\n    def __(post_)?init__\(.*?(?=\n    (def |@)|\Z)", "", bodies, flags=re.S)
    assignment = re.compile(rf"\.{re.escape(field)}(: .*)? [-+|]?= ")
    # Any other field, such as a cached property's, is made as the compiler runs.
    is_initial = assignment.search(bodies) or field in getattr(kind, "__dataclass_fields__", ())
    return bool(is_initial) and not assignment.search(later)
