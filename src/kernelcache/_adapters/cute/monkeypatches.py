"""Finds monkeypatches: the functions and classes that others have put inside CuTe DSL.

The scan does not enter the DSL, but the DSL calls these. quack adds eight among 40,000
names, so the search keeps its loops in C.
"""

from __future__ import annotations

import bisect
import functools
import gc
import sys
import types
from collections.abc import Collection, Iterable
from itertools import accumulate, chain, compress, count, repeat
from operator import attrgetter
from typing import Any

from kernelcache._adapters import in_place, instances
from kernelcache._adapters.cute import swaps
from kernelcache.adapter import Tables, copies, dict_versions, digest, is_library, target

# What holds a function, and where.
_HOLDERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools._lru_cache_wrapper: "__wrapped__",
}
_GENERATED = "cutlass._mlir."
# Holds the functions that turn a user's type into an argument.
_REGISTRY = ("cutlass.base_dsl.runtime.jit_arg_adapters", "JitArgAdapterRegistry")
# Its other registries of code. A test looks for more in the DSL.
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
    *("adapters ", "cutlass.cute.", "cutlass.utils", "cutlass.pipeline", "cutlass._mlir.dialects"),
    *("cutlass.base_dsl.typing", "cutlass.base_dsl.ast_", "cutlass.base_dsl._mlir_helpers"),
    *("cutlass._mlir_helpers", "cutlass.base_dsl.jit_executor", "cutlass.jax"),
    *("cutlass.cutlass_dsl.cuda_jit_executor", "cutlass.base_dsl.utils.tree_utils._node_types"),
    "cutlass.experimental.task_scheduling.ir_emitters._emitters",
)
_HOOKED = "_kernelcache_hook"

_imported_at = 0
_tables = Tables.of("cutlass")
# By the id of each dict: the dict, and its copy from right after the DSL's import.
_copies: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
# By their ids: all classes that the DSL's modules held then.
_classes_at_import: dict[int, Any] = {}
_module_of = attrgetter("__module__")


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


def note_import(cutlass: types.ModuleType) -> None:
    """Right after the DSL's import, no patch is in it, unless some import hook has put one there.

    So a dict that has not changed since then needs no search, which saves three quarters of it.
    """
    global _imported_at
    if getattr(cutlass.__spec__, "_initializing", False) and copies.are_taken("cutlass"):
        owners = _namespaces(_classes_at_import)
        _copies.update({id(one): (one, one.copy()) for _, one in owners})
        _watch_tables(owners)
        _imported_at = dict_versions.now()


def _watch_tables(owners: Iterable[tuple[Any, dict[Any, Any]]]) -> None:
    skipped = (_GENERATED, "adapters ", *swaps.unused_modules())
    _tables.watch(one for at, one in owners if type(at) is not str or not at.startswith(skipped))


def _classes_in(namespaces: Iterable[dict[Any, Any]]) -> dict[int, Any]:
    values = gc.get_referents(*namespaces)
    held = compress(values, map(issubclass, map(type, values), repeat(type)))
    classes = [cls for cls in held if _is_searched(cls.__qualname__)]
    return dict(zip(map(id, classes), classes, strict=True))


def _is_searched(name: str) -> bool:
    """MLIR's `Context` shapes no code, and quack replaces it by a subclass with no threads."""
    return not copies.is_unused(name) and name != "_site_initialize.<locals>.Context"


def _patches_in(namespaces: list[dict[Any, Any]]) -> dict[int, dict[Any, object]]:
    """By the id of their dict, then by name."""
    held = list(chain.from_iterable(map(dict.values, namespaces)))
    ids = list(map(id, held))
    values = list(dict(zip(ids, held, strict=True)).values())
    kinds = list(map(type, values))

    def of_type(wanted: Collection[type]) -> list[Any]:
        return list(compress(values, map(wanted.__contains__, kinds)))

    def of_users(things: list[Any], modules: Iterable[object]) -> Iterable[Any]:
        modules = list(modules)
        users = set(filter(_is_users, set(modules)))
        return compress(things, map(users.__contains__, modules)) if users else ()

    functions = of_type({types.FunctionType})
    classes = of_type({kind for kind in set(kinds) if issubclass(kind, type)})
    homes = map(dict.get, map(attrgetter("__globals__"), functions), repeat("__name__"))
    suspects = chain(
        of_users(functions, homes),
        of_users(functions, map(_module_of, functions)),
        of_type(_HOLDERS),
        # Our own hooks may wrap a user's function.
        compress(functions, map(hasattr, functions, repeat(_HOOKED))),
    )
    patches = {id(value): found for value in suspects if (found := _patch_behind(value))}
    patches |= {id(cls): cls for cls in of_users(classes, map(_module_of, classes))}
    places = compress(count(), map(patches.__contains__, ids)) if patches else ()
    ends = list(accumulate(map(len, namespaces)))
    patched = {bisect.bisect(ends, place) for place in places}
    return {
        id(namespace): {
            name: patches[id(v)] for name, v in [*namespace.items()] if id(v) in patches
        }
        for namespace in map(namespaces.__getitem__, patched)
    }


def _swaps_in(owner: Any, namespace: dict[Any, Any]) -> dict[Any, object]:
    copy = _copies[id(namespace)][1]
    return swaps.replaced_tables(owner, copy, namespace) | swaps.since(owner, copy, namespace)


