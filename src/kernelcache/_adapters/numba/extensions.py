"""Finds the code that others have put into numba: overloads, lowerings, models, monkeypatches."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from kernelcache._adapters.patches import Patches, UsersCode
from kernelcache.adapter import is_library

_REGISTRIES = [
    "Registry",
    "_Registry",
    "RewriteRegistry",
    "DataModelManager",
    "AsNumbaTypeRegistry",
]
# The deepest is an attribute's lowering: a tuple, a closure, a template, and its function.
_DEPTH = 6
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE

# Each entry holds outside code. Those that implement an outside function are under its id, and
# count only where that function is called. The others could take part in any compile.
for_function: dict[int, list[Any]] = {}
for_all: list[Any] = []

_tables: dict[int, Any] = {}
_sizes: dict[int, int] = {}
_modules: set[str] = set()
# By id. Holding an object keeps its id.
_entries: dict[tuple[int, int, int], Any] = {}
_known_code: dict[int, Any] = {}


def is_outside(code: Any) -> bool:
    """Of a function or a class. A wrapper's `__module__` may be a copy."""
    if type(code) is FunctionType:
        return not is_library(str(code.__globals__.get("__name__")))
    # Classes in C, such as numba's own and that of Cython's functions, name no package.
    home = str(code.__module__)
    is_native = not code.__flags__ & _MADE_AT_RUN_TIME or home.startswith("_cython_")
    return not is_native and not is_library(home)


def fields_of_template(template: type) -> dict[str, Any] | None:
    """What numba put into a class that it made for a decorator, without its memos."""
    bases = {base.__name__ for base in template.__mro__[1:]}
    if is_outside(template) or bases.isdisjoint(("FunctionTemplate", "AttributeTemplate")):
        return None
    memos = ("_cache", "_overloads", "_abc_impl", "__")
    return {name: one for name, one in vars(template).items() if not name.endswith(memos)}


def _parts(thing: Any) -> Any:
    if type(thing) is tuple:
        return thing
    if type(thing) is FunctionType:
        with contextlib.suppress(ValueError):  # a cell that is still empty
            return [cell.cell_contents for cell in thing.__closure__ or ()]
    if isinstance(thing, type):
        return [*(fields_of_template(thing) or {}).values(), *thing.__bases__]
    if isinstance(thing, functools.partial):
        return (thing.func, *thing.args, *thing.keywords.values())
    if isinstance(thing, staticmethod | classmethod | MethodType):
        return [thing.__func__]
    return [type(thing), *getattr(thing, "__dict__", {}).get("templates", ())]


def outside_code(thing: Any, depth: int = _DEPTH) -> Iterator[Any]:
    if isinstance(thing, FunctionType | type) and is_outside(thing):
        yield thing
    elif depth and thing is not object:
        for part in _parts(thing):
            yield from outside_code(part, depth - 1)


def _tables_of(value: Any) -> list[Any]:
    if type(value) is FunctionType and "dispatch" in vars(value):  # functools.singledispatch
        return [vars(value)["registry"]]
    if type(value).__name__ not in _REGISTRIES:
        return []
    fields = vars(value)
    if "rewrites" in fields:
        return [fields["rewrites"][kind] for kind in sorted(value._kinds)]
    return [
        one for name, one in fields.items() if name != "_cache" and isinstance(one, list | Mapping)
    ]


def _target(entry: Any) -> Any:
    """The function that an entry types or lowers, if it is for one."""
    if type(entry) is tuple:
        is_lowering = len(entry) == 3
        return entry[is_lowering]
    return getattr(entry, "key", None)


def _add(entry: Any, *, after_compile: bool) -> None:
    target = _target(entry)
    if type(target).__name__ in ("_Intrinsic", "JitClassType"):  # a caller's scan meets these
        return
    code = list(outside_code(entry))
    # An overload may register more while it runs. That follows from code which counts already,
    # and a process that finds everything in the cache would never see it.
    if after_compile and all(
        id(one) in _known_code or "<locals>" in one.__qualname__ for one in code
    ):
        return
    _known_code.update({id(one): one for one in code})
    if type(target) is FunctionType and is_outside(target):
        for_function.setdefault(id(target), []).append(entry)
    elif code:
        for_all.append(entry)


