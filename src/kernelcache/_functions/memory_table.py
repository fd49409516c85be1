"""The results of one cached function that this process has loaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, MutableMapping

from kernelcache._functions.repeats import Repeats
from kernelcache._model import fast_path
from kernelcache._model.fast_path import Kept

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Memory(MutableMapping["tuple[Any, ...]", "Any"]):
    """A function's `.cache`: its results, by the tuple of all its arguments."""

    __hash__ = object.__hash__

    def __init__(self, identify: Callable[[tuple[Any, ...]], object]) -> None:
        self.kept: dict[object, Kept] = {}
        self.repeats = Repeats()
        self._identify = identify
        _all[id(self)] = self

    def __getitem__(self, arguments: tuple[Any, ...]) -> Any:
        kept = self.kept.get(self._identify(arguments))
        if kept is None:
            raise KeyError(arguments)
        return kept.result

    def __setitem__(self, arguments: tuple[Any, ...], result: Any) -> None:
        identity = self._identify(arguments)
        if identity is None:
            raise KeyError(arguments)
        self.kept[identity] = Kept(result, (arguments, None))
        self.repeats.clear()

    def __delitem__(self, arguments: tuple[Any, ...]) -> None:
        if self.kept.pop(self._identify(arguments), None) is None:
            raise KeyError(arguments)
        self.repeats.clear()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter([kept.held[0] for kept in self.kept.values()])

    def __len__(self) -> int:
        return len(self.kept)

    def values(self) -> Any:
        return [kept.result for kept in self.kept.values()]

    def items(self) -> Any:
        return [(kept.held[0], kept.result) for kept in self.kept.values()]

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


fast_path.on_change.append(_forget_repeats)
