"""Everything that a scan looked at. A later call checks it in microseconds.

It is also the record from which `scan_plan` tells another process what to look at. So a scan
reads through these methods even what cannot change within a process.
"""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, repeat
from typing import Any, TypeVar

from kernelcache._inputs.python.versions import Versions
from kernelcache._model.fast_path import MISSING

_T = TypeVar("_T")
# Owners, names and values.
_Rows = tuple[list[Any], list[str], list[Any]]
# How it was read, its owner, a name or a call, and the values that came out.
Read = tuple[str, Any, Any, Collection[Any]]

ITEM, FIELD, ATTRIBUTE, FIXED = "item", "field", "attribute", "fixed"
NAMES, MEMBERS, KEYS, VALUES = "names", "members", "keys", "values"
CONTENTS, SET, TUPLE = "contents", "set", "tuple"
ONCE, EQUAL, SAME = "once", "equal", "same"

_GETTERS: dict[str, Any] = {ITEM: dict.get, FIELD: dict.get, ATTRIBUTE: getattr, FIXED: getattr}


def _base(mapping: object) -> Any:
    """A subclass may compute its items, and is described by its code anyway."""
    if isinstance(mapping, dict):
        return OrderedDict if isinstance(mapping, OrderedDict) else dict
    return type(mapping)


VIEWS: dict[str, Callable[[Any], Collection[Any]]] = {
    NAMES: dict.keys,
    MEMBERS: dict.values,
    KEYS: lambda mapping: _base(mapping).keys(mapping),
    VALUES: lambda mapping: _base(mapping).values(mapping),
    CONTENTS: lambda container: container,
    SET: lambda container: container,
    TUPLE: lambda items: tuple.__getitem__(items, slice(None)),
}


def in_order(members: Collection[Any]) -> list[Any]:
    """A set's members as every process has them. The order of integers is no accident."""

    def key(value: Any) -> str:
        if type(value) is tuple:
            return repr(list(map(key, value)))
        if type(value) in (str, int, bool, float, bytes):
            return repr(value)
        return str(getattr(value, "__qualname__", None) or getattr(value, "_name_", ""))

    return list(members) if set(map(type, members)) == {int} else sorted(members, key=key)


class _Contents:
    def __init__(self) -> None:
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._contents: list[Any] = []

    def add(self, containers: list[Collection[Any]]) -> tuple[list[int], list[Any]]:
        lengths, contents = list(map(len, containers)), list(chain.from_iterable(containers))
        self._containers += containers
        self._lengths += lengths
        self._contents += contents
        return lengths, contents

    def hold(self) -> bool:
        contents = chain.from_iterable(self._containers)
        return list(map(len, self._containers)) == self._lengths and all(
            map(operator.is_, contents, self._contents)
        )


