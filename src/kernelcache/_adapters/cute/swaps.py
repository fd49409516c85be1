"""Finds where one of CuTe DSL's own functions, classes or constants was swapped for another.

`arith.mulf = arith.addf` brings in no outside code, so the search for monkeypatches passes over it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import marshal
import operator
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from kernelcache._adapters import outside_sources
from kernelcache._adapters.cute import toolchain
from kernelcache.adapter import Tables, digest, remembered

# quack's compile workers add a stand-in for the GPU that they cannot see.
STAND_INS = "quack.cache.async_compile"
_OF_PYTHON = ("_abc_impl", "_fields", "_field_defaults")
# How a class gets an attribute: after its definition, or also in its body.
_LATER = (rb"(?<!self)\.(\w+) [-+|]?= ", rb"setattr\(.*?[\"'](\w+)")
_ANYWHERE = (rb"\n +(\w+)(?: =|: )", *_LATER)
_ABSENT = object()
_NAMED = (types.FunctionType, type)
_is_method = {classmethod}.__contains__  # which cannot be called
_CONSTANTS = (bool, int, float, str, tuple, frozenset)
_DATA = {*_CONSTANTS, *Tables.KINDS}


def since(owner: Any, copy: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, object]:
    """`copy` is the namespace as the DSL's import left it."""
    found: dict[Any, object] = {}
    # A new name in a class may hide one of a base's.
    added = now.keys() - copy.keys() if isinstance(owner, type) else ()
    bases = [vars(base) for base in owner.__mro__[:0:-1]] if added else []
    hidden = {name: base[name] for base in bases for name in added if name in base}
    for name, old in (copy | hidden).items():
        if (value := now.get(name, _ABSENT)) is not old and _inner(value) is not _inner(old):
            if getattr(value, "__module__", "") == STAND_INS:
                continue
            if callable(_inner(old)) or type(old) is property:
                found[name] = _description(_inner(value))
            elif type(old) in _CONSTANTS and _is_constant(name):
                found[name] = "deleted" if value is _ABSENT else value
    new = sorted(name for name in added if name not in found and _is_data(name, now[name]))
    if new:  # searching the source would add a quarter to a first hit
        question = f"foreign {toolchain.compiler()} {owner.__module__} {owner.__qualname__} {new}"
        foreign = (name for name in new if _is_foreign(owner, name, _LATER))
        found |= {
            name: now[name] for name in remembered(question, lambda: " ".join(foreign)).split()
        }
    return found


def _is_data(name: object, value: object) -> bool:
    """Names such as `__doc__` and `_member_map_` are Python's."""
    is_code = callable(value) or hasattr(type(value), "__get__")
    return type(name) is str and name[-1] != "_" and name not in _OF_PYTHON and not is_code


def _is_foreign(cls: type, name: str, ways: tuple[bytes, ...]) -> bool:
    """Whether no module that defines the class, its bases or its metaclass assigns that name."""
    if cls.__module__.endswith("_enum_gen") and type(vars(cls)[name]) is cls:
        return False  # the DSL gives some members of these a second name
    homes = (one.__module__ for one in (*cls.__mro__, *type.mro(type(cls))))
    return not any(name.encode() in _assigned(home, way) for home in homes for way in ways)


@functools.cache
def _assigned(module: str, way: bytes) -> set[bytes]:
    return set(re.findall(way, _source_of(module)))


def unused_modules() -> tuple[str, ...]:
    """How their names start. They have half of the DSL's tables, which would slow a first hit."""
    return () if os.environ.get("CUTE_DSL_ENABLE_PYIR") else ("cutlass.base_dsl.pyir_",)


def among_tables(
    owners: list[tuple[Any, dict[Any, Any]]], changed: Iterable[tuple[str, Any]]
) -> Iterator[tuple[int, str, object]]:
    """The changed tables that are not the DSL's state, each by the id of its defining dict."""
    dicts = [namespace for _, namespace in owners]
    for name, table in changed:
        held = map(dict.get, dicts, itertools.repeat(name))
        holders = list(itertools.compress(owners, map(operator.is_, held, itertools.repeat(table))))
        modules = [_module_of(_owner(owner)) for owner, _ in holders]
        for (_, namespace), module in zip(holders, modules, strict=True):
            if module in _constant_in(" ".join(modules), name):
                yield id(namespace), name, table


def replaced_tables(owner: Any, copy: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, object]:
    """`since`, for the values that only the source can tell from the DSL's state."""
    new = [name for name, old in copy.items() if type(old) in _DATA and now.get(name) is not old]
    return {
        name: now.get(name)
        for name in map(str, new)
        if name[-1:] != "_"
        and (name.isupper() or type(copy.get(name)) not in _CONSTANTS[:4])
        and _constant_in(_module_of(_owner(owner)), name)
    }


def _owner(given: Any) -> Any:
    """A table of the registry has a name too, but no source."""
    return sys.modules.get(given, object) if type(given) is str else given


def _module_of(owner: Any) -> str:
    return str(owner.__module__ if isinstance(owner, type) else owner.__name__)


