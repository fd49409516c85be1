"""Tells the program's changes from those of cached calls, such as an entry in a table of timings.

A memory hit must follow the first. If it followed the second, two calls could go on making each
other's results stale.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from kernelcache._inputs.python.bindings import Check, asking, check_of, never, values_now
from kernelcache._inputs.python.guards import (
    CONTENTS,
    GETTERS,
    KEYS,
    MEMBERS,
    NAMES,
    SET,
    VALUES,
    Read,
)
from kernelcache._model import MISSING

# An object's id, and a name, key, index or member in it.
Place = tuple[int, Any]


class _Left(dict[Any, Any]):
    """What the latest calls have put into one object. A check that holds it holds that object."""


_left: weakref.WeakValueDictionary[int, _Left] = weakref.WeakValueDictionary()


def _by_place(reads: Iterable[Read]) -> defaultdict[Place, Any]:
    """A mapping's keys must come before its values."""
    found: defaultdict[Place, Any] = defaultdict(lambda: MISSING)
    keys: dict[int, Iterable[Any]] = {}
    for how, owner, name, values in reads:
        if how in (NAMES, KEYS):
            keys[id(owner)] = values
            continue
        if how in (MEMBERS, VALUES):
            names = keys[id(owner)]
        else:
            names = [name] if how in GETTERS else values if how == SET else range(len(values))
        found.update(((id(owner), key), one) for key, one in zip(names, values, strict=True))
    return found


def _again(reads: list[Read]) -> list[Read]:
    return [(*read[:3], values_now(read)) for read in reads]


def _differences(before: list[Read], after: list[Read]) -> Iterator[tuple[Place, Any]]:
    old, new = _by_place(before), _by_place(after)
    return ((place, new[place]) for place in {*old, *new} if old[place] is not new[place])


class OwnChanges:
    """Made just after a call, from the reads of bindings and containers that it has changed."""

    def __init__(self, reads: list[Read]) -> None:
        self._reads: list[Read] = []
        self._left: dict[int, _Left] = {}
        self._check: Check = never
        self.add(_again(reads))
        # The names or keys that the call has set, each with its new value.
        self.made: list[tuple[int, Any, Any]] = []
        for (owner, key), value in _differences(reads, self._reads):
            self._left[owner][key] = value
            self.made.append((owner, key, value))

    def add(self, reads: list[Read]) -> None:
        """From what the call has made, which later calls may change too."""
        self._reads += reads
        self._left |= {id(one): _left.setdefault(id(one), _Left()) for _, one, *_ in reads}

    def as_reads(self) -> list[Read]:
        self._check = check_of(self._reads)
        return [asking(OwnChanges._hold, self, True)] if self._reads else []

    def _hold(self) -> bool:
        if self._check(None):
            return True
        now = _again(self._reads)
        changes = list(_differences(self._reads, now))
        if not changes or any(
            self._left[at].get(key, self) is not one for (at, key), one in changes
        ):
            return False  # with no changes, only an order differs
        self._reads, self._check = now, check_of(now)
        return True


def can_follow(read: Read) -> bool:
    return read[0] in (*GETTERS, NAMES, MEMBERS, KEYS, VALUES, CONTENTS, SET)
