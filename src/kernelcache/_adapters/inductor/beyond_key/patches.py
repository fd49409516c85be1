"""Finds monkeypatches with no outside code in them, where no search for such code looks.

One of torch's functions may stand in another's place, or a constant may have another value. The
compiler's modules are compared with their copies, and all of torch's with their source.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from kernelcache._adapters import as_written, constants, in_place, instances, patches
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Tables, copies, copies_of, digest, functions, require_copies

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_COMPILER = tuple(f"torch._{name}" for name in ("inductor", "functorch", "decomp", "refs", "prims"))
# Decorators and sets fill these tables, in no fixed order. `held` sees those that a compile uses.
_DECOMPOSITIONS = ("torch._decomp", "torch._functorch.compilers.default_decompositions")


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


def rearranged() -> dict[str, str]:
    """Key parts for what a program has changed in the compiler. Raises Uncacheable."""
    found, fields = rearranged_in(_COMPILER), instances.changed_fields("torch").items()
    return found | {f"field {name}": text for name, text in fields if _is_compiler(name)}


def rearranged_in(modules: tuple[str, ...]) -> dict[str, str]:
    """Those for the tables and values of the modules and classes below these packages."""
    require_copies("torch")
    spaces = [copy for copy in copies_of("torch").namespaces if copy.place.startswith(modules)]
    tables = constants.changed_tables(spaces, Tables.of("torch").changed().values())
    found = {
        f"table {copy.label}.{name}": _digest(value)
        for copy, each in tables
        for name, value in each.items()
        if not f"{copy.place}.{name}".startswith(_DECOMPOSITIONS)
    }
    for copy in copies.changed(spaces):
        for name, value in patches.rebound(copy).items():
            if _is_rearranged(copy, name, value):
                found[f"value of {copy.label}.{name}"] = _digest(value)
    return found


def _digest(value: Any) -> str:
    from kernelcache.adapter import outlines

    return digest([Tables.text(value), outlines.text_of(value)])[:32]


def _is_rearranged(copy: copies.Copy, name: str, value: Any) -> bool:
    """Outside code counts by what it reaches, and Inductor's options by their values."""
    if name not in copy.first or type(copy.owner).__name__.startswith("ConfigModule"):
        return False
    if callable(functions.unhooked(copy.first[name])):
        return not is_outside(home(value))
    return not constants.is_set_elsewhere(copy.module, name)


def definitions() -> dict[str, Any]:
    """By name, what each function holds whose code, defaults or closure were changed."""
    changed = in_place.changed("torch", _is_compiler)
    return {f"definition of {name}": parts for name, parts in changed.items()}


def _is_compiler(name: str) -> bool:
    return name.startswith(_COMPILER)


def _text(value: Any) -> str:
    value = getattr(value, "__func__", value)
    return f"{home(value)}.{getattr(value, '__qualname__', '')}" if callable(value) else repr(value)


def is_imported(value: Any, owner: Any) -> bool:
    """Whether torch itself has put this there, from a package that it uses if that is installed."""
    module = str(owner.__module__ if isinstance(owner, type) else owner.__name__)
    return as_written.imports(module, home(value).partition(".")[0])


def _is_swap(owner: Any, module: str, name: str, function: Any) -> bool:
    # A decorator's result has another name, and so has what a factory or a metaclass puts there.
    if "<" in function.__qualname__ or home(function) == "typing" or "_disabled_" in str(function):
        return False
    if owner is torch.Tensor:
        return f"{name} =" not in as_written.text_of("torch._tensor")
    if owner is torch and name in vars(torch._C._VariableFunctionsClass):
        return True
    return as_written.is_only_defined(module, name)