def update(contexts: tuple[Any, ...], *, after_compile: bool = False) -> None:
    """Looks at what has been registered since the last call. numba never unregisters."""
    found = [one for context in contexts for one in context._registries]
    for name in sorted(
        one for one in [*sys.modules] if one.startswith("numba.") and one not in _modules
    ):
        _modules.add(name)
        found += getattr(sys.modules.get(name), "__dict__", {}).values()
    _tables.update({id(table): table for value in found for table in _tables_of(value)})
    for place, table in _tables.items():
        if type(table) is list:
            new, _sizes[place] = table[_sizes.get(place, 0) :], len(table)
        else:  # a key may get another value
            pairs = {(place, id(key), id(value)): (key, value) for key, value in [*table.items()]}
            new = [pair for ids, pair in pairs.items() if ids not in _entries]
            _entries.update(pairs)
        for entry in new:
            _add(entry, after_compile=after_compile)


@functools.cache
def _usual_ufuncs() -> dict[Any, dict[str, Any]]:
    usual: dict[Any, dict[str, Any]] = {}
    sys.modules["numba.np.ufunc_db"]._fill_ufunc_db(usual)
    return usual


def _changed_ufuncs() -> list[UsersCode]:
    """numba fills its table of ufuncs' loops at the first use, so no copy of it exists."""
    table = getattr(sys.modules.get("numba.np.ufunc_db"), "_ufunc_db", None) or {}
    found = []
    for ufunc, loops in [*table.items()]:
        usual = _usual_ufuncs().get(ufunc, {})
        for name in sorted(loops.keys() | usual.keys()) if loops != usual else ():
            if _definition(loops.get(name)) != _definition(usual.get(name)):
                found.append(UsersCode(f"loop {name} of {ufunc.__name__}", loops.get(name)))
    return found


def _definition(loop: Any) -> object:
    """Some loops are closures, which each filling makes anew."""
    return (loop.__code__, _parts(loop)) if type(loop) is FunctionType else loop


def _unregistered_lowerings() -> Iterator[UsersCode]:
    """Those that the CPU's context has for a function, and that no registry gave it."""
    fields = vars(sys.modules["numba.core.registry"].cpu_target)
    if (context := fields.get("_toplevel_target_context")) is None:
        return
    entries = (one for registry in context._registries for one in registry.functions)
    usual = {(function, id(code)) for code, function, _ in entries}
    # numba adds those of the program's compiled functions, ufuncs and stencils directly.
    for function in {function for function, _ in usual}:
        for _, code in getattr(context._defns.get(function), "versions", ()):
            if (function, id(code)) not in usual:
                yield UsersCode(f"lowering of {getattr(function, '__name__', function)}", code)


def _conversions(manager: Any, types: list[Any]) -> dict[str, object]:
    return {f"{a} to {b}": manager.check_compatible(a, b) for a in types for b in types}


@functools.cache
def _usual_conversions() -> tuple[list[Any], dict[str, object]]:
    rules = sys.modules["numba.core.typeconv.rules"]
    rules._init_casting_rules(manager := rules.TypeManager())
    return (types := list(manager._types)), _conversions(manager, types)


def _changed_conversions() -> list[UsersCode]:
    """Native code keeps the rules by which one type of number becomes another."""
    types, usual = _usual_conversions()
    now = _conversions(sys.modules["numba.core.typeconv.rules"].default_type_manager, types)
    changed = sorted(name for name in now if now[name] != usual[name])
    return [UsersCode(f"conversion of {name}", str(now[name])) for name in changed]


class _NumbasPatches(Patches):
    """Without what numba does to itself in a compile, which a process with hits never sees."""

    def found(self) -> list[UsersCode]:
        native = getattr(sys.modules["llvmlite.binding.ffi"].lib, "_fntab", {})
        self._registries["llvmlite.binding.ffi.lib._fntab"] = {
            name: one for name, one in [*native.items()] if type(one).__name__ != "_lib_fn_wrapper"
        }
        more = _changed_ufuncs() + sorted(_unregistered_lowerings(), key=lambda one: one.label)
        return (
            [one for one in super().found() if self._is_real(one)] + more + _changed_conversions()
        )

    def _is_real(self, patch: UsersCode) -> bool:
        is_own = isinstance(patch.root, FunctionType | type) and not is_outside(patch.root)
        return not (is_own and patch.root.__module__.startswith("numba.cuda"))


# The settings, whose module has several names, count by value, and the counter is ours.
patches = _NumbasPatches(
    ["numba", "llvmlite"], lambda name: not re.search(r"\.config\b|_unique_ids", name)
)
# What we know of the program's calls of llvmlite's `set_option`. LLVM does not tell its options.
llvm_options: list[str] = []
