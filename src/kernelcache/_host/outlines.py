"""Describes a compiler's values by texts that are equal in any process that has not patched it."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import marshal
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import chain, compress, count, repeat
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any

from kernelcache._host import copies, functions
from kernelcache._host.tables import Tables

# A text's first letter gives the kind of its value.
CODE, CONSTANT, TABLE, OBJECT = "cktv"
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_WRAPPERS = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args"),
    functools.cached_property: ("func",),
    functools._lru_cache_wrapper: ("__wrapped__",),
}
# What tells one object of a class from another, and does not change as the compiler runs.
_NAMES = ("_name_", "name", "__name__", "_name", "_overloadname", "_qualified_op_name")
_TOLD_BY_TEXT = (
    ModuleType,
    tuple,
    frozenset,
    staticmethod,
    classmethod,
    property,
    Enum,
    *_WRAPPERS,
)
_DEPTH = 3
_ADDRESSES = range(1 << 40, 1 << 56)
_SEPARATOR = "\t"
_held_by = attrgetter("__defaults__", "__kwdefaults__", "__closure__")


class Outliner:
    """`state` has, by module, the variables of closures that the compiler itself assigns."""

    def __init__(self, state: dict[str, list[str]]) -> None:
        self.state = state
        # By id. The values are kept, so that each id stays theirs.
        self._texts: dict[int, str] = {}
        self._values: list[Any] = []
        self._regions: list[range] = []

    def of_names(self, names: Mapping[Any, Any], *, with_tables: bool) -> dict[str, str]:
        """Without data that Python itself keeps, such as `__doc__` and `_member_map_`."""
        found, known = {}, self._texts
        for name, value in names.items():
            if with_tables and Tables.is_kind(type(value)):
                text = "" if str(name)[-1:] == "_" else self._of_table(value)
            else:
                text = known.get(id(value)) or self.text(value)
            if type(name) is not str:
                found[self.text(name)] = text
            elif text and (text[0] == CODE or not name[:1] == name[-1:] == "_"):
                found[name] = text
        return found

    def _of_table(self, table: Any) -> str:
        is_cache = not table or table is sys.modules
        return TABLE if is_cache else f"{TABLE}{_short(self._of_items(table, _DEPTH))}"

    def _of_items(self, table: Any, depth: int) -> str:
        kind = type(table)
        if not Tables.is_kind(kind) or not depth:
            return self.text(table)
        items = [self._of_items(one, depth - 1) for one in [*table]]
        if issubclass(kind, dict):
            values = (self._of_items(one, depth - 1) for one in [*table.values()])
            items = list(map(":".join, zip(items, values, strict=False)))
        return f"[{','.join(sorted(items) if issubclass(kind, set) else items)}]"

    def text(self, value: Any) -> str:
        """It runs none of the compiler's code."""
        if (known := self._texts.get(id(value))) is None:
            known = self._texts[id(value)] = self._text(value, _DEPTH)
            self._values.append(value)
        return known

    def _text(self, value: Any, depth: int) -> str:
        if (kind := type(value)) is int and value in _ADDRESSES and self._is_address(value):
            return f"{CONSTANT}address"
        if kind in _SCALARS:
            return (
                f"{CONSTANT}'{_short(repr(value))}"
                if kind in (str, bytes)
                else f"{CONSTANT}{value}"
            )
        if kind is property:
            return f"{CODE}{self.text(value.fget)} {self.text(value.fset)}" if depth else CODE
        kind = type(value := functions.unhooked(value))
        if kind is FunctionType:
            line = functions.code_of(value).co_firstlineno
            cells = self._of_cells(value, depth) if value.__closure__ else ""
            return f"{CODE}{value.__globals__.get('__name__')} {value.__qualname__} {line}{cells}"
        if Tables.is_kind(kind):
            return TABLE
        if issubclass(kind, type):
            names = (f"{one.__module__}.{one.__qualname__}" for one in (value, *value.__bases__))
            return CODE + " ".join(names)
        if issubclass(kind, ModuleType):
            return f"{OBJECT}{copies.fields_of(value).get('__name__')}"
        if kind in _WRAPPERS:
            held = (getattr(value, field) for field in _WRAPPERS[kind])
            return f"{CODE}{kind.__name__}{self._each(held, depth)}"
        if issubclass(kind, (tuple, frozenset)):
            items = self._each(value, depth)
            return f"{CONSTANT}{_short(str(items if issubclass(kind, tuple) else sorted(items)))}"
        tag = CODE if callable(value) else OBJECT
        return f"{tag}{kind.__module__}.{kind.__qualname__}{self._each(_names_of(value), depth)}"

    def _is_address(self, number: int) -> bool:
        """Native modules list their functions' addresses, and tables file objects by their ids."""
        if not any(number in region for region in self._regions):
            with open("/proc/self/maps", "rb") as file:
                found = re.findall(rb"^(\w+)-(\w+) r", file.read(), re.MULTILINE)
            self._regions = [range(int(start, 16), int(end, 16)) for start, end in found]
        return any(number in region for region in self._regions)

    def _each(self, values: Iterable[Any], depth: int) -> list[str]:
        return [self._text(one, depth - 1) for one in values] if depth else []

    def _of_cells(self, function: FunctionType, depth: int) -> str:
        state = self._state_in(function.__globals__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=False)
        held = gc.get_referents(*(cell for name, cell in cells if name not in state))
        return f" {_short(str(self._each(held, depth)))}"

    def _state_in(self, names: dict[str, Any]) -> list[str]:
        if (module := str(names.get("__name__"))) not in self.state:
            self.state[module] = []
            with contextlib.suppress(OSError), open(str(names.get("__file__")), "rb") as file:
                listed = b" ".join(re.findall(rb"nonlocal ([\w, ]+)", file.read()))
                self.state[module] = listed.replace(b",", b" ").decode().split()
        return self.state[module]

    def of_functions(self, given: list[FunctionType]) -> list[tuple[str, int]]:
        """The name of each, and the sum of its code, defaults and closure.

        A first hit waits for CuTe DSL's 18,000, so the loops are in C where they can be.
        """
        codes = list(map(attrgetter("__code__"), given))
        for at in compress(count(), map(hasattr, given, repeat("_original_code"))):
            codes[at] = functions.code_of(given[at])
        if (3, 11) <= sys.version_info < (3, 14):
            sums = list(map(zlib.crc32, map(marshal.dumps, codes, repeat(2))))
        else:
            sums = list(map(zlib.crc32, map(functions.ordered_code, codes)))
        for at in compress(count(), map(any, map(_held_by, given))):
            defaults, keywords, closure = _held_by(function := given[at])
            values = (*(defaults or ()), *(keywords or {}).values(), closure and function)
            text = " ".join([*(keywords or ()), *map(self.text, values)])
            sums[at] = zlib.crc32(_bytes(text), sums[at])
        names = map("{} {}".format, functions.homes(given), map(attrgetter("__qualname__"), given))
        return list(zip(names, sums, strict=True))