@functools.cache
def _constant_in(modules: str, name: str) -> list[str]:
    """Those of these modules that assign the name, if the DSL never changes it."""

    def read() -> str:
        from kernelcache._adapters import as_computed

        return " ".join(one for one in modules.split() if as_computed.is_constant(one, name))

    return remembered(f"constant {toolchain.compiler()} {modules} {name}", read).split()


def _is_constant(name: object) -> bool:
    return type(name) is str and name.isupper() and name[0] != "_"


def against_source(given: list[Any]) -> Iterator[tuple[int, str, object]]:
    """With no copy: what the source contradicts, by the index of its class or its module's name.

    Reading it would double the time of a first hit, so a memo keeps the answer for equal contents.
    """
    owners, unused = list(map(_owner, given)), unused_modules()

    def read() -> str:
        """Each is "index:name:", and then a computed value's right digest, or "?" if unknown."""
        from kernelcache._adapters import as_computed, as_written

        found = []
        for index, owner in enumerate(owners):
            if not _source_of(_module_of(owner)):
                continue  # a native module, or a class of one
            found += [f"{index}:{name}:" for name in _misnamed(owner)]
            for name, value in as_written.differences(owner).items():
                if type(value) not in _CONSTANTS or _is_constant(name):
                    found.append(f"{index}:{name}:")
            held = vars(owner).items() if isinstance(owner, type) else ()
            data = [name for name, value in held if _is_data(name, value)]
            found += [f"{index}:{name}:" for name in data if _is_foreign(owner, name, _ANYWHERE)]
            is_used = not _module_of(owner).startswith(unused)
            for name, text in as_computed.expected(owner).items() if is_used else ():
                value = vars(owner)[name]
                if text is None:
                    found.append(f"{index}:{name}:?")
                # The outline has such a constant, so one that is right needs no later look.
                elif not (name.isupper() and _plain(value) and Tables.text(value) == text):
                    found.append(f"{index}:{name}:{digest(text)[:16]}")
        return " ".join(found)

    question = f"namespaces {unused} {toolchain.compiler()} {_outline(owners)}" if owners else ""
    for place in remembered(question, read).split() if owners else ():
        index, name, wanted = place.split(":")
        value = vars(owner := owners[int(index)]).get(name)
        module = _module_of(owner)
        if not wanted or (_may_differ(owner, name, value, wanted) and _constant_in(module, name)):
            yield int(index), name, _description(_inner(value))


def _may_differ(owner: Any, name: str, value: object, wanted: str) -> bool:
    if wanted != "?":
        return digest(Tables.text(value))[:16] != wanted
    return outside_sources.may_differ(owner, _module_of(owner), name)


def _outline(owners: list[Any]) -> str:
    """Each name with its constant, or with the name of its code. The loops are in C."""
    tables = [vars(owner).copy() for owner in owners]
    names = list(map(str, itertools.chain.from_iterable(tables)))
    values = list(itertools.chain.from_iterable(map(dict.values, tables)))
    is_code = list(map(operator.or_, map(callable, values), map(_is_method, map(type, values))))
    code, parts = list(itertools.compress(values, is_code)), [*map(str, map(len, tables)), *names]
    for field in ("__module__", "__qualname__"):
        parts += map(str, map(getattr, code, itertools.repeat(field), itertools.repeat("")))
    # Which names share one object, since an object may have no name of its own.
    parts.append(str([*map(dict[int, int]().setdefault, map(id, code), itertools.count())]))
    parts += map(_plain, itertools.compress(values, map(str.isupper, names)))
    return f"{bytes(is_code).hex()} {' '.join(parts)}"


def _plain(value: Any) -> str:
    try:
        return marshal.dumps(value, 2).hex() if type(value) in _CONSTANTS else ""
    except ValueError:
        return ""


def _misnamed(owner: Any) -> list[str]:
    """The public names for another public function or class, unless the DSL gave them."""
    return [
        name
        for name, value in list(vars(owner).items())
        if isinstance(value, _NAMED)
        and name != value.__name__
        and type(name) is str
        and name.isidentifier()
        and all(word[0] != "_" or word[-2:] == "__" for word in (name, value.__name__))
        and str(value.__module__).startswith("cutlass")
        and "<" not in value.__qualname__
        and f"cls.{name} = ".encode() not in _source_of(_module_of(owner))
        and not _is_alias(_module_of(owner), name, value)
    ]


def _holders(name: str, value: Any) -> Iterator[str]:
    yield from (
        home
        for home, other in list(sys.modules.items())
        if home.startswith("cutlass.") and getattr(other, "__dict__", {}).get(name) is value
    )


def _is_alias(module: str, name: str, value: Any) -> bool:
    """Whether a line of the DSL gives that name. Other modules may import an alias from there."""
    homes = itertools.chain([module, value.__module__], _holders(name, value))
    return any(_gives_name(_source_of(home), name, value.__name__) for home in homes)


def _gives_name(source: bytes, name: str, own: str) -> bool:
    statement = rf"\b{name}\b[^(]*=.*\b{own}\b(?!\()|\b{own} as {name}\b".encode()
    at = source.find(rarer := max(name, own, key=len).encode())
    while at >= 0:
        line = source[source.rfind(b"\n", 0, at) + 1 : source.find(b"\n", at)]
        if name.encode() in line and re.search(statement, line):
            return True
        at = source.find(rarer, at + 1)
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
