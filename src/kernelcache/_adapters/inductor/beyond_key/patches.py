"""Finds monkeypatches with no outside code in them, by comparing a module with its source.

One of torch's functions may stand in another's place, or a constant may have another value.
"""

from __future__ import annotations

import functools
import re
import sys
import types
from importlib.util import resolve_name
from typing import Any

import torch

from kernelcache._adapters import as_computed, as_written, in_place, instances, outside_sources
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Tables, digest

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_COMPILER = tuple(f"torch._{name}" for name in ("inductor", "functorch", "decomp", "refs", "prims"))


def of_torchs_own(owner: Any) -> dict[str, list[Any]]:
    """By place, for a module or a class."""
    is_class = isinstance(owner, type)
    module = str(owner.__module__ if is_class else owner.__name__)
    swaps = as_written.differences(owner).items()
    found = {name: _text(value) for name, value in swaps if not is_outside(home(value))}
    for name, value in list(vars(owner).items()):
        value = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(value) in _FUNCTIONS:
            is_misnamed = value.__name__ != name and not is_outside(home(value))
            if is_misnamed and _is_swap(owner, module, name, value):
                found[name] = _text(value)
    prefix = f"{module}.{owner.__qualname__}" if is_class and found else module
    stand_ins = {name: [one] for name, one in swaps if as_written.is_stand_in(one)}
    return {f"{prefix}.{name}": [text, *stand_ins.get(name, ())] for name, text in found.items()}


def tables() -> dict[str, str]:
    """Key parts for those of Inductor's tables and objects that a program has changed."""
    found = {}
    for module in [name for name in list(sys.modules) if name.startswith("torch._inductor.")]:
        owner = sys.modules[module]
        for name, expected in _tables_in(module).items():
            if expected is None and not outside_sources.may_differ(owner, module, name):
                continue
            now = Tables.text(getattr(owner, name, None))
            if now != expected and as_computed.is_constant(module, name):
                found[f"table {module}.{name}"] = digest(now)[:32]
        for name, value in _objects_in(module).items():
            fields = instances.changed_fields(name, value).items()
            found |= {f"field {module}.{name}.{field}": repr(now) for field, now in fields}
    return found


@functools.cache
def _objects_in(module: str) -> dict[str, Any]:
    """Those that it defines, unless Inductor has generated the module."""
    is_plain = type(owner := sys.modules[module]) is types.ModuleType and owner.__spec__
    held = instances.held_by("torch", vars(owner)) if is_plain else {}
    own = {name: one for name, one in held.items() if _is_compiler(type(one).__module__)}
    return {name: one for name, one in own.items() if f"\n{name} = " in as_written.text_of(module)}


def definitions() -> dict[str, Any]:
    """By name, what each function holds whose code, defaults or closure were changed."""
    changed = in_place.changed("torch", _is_compiler)
    return {f"definition of {name}": parts for name, parts in changed.items()}


@functools.cache
def _tables_in(name: str) -> dict[str, str | None]:
    if type(module := sys.modules[name]) is not types.ModuleType:
        return {}
    # Most modules only import their tables.
    held = [n for n, one in [*vars(module).items()] if type(one) in Tables.KINDS and n[-1:] != "_"]
    is_defined = held and any(f"\n{one}" in as_written.text_of(name) for one in held)
    expected = as_computed.expected(module) if is_defined else {}
    return {one: text for one, text in expected.items() if one in held}


def _is_compiler(name: str) -> bool:
    return name.startswith(_COMPILER)


def _text(value: Any) -> str:
    value = getattr(value, "__func__", value)
    return f"{home(value)}.{getattr(value, '__qualname__', '')}" if callable(value) else repr(value)


def is_imported(value: Any, owner: Any) -> bool:
    """Whether torch itself has put this there, from a package that it uses if that is installed."""
    module = str(owner.__module__ if isinstance(owner, type) else owner.__name__)
    return _imports(module, home(value).partition(".")[0])


@functools.cache
def _imports(module: str, package: str) -> bool:
    statement = rf"^ *(import|from) {re.escape(package)}\b"
    return (
        package != "__main__"
        and re.search(statement, as_written.text_of(module), re.MULTILINE) is not None
    )


def _is_swap(owner: Any, module: str, name: str, function: Any) -> bool:
    # A decorator's result has another name, and so has what a factory or a metaclass puts there.
    if "<" in function.__qualname__ or home(function) == "typing" or "_disabled_" in str(function):
        return False
    if owner is torch.Tensor:
        return f"{name} =" not in as_written.text_of("torch._tensor")
    if owner is torch and name in vars(torch._C._VariableFunctionsClass):
        return True
    return _is_only_defined(module, name)


@functools.cache
def _is_only_defined(module: str, name: str) -> bool:
    """Whether the source gives that name by `def` or `import`, and never to another function."""
    text = as_written.text_of(module)
    if f"{name} =" in text or f"as {name}" in text or f"{name}:" in text:
        return False
    if f"def {name}(" in text:
        return True
    # Where it is imported from, it may be an alias already.
    listed = re.findall(r"\nfrom (\S+) import (\([^)]*|.*)", text)
    origin = next((one for one, names in listed if name in re.split(r"\W+", names)), None)
    source = origin and resolve_name(origin, sys.modules[module].__package__)
    return bool(source) and source != module and _is_only_defined(source, name)