def text_of(value: Any) -> str:
    """Tells one of a compiler's own values from another, which a scan does not enter."""
    return Outliner({}).text(value)


def _names_of(value: Any) -> list[Any]:
    kind = type(value)
    if kind.__name__.lower().endswith("dtype") or issubclass(kind, (str, int, float, re.Pattern)):
        with contextlib.suppress(Exception):
            return [str(value)]
    if not copies.has_dict(kind) or kind.__module__ == "builtins":  # such as a native function
        is_named = callable(value) and not hasattr(kind, "__getattr__")
        return [getattr(value, "__name__", None)] if is_named else []
    own = copies.fields_of(value)
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return [
        own[name] for name in (kind.__dataclass_fields__ if is_frozen else _NAMES) if name in own
    ]


def _bytes(text: str) -> bytes:
    if " at 0x" in text:  # numba names some of its types after an object
        text = re.sub(" at 0x[0-9a-f]+", "", text)
    return text.encode(errors="surrogatepass")


def _short(text: str) -> str:
    """A key may hold it, so it is a digest."""
    return hashlib.blake2b(_bytes(text), digest_size=16).hexdigest()


def has_identity(value: Any) -> bool:
    """Whether another value may have the same text."""
    kind = type(value)
    if kind is FunctionType:
        return value.__closure__ is not None or value.__name__ == "<lambda>"
    if issubclass(kind, type):
        return "<" in value.__qualname__
    return kind not in _SCALARS and not issubclass(kind, _TOLD_BY_TEXT)


def joined(texts: dict[str, str]) -> str:
    """One string is quicker to load and to compare than a dict."""
    return _SEPARATOR.join(chain.from_iterable(texts.items()))


def split(texts: str) -> dict[str, str]:
    parts = texts.split(_SEPARATOR)
    return dict(zip(parts[::2], parts[1::2], strict=False))


def is_namespace(owner: object) -> bool:
    return issubclass(type(owner), (type, ModuleType))
