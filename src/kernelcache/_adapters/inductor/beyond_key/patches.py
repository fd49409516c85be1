"""Finds monkeypatches with no outside code in them, by comparing a module with its source.

One of torch's functions may stand in another's place, or a constant may have another value.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
import types
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import torch

from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_CONSTANTS = (bool, int, float, str)


def of_torchs_own(owner: Any) -> dict[str, list[Any]]:
    """By place, for a module or a class."""
    is_class = isinstance(owner, type)
    module = str(owner.__module__ if is_class else owner.__name__)
    found = {}
    for name, value in list(vars(owner).items()):
        kind = type(value)
        if kind in _FUNCTIONS:
            is_misnamed = value.__name__ != name and not is_outside(home(value))
            if is_misnamed and _is_swap(owner, module, name, value):
                found[name] = f"{home(value)}.{value.__qualname__}"
        elif kind in _CONSTANTS and not is_class and _as_written(module, name) not in (None, value):
            found[name] = repr(value)
    prefix = f"{module}.{owner.__qualname__}" if is_class and found else module
    return {f"{prefix}.{name}": [text] for name, text in found.items()}


def is_imported(value: Any, owner: Any) -> bool:
    """Whether torch itself has put this there, from a package that it uses if that is installed."""
    module = str(owner.__module__ if isinstance(owner, type) else owner.__name__)
    return _imports(module, home(value).partition(".")[0])


@functools.cache
def _imports(module: str, package: str) -> bool:
    statement = rf"^ *(import|from) {re.escape(package)}\b"
    return package != "__main__" and re.search(statement, _source(module), re.MULTILINE) is not None


@functools.lru_cache(maxsize=4)
def _source(module: str) -> str:
    file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
    with contextlib.suppress(OSError):  # a build may come without its source
        return Path(file).read_text(encoding="utf-8") if file.endswith(".py") else ""
    return ""


def _is_swap(owner: Any, module: str, name: str, function: Any) -> bool:
    # A decorator's result has another name, and so has what a factory or a metaclass puts there.
    if "<" in function.__qualname__ or home(function) == "typing" or "_disabled_" in str(function):
        return False
    if owner is torch.Tensor:
        return f"{name} =" not in _source("torch._tensor")
    if owner is torch and name in vars(torch._C._VariableFunctionsClass):
        return True
    return _is_only_defined(module, name)


@functools.cache
def _is_only_defined(module: str, name: str) -> bool:
    """Whether the source gives that name by `def` or `import`, and never to another function."""
    text = _source(module)
    if f"{name} =" in text or f"as {name}" in text or f"{name}:" in text:
        return False
    if f"def {name}(" in text:
        return True
    # Where it is imported from, it may be an alias already.
    listed = re.findall(r"\nfrom (\S+) import (\([^)]*|.*)", text)
    origin = next((one for one, names in listed if name in re.split(r"\W+", names)), None)
    source = origin and resolve_name(origin, sys.modules[module].__package__)
    return bool(source) and source != module and _is_only_defined(source, name)


@functools.cache
def _as_written(module: str, name: str) -> object:
    """The literal that the source assigns once and for all, or None."""
    # A private name in lower case is state, which another of torch's modules may set.
    is_state = name.startswith("_") and not name.isupper()
    text = "" if is_state else _source(module)
    start = max(text.find(f"\n{name} = "), text.find(f"\n{name}: "))
    if start < 0 or text.count(f"{name} = ") + text.count(f"{name} += ") > 1:
        return None
    line = text[start + 1 : text.find("\n", start + 1)]
    with contextlib.suppress(ValueError, SyntaxError):
        return None if f"global {name}" in text else ast.literal_eval(line.partition(" = ")[2])
    return None
