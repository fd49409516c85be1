"""The memory tier of one cached function."""

from __future__ import annotations

import functools
import math
import operator
import types
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

from kernelcache import _config
from kernelcache._core.encoding import MISSING, Encoder, fields_of
from kernelcache._core.errors import Unencodable

# More spellings than this of equal arguments, such as (1,) and (1.0,), take the slow path.
_MAX_VARIANTS = 8
_EXACT = {type(None), bool, int, str, bytes, types.FunctionType}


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


class Slot:
    """For all calls that `lru_cache(typed=True)` takes to be the same.

    If their arguments are flat, they are the same, and `result` answers. Otherwise they may
    differ inside, as (1,) and (True,) or 0.0 and -0.0 do, and `find` tells them apart.
    """

    __slots__ = ("_pick", "_variants", "result")

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        values, encoder = (*args, *kwargs.values()), Encoder()
        encoder.encode(values)
        if not encoder.fixed:
            raise Unencodable  # so that lru_cache does not hold on to the arguments
        places = [index for index, value in enumerate(values) if not _is_flat(value)]
        self._pick = (
            operator.itemgetter(*places, places[0])
            if len(places) == 1
            else operator.itemgetter(*places)
            if places
            else None
        )
        self._variants: list[tuple[Any, Any]] = []
        self.result = MISSING

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._pick is not None:
            nested = self._pick((*args, *kwargs.values()) if kwargs else args)
            for known, result in self._variants:
                for a, b in zip(nested, known):  # noqa: B905 - strict= costs 100 ns
                    if a is not b and not _same(a, b):
                        break
                else:
                    return result
        return MISSING

    def fill(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self._pick is None:
            self.result = result
        elif len(self._variants) < _MAX_VARIANTS:
            values, encoder = (*args, *kwargs.values()), Encoder()
            encoder.encode(values)
            if encoder.fixed:
                self._variants.append((self._pick(values), result))


def _is_flat(value: Any) -> bool:
    kind = type(value)
    if kind is float:
        return bool(value)
    return (
        kind in _EXACT
        or isinstance(value, type)
        or hasattr(kind, "_member_map_")
        or not any("__eq__" in vars(base) for base in kind.__mro__[:-1])
    )


def _same(a: Any, b: Any) -> bool:
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is tuple or issubclass(kind, tuple):
        if len(a) != len(b):
            return False
        for x, y in zip(a, b):  # noqa: B905, SIM110
            if x is not y and not _same(x, y):
                return False
        return True
    if kind is float:
        return bool(a == b) and math.copysign(1, a) == math.copysign(1, b)
    if kind in _EXACT:
        return bool(a == b)
    if hasattr(kind, "__dataclass_fields__"):
        return _same(tuple(fields_of(a).items()), tuple(fields_of(b).items()))
    return False


class Memory(MutableMapping[tuple[Any, ...], Any]):
    """A function's `.cache`: its results, by the tuple of all its arguments."""

    __hash__ = object.__hash__

    def __init__(self, identify: Callable[[tuple[Any, ...]], object]) -> None:
        self.kept: dict[object, Kept] = {}
        self.slot = functools.lru_cache(maxsize=None, typed=True)(Slot)
        self._identify = identify
        _all[id(self)] = self

    def keep(self, identity: object, kept: Kept) -> None:
        replaces = identity in self.kept
        self.kept[identity] = kept
        if replaces:
            self.slot.cache_clear()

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
        self.slot.cache_clear()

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
        self.slot.cache_clear()

    def __repr__(self) -> str:
        return f"<kernelcache memory of {len(self)} results>"


_all: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def _forget_slots() -> None:
    for reference in _all.valuerefs():
        memory = reference()
        if memory is not None:
            memory.slot.cache_clear()


_config.on_change.append(_forget_slots)
