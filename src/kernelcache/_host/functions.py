"""A compiler's functions, which a program can change while they stay in their places."""

from __future__ import annotations

import builtins
import functools
import gc
import marshal
import sys
from collections.abc import Iterable
from itertools import compress, repeat
from operator import attrgetter, is_not
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar

from kernelcache._host.tables import Tables

# Besides classes and the compiler's own objects, these may hold one of its functions.
_HOLDERS = (
    *(staticmethod, classmethod, property, MethodType, CellType, dict, list, tuple),
    *(functools.partial, functools.cached_property, functools._lru_cache_wrapper),
)
# Enough for a decorated method of a class in a table. It ends the search in a graph of objects.
_DEPTH = 9


class Functions:
    """A package's functions, each with the code, defaults and closure that it had when added."""

    _of_packages: ClassVar[dict[str, Functions]] = {}

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.functions: list[FunctionType] = []
        self.codes: list[Any] = []
        self.defaults: list[Any] = []
        self.keywords: list[Any] = []
        # A copy of each dict among those, since a dict can change in place.
        self.keyword_copies: list[dict[str, Any]] = []
        # A function, a cell of its closure, and what was in that cell.
        self.cells: list[tuple[FunctionType, CellType, Any]] = []
        # Those that had been changed before they were added.
        self.changed_earlier: set[FunctionType] = set()

    @classmethod
    def of(cls, package: str) -> Functions:
        return cls._of_packages.setdefault(package, cls())

    def add(self, modules: Iterable[str], functions: list[FunctionType]) -> list[FunctionType]:
        """Adds and returns those that belong to these modules, or to ones that it has already."""
        self.modules.update(modules)
        new = list(compress(functions, map(self.modules.__contains__, homes(functions))))
        fields = ("__code__", "__defaults__", "__kwdefaults__", "__closure__")
        codes, defaults, keywords, closures = (list(map(attrgetter(one), new)) for one in fields)
        dicts = list(map(dict.copy, compress(keywords, map(is_not, keywords, repeat(None)))))
        cells = [
            (function, cell, held)
            for function, closure in compress(zip(new, closures, strict=True), closures)
            for cell in closure
            for held in gc.get_referents(cell)
            if not issubclass(type(held), type)  # each method that calls `super()` has its class
        ]
        # With no call between these, another thread cannot put the lists out of step.
        self.codes += codes
        self.defaults += defaults
        self.keywords += keywords
        self.keyword_copies += dicts
        self.cells += cells
        self.functions += new
        return new


def homes(functions: Iterable[FunctionType]) -> Iterable[Any]:
    """The module of each one's code. A wrapper's `__module__` is only a copy."""
    return map(dict.get, map(attrgetter("__globals__"), functions), repeat("__name__"))


def behind(package: str, modules: Iterable[ModuleType]) -> list[Any]:
    """The functions that are not yet added. It passes through wrappers, classes and tables."""
    found: list[Any] = []
    seen = {id(sys.modules), id(vars(builtins)), *map(id, Functions.of(package).functions)}
    values = gc.get_referents(*map(vars, modules))
    for _ in range(_DEPTH):
        values = list(filter(gc.is_tracked, values))
        new = dict(zip(map(id, values), values, strict=True))
        for number in seen.intersection(new):
            del new[number]
        seen.update(new)
        values, kinds = list(new.values()), list(map(type, new.values()))
        found += (functions := list(compress(values, map({FunctionType}.__contains__, kinds))))
        metas = {kind for kind in set(kinds) if issubclass(kind, type)}
        holders = {kind for kind in set(kinds) - metas if _is_holder(kind, package)}
        classes = compress(values, map(metas.__contains__, kinds))
        own = (vars(cls) for cls in classes if _is_in(package, cls) and not is_unused(cls.__name__))
        values = gc.get_referents(
            *gc.get_referents(*own),  # the dicts behind the read-only views
            *gc.get_referents(*filter(None, map(attrgetter("__closure__"), functions))),
            *compress(values, map(holders.__contains__, kinds)),
        )
    return found


def _is_in(package: str, cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] == package


def _is_holder(kind: type, package: str) -> bool:
    is_own = _is_in(package, kind) and not issubclass(kind, ModuleType)
    return is_own or issubclass(kind, _HOLDERS)


def is_unused(name: str) -> bool:
    """Of a class. Half of MLIR's generated ones only give names to operands, for rewrite passes."""
    return name.endswith("OpAdaptor")


def code_of(function: FunctionType) -> CodeType:
    """CuTe DSL swaps in rewritten code of the same name when it first traces a function."""
    code = function.__code__
    first: CodeType = getattr(function, "_original_code", code)
    return first if (first.co_name, first.co_filename) == (code.co_name, code.co_filename) else code


def has_other_code(function: FunctionType) -> bool:
    """Whether its code is from elsewhere than its module's file, as after `__code__` is set."""
    path = function.__code__.co_filename
    return path != function.__globals__.get("__file__") and not path.startswith("<frozen")


def code_text(code: CodeType) -> str:
    """The same for equal code in every process, wherever its file lies."""
    constants = [
        code_text(one) if type(one) is CodeType else Tables.text(one) for one in code.co_consts
    ]
    return f"{code.co_code.hex()} {code.co_names} {code.co_varnames} {constants}"


def ordered_code(code: CodeType) -> bytes:
    """Python 3.10 marshals a set in another order in each process, and 3.14 refuses a slice."""

    def ordered(value: Any) -> Any:
        if type(value) is CodeType:
            return value.replace(co_consts=tuple(map(ordered, value.co_consts)))
        if type(value) is tuple:
            return tuple(map(ordered, value))
        if type(value) is slice:
            return ("slice", value.start, value.stop, value.step)
        return ("set", *sorted(map(repr, value))) if type(value) is frozenset else value

    return marshal.dumps(ordered(code), 2)


def unhooked(value: Any) -> Any:
    """The function behind our own hooks, and behind `staticmethod` and `classmethod`."""
    while True:
        kind = type(value)
        if kind is staticmethod or kind is classmethod:
            value = value.__func__
        elif kind is FunctionType and hasattr(value, "_kernelcache_hook"):
            # `functools.wraps` copies that mark to the user's wrapper of one of our hooks.
            if value.__dict__.get("__wrapped__") is not (hooked := value._kernelcache_hook):
                return value
            is_of_class = type(hooked) is MethodType and isinstance(hooked.__self__, type)
            value = hooked.__func__ if is_of_class else hooked
        else:
            return value