class Guards:
    """The lists are flat, so that checking loops in C."""

    def __init__(self) -> None:
        # Whether `reads` is all that was looked at.
        self.is_complete = True
        self._rows: dict[str, _Rows] = {how: ([], [], []) for how in _GETTERS}
        self._containers = _Contents()
        # The dicts of modules, classes and functions, whose versions can stand for them.
        self._namespaces: list[dict[str, Any]] = []
        self._members = _Contents()
        self._versions: Versions | None = None
        self._probes: list[tuple[Callable[..., object], tuple[Any, ...], object, Any]] = []
        self._others: list[Read] = []

    def _row(self, how: str, owner: object, name: str, value: _T) -> _T:
        owners, names, values = self._rows[how]
        owners.append(owner)
        names.append(name)
        values.append(value)
        return value

    def item(self, namespace: dict[str, Any], name: str) -> Any:
        """From a module's dict."""
        return self._row(ITEM, namespace, name, namespace.get(name, MISSING))

    def field(self, fields: dict[str, Any], name: str) -> Any:
        """From an instance's dict, which the interpreter may change and not count it."""
        return self._row(FIELD, fields, name, fields.get(name, MISSING))

    def attribute(self, owner: object, name: str) -> Any:
        return self._row(ATTRIBUTE, owner, name, getattr(owner, name, MISSING))

    def fixed(self, owner: object, name: str, default: object = MISSING) -> Any:
        """An attribute that stays as it is for the owner's life."""
        value = self._row(FIXED, owner, name, getattr(owner, name, MISSING))
        return default if value is MISSING else value

    def _whole(self, how: str, owner: object) -> list[Any]:
        kept = self._members if how in (NAMES, MEMBERS) else self._containers
        contents = kept.add([VIEWS[how](owner)])[1]
        contents = in_order(contents) if how == SET else contents
        self._others.append((how, owner, None, contents))
        return contents

    def namespace(self, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
        """All of a module's, class's or function's own dict."""
        self._namespaces.append(namespace)
        names = self._whole(NAMES, namespace)
        return list(zip(names, self._whole(MEMBERS, namespace), strict=True))

    def contents(self, container: Collection[_T]) -> list[_T]:
        return self._whole(SET if isinstance(container, (set, frozenset)) else CONTENTS, container)

    def mapping(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return list(zip(self._whole(KEYS, mapping), self._whole(VALUES, mapping), strict=True))

    def fields(self, owner: object) -> list[tuple[str, Any]]:
        """All of an instance's dict."""
        return self.mapping(self.attribute(owner, "__dict__"))

    def ask(self, function: Callable[..., _T], *args: Any, how: str = EQUAL) -> _T:
        """Calls a module-level function of ours. Only its first argument may be an object.

        `how` says whether a later answer must be EQUAL or the SAME object.
        """
        value = function(*args)
        self._others.append((how, args[0] if args else MISSING, (function, args[1:]), (value,)))
        if how != ONCE:
            self._probes.append(
                (function, args, value, operator.is_ if how == SAME else operator.eq)
            )
        return value

    def once(self, function: Callable[..., _T], *args: Any) -> _T:
        """`ask`, where the answer stays as it is in this process."""
        return self.ask(function, *args, how=ONCE)

    def probe(self, read: Callable[[], _T]) -> _T:
        """Any other look. Another process cannot repeat it."""
        value, self.is_complete = read(), False
        self._probes.append((read, (), value, operator.eq))
        return value

    def include(self, other: Guards) -> None:
        self.is_complete = False
        self._probes.append((other.hold, (), True, operator.eq))

    def reads(self) -> Iterator[Read]:
        for how, (owners, names, values) in self._rows.items():
            yield from zip(repeat(how), owners, names, zip(values))
        yield from self._others

    def read_all(self, how: str, owners: list[Any], names: list[str]) -> list[Any]:
        """Many reads of one kind at once. Of containers, their lengths come first."""
        if how in _GETTERS:
            values = list(map(_GETTERS[how], owners, names, repeat(MISSING)))
            for row, more in zip(self._rows[how], (owners, names, values), strict=True):
                row += more
            return values
        views = list(map(VIEWS[how], owners))
        if how == TUPLE:
            return [tuple(map(len, views)), *chain.from_iterable(views)]
        self._namespaces += owners if how == NAMES else ()
        kept = self._members if how in (NAMES, MEMBERS) else self._containers
        lengths, contents = kept.add(views)
        ordered = chain.from_iterable(map(in_order, views)) if how == SET else contents
        return [tuple(lengths), *ordered]

    def rebound(self) -> set[str]:
        """The names that held a number or a string, and now hold something else."""
        return {
            name
            for how in (ITEM, FIELD)
            for namespace, name, value in zip(*self._rows[how], strict=True)
            if type(value) in (bool, int, float, str, tuple) and namespace.get(name) is not value
        }

    def hold(self) -> bool:
        """Call it only once the scan is over."""
        try:
            return (
                self._namespaces_hold()
                and self._rows_hold(FIELD)
                and self._rows_hold(ATTRIBUTE)
                and self._containers.hold()
                and all(same(read(*args), value) for read, args, value, same in self._probes)
            )
        except Exception:
            return False

    def _rows_hold(self, how: str) -> bool:
        owners, names, values = self._rows[how]
        return all(map(operator.is_, map(_GETTERS[how], owners, names, repeat(MISSING)), values))

    def _namespaces_hold(self) -> bool:
        if self._versions is None:
            namespaces = self._rows[ITEM][0] + self._namespaces
            self._versions = Versions(
                dict(zip(map(id, namespaces), namespaces, strict=True)).values()
            )
        versions = self._versions.read()
        if self._versions.unchanged(versions):
            return True
        same = self._rows_hold(ITEM) and self._members.hold()
        self._versions.accept(versions if same else None)
        return same
