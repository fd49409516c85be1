"""Describes functions of all kinds: a user's, an opaque package's, wrappers and native code."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

from kernelcache._host import target
from kernelcache._inputs.files import packages
from kernelcache._inputs.python import internals, known
from kernelcache._inputs.python.scan import Scan, Undescribable, is_bookkeeping, settings

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# The attributes that these wrappers come with.
_OF_CACHE = ("cache", "cache_info", "cache_clear", "cache_parameters")
_OF_DISPATCHER = ("register", "dispatch", "registry", "_clear_cache")


def named(scan: Scan, thing: Any) -> str | None:
    """A function or class of an opaque package counts by its name."""
    package = internals.known_by_name(thing, getattr(thing, "__module__", None))
    if package is None:
        return None
    scan.packages.add(package)
    scan.names.update((thing.__name__, thing.__module__))
    if package in settings.PACKAGES:
        settings.add_function(scan, f"{thing.__module__}.{thing.__name__}", thing)
    is_lambda = thing.__name__ == "<lambda>"  # a module may have many
    line = f":{scan.guards.attribute(thing, '__code__').co_firstlineno}" if is_lambda else ""
    return f"{thing.__module__}.{thing.__qualname__}{line}"


def native_code(scan: Scan, thing: Any) -> str | None:
    """A function or class from an extension module counts by that module's file."""
    if (found := scan.guards.once(internals.native_files, thing)) is None:
        return None
    module, paths = found
    if not paths:
        raise Undescribable(f", native code whose file in {module} is unknown")
    for path in paths:
        scan.file(path, module)
    return f"{module}.{scan.guards.fixed(thing, '__qualname__', thing.__name__)}"


def _function(scan: Scan, function: types.FunctionType) -> str:
    home = str(function.__globals__.get("__name__"))
    package = packages.opaque(home)
    if package is None:
        # quack's cache is skipped like ours: its counters and kernels are no inputs.
        if home.endswith("quack.cache.jit") and scan.guards.fixed(function, "cache_info", None):
            return scan.describe(scan.guards.fixed(function, "__wrapped__"))
        return scan.function(function)
    if name := named(scan, function):
        return name
    # A decorator's wrapper: what counts is what it holds.
    scan.packages.add(package)
    attributes = dict(scan.guards.mapping(function.__dict__))
    if home.startswith("kernelcache.") and "_kernelcache" in attributes:
        return scan.describe(attributes["_kernelcache"]) + scan.extras(function, _OF_CACHE)
    if home == "functools" and "registry" in attributes:  # singledispatch, without its memo
        registry = scan.describe(attributes["registry"])
        return f"singledispatch({registry}){scan.extras(function, _OF_DISPATCHER)}"
    held = [scan.cell(cell) for cell in function.__closure__ or ()]
    own = [(name, value) for name, value in attributes.items() if not is_bookkeeping(name)]
    holds = f"{scan.join((*held, function.__defaults__))}; {scan.pairs(own, '.{}')}"
    return f"{home}.{function.__code__.co_name}({holds})"


def _builtin(scan: Scan, function: Any) -> str:
    owner = scan.guards.fixed(function, "__self__")
    if known.owner_of(function) is not None:
        if type(owner) is list and function.__name__ == "append":
            return "list.append"
        name = None if isinstance(owner, _CONTAINERS) else named(scan, function)
        return name or f"{scan.describe(owner)}.{function.__name__}"
    if function.__module__ is None and owner is None:
        return str(function.__qualname__)
    return _native(scan, function)


def _native(scan: Scan, function: Any) -> str:
    return named(scan, function) or str(native_code(scan, function))


def _memo(scan: Scan, memo: Any) -> str:
    wrapped = scan.guards.fixed(memo, "__wrapped__")
    variable = target.RESOLVERS.get((memo.__module__.rpartition("_vendor.")[2], memo.__name__))
    if variable:
        return _resolver(scan, memo, variable)
    if name := named(scan, memo):
        return name
    scan.memos.append((scan.binding, memo))
    scan.guards.mapping(scan.guards.once(internals.memo_table, memo))
    return f"lru_cache({scan.describe(wrapped)}){scan.extras(memo, _OF_CACHE)}"


def _resolver(scan: Scan, memo: Any, variable: str) -> str:
    """It asks the GPU only where its variable is unset, so it counts as that variable."""
    scan.strings.add(variable)
    code = scan.guards.fixed(memo.__wrapped__, "__code__")
    scan.file(code.co_filename, memo.__module__, is_loaded=True)
    return f"{memo.__name__}{scan.guards.ask(internals.other_targets, memo, variable)}"


_BY_TYPE: dict[type, Callable[[Scan, Any], str]] = {
    types.FunctionType: _function,
    types.BuiltinFunctionType: _builtin,
    functools._lru_cache_wrapper: _memo,
}
_NATIVE = ("cython_function_or_method", "fused_cython_function", "nb_func", "nb_method")


def describe(scan: Scan, value: Any) -> str | None:
    """None unless it is a function."""
    kind = type(value)
    describer = _BY_TYPE.get(kind, _native if kind.__name__ in _NATIVE else None)
    if describer is None:
        return None
    if kind is not types.FunctionType:  # whose names are always part of a plan
        for name in ("__module__", "__qualname__", "__name__"):
            scan.guards.fixed(value, name)
    return describer(scan, value)
