"""An `lru_cache` answers `f(1.0, 2)` with the result of an earlier `f(1, 2)`.

A key leaves out what earlier compiles have put into a memo, so it does not show which came first.
So a manifest lists the arguments that the call gave to each memo, and matches only while the memo
holds no equal ones of other types. A call that was answered for such others is not stored.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

from kernelcache._inputs import kinds
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.python.internals import memo_items, memo_table
from kernelcache._model.encoding import module_name
from kernelcache._model.key import digest

# For each running call: by the id of a memo, the arguments that it has answered from its table.
_answered: dict[int, dict[int, set[tuple[str, str]]]] = {}


class _WatchedKey(tuple[Any, ...]):
    """Takes a key's place in a memo's table. Nothing else is told the arguments of a lookup."""

    original: tuple[Any, ...]
    memo_id: int
    value: str
    __hash__ = tuple.__hash__

    def __eq__(self, given: object) -> bool:
        is_equal = self.original == given
        for answered in [*_answered.values()] if is_equal and _answered else ():
            answered.setdefault(self.memo_id, set()).add((self.value, _types(given)))
        return is_equal


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, frozenset):
        return sorted(value, key=_value)
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        fields = () if isinstance(value, type) else dataclasses.fields(value)
        return [getattr(value, field.name) for field in fields if field.compare] or None
    return tuple.__iter__(value) if isinstance(value, tuple) else None


def _value(value: Any) -> str:
    """The same for equal values, in every process. Unequal ones may share it."""
    if (parts := _parts(value)) is not None:
        return f"({','.join(map(_value, parts))})"
    if isinstance(value, str | bytes):
        return (str if isinstance(value, str) else bytes).__repr__(value)
    if hasattr(type(value), "__float__") or isinstance(value, complex):
        return str(hash(value))
    return (value if isinstance(value, type) else type(value)).__qualname__


def _types(value: Any) -> str:
    """What tells equal values apart."""
    name = type(value).__qualname__
    try:
        if (parts := _parts(value)) is not None:
            return f"{name}({','.join(map(_types, parts))})"
        if isinstance(value, float) and not value:
            return f"{name} {math.copysign(1, value)}"
        return f"{name} {value}" if name in ("Decimal", "complex") else name
    except Exception:  # from a user's object, in the middle of the program's own lookup
        return name


class MemoUse:
    """What one call asks of the memos that it reaches. Enter it around the call."""

    def __init__(self, memos: Iterable[Any]) -> None:
        self._before = {memo: (dict(_keys(memo)), memo.cache_info().misses) for memo in memos}
        self._answered: dict[int, set[tuple[str, str]]] = {}

    def __enter__(self) -> None:
        _answered[id(self)] = self._answered

    def __exit__(self, *error: object) -> None:
        del _answered[id(self)]

    def inputs(self, memo: Any) -> Manifest:
        """After the call. From now on, the items that it has added are watched."""
        name = f"{module_name(str(memo.__module__))}.{getattr(memo, '__qualname__', '')}"
        before, misses = self._before.get(memo, ({}, 0))
        new = [key for known, key in _keys(memo) if known not in before]
        found, info, used = Manifest(), memo.cache_info(), set(self._answered.get(id(memo), ()))
        # A lone int or str is its own key, which no other type shares.
        for key in (key for key in new if isinstance(key, tuple) and key):
            used.add((value := _short(f"{name} {_value(key)}"), _types(key)))
            kinds.memoised.setdefault(value, set()).add(_short(_types(key)))
            _watch(memo, key, value)
        subject = " ".join(sorted(f"{value}:{_short(types)}" for value, types in used))
        if used and found.add(kinds.MEMOISED, subject, f"an earlier argument of the memo {name}"):
            found.untracked.append(f"the memo {name} was given equal arguments of different types")
        if info.maxsize and info.currsize == info.maxsize and info.misses - misses > len(new):
            found.untracked.append(f"the memo {name} is too small for the arguments of one call")
        return found


def _short(text: str) -> str:
    return digest(text)[:12]


def _keys(memo: Any) -> Iterator[tuple[int, Any]]:
    return ((id(key), key) for key, _ in memo_items(memo))


def _watch(memo: Any, key: tuple[Any, ...], value: str) -> None:
    table, watched = memo_table(memo), _WatchedKey(key)
    watched.original, watched.memo_id, watched.value = key, id(memo), value
    with contextlib.suppress(KeyError):  # another thread has cleared it
        table[watched] = table.pop(key)
