"""Finds the functions and classes that others have put inside CuTe DSL.

The walk does not enter the DSL, but the DSL calls these. quack plants eight.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
from typing import TYPE_CHECKING, Any

from kernelcache._sources import packages

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk

_HOLDERS = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.partial: "func",
}
_CANDIDATES = {types.FunctionType, types.MethodType, functools._lru_cache_wrapper, *_HOLDERS}
# 3,500 generated classes of operations, which would triple the cost of looking.
_GENERATED = "cutlass._mlir."
# Holds the functions that turn a user's type into an argument.
_REGISTRY = ("cutlass.base_dsl.runtime.jit_arg_adapters", "JitArgAdapterRegistry")


class _Survey:
    def __init__(self) -> None:
        self.found: dict[str, object] = {}
        self._namespaces: list[dict[str, Any]] = []
        self._is_imported = "cutlass" in sys.modules
        for name, module in list(sys.modules.items()):
            if name.startswith("cutlass") and name[7:8] in ("", ".") and module is not None:
                self._module(name, vars(module))
        registry = getattr(sys.modules.get(_REGISTRY[0]), _REGISTRY[1], object)
        tables = [table for table in vars(registry).values() if type(table) is dict]
        for table in tables:
            tables += [inner for inner in table.values() if type(inner) is dict]
            self._namespace("adapter of", table, None)
        self._contents = gc.get_referents(*self._namespaces)

    def _module(self, name: str, namespace: dict[str, Any]) -> None:
        self._namespace(name, namespace, namespace)
        if name.startswith(_GENERATED):
            self._namespaces.pop()
            return
        for attribute, value in list(namespace.items()):
            if isinstance(value, type):
                if value.__module__ == name:
                    (members,) = gc.get_referents(vars(value))
                    self._namespace(f"{name}.{attribute}", members, namespace)
                elif packages.opaque(str(value.__module__)) is None and _is_users(value.__module__):
                    self.found[f"{name}.{attribute}"] = value

    def _namespace(
        self, owner: str, namespace: dict[Any, Any], home: dict[str, Any] | None
    ) -> None:
        self._namespaces.append(namespace)
        for name, value in list(namespace.items()):
            kind = type(value)
            if kind in _CANDIDATES and not (
                kind is types.FunctionType and value.__globals__ is home
            ):
                found = _foreign(value)
                if found is not None:
                    self.found[f"{owner}.{getattr(name, '__qualname__', name)}"] = found

    def holds(self) -> bool:
        """One pass in C over all that we looked at, since identical items compare at once."""
        try:
            return ("cutlass" in sys.modules) == self._is_imported and gc.get_referents(
                *self._namespaces
            ) == self._contents
        except Exception:
            return False


@functools.cache
def _is_users(module: str) -> bool:
    """Not the DSL's own imports from its dependencies, nor generated code."""
    return packages.opaque(module) is None and not module.startswith(
        ("typing_extensions", "namedtuple_", "treelib", "_cutlass", "None")
    )


def _foreign(value: Any) -> object | None:
    """What to walk, if `value` is or wraps a user's function."""
    inner = value
    for _ in range(8):
        if type(inner) is types.FunctionType:
            home = str(inner.__globals__.get("__name__"))
            if home.startswith("kernelcache.") and "_kernelcache_hook" in inner.__dict__:
                value = inner = inner.__dict__["_kernelcache_hook"]
                continue
            if _is_users(home):
                return value  # type: ignore[no-any-return]
        inner = getattr(
            inner,
            _HOLDERS.get(
                type(inner), "__func__" if type(inner) is types.MethodType else "__wrapped__"
            ),
            None,
        )
        if inner is None:
            break
    return None


_survey: _Survey | None = None


def _planted() -> dict[str, object]:
    global _survey
    if _survey is None or not _survey.holds():
        _survey = _Survey()
    return _survey.found


def add_roots(walk: Walk) -> None:
    for name, value in sorted(walk.guards.probe(_planted).items()):
        walk.bind(name, value, "code")
