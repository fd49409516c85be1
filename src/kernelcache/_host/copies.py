"""What a compiler's modules held right after their import. A monkeypatch shows as a difference.

An import waits for these copies, so the loops over names are in C.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Container, Iterable
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, or_
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

from kernelcache._host.collector import collector_paused
from kernelcache._host.tables import Tables

_globals_of = attrgetter("__globals__")
_NAMED = (ModuleType, type, FunctionType)
# Compilers import these, and some of them import a compiler in turn.
_NO_PLUGINS = {
    "torch",
    "functorch",
    "jax",
    "numpy",
    "sympy",
    "kernelcache",
    "tilelang_cython_wrapper",
}
# By package and dotted name: a module or class, and its dict as it was after the package's import.
_as_imported: dict[str, dict[str, tuple[Any, dict[str, Any]]]] = {}
# By id: a module, class or object that came after its package, its dict then, and its tables.
_later: dict[int, tuple[Any, dict[str, Any], Tables]] = {}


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

    @classmethod
    def of(cls, package: str) -> Functions:
        return cls._of_packages.setdefault(package, cls())

    def add(self, modules: Iterable[str], functions: list[FunctionType]) -> list[FunctionType]:
        """Adds and returns those that belong to these modules, or to ones that it has already."""
        self.modules.update(modules)
        names = map(dict.get, map(_globals_of, functions), repeat("__name__"))
        new = list(compress(functions, map(self.modules.__contains__, names)))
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


class Watch:
    """The functions that one import makes, wherever they end up.

    The garbage collector lists its young objects, and calls back before it makes them old.
    """

    def __init__(self) -> None:
        self._made: list[FunctionType] = []

    def __enter__(self) -> Watch:
        gc.callbacks.append(self._collect)
        return self

    def __exit__(self, *error: object) -> None:
        self._collect("start", None)
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._collect)

    def _collect(self, phase: str, _: object) -> None:
        if phase == "start":
            young = gc.get_objects(0)
            self._made += compress(young, map(is_, map(type, young), repeat(FunctionType)))

    @collector_paused()
    def take(self, first: str, own: Iterable[str], others: Iterable[str]) -> None:
        """After the import of `first`, which has imported modules of its package and others."""
        package, modules = first.partition(".")[0], _imported(own)
        outside = (name for name in others if name.partition(".")[0] not in _NO_PLUGINS)
        if any(_holds_one_of(modules, one) for one in _imported(outside).values()):
            return  # a plug-in has run, and may have patched them
        # Other young functions may be the closures of a compile that is still running.
        made, homes = self._made, map(dict.get, map(_globals_of, self._made), repeat("__name__"))
        is_wrapper = map(modules.__contains__, map(str, map(attrgetter("__module__"), made)))
        is_new = map(or_, map(modules.__contains__, homes), is_wrapper)
        Functions.of(package).add(modules, list(compress(made, is_new)))
        if first != package:
            owners, tables = [*_with_classes(modules, {}).values()], Tables()
            later = {id(owner): (owner, vars(owner).copy(), tables) for owner in owners}
            tables.watch(copy for _, copy, _ in later.values())
            _later.update(later)
            for one in _objects_in(package, modules.values()):
                _later.setdefault(id(one), (one, _fields(one).copy(), tables))


def _objects_in(package: str, modules: Iterable[ModuleType]) -> Iterable[object]:
    values = gc.get_referents(*map(vars, modules))
    kinds = (kind for kind in set(map(type, values)) if not issubclass(kind, type | ModuleType))
    own = {one for one in kinds if one.__dictoffset__ and str(one.__module__).startswith(package)}
    return compress(values, map(own.__contains__, map(type, values)))


def _fields(owner: Any) -> Any:
    return (
        vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__")
    )


def _imported(names: Iterable[str]) -> dict[str, ModuleType]:
    """It reads no attribute, since that would run a module that is loaded lazily."""
    held = {name: sys.modules.get(name) for name in names}
    modules: Any = {n: one for n, one in held.items() if issubclass(type(one), ModuleType)}
    return {n: one for n, one in modules.items() if _fields(one).get("__name__") == n}


def _holds_one_of(modules: Container[str], other: ModuleType) -> bool:
    """Whether it has imported one of these modules, or a class or a function of theirs."""
    values = list(_fields(other).values())
    for one in compress(values, map(issubclass, map(type, values), repeat(_NAMED))):
        is_module = issubclass(type(one), ModuleType)
        if str(_fields(one).get("__name__") if is_module else one.__module__) in modules:
            return True
    return False


def is_unused(name: str) -> bool:
    """Of a class. Half of MLIR's generated ones only give names to operands, for rewrite passes."""
    return name.endswith("OpAdaptor")


def code_of(function: FunctionType) -> CodeType:
    """CuTe DSL swaps in rewritten code of the same name when it first traces a function."""
    code = function.__code__
    first: CodeType = getattr(function, "_original_code", code)
    return first if (first.co_name, first.co_filename) == (code.co_name, code.co_filename) else code


def are_taken(module: str) -> bool:
    return module in Functions.of(module.partition(".")[0]).modules


def has_changed(owner: Any, name: str) -> bool | None:
    """Since its import, for what came after its package. None if there is no copy."""
    if id(owner) not in _later:
        return None
    _, copy, tables = _later[id(owner)]
    value = _fields(owner).get(name)
    return value is not copy.get(name) or id(value) in tables.changed()


def copy_namespaces(package: str) -> None:
    """Call this right after the package's import."""
    if not are_taken(package):
        return
    found = namespaces(package, bool).items()
    _as_imported[package] = {label: (owner, vars(owner).copy()) for label, (owner, _) in found}
    Tables.of(package).watch(copy for _, copy in _as_imported[package].values())


def modules_of(package: str, is_wanted: Callable[[str], object]) -> dict[str, ModuleType]:
    names = list(sys.modules)
    inside = compress(names, map(str.startswith, names, repeat(f"{package}.")))
    held = {name: sys.modules.get(name) for name in (package, *inside) if is_wanted(name)}
    return {name: one for name, one in held.items() if isinstance(one, ModuleType)}


def namespaces(
    package: str, is_wanted: Callable[[str], object], known: Container[str] = ()
) -> dict[str, tuple[Any, dict[str, Any] | None]]:
    """The package's imported modules that are not `known`, and the classes that they define.

    By dotted name. Each comes with the copy of its dict from the package's import, or None.
    """
    copies = _as_imported.get(package, {})
    modules = modules_of(package, lambda name: name not in known and is_wanted(name))
    return {
        label: (owner, copies[label][1] if copies.get(label, [None])[0] is owner else None)
        for label, owner in _with_classes(modules, copies).items()
        if is_wanted(label)
    }


def _with_classes(modules: dict[str, ModuleType], copies: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, module in modules.items():
        found[name] = module
        values = list((copies[name][1] if name in copies else vars(module)).values())
        for cls in compress(values, map(issubclass, map(type, values), repeat(type))):
            if cls.__module__ == name:
                found[f"{name}.{cls.__qualname__}"] = cls
    return found
