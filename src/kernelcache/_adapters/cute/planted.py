"""Finds the functions and classes that others have put inside CuTe DSL.

The walk does not enter the DSL, but the DSL calls these. quack plants eight among 40,000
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

from kernelcache._runtime import target
from kernelcache._sources import packages
from kernelcache._sources.versions import Versions

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk

# What holds a function, and where.
_HOLDERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools._lru_cache_wrapper: "__wrapped__",
}
# Its 3,500 generated classes would triple the cost, and we look only at its modules.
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
# quack's compile workers plant a stand-in for the GPU that they cannot see.
_ITS_OWN += ("quack.cache.async_compile",)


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


def _planted_function(value: Any) -> object | None:
    """What to walk, if `value` is or wraps a user's function."""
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


class _Survey:
    def __init__(self) -> None:
        self._is_imported = "cutlass" in sys.modules
        modules = {
            name: vars(module)
            for name, module in list(sys.modules.items())
            if name[:7] == "cutlass" and name[7:8] in ("", ".") and module is not None
        }
        written = {
            name: names for name, names in modules.items() if not name.startswith(_GENERATED)
        }
        values = gc.get_referents(*written.values())
        metaclasses = [kind for kind in set(map(type, values)) if issubclass(kind, type)]
        classes = list({id(cls): cls for cls in _of_type(values, metaclasses)}.values())
        own = [cls for cls in classes if cls.__module__ in written]
        members = gc.get_referents(*map(vars, own))  # the dicts behind the read-only views
        registry = getattr(sys.modules.get(_REGISTRY[0]), _REGISTRY[1], object)
        tables = _of_type(list(vars(registry).values()), [dict])
        tables += _of_type(gc.get_referents(*tables), [dict])

        self._namespaces = [*modules.values(), *members, *tables]
        self._versions = Versions(self._namespaces)
        self._versions.accept(self._versions.read())
        values = self._contents = gc.get_referents(*self._namespaces)

        functions = list(set(_of_type(values, [types.FunctionType])))
        homes = map(methodcaller("get", "__name__"), map(attrgetter("__globals__"), functions))
        suspects = _from(functions, homes) + _from(
            functions, map(attrgetter("__module__"), functions)
        )
        suspects += _of_type(values, _HOLDERS)
        # Our own hooks may wrap a user's.
        suspects += getattr(sys.modules.get("kernelcache._adapters.hooks"), "installed", ())
        planted = {id(value): _planted_function(value) for value in suspects}
        planted |= {id(cls): cls for cls in _from(classes, map(attrgetter("__module__"), classes))}
        wanted = {identity for identity, value in planted.items() if value is not None}

        owners = [*modules, *(f"{cls.__module__}.{cls.__qualname__}" for cls in own)]
        self.found = {
            f"{owners[index] if index < len(owners) else 'adapter of'}."
            f"{getattr(name, '__qualname__', name)}": planted[id(value)]
            for index, namespace in enumerate(self._namespaces if wanted else ())
            if not wanted.isdisjoint(map(id, namespace.values()))
            for name, value in list(namespace.items())
            if id(value) in wanted
        }

    def holds(self) -> bool:
        if ("cutlass" in sys.modules) != self._is_imported:
            return False
        versions = self._versions.read()
        if self._versions.unchanged(versions):
            return True
        try:
            same = gc.get_referents(*self._namespaces) == self._contents
        except Exception:  # from some value's __eq__
            return False
        self._versions.accept(versions if same else None)
        return same


_survey: _Survey | None = None


def _planted() -> dict[str, object]:
    global _survey
    if _survey is None or not _survey.holds():
        _survey = _Survey()
    return _survey.found


def add_roots(walk: Walk) -> None:
    for name, value in sorted(walk.guards.probe(_planted).items()):
        walk.bind(name, value, "code")
    if walk.guards.probe(_has_trace_hooks):
        walk.give_up("a trace hook is registered")


def _has_trace_hooks() -> bool:
    for dsl in target.cute_instances():
        scoped = getattr(dsl, "_scoped_trace_finalize_hooks", None)
        if getattr(dsl, "_trace_finalize_hooks", None) or (scoped and scoped.get()):
            return True
    return False
