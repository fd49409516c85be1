"""Finds a compiler's functions whose code, defaults or closure a program has changed.

Such a function stays where it was, so no namespace shows the change. Each is compared with its
copy from the import.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_, is_not, itemgetter
from types import FunctionType
from typing import Any

from kernelcache._adapters import other_classes, standard
from kernelcache.adapter import (
    collector_paused,
    copies_of,
    dict_versions,
    digest,
    functions,
)

_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
# Where CPython keeps the three pointers in a function. Copying them out is far quicker than
# reading the attributes, and each hit waits for that on CuTe DSL's 20,000 functions.
_OFFSET = object.__basicsize__ + 4 * ctypes.sizeof(ctypes.c_void_p)
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


@functools.cache
def _has_pointers() -> bool:
    def trial(one: int = 1, *, other: int = 2) -> None: ...

    expected = [id(getattr(trial, field)) for field in _FIELDS]
    is_cpython = sys.implementation.name == "cpython"
    return is_cpython and memoryview(_pointers_of([trial])()).cast("Q").tolist() == expected


def _pointers_of(given: list[Any]) -> Callable[[], bytes]:
    places = list(map(_OFFSET.__add__, map(id, given)))
    return dict_versions.reader(places, len(_FIELDS))


def changed(package: str, is_compiler: Callable[[str], object]) -> dict[str, tuple[Any, ...]]:
    """By name, for each such function: a digest of its code, and then the values that it holds.

    Changed bases and the patches of the standard library come with them.
    """
    copies_of(package)
    with _lock:
        classes = {name: now for name, now in other_classes.changed(package) if is_compiler(name)}
        return _search(package, is_compiler).changed() | classes | standard.patches()


class _FunctionSearch:
    def __init__(self, package: str, is_compiler: Callable[[str], object]) -> None:
        self._is_compiler = is_compiler
        self._copy = functions.Functions.of(package)
        self._size = 0
        self._found: dict[str, tuple[Any, ...]] = {}
        self._pointers: Callable[[], bytes] = bytes
        self._last: object = None
        self._dicts: list[Any] = []
        self._cells: list[Any] = []
        self._versions: dict_versions.Versions | None = None

    def changed(self) -> dict[str, tuple[Any, ...]]:
        if self._size != len(self._copy.functions):
            self._size, self._versions = len(self._copy.functions), None
            self._dicts = [one for one in self._copy.keywords if one is not None]
            self._cells = [cell for _, cell, _ in self._copy.cells]
        if (now := self._addresses()) is None or now != self._last:
            earlier, self._last = self._found, now
            found = self._look()
            if found:
                self._last = None  # a new object may take the address of one of these
            self._found = {
                name: earlier[name] if are_same(parts, earlier.get(name)) else parts
                for name, parts in found.items()
            }
        return self._found

    def _addresses(self) -> object:
        """Something quick that differs after any change, or None."""
        if not _has_pointers():
            return None
        if self._versions is None:
            with collector_paused():
                self._pointers = _pointers_of(self._copy.functions)
                self._versions = dict_versions.Versions(self._dicts)
        keywords = self._versions.read() or list(map(id, gc.get_referents(*self._dicts)))
        return self._pointers(), keywords, list(map(id, gc.get_referents(*self._cells)))

    def _look(self) -> dict[str, tuple[Any, ...]]:
        found: dict[str, tuple[Any, ...]] = {}
        unlike = {*self._unlike_copies(), *self._with_other_keywords()}
        for one in sorted(
            unlike | self._copy.changed_earlier, key=attrgetter("__code__.co_firstlineno")
        ):
            module = str(one.__globals__.get("__name__"))
            is_used = self._is_compiler(module) and not functions.is_unused(
                one.__qualname__.split(".")[0]
            )
            if is_used and "_kernelcache_hook" not in vars(one):
                name = f"{module}.{one.__qualname__}"
                found[name] = (*found.get(name, ()), *_parts(one))
        return dict(sorted(found.items(), key=itemgetter(0)))

    def _replaced(self, field: str, old: list[Any]) -> Iterator[tuple[FunctionType, Any]]:
        own = self._copy.functions
        is_new = map(is_not, map(attrgetter(field), own), old)
        return ((own[at], old[at]) for at in compress(count(), is_new))

    def _unlike_copies(self) -> Iterator[FunctionType]:
        copy = self._copy
        codes = self._replaced("__code__", copy.codes)
        defaults = self._replaced("__defaults__", copy.defaults)
        yield from (one for one, old in codes if functions.code_of(one) is not old)
        yield from (one for one, old in defaults if not are_same(one.__defaults__, old))
        if not are_same(gc.get_referents(*self._cells), [old for _, _, old in copy.cells]):
            for one, cell, old in copy.cells:
                if not are_same(gc.get_referents(cell), [old]) and not _is_state(one, cell):
                    yield one

    def _with_other_keywords(self) -> Iterator[FunctionType]:
        copy = self._copy
        replaced = dict(self._replaced("__kwdefaults__", copy.keywords))
        values = gc.get_referents(*self._dicts), gc.get_referents(*copy.keyword_copies)
        if replaced or not are_same(*values):
            self._last = None  # a change inside a new dict changes no address
            owners = compress(copy.functions, map(is_not, copy.keywords, repeat(None)))
            first = dict(zip(owners, copy.keyword_copies, strict=False))
            for one in replaced.keys() | first.keys():
                now, then = one.__kwdefaults__ or {}, first.get(one, {})
                if [*now] != [*then] or not are_same([*now.values()], [*then.values()]):
                    yield one


_search = functools.cache(_FunctionSearch)


def are_same(one: Sequence[Any] | None, other: Sequence[Any] | None) -> bool:
    """By identity, since a DSL's `==` may build an expression."""
    one, other = one or (), other or ()
    return len(one) == len(other) and all(map(is_, one, other))


def _is_state(function: FunctionType, cell: object) -> bool:
    """Whether the compiler itself assigns that variable of a closure."""
    from kernelcache._adapters import as_written

    name = function.__code__.co_freevars[[*map(id, function.__closure__ or ())].index(id(cell))]
    text = as_written.text_of(str(function.__globals__.get("__name__")))
    return re.search(rf"nonlocal .*\b{name}\b", text) is not None


def _parts(function: FunctionType) -> list[Any]:
    keywords, defaults = function.__kwdefaults__ or {}, function.__defaults__ or ()
    code = functions.code_text(functions.code_of(function))
    text = digest(f"{code} {len(defaults)} {[*keywords]}")[:32]
    held = gc.get_referents(*function.__closure__ or ())
    cells = (one for one in held if callable(one) or isinstance(one, str | int | float | tuple))
    return [sys.intern(text), *defaults, *keywords.values(), *cells]
