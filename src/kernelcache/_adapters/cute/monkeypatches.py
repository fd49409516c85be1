"""Finds monkeypatches: the functions and classes that others have put inside CuTe DSL.

The scan does not enter the DSL, but the DSL calls these.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
from typing import Any

from kernelcache._adapters import constants, in_place, instances
from kernelcache._adapters.cute import swaps
from kernelcache.adapter import (
    Tables,
    Uncacheable,
    copies,
    copies_of,
    dict_versions,
    digest,
    is_library,
    require_copies,
    target,
)

# What holds a function, and where.
_HOLDERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools._lru_cache_wrapper: "__wrapped__",
}
# Its registries of code, besides that of the adapters of arguments.
# A test looks for more in the DSL.
REGISTRIES = {
    "cutlass.base_dsl.utils.tree_utils": "_node_types",
    "cutlass.base_dsl.compiler": "_OPTION_REGISTRY",
    "cutlass.experimental.task_scheduling.ir_emitters": "_emitters",
}
# What the DSL itself imports or generates.
_ITS_OWN = (
    "typing_extensions",
    "namedtuple_",
    "treelib",
    "packaging.",
    "google.",
    "_cutlass",
    "iket",
    "None",
    swaps.STAND_INS,
)

# Patches of these act on the trace, which the IR shows, or on a kernel once it is loaded. Any other
# may act on the back end.
_NOT_BACK_END = (
    *(
        "cutlass.base_dsl.runtime.jit_arg_adapters.JitArgAdapterRegistry.",
        "cutlass.cute.",
        "cutlass.utils",
        "cutlass.pipeline",
        "cutlass._mlir.dialects",
    ),
    *("cutlass.base_dsl.typing", "cutlass.base_dsl.ast_", "cutlass.base_dsl._mlir_helpers"),
    *("cutlass._mlir_helpers", "cutlass.base_dsl.jit_executor", "cutlass.jax"),
    *("cutlass.cutlass_dsl.cuda_jit_executor", "cutlass.base_dsl.utils.tree_utils._node_types"),
    "cutlass.experimental.task_scheduling.ir_emitters._emitters",
)
_HOOKED = "_kernelcache_hook"

_tables = Tables.of("cutlass")


@functools.cache
def _is_users(module: object) -> bool:
    name = str(module)
    return not is_library(name) and not name.startswith(_ITS_OWN)


def _patch_behind(value: Any) -> object | None:
    """What to scan, if `value` is or wraps a user's function."""
    inner = value
    for _ in range(8):
        if type(inner) is types.FunctionType:
            if _is_users(inner.__globals__.get("__name__")):
                return value  # type: ignore[no-any-return]
            if inner is value and _HOOKED in inner.__dict__:
                value = inner.__dict__[_HOOKED]
        inner = getattr(inner, _HOLDERS.get(type(inner), "__wrapped__"), None)
        if inner is None:
            break
    return None


def _patches_in(namespace: dict[Any, Any]) -> dict[Any, object]:
    found: dict[Any, object] = {}
    for name, value in [*namespace.items()]:
        if (kind := type(value)) is types.FunctionType or kind in _HOLDERS:
            if (patch := _patch_behind(value)) is not None:
                found[name] = patch
        elif issubclass(kind, type) and _is_users(value.__module__):
            found[name] = value
    return found


class _PatchSearch:
    """Looks only at the dicts that differ from their copies."""

    def __init__(self) -> None:
        own = copies_of("cutlass")
        self._count = len(own.namespaces)
        spaces = own.namespaces + own.registries
        self._namespaces = [copy.live for copy in spaces]
        self._versions = dict_versions.Versions(self._namespaces)
        self._versions.accept(now := self._versions.read())
        self._contents = None if now is not None else gc.get_referents(*self._namespaces)
        each = [(one, swaps.since(one) | _patches_in(one.live)) for one in copies.changed(spaces)]
        tables = list(_tables.changed().values())
        self._table_count = len(tables)
        found = {
            f"{copy.label}.{getattr(name, '__qualname__', name)}": patch
            for copy, named in (*constants.changed_tables(own.namespaces, tables), *each)
            for name, patch in named.items()
        }
        self._registered = _registered()
        self.found = (*((name, found[name]) for name in sorted(found)), *self._registered)

    def holds(self) -> bool:
        if len(copies_of("cutlass").namespaces) != self._count:
            return False
        if len(_tables.changed()) != self._table_count or _registered() != self._registered:
            return False
        if self._contents is None:
            return self._versions.unchanged(self._versions.read())
        try:  # one pass in C, since identical items compare at once
            return gc.get_referents(*self._namespaces) == self._contents
        except Exception:  # from some value's __eq__
            return False


def _registered() -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = []
    for module, name in REGISTRIES.items():
        table = getattr(sys.modules.get(module), name, ())
        for text, code in Tables.outside_code(table, lambda home: not _is_users(home)):
            found.append((f"{module}.{name}[{len(found)} {digest(text)[:8]}]", code))
    return found


_search: _PatchSearch | None = None


def found() -> tuple[tuple[str, object], ...]:
    global _search
    if _search is None or not _search.holds():
        _search = _PatchSearch()
    methods = instances.replaced_methods("cutlass", target.cute_instances())
    fields = instances.changed_fields("cutlass").items()
    return (*_search.found, *in_place.changed("cutlass", bool).items(), *methods, *fields)


def of_back_end() -> list[tuple[str, object]]:
    """Raises Uncacheable."""
    require_copies("cutlass")
    return [(name, patch) for name, patch in found() if not name.startswith(_NOT_BACK_END)]


def obstacle() -> str:
    try:
        require_copies("cutlass")
    except Uncacheable as error:
        return str(error)
    for dsl in target.cute_instances():
        scoped = getattr(dsl, "_scoped_trace_finalize_hooks", None)
        if getattr(dsl, "_trace_finalize_hooks", None) or (scoped and scoped.get()):
            return "a trace hook is registered"
    return ""
