"""The results of one cached function that this process has loaded, and the fast path to them.

The fast path serves calls whose arguments equal those of an earlier call. Equal is not enough,
since 1, 1.0 and True are equal, and so are 0.0 and -0.0. So a result is kept with a test of the
types, written for the arguments that it was made for.
"""

from __future__ import annotations

import functools
import math
import sys
import types
import weakref
from collections.abc import Callable, Iterator, MutableMapping

from kernelcache._model import MISSING, Kept, on_change

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Values = tuple[Any, ...]
    Test = Callable[[Values], bool]

# More spellings than this of equal arguments take the slow path.
_MAX_VARIANTS = 8
_PLAIN = {type(None), bool, int, float, str, bytes, type}


class Repeats:
    def __init__(self) -> None:
        # For positional calls: (place, type, further test, result). Most functions take one
        # number, and the caller checks its type without a call.
        self.first: dict[Values, tuple[int, type, Test | None, Any]] = {}
        self._others: dict[object, list[tuple[Test, Any]]] = {}

    def clear(self) -> None:
        self.first.clear()
        self._others.clear()

    def find(self, args: Values, kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values())
        try:
            for test, result in self._others.get((values, *kwargs), ()):
                if test(values):
                    return result
        except Exception:  # unhashable, or equal to something of another shape
            pass
        return MISSING

    def add(self, args: Values, kwargs: dict[str, Any], result: Any, also: Test | None) -> None:
        """`also` must hold too, each time that the result is repeated."""
        from kernelcache._model.encoding import Encoder

        values, encoder = (*args, *kwargs.values()), Encoder()
        try:
            encoder.encode(values)
            hash(values)
        except Exception:  # these arguments have no encoding or no hash
            return
        if not encoder.fixed:
            return
        wanted: list[Any] = []
        terms = [
            t for place, value in enumerate(values) for t in _terms(f"a{place}", value, wanted)
        ]
        if also is not None:
            wanted.append(also)
            terms = [*(terms or ["True"]), f"w{len(wanted) - 1}(values)"]
        if args and not kwargs and args not in self.first:
            place = next((place for place, value in enumerate(args) if not _is_unique(value)), 0)
            more = _test(len(values), terms[1:], wanted) if terms[1:] else None
            more = also if also is not None and len(terms) == 2 else more
            self.first[args] = (place, type(args[place]), more, result)
            return
        variants = self._others.setdefault((values, *kwargs), [])
        if len(variants) < _MAX_VARIANTS:
            variants.append((_test(len(values), terms, wanted), result))


def _is_unique(value: object) -> bool:
    """Whether nothing else is equal to it."""
    return value is None or isinstance(value, (type, types.FunctionType))


def _terms(path: str, value: Any, wanted: list[Any]) -> Iterator[str]:
    """What must hold of an equal value at `path`. The terms name `wanted` by position."""
    name = functools.partial(_name, wanted)
    if _is_unique(value):
        return
    kind = type(value)
    is_typed = f"type({path}) is {name(kind)}"
    if kind is bool:
        yield f"{path} is {value}"
    elif kind in (
        int,
        str,
        bytes,
    ):  # most often it is the very same object, which is quicker to see
        yield f"({path} is {name(value)} or {is_typed})"
    elif kind is float:
        yield is_typed
        if not value:
            yield f"copysign(1, {path}) == {name(math.copysign(1, value))}"
    elif issubclass(kind, tuple) and kind.__eq__ is tuple.__eq__:
        yield is_typed
        for place, item in enumerate(value):
            yield from _terms(f"{path}[{place}]", item, wanted)
    else:
        yield is_typed
        yield from _unequal_terms(path, value, wanted)


def _unequal_terms(path: str, value: Any, wanted: list[Any]) -> Iterator[str]:
    """`_terms` for a value whose `==` may leave parts out. Even a frozen dataclass can change."""
    name, kind = functools.partial(_name, wanted), type(value)
    if hasattr(kind, "__dataclass_fields__"):
        fields_of = sys.modules["kernelcache._model.encoding"].fields_of  # `add` has imported it
        yield f"type({path}) is {name(kind)}"
        if hasattr(value, "__dict__"):
            yield f"len({path}.__dict__) == {len(value.__dict__)}"
        for field, item in fields_of(value).items():
            yield from _unequal_terms(f"getattr({path}, {name(field)}, same)", item, wanted)
    elif issubclass(kind, tuple) and not _PLAIN.issuperset(map(type, value)):
        yield f"type({path}) is {name(kind)} and len({path}) == {len(value)}"
        for place, item in enumerate(value):
            yield from _unequal_terms(f"{path}[{place}]", item, wanted)
    else:
        known = name(value)
        yield f"({path} is {known} or same({path}, {known}))"


def _name(wanted: list[Any], thing: object) -> str:
    wanted.append(thing)
    return f"w{len(wanted) - 1}"


@functools.lru_cache(maxsize=256)
def _maker(size: int, terms: tuple[str, ...], count: int) -> Any:
    """One expression is five times faster than a loop. It holds no text of the user's."""
    wanted, values = (
        ", ".join(f"{v}{i}" for i in range(n)) for v, n in (("w", count), ("a", size))
    )
    body = f"[{values}] = values; return {' and '.join(terms) or True}"
    scope: dict[str, Any] = {"copysign": math.copysign, "same": _same}
    exec(f"def make({wanted}):\n def test(values): {body}\n return test", scope)
    return scope["make"]


def _test(size: int, terms: list[str], wanted: list[Any]) -> Test:
    return _maker(size, tuple(terms), len(wanted))(*wanted)  # type: ignore[no-any-return]


def _same(a: Any, b: Any) -> bool:
    """Whether no code could tell the two apart by their values. In doubt, no."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if issubclass(kind, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if kind is float:
        return bool(a == b) and math.copysign(1, a) == math.copysign(1, b)
    return kind in (int, str, bytes) and bool(a == b)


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


on_change.append(_forget_repeats)