def _untouched(owners: list[Any], ids: set[int], versions: dict[int, int]) -> set[int]:
    """Those of these dicts that are a generated class's, and are as its module's import left them.

    Searching the 1,800 classes would double the time of a first hit.
    """
    classes = ((owner, id(one)) for owner, one in owners if id(one) in ids)
    return {
        key
        for cls, key in classes
        if type(cls) is not str and versions[key] < _version_at_end(cls.__module__)
    }


@functools.cache
def _version_at_end(module: str) -> int:
    """A generated module ends with a function, whose keyword defaults are its last new dict."""
    values = vars(sys.modules[module]).values() if module.endswith("_ops_gen") else ()
    own = [one for one in values if getattr(one, "__module__", "") == module]
    last = getattr(own[-1], "__kwdefaults__", None) if own else None
    version = dict_versions.Versions([last] if last else []).read()
    return int.from_bytes(version or b"", sys.byteorder)


class _PatchSearch:
    """Looks only at the dicts that are new or have changed since an `earlier` search."""

    def __init__(self, earlier: _PatchSearch | None) -> None:
        self._is_imported = "cutlass" in sys.modules
        owners = _namespaces(_classes_at_import.copy())
        self._namespaces = [namespace for _, namespace in owners]
        self._versions = dict_versions.Versions(self._namespaces)
        self._versions.accept(now := self._versions.read())
        self._contents = None if now is not None else gc.get_referents(*self._namespaces)
        counters = memoryview(now).cast("Q") if now else repeat(sys.maxsize)
        self._at = dict(zip(map(id, self._namespaces), counters, strict=False))
        searched = earlier._at if earlier and now else {}
        changed = {k for k, at in self._at.items() if at > _imported_at and searched.get(k) != at}
        changed -= _untouched(owners, changed - _copies.keys(), self._at)
        known = earlier._patches if earlier else {}
        self._patches: dict[int, dict[Any, object]] = {
            key: known[key] for key in known.keys() - changed
        } | _patches_in([one for one in self._namespaces if id(one) in changed])
        new, copied = changed - _copies.keys(), changed & _copies.keys()
        for owner, namespace in owners:
            if id(namespace) in copied and (swapped := _swaps_in(owner, namespace)):
                self._patches[id(namespace)] = swapped | self._patches.get(id(namespace), {})
        late = [(owner, id(one)) for owner, one in owners if id(one) in new]
        for index, name, swap in swaps.against_source([owner for owner, _ in late]):
            self._patches.setdefault(late[index][1], {}).setdefault(name, swap)
        _watch_tables(pair for pair in owners if id(pair[1]) in new)
        tables = list(_tables.changed().values())
        self._table_count = len(tables)
        for key, name, table in swaps.among_tables(owners, tables):
            self._patches.setdefault(key, {}).setdefault(name, table)
        found = {
            f"{_label(owner)}.{getattr(name, '__qualname__', name)}": patch
            for owner, namespace in owners
            if id(namespace) in self._patches
            for name, patch in self._patches[id(namespace)].items()
        }
        self._registered = _registered()
        self.found = (*((name, found[name]) for name in sorted(found)), *self._registered)

    def holds(self) -> bool:
        if ("cutlass" in sys.modules) != self._is_imported:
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


def _namespaces(classes: dict[int, Any]) -> list[tuple[Any, dict[Any, Any]]]:
    """The dicts of the DSL's modules, classes and registry, each after its name or class.

    `classes` has those from the DSL's import, and gets those of modules that have changed since.
    """
    names = list(sys.modules)
    modules = {
        name: vars(module)
        for name in compress(names, map(str.startswith, names, repeat("cutlass")))
        if name[7:8] in ("", ".") and (module := sys.modules.get(name))
    }
    classes |= _classes_in(dict_versions.changed_since(_imported_at, modules.values()))
    is_own = map(modules.__contains__, map(_module_of, classes.values()))
    own = list(compress(classes.values(), is_own))
    registry = getattr(sys.modules.get(_REGISTRY[0]), _REGISTRY[1], object)
    tables = [value for value in vars(registry).values() if type(value) is dict]
    tables += [value for value in gc.get_referents(*tables) if type(value) is dict]
    return [
        *modules.items(),
        # The dicts behind the read-only views.
        *zip(own, gc.get_referents(*map(vars, own)), strict=True),
        *((f"adapters {index}", table) for index, table in enumerate(tables)),
    ]


def _label(owner: Any) -> str:
    return owner if type(owner) is str else f"{owner.__module__}.{owner.__qualname__}"


_search: _PatchSearch | None = None


def found() -> tuple[tuple[str, object], ...]:
    global _search
    if _search is None or not _search.holds():
        _search = _PatchSearch(_search)
    methods = instances.replaced_methods("cutlass", target.cute_instances())
    return (*_search.found, *in_place.changed("cutlass", bool).items(), *methods)


def of_back_end() -> list[tuple[str, object]]:
    return [(name, patch) for name, patch in found() if not name.startswith(_NOT_BACK_END)]


def obstacle() -> str:
    for dsl in target.cute_instances():
        scoped = getattr(dsl, "_scoped_trace_finalize_hooks", None)
        if getattr(dsl, "_trace_finalize_hooks", None) or (scoped and scoped.get()):
            return "a trace hook is registered"
    return ""
