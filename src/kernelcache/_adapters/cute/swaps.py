"""Finds where one of CuTe DSL's own functions, classes or constants was swapped for another.

`arith.mulf = arith.addf` brings in no outside code, so the search for monkeypatches passes over it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import marshal
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from kernelcache._adapters.cute import toolchain
from kernelcache.adapter import remembered

_ABSENT = object()
_NAMED = (types.FunctionType, type)
_is_method = {classmethod}.__contains__  # which cannot be called
_CONSTANTS = (bool, int, float, str, tuple, frozenset)


def since(copy: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, object]:
    """`copy` is the namespace as the DSL's import left it."""
    found: dict[Any, object] = {}
    for name, old in copy.items():
        if (value := now.get(name, _ABSENT)) is not old and _inner(value) is not _inner(old):
            if callable(_inner(old)):
                found[name] = _description(_inner(value))
            elif type(old) in _CONSTANTS and _is_constant(name):
                found[name] = "deleted" if value is _ABSENT else value
    return found


def _is_constant(name: object) -> bool:
    return type(name) is str and name.isupper() and name[0] != "_"


def against_source(given: list[Any]) -> Iterator[tuple[int, str, object]]:
    """With no copy: what the source contradicts, by the index of its class or its module's name.

    Reading it would double the time of a first hit, so a memo keeps the answer for equal contents.
    """
    # A table of the registry has a name too, but no source.
    owners = [sys.modules.get(one, object) if type(one) is str else one for one in given]

    def read() -> str:
        from kernelcache._adapters import as_written

        return " ".join(
            f"{index}:{name}"
            for index, owner in enumerate(owners)
            for name, value in as_written.differences(owner).items()
            if type(value) not in _CONSTANTS or _is_constant(name)
        )

    if owners:
        for place in remembered(f"swaps {toolchain.compiler()} {_outline(owners)}", read).split():
            index, _, name = place.partition(":")
            yield int(index), name, _description(_inner(vars(owners[int(index)]).get(name)))


def _outline(owners: list[Any]) -> str:
    """Each name with its constant, or with the name of its code. The loops are in C."""
    tables = [vars(owner).copy() for owner in owners]
    names = list(map(str, itertools.chain.from_iterable(tables)))
    values = list(itertools.chain.from_iterable(map(dict.values, tables)))
    is_code = list(map(operator.or_, map(callable, values), map(_is_method, map(type, values))))
    code, parts = list(itertools.compress(values, is_code)), [*map(str, map(len, tables)), *names]
    for field in ("__module__", "__qualname__"):
        parts += map(str, map(getattr, code, itertools.repeat(field), itertools.repeat("")))
    parts += map(_plain, itertools.compress(values, map(str.isupper, names)))
    return f"{bytes(is_code).hex()} {' '.join(parts)}"


def _plain(value: Any) -> str:
    with contextlib.suppress(ValueError):
        return marshal.dumps(value, 2).hex() if type(value) in _CONSTANTS else ""
    return ""


def misnamed(owner: Any, now: dict[Any, Any]) -> dict[Any, object]:
    """With no copy: a public name for another public function or class, unless the DSL gave it."""
    module = owner if type(owner) is str else owner.__module__
    return {
        name: _description(value)
        for name, value in list(now.items())
        if isinstance(value, _NAMED)
        and name != value.__name__
        and type(name) is str
        and name.isidentifier()
        and "_" not in (name[0], value.__name__[0])
        and str(value.__module__).startswith("cutlass")
        and "<" not in value.__qualname__
        and not _is_alias(module, name, value)
    }


def _holders(name: str, value: Any) -> Iterator[str]:
    yield from (
        home
        for home, other in list(sys.modules.items())
        if home.startswith("cutlass.") and getattr(other, "__dict__", {}).get(name) is value
    )


def _is_alias(module: str, name: str, value: Any) -> bool:
    """Whether a line of the DSL has both names. Other modules may import an alias from there."""
    homes = itertools.chain([module, value.__module__], _holders(name, value))
    names = name.encode(), value.__name__.encode()
    return any(_has_line_with(_source_of(home), *names) for home in homes)


def _has_line_with(source: bytes, one: bytes, other: bytes) -> bool:
    at = source.find(one)
    while at >= 0:
        if other in source[source.rfind(b"\n", 0, at) + 1 : source.find(b"\n", at)]:
            return True
        at = source.find(one, at + 1)
    return False


@functools.lru_cache(maxsize=8)
def _source_of(module: str) -> bytes:
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    if path.endswith(".py"):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            return file.readall()
    return b""


def _inner(value: Any) -> Any:
    """The function behind our own hooks, and behind `staticmethod` and `classmethod`."""
    while True:
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is types.FunctionType and "_kernelcache_hook" in value.__dict__:
            value = value._kernelcache_hook  # type: ignore[attr-defined]
        else:
            return value


def _description(value: Any) -> object:
    if type(value) is types.FunctionType or isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return "deleted" if value is _ABSENT else value
