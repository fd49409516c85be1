"""Notices a change inside a package's dict, list or set, which a copy of a namespace shares."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain, compress
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, ClassVar

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_USUAL: object = object.__getattribute__


def _is_table(kind: Any) -> bool:
    """Those that run none of a compiler's code when they are read. `OrderedSet` is torch's."""
    is_standard = getattr(kind, "__module__", "") in ("builtins", "collections")
    return (is_standard and issubclass(kind, (dict, list, set))) or kind.__name__ == "OrderedSet"


class Tables:
    """An empty one is taken for a cache. The loops are in C, since a first hit waits for them."""

    is_kind: ClassVar[Any] = staticmethod(cache(_is_table))
    _of_packages: ClassVar[dict[str, Tables]] = {}

    def __init__(self) -> None:
        # By id: the names of the outermost tables, and those that have changed with their names.
        self._watched: dict[int, str] = {}
        self._changed: dict[int, tuple[str, Any]] = {}
        # Live views of them and of the tables inside, each with its outermost table and its items.
        self._views: list[Any] = []
        self._owners: list[Any] = []
        self._items: list[list[Any]] = []
        self._flat: tuple[list[int], list[Any]] = [], []

    @classmethod
    def of(cls, package: str) -> Tables:
        return cls._of_packages.setdefault(package, cls())

    def watch(self, namespaces: Iterable[dict[Any, Any]]) -> None:
        dicts = list(namespaces)
        values = list(chain.from_iterable(map(dict.values, dicts)))
        is_table = list(map(self.is_kind, map(type, values)))
        names = compress(chain.from_iterable(dicts), is_table)
        for name, table in list(zip(names, compress(values, is_table), strict=False)):
            if table is sys.modules:
                continue  # holding every module would change how Python ends them
            if table and type(name) is str and name[-1:] != "_" and id(table) not in self._watched:
                self._watched[id(table)] = name
                self._add(table, table, 3)

    def mark(self, name: str, table: Any) -> None:
        """For one that had changed before it was watched."""
        self._changed[id(table)] = name, table

    def _add(self, table: Any, owner: Any, depth: int) -> None:
        for view in (table.keys(), table.values()) if isinstance(table, dict) else (table,):
            self._views.append(view)
            self._owners.append(owner)
            self._items.append(items := list(view))
            self._flat[0].append(len(items))
            self._flat[1].extend(items)
        for inner in compress(items, map(self.is_kind, map(type, items))):
            if depth:
                self._add(inner, owner, depth - 1)

    def _flatten(self) -> None:
        self._flat = list(map(len, self._items)), list(chain.from_iterable(self._items))

    def changed(self) -> dict[int, tuple[str, Any]]:
        """By id, the name and the table of each that has changed since it is watched."""
        lengths, items = self._flat
        now = list(chain.from_iterable(self._views))
        # By identity, since a DSL's `==` may build an expression.
        if list(map(len, self._views)) != lengths or not all(map(is_, now, items)):
            for view, owner, held in zip(self._views, self._owners, self._items, strict=False):
                if len(now := list(view)) != len(held) or not all(map(is_, now, held)):
                    self._changed[id(owner)], held[:] = (self._watched[id(owner)], owner), now
            self._flatten()
        return self._changed

    @classmethod
    def outside_code(cls, table: Any, is_own: Callable[[str], object]) -> list[tuple[str, object]]:
        """What others have put into a registry, each after the text of its entry.

        `is_own` is given a module's name. A dict's keys are left out, since they only select.
        """
        entries = [*table.items()] if isinstance(table, dict) else [("", one) for one in [*table]]
        return [
            (f"{cls.text(key)} {cls.text(value)}", code)
            for key, value in entries
            for code in _outside(value, is_own, 4)
        ]

    @staticmethod
    def is_mock(value: object) -> bool:
        """It is the standard library's object, but only a program puts one into a compiler."""
        kind = type(value)
        if kind is FunctionType:  # what `autospec` makes
            return "_checksig_" in value.__globals__  # type: ignore[attr-defined]
        return kind.__module__ == "unittest.mock" and "Mock" in kind.__name__

    @classmethod
    def text(cls, value: Any, depth: int = 4) -> str:
        """The same for equal tables in every process. It runs none of their objects' code."""
        kind = type(value)
        if kind in _SCALARS:
            return repr(value)
        if cls.is_kind(kind) and isinstance(value, dict) and depth:
            return f"{cls.text([*value], depth)}:{cls.text([*value.values()], depth)}"
        if kind.__name__ == "OrderedSet":
            return cls.text([*value], depth)
        if issubclass(kind, (tuple, list, set, frozenset)) and depth:
            is_plain = _SCALARS.issuperset(map(type, value))
            items = map(repr, value) if is_plain else (cls.text(v, depth - 1) for v in value)
            return f"[{','.join(items if issubclass(kind, (tuple, list)) else sorted(items))}]"
        if issubclass(kind, (type, FunctionType, BuiltinFunctionType)):
            return f"{value.__module__}.{value.__name__}"
        if issubclass(kind, str) or kind.__name__.lower().endswith("dtype"):
            return str(value)
        own = getattr(value, "__dict__", {}) if kind.__getattribute__ is _USUAL else {}
        names = getattr(kind, "__dataclass_fields__", ("_name_", "name", "value"))
        fields = [own[name] for name in names if name in own]
        return kind.__name__ + (cls.text(fields, depth - 1) if depth else "")


def _outside(value: Any, is_own: Callable[[str], object], depth: int) -> Iterator[object]:
    kind = type(value)
    if kind in _SCALARS or not depth:
        return
    is_class = issubclass(kind, type)
    if kind is FunctionType:
        home, inner = value.__globals__.get("__name__"), gc.get_referents(*value.__closure__ or ())
    elif issubclass(kind, (dict, list, tuple, set, frozenset, partial, MethodType)):
        home, inner = kind.__module__, gc.get_referents(value)
    else:
        fields = getattr(value, "__dict__", {}) if kind.__getattribute__ is _USUAL else {}
        home, inner = (value if is_class else kind).__module__, [*fields.values()]
        inner += gc.get_referents(value) if "__slots__" in vars(kind) else ()
    if not is_own(str(home)) or Tables.is_mock(value):
        yield value
    elif not is_class:
        for one in inner:
            yield from _outside(one, is_own, depth - 1)
