"""Finds monkeypatches: the functions and classes that others have put inside CuTe DSL.

The scan does not enter the DSL, but the DSL calls these. quack adds eight among 40,000
names, so the search keeps its loops in C.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Iterable
from itertools import compress
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

from kernelcache._base import target
from kernelcache._engine import hooks
from kernelcache._inputs import packages
from kernelcache._inputs.python.versions import Versions

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan

# What holds a function, and where.
_HOLDERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools._lru_cache_wrapper: "__wrapped__",
}
# Its 3,500 generated classes would triple the cost, so we look only at its public modules.
_GENERATED = "cutlass._mlir."
# Holds the functions that turn a user's type into an argument.
_REGISTRY = ("cutlass.base_dsl.runtime.jit_arg_adapters", "JitArgAdapterRegistry")
# What the DSL itself imports or generates.
_ITS_OWN: tuple[str, ...] = (
    "typing_extensions",
    "namedtuple_",
    "treelib",
    "packaging.",
    "google.",
    "_cutlass",
    "iket",
    "None",
)
# quack's compile workers add a stand-in for the GPU that they cannot see.
_ITS_OWN += ("quack.cache.async_compile",)

_module_of = attrgetter("__module__")


@functools.cache
def _is_users(module: object) -> bool:
    name = str(module)
    return packages.opaque(name) is None and not name.startswith(_ITS_OWN)


def _of_type(values: list[Any], wanted: Iterable[type]) -> list[Any]:
    return list(compress(values, map(set(wanted).__contains__, map(type, values))))


def _from(things: list[Any], modules: Iterable[object]) -> list[Any]:
    """Those of `things` whose module is a user's."""
    modules = list(modules)
    return list(compress(things, map(set(filter(_is_users, set(modules))).__contains__, modules)))


def _patch_behind(value: Any) -> object | None:
    """What to scan, if `value` is or wraps a user's function."""
    inner = value
    for _ in range(8):
        if type(inner) is types.FunctionType:
            if _is_users(inner.__globals__.get("__name__")):
                return value  # type: ignore[no-any-return]
            if inner is value and "_kernelcache_hook" in inner.__dict__:
                value = inner.__dict__["_kernelcache_hook"]
        inner = getattr(inner, _HOLDERS.get(type(inner), "__wrapped__"), None)
        if inner is None:
            break
    return None


def _namespaces() -> dict[str, dict[Any, Any]]:
    """The dicts of the DSL's modules, of its classes and of its registry."""
    names = [name for name in list(sys.modules) if name.startswith("cutlass")]
    found = {
        name: vars(module)
        for name in names
        if name[7:8] in ("", ".")
        and not name.endswith("_gen")
        and (module := sys.modules.get(name))
    }
    written = {name: names for name, names in found.items() if not name.startswith(_GENERATED)}
    values = _distinct(gc.get_referents(*written.values()))
    metaclasses = [kind for kind in set(map(type, values)) if issubclass(kind, type)]
    own = [cls for cls in _of_type(values, metaclasses) if cls.__module__ in written]
    labels = [f"{cls.__module__}.{cls.__qualname__}" for cls in own]
    # The dicts behind the read-only views.
    found |= zip(labels, gc.get_referents(*map(vars, own)), strict=True)
    registry = getattr(sys.modules.get(_REGISTRY[0]), _REGISTRY[1], object)
    tables = _of_type(list(vars(registry).values()), [dict])
    tables += _of_type(gc.get_referents(*tables), [dict])
    return found | {f"adapters {index}": table for index, table in enumerate(tables)}


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict(zip(map(id, values), values, strict=True)).values())


def _patches_in(namespaces: dict[str, dict[Any, Any]]) -> dict[str, object]:
    values = _distinct(gc.get_referents(*namespaces.values()))
    kinds = set(map(type, values))
    functions = _of_type(values, [types.FunctionType])
    classes = _of_type(values, [kind for kind in kinds if issubclass(kind, type)])
    homes = map(methodcaller("get", "__name__"), map(attrgetter("__globals__"), functions))
    suspects = _from(functions, homes) + _from(functions, map(_module_of, functions))
    suspects += _of_type(values, _HOLDERS)
    # Our own hooks may wrap a user's.
    suspects += hooks.installed
    patches = {id(value): found for value in suspects if (found := _patch_behind(value))}
    patches |= {id(cls): cls for cls in _from(classes, map(_module_of, classes))}
    return {
        f"{owner}.{getattr(name, '__qualname__', name)}": patches[id(value)]
        for owner, namespace in (namespaces.items() if patches else ())
        if not patches.keys().isdisjoint(map(id, namespace.values()))
        for name, value in list(namespace.items())
        if id(value) in patches
    }


class _Search:
    """Remembers which namespaces were clean, so that the next look is at the others only."""

    def __init__(self, earlier: _Search | None) -> None:
        self._is_imported = "cutlass" in sys.modules
        namespaces = _namespaces()
        self._namespaces = list(namespaces.values())
        self._versions = Versions(self._namespaces)
        versions = self._versions.read()
        self._versions.accept(versions)
        self._contents = None if versions is not None else gc.get_referents(*self._namespaces)
        states = dict(
            zip(
                namespaces,
                zip(map(id, self._namespaces), memoryview(versions or b"").cast("Q"), strict=False),
                strict=False,
            )
        )
        clean: set[object] = earlier.clean if earlier else set()
        self.found = _patches_in(
            {name: names for name, names in namespaces.items() if states.get(name) not in clean}
        )
        owners = {name.rpartition(".")[0] for name in self.found}
        self.clean: set[object] = {
            state
            for name, state in states.items()
            if name not in owners and not name.startswith("adapters")
        }

    def holds(self) -> bool:
        if ("cutlass" in sys.modules) != self._is_imported:
            return False
        if self._contents is None:
            return self._versions.unchanged(self._versions.read())
        try:  # one pass in C, since identical items compare at once
            return gc.get_referents(*self._namespaces) == self._contents
        except Exception:  # from some value's __eq__
            return False


_search: _Search | None = None


def found() -> dict[str, object]:
    global _search
    if _search is None or not _search.holds():
        _search = _Search(_search)
    return _search.found


def add_roots(scan: Scan) -> None:
    for name, value in sorted(scan.guards.probe(found).items()):
        # A module that counts by its file adds these only once a miss has imported it.
        if not scan.unimported.get(getattr(value, "__module__", "")):
            scan.bind(name, value, "code")
    if scan.guards.probe(_has_trace_hooks):
        scan.give_up("a trace hook is registered")


def _has_trace_hooks() -> bool:
    for dsl in target.cute_instances():
        scoped = getattr(dsl, "_scoped_trace_finalize_hooks", None)
        if getattr(dsl, "_trace_finalize_hooks", None) or (scoped and scoped.get()):
            return True
    return False
