"""Describes functions of all kinds: a user's, an opaque package's, wrappers and native code."""

from __future__ import annotations

import collections
import functools
import re
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelcache._base import target
from kernelcache._inputs import packages
from kernelcache._inputs.python import settings
from kernelcache._inputs.python.library_objects import Undescribable, memo_items, memo_table
from kernelcache._inputs.python.ownership import is_bookkeeping, is_native, known_by_name

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan
    from kernelcache._inputs.python.values import Values

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# The attributes that these wrappers come with.
_OF_CACHE = ("cache", "cache_info", "cache_clear", "cache_parameters")
_OF_DISPATCHER = ("register", "dispatch", "registry", "_clear_cache")


def named(scan: Scan, thing: Any) -> str | None:
    """A function or class of an opaque package counts by its name."""
    package = known_by_name(thing, getattr(thing, "__module__", None))
    if package is None:
        return None
    scan.packages.add(package)
    scan.names.update((thing.__name__, thing.__module__))
    if package in settings.PACKAGES:
        scan.settings.add_function(scan, f"{thing.__module__}.{thing.__name__}", thing)
    return f"{thing.__module__}.{thing.__qualname__}"


def native_code(scan: Scan, thing: Any) -> str | None:
    """A function or class from an extension module counts by that module's file."""
    if isinstance(thing, type) and not is_native(thing, inherited=False):
        return None
    module = getattr(thing, "__module__", None) or getattr(
        getattr(thing, "__self__", None), "__name__", None
    )
    own = getattr(sys.modules.get(str(module)), "__file__", None)
    for path in [own] if isinstance(own, str) and own.endswith(".so") else _extensions(str(module)):
        scan.file(path, module)
    return f"{module}.{getattr(thing, '__qualname__', thing.__name__)}"


def _extensions(module: str) -> list[str]:
    top = module.partition(".")[0]
    paths = sorted(
        path
        for name, loaded in list(sys.modules.items())
        if name.partition(".")[0].lstrip("_") == top.lstrip("_")
        and (path := str(getattr(loaded, "__dict__", {}).get("__file__"))).endswith(".so")
    )
    if not paths:
        raise Undescribable(f", native code whose file in {module} is unknown")
    return paths


def _function(values: Values, function: types.FunctionType) -> str:
    scan, home = values.scan, str(function.__globals__.get("__name__"))
    package = packages.opaque(home)
    if package is None:
        # quack's cache is skipped like ours: its counters and kernels are no inputs.
        if home.endswith("quack.cache.jit") and "cache_info" in function.__dict__:
            return values.describe(vars(function)["__wrapped__"])
        return scan.function(function)
    if name := named(scan, function):
        return name
    # A decorator's wrapper: what counts is what it holds.
    scan.packages.add(package)
    attributes = dict(scan.guards.namespace(function.__dict__))
    if home.startswith("kernelcache.") and "_kernelcache" in attributes:
        return values.describe(attributes["_kernelcache"]) + values.extras(function, _OF_CACHE)
    if home == "functools" and "registry" in attributes:  # singledispatch, without its memo
        registry = values.describe(attributes["registry"])
        return f"singledispatch({registry}){values.extras(function, _OF_DISPATCHER)}"
    held = [scan.cell(cell) for cell in function.__closure__ or ()]
    own = [(name, value) for name, value in attributes.items() if not is_bookkeeping(name)]
    holds = f"{values.join((*held, function.__defaults__))}; {values.pairs(own, '.{}')}"
    return f"{home}.{function.__code__.co_name}({holds})"


def _builtin(values: Values, function: Any) -> str:
    scan, owner = values.scan, function.__self__
    if (
        owner is not None
        and not isinstance(owner, types.ModuleType)
        and type(owner).__name__ != "PyCapsule"
    ):
        if type(owner) is list and function.__name__ == "append":
            return "list.append"
        name = None if isinstance(owner, _CONTAINERS) else named(scan, function)
        return name or f"{values.describe(owner)}.{function.__name__}"
    if function.__module__ is None and owner is None:
        return str(function.__qualname__)
    return _native(values, function)


def _native(values: Values, function: Any) -> str:
    return named(values.scan, function) or str(native_code(values.scan, function))


def _memo(values: Values, memo: Any) -> str:
    scan = values.scan
    variable = target.RESOLVERS.get((memo.__module__.rpartition("_vendor.")[2], memo.__name__))
    if variable:
        return _resolver(scan, memo, variable)
    if name := named(scan, memo):
        return name
    scan.memos.append((values.name, memo))
    scan.guards.mapping(memo_table(memo))
    return f"lru_cache({values.describe(memo.__wrapped__)}){values.extras(memo, _OF_CACHE)}"


def _resolver(scan: Scan, memo: Any, variable: str) -> str:
    """It asks the GPU only where its variable is unset, so it counts as that variable."""
    scan.strings.add(variable)
    scan.file(memo.__wrapped__.__code__.co_filename, memo.__module__, scan.loaded_file_guards)

    def outdated() -> list[str]:
        held = {re.sub(r"\D", "", str(value)) for _, value in memo_items(memo)}
        return sorted(held - {re.sub(r"\D", "", target.resolved(variable))} if held else ())

    return f"{memo.__name__}{scan.guards.probe(outdated)}"


_BY_TYPE: dict[type, Callable[[Values, Any], str]] = {
    types.FunctionType: _function,
    types.BuiltinFunctionType: _builtin,
    functools._lru_cache_wrapper: _memo,
}
_NATIVE = ("cython_function_or_method", "fused_cython_function", "nb_func", "nb_method")


def describe(values: Values, value: Any) -> str | None:
    """None unless it is a function."""
    kind = type(value)
    if kind in _BY_TYPE:
        return _BY_TYPE[kind](values, value)
    return _native(values, value) if kind.__name__ in _NATIVE else None
