"""Everything that a scan looked at. A later call checks it in microseconds.

It is also the record from which `plan` tells another process what to look at. So a scan
reads through these methods even what cannot change within a process.
"""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any, TypeVar

from kernelcache._model import MISSING
from kernelcache._model.encoding import has_fixed_order

_T = TypeVar("_T")
# Owners, names and values.
_Rows = tuple[list[Any], list[str], list[Any]]
# Containers, their views, the lengths of those, and all their contents in one list.
_Wholes = tuple[list[Any], list[Collection[Any]], list[int], list[Any]]
# How it was read, its owner, a name or a call, and the values that came out.
Read = tuple[str, Any, Any, Collection[Any]]

ITEM, FIELD, ATTRIBUTE, FIXED = "item", "field", "attribute", "fixed"
# All of a plain dict, and all of any other mapping.
NAMES, MEMBERS, KEYS, VALUES = "names", "members", "keys", "values"
CONTENTS, SET, TUPLE = "contents", "set", "tuple"
ONCE, EQUAL, SAME = "once", "equal", "same"

GETTERS: dict[str, Any] = {ITEM: dict.get, FIELD: dict.get, ATTRIBUTE: getattr, FIXED: getattr}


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
    """A set's members as every process has them. The order of numbers is no accident."""

    def key(value: Any) -> str:
        if type(value) is tuple:
            return repr(list(map(key, value)))
        if type(value) in (str, int, bool, float, bytes):
            return repr(value)
        return str(getattr(value, "__qualname__", None) or getattr(value, "_name_", ""))

    return list(members) if has_fixed_order(members) else sorted(members, key=key)


class Guards:
    """The lists are flat, so that checking loops in C."""

    def __init__(self) -> None:
        # Whether `reads` is all that was looked at.
        self.is_complete = True
        self._rows: dict[str, _Rows] = {how: ([], [], []) for how in GETTERS}
        self._wholes: dict[str, _Wholes] = {how: ([], [], [], []) for how in VIEWS}
        self._probes: list[tuple[Callable[..., object], tuple[Any, ...], object, Any]] = []
        self._calls: list[Read] = []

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
        """From an instance's dict."""
        return self._row(FIELD, fields, name, fields.get(name, MISSING))

    def attribute(self, owner: object, name: str) -> Any:
        return self._row(ATTRIBUTE, owner, name, getattr(owner, name, MISSING))

    def fixed(self, owner: object, name: str, default: object = MISSING) -> Any:
        """An attribute that stays as it is for the owner's life."""
        value = self._row(FIXED, owner, name, getattr(owner, name, MISSING))
        return default if value is MISSING else value

    def _add_wholes(self, how: str, containers: list[Any]) -> tuple[list[int], list[Any]]:
        views = list(map(VIEWS[how], containers))
        lengths, contents = list(map(len, views)), list(chain.from_iterable(views))
        if how != TUPLE:
            kept = self._wholes[how]
            kept[0].extend(containers)
            kept[1].extend(views)
            kept[2].extend(lengths)
            kept[3].extend(contents)
        return lengths, [*chain.from_iterable(map(in_order, views))] if how == SET else contents

    def _whole(self, how: str, owner: object) -> list[Any]:
        view = VIEWS[how](owner)
        owners, views, lengths, contents = self._wholes[how]
        held = list(view)
        owners.append(owner)
        views.append(view)
        lengths.append(len(held))
        contents += held
        return in_order(held) if how == SET else held

    def contents(self, container: Collection[_T]) -> list[_T]:
        return self._whole(SET if isinstance(container, (set, frozenset)) else CONTENTS, container)

    def mapping(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        keys, values = (NAMES, MEMBERS) if type(mapping) is dict else (KEYS, VALUES)
        return list(zip(self._whole(keys, mapping), self._whole(values, mapping), strict=True))

    def fields(self, owner: object) -> list[tuple[str, Any]]:
        """All of an instance's dict."""
        return self.mapping(self.attribute(owner, "__dict__"))

    def ask(self, function: Callable[..., _T], *args: Any, how: str = EQUAL) -> _T:
        """Calls a module-level function of ours. Only its first argument may be an object.

        `how` says whether a later answer must be EQUAL or the SAME object.
        """
        value = function(*args)
        self._calls.append((how, args[0] if args else MISSING, (function, args[1:]), (value,)))
        if how != ONCE:
            self._probes.append(
                (function, args, value, operator.is_ if how == SAME else operator.eq)
            )
        return value

    def once(self, function: Callable[..., _T], *args: Any) -> _T:
        """`ask`, where the answer stays as it is in this process."""
        return self.ask(function, *args, how=ONCE)

    def note_parts(self, owner: object, parts: tuple[object, ...]) -> None:
        """Says that whoever holds `owner` can reach these, though no read leads from it to them."""
        self._row(FIXED, owner, "parts", parts)
        self.is_complete = False

    def probe(self, read: Callable[[], _T]) -> _T:
        """Any other look. Another process cannot repeat it."""
        value, self.is_complete = read(), False
        self._probes.append((read, (), value, operator.eq))
        return value

    def has_asked(self, functions: Collection[Callable[..., object]]) -> bool:
        return any(function in functions for function, *_ in self._probes)

    def include(self, other: Guards) -> None:
        self.is_complete = False
        self._probes.append((other.hold, (), True, operator.eq))

    def reads(self) -> Iterator[Read]:
        for how, (owners, names, values) in self._rows.items():
            yield from zip(repeat(how), owners, names, zip(values))
        for how, (owners, _, lengths, contents) in self._wholes.items():
            rest = iter(contents)
            for owner, length in zip(owners, lengths, strict=True):
                held = list(islice(rest, length))
                yield how, owner, None, in_order(held) if how == SET else held
        yield from self._calls

    def read_all(self, how: str, owners: list[Any], names: list[str]) -> list[Any]:
        """Many reads of one kind at once. Of containers, their lengths come first."""
        if how in VIEWS:
            lengths, contents = self._add_wholes(how, owners)
            return [tuple(lengths), *contents]
        values = list(map(GETTERS[how], owners, names, repeat(MISSING)))
        for row, more in zip(self._rows[how], (owners, names, values), strict=True):
            row += more
        return values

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
                all(map(self._rows_hold, (ITEM, FIELD, ATTRIBUTE)))
                and all(map(_wholes_hold, self._wholes.values()))
                and all(same(read(*args), value) for read, args, value, same in self._probes)
            )
        except Exception:  # from a user's object, which is no longer as it was
            return False

    def _rows_hold(self, how: str) -> bool:
        owners, names, values = self._rows[how]
        return all(map(operator.is_, map(GETTERS[how], owners, names, repeat(MISSING)), values))


def _wholes_hold(wholes: _Wholes) -> bool:
    _, views, lengths, contents = wholes
    now = chain.from_iterable(views)
    return list(map(len, views)) == lengths and all(map(operator.is_, now, contents))
