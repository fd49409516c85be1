"""What a compiler's modules held right after their import. A monkeypatch shows as a difference.

An import waits for these copies, so the loops over names are in C. Modules whose import we did not
see get theirs from `_inputs.reference`.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import Enum
from itertools import compress, repeat
from operator import attrgetter, is_, ne, not_, or_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelcache._host import functions
from kernelcache._host.collector import collector_paused
from kernelcache._host.tables import Tables

_NAMED = (ModuleType, type, FunctionType)
# Compilers import these, and some of them import a compiler in turn.
_NO_PLUGINS = {
    *("torch", "functorch", "jax", "numpy", "sympy", "kernelcache", "tvm_ffi"),
    *("tilelang_cython_wrapper", *sys.stdlib_module_names),
}
# It shapes no code, and quack replaces it by a subclass with no threads.
_MLIR_CONTEXT = "_site_initialize.<locals>.Context"
# Without the GIL, the collector has no list of young objects.
_HAS_YOUNG = "t" not in sys.abiflags


class Copy(NamedTuple):
    """Of the dict of a module, a class or an object, or of a table of a registry."""

    # Where it was found, as a dotted name.
    place: str
    owner: Any
    live: dict[Any, Any]
    first: dict[Any, Any]

    @property
    def module(self) -> str:
        """Whose source defines it."""
        owner = self.owner
        if issubclass(type(owner), ModuleType):
            return self.place
        return str((owner if issubclass(type(owner), type) else type(owner)).__module__)

    @property
    def label(self) -> str:
        is_class = issubclass(type(self.owner), type)
        return f"{self.module}.{self.owner.__qualname__}" if is_class else self.place


class Copies:
    """Those of one top-level package. The lists only grow."""

    def __init__(self) -> None:
        # Modules and classes, the objects that modules hold, and the tables of registries.
        self.namespaces, self.objects, self.registries = list[Copy](), list[Copy](), list[Copy]()
        self.modules: set[str] = set()
        self._ids: set[int] = set()
        # No dict shows a class's bases or an object's class. These are in step with the owners.
        self.classes, self.bases = list[type](), list[tuple[type, ...]]()
        self.owners, self.kinds = list[Any](), list[type]()

    def owners_in(self, modules: dict[str, ModuleType]) -> dict[str, Any]:
        """These modules and what they hold with no copy, under each place where it is."""
        homes = self.modules | modules.keys()
        found: dict[str, Any] = dict(modules)
        for name, module in modules.items():
            held = dict(_held_by(name, fields_of(module), homes))
            found |= held
            for place, one in held.items():
                if issubclass(type(one), type) and one.__name__.endswith("Registry"):
                    found |= _tables_in(place, vars(one), 2)
        return {place: one for place, one in found.items() if id(one) not in self._ids}

    def add(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            if id(copy.owner) not in self._ids:
                self._ids.add(id(copy.owner))
                self.kinds.append(kind := type(copy.owner))
                self.owners.append(copy.owner)
                if issubclass(kind, type):
                    self.bases.append(copy.owner.__bases__)
                    self.classes.append(copy.owner)
                if issubclass(kind, (type, ModuleType)):
                    self.namespaces.append(copy)
                else:
                    (self.registries if kind is dict else self.objects).append(copy)


_of_packages: dict[str, Copies] = {}
# The modules whose import we saw.
seen: set[str] = set()
# Other packages' modules that ran inside a compiler's import, and may have patched it.
plugins: set[str] = set()


class _Shutdown(ModuleType):
    """Python frees it after the last `atexit` handler, and before it empties any module.

    Our hooks outlive the modules, so what only a copy holds would end too late for its `__del__`.
    """

    def __del__(self) -> None:
        if sys.is_finalizing():
            _of_packages.clear()


sys.modules["kernelcache._shutdown"] = _Shutdown("kernelcache._shutdown")


def of(package: str) -> Copies:
    return _of_packages.setdefault(package, Copies())


def changed(copies: Sequence[Copy]) -> list[Copy]:
    """Those in which a name was bound anew. A DSL's `==` may build an expression."""
    lives, firsts = (list(map(attrgetter(field), copies)) for field in ("live", "first"))
    now, then = map(list, map(dict.values, lives)), map(dict.values, firsts)
    is_rebound = map(not_, map(all, map(map, repeat(is_), now, then)))
    return list(compress(copies, map(or_, is_rebound, map(ne, map(len, lives), map(len, firsts)))))


def are_equal(live: list[Any], seen: list[Any]) -> bool:
    """One pass in C, which asks only a value that has been replaced."""
    try:
        return bool(live == seen)
    except Exception:  # from that value's `__eq__`
        return False


def _held_by(place: str, names: dict[str, Any], homes: Container[str]) -> Iterator[tuple[str, Any]]:
    """The classes of these modules, and their instances."""
    names = names.copy()
    kinds = list(map(type, names.values()))
    wanted = {
        kind
        for kind in set(kinds)
        if issubclass(kind, type)
        or (str(kind.__module__) in homes and kind.__dictoffset__ and not issubclass(kind, Enum))
    }
    for name, one in compress(names.items(), map(wanted.__contains__, kinds)):
        if issubclass(type(one), type):
            is_wanted = str(one.__module__) in homes and _is_used(one)
        else:
            is_wanted = not issubclass(type(one), ModuleType)
        if is_wanted:
            yield f"{place}.{name}", one


