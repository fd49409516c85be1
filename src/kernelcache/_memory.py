"""The memory tier of one cached function."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

from kernelcache import _config
from kernelcache._repeats import Repeats


class Kept(NamedTuple):
    result: Any
    arguments: tuple[Any, ...]
    # Keeps alive the functions and classes whose ids are in the key.
    roots: object
    dsl: str
    entry: str
    # The digest of its shortcut's key, which tells whether it has gone stale.
    state: str | None
    # The settings under which it was compiled again, if it was.
    recompiled: object


class Memory(MutableMapping[tuple[Any, ...], Any]):
    """A function's `.cache`: its results, by the tuple of all its arguments."""

    __hash__ = object.__hash__

    def __init__(self, identify: Callable[[tuple[Any, ...]], object]) -> None:
        self.kept: dict[object, Kept] = {}
        self.repeats = Repeats()
        self._identify = identify
        _all[id(self)] = self

    def keep(self, identity: object, kept: Kept) -> None:
        replaces = identity in self.kept
        self.kept[identity] = kept
        if replaces:
            self.repeats.clear()

    def __getitem__(self, arguments: tuple[Any, ...]) -> Any:
        kept = self.kept.get(self._identify(arguments))
        if kept is None:
            raise KeyError(arguments)
        return kept.result

    def __setitem__(self, arguments: tuple[Any, ...], result: Any) -> None:
        identity = self._identify(arguments)
        if identity is None:
            raise KeyError(arguments)
        self.keep(identity, Kept(result, arguments, None, "", "", None, None))

    def __delitem__(self, arguments: tuple[Any, ...]) -> None:
        if self.kept.pop(self._identify(arguments), None) is None:
            raise KeyError(arguments)
        self.repeats.clear()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter([kept.arguments for kept in self.kept.values()])

    def __len__(self) -> int:
        return len(self.kept)

    def values(self) -> Any:
        return [kept.result for kept in self.kept.values()]

    def items(self) -> Any:
        return [(kept.arguments, kept.result) for kept in self.kept.values()]

    def clear(self) -> None:
        self.kept.clear()
        self.repeats.clear()

    def __repr__(self) -> str:
        return f"<kernelcache memory of {len(self)} results>"


_all: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def _memories() -> list[Memory]:
    return [memory for reference in _all.valuerefs() if (memory := reference()) is not None]


def clear_all() -> None:
    for memory in _memories():
        memory.clear()


def _forget_repeats() -> None:
    for memory in _memories():
        memory.repeats.clear()


_config.on_change.append(_forget_repeats)