def _is_used(cls: type) -> bool:
    return not functions.is_unused(cls.__name__) and cls.__qualname__ != _MLIR_CONTEXT


def _tables_in(place: str, names: Any, depth: int) -> dict[str, Any]:
    found = {}
    for name, table in [*names.items()] if depth else ():
        if type(table) is dict and not str(name).endswith("_"):
            found[inner := f"{place}.{getattr(name, '__qualname__', name)}"] = table
            found |= _tables_in(inner, table, depth - 1)
    return found


def has_dict(kind: type) -> bool:
    """Whether its objects show one. From Python 3.12 on, a `TypeVar` has one that it hides."""
    return bool(kind.__dictoffset__) and any("__dict__" in vars(base) for base in kind.__mro__)


def fields_of(owner: Any) -> Any:
    """Its dict, where `vars` shows a class's only read-only. It runs no lazy module."""
    if issubclass(type(owner), type):
        return gc.get_referents(vars(owner))[0]
    return owner if type(owner) is dict else object.__getattribute__(owner, "__dict__")


def by_package(modules: dict[str, ModuleType]) -> dict[str, dict[str, ModuleType]]:
    found: dict[str, dict[str, ModuleType]] = {}
    for name, module in modules.items():
        found.setdefault(name.partition(".")[0], {})[name] = module
    return found


class Watch:
    """The functions that one import makes, wherever they end up.

    The garbage collector lists its young objects, and calls back before it makes them old.
    """

    def __init__(self) -> None:
        self._made: list[FunctionType] = []
        self._module_count = len(sys.modules)

    def __enter__(self) -> Watch:
        gc.callbacks.append(self._collect)
        return self

    def __exit__(self, *error: object) -> None:
        self._collect("start", None)
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._collect)

    def _collect(self, phase: str, _: object) -> None:
        if phase == "start" and _HAS_YOUNG:
            young = gc.get_objects(0)
            self._made += compress(young, map(is_, map(type, young), repeat(FunctionType)))

    @collector_paused()
    def take(self, prefixes: tuple[str, ...], own: Iterable[str], others: Iterable[str]) -> None:
        """After an import that has imported these modules of the compiler, and others."""
        # Our finder does not see a module that the compiler makes or loads by itself.
        new = list(sys.modules)[self._module_count :]
        modules = imported([*own, *(name for name in new if name.startswith(prefixes))])
        outside = imported(name for name in others if name.partition(".")[0] not in _NO_PLUGINS)
        if found := {name for name, one in outside.items() if _holds_one_of(modules, one)}:
            plugins.update(found)
            return
        for package, part in by_package(modules).items():
            made = self._made if _HAS_YOUNG else functions.behind(package, part.values())
            # Other young functions may be the closures of a compile that is still running.
            is_wrapper = map(part.__contains__, map(str, map(attrgetter("__module__"), made)))
            is_new = map(or_, map(part.__contains__, functions.homes(made)), is_wrapper)
            functions.Functions.of(package).add(part, list(compress(made, is_new)))
            _copy(package, part)
        seen.update(modules)


def _copy(package: str, modules: dict[str, ModuleType]) -> None:
    copies = of(package)
    start, owners = len(copies.namespaces), copies.owners_in(modules)
    lives = list(map(fields_of, owners.values()))
    copies.add(map(Copy._make, zip(owners, owners.values(), lives, map(dict.copy, lives))))  # noqa: B905
    copies.modules.update(modules)
    Tables.of(package).watch(copy.first for copy in copies.namespaces[start:])


def imported(names: Iterable[str]) -> dict[str, ModuleType]:
    """Without second names, and without what a compiler has generated as it ran."""
    held = {name: sys.modules.get(name) for name in names}
    modules: Any = {n: one for n, one in held.items() if issubclass(type(one), ModuleType)}
    return {n: one for n, one in modules.items() if _is_shipped(n, fields_of(one))}


def has_file(module: ModuleType) -> bool:
    names = fields_of(module)
    return bool(names.get("__spec__") and names.get("__file__"))


def _is_shipped(name: str, names: dict[str, Any]) -> bool:
    is_generated = not names.get("__spec__") and str(names.get("__file__")).endswith(".py")
    return names.get("__name__") == name and not is_generated


def _holds_one_of(modules: Container[str], other: ModuleType) -> bool:
    """Whether it has imported one of these modules, or a class or a function of theirs."""
    values = list(fields_of(other).values())
    for one in compress(values, map(issubclass, map(type, values), repeat(_NAMED))):
        is_module = issubclass(type(one), ModuleType)
        if str(fields_of(one).get("__name__") if is_module else one.__module__) in modules:
            return True
    return False


def modules_of(*packages: str) -> list[str]:
    """The names of the imported modules in these, in the order in which their imports ended."""
    names, prefixes = list(sys.modules), tuple(f"{one}." for one in packages)
    is_inside = map(str.startswith, names, repeat(prefixes))
    return list(compress(names, map(or_, is_inside, map(packages.__contains__, names))))


def namespaces(package: str) -> dict[str, Any]:
    """By dotted name, the package's imported modules and the classes that they define."""
    found: dict[str, Any] = {}
    for name in sorted(modules_of(package), key=package.__ne__):
        if isinstance(module := sys.modules.get(name), ModuleType):
            found[name], values = module, list(vars(module).values())
            for cls in compress(values, map(issubclass, map(type, values), repeat(type))):
                if cls.__module__ == name:
                    found[f"{name}.{cls.__qualname__}"] = cls
    return found
