"""Whose code a function or class is: an opaque package's, an extension's, or the user's."""

from __future__ import annotations

import gc
import sys
import types
import typing
from typing import Any

from kernelcache._inputs.files import packages
from kernelcache._model.encoding import module_name

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_BOOKKEEPING = (
    *("_dsl_", "_decorator_location", "_preprocessed", "_original_code", "__pyir_", "_pyir_"),
    *("set_name_prefix", "_kernelcache", "__signature__"),
)


def is_bookkeeping(attribute: str) -> bool:
    """Whether a function's attribute is a DSL's or ours."""
    return attribute.startswith(_BOOKKEEPING)


def class_dict(cls: type) -> dict[str, Any]:
    """The dict behind the read-only view."""
    return gc.get_referents(vars(cls))[0]  # type: ignore[no-any-return]


def known_by_name(thing: Any, module: object) -> str | None:
    """The opaque package that defines `thing` once and for all, under its own name."""
    package = packages.opaque(module) if isinstance(module, str) else None
    if package is None or "<locals>" in thing.__qualname__:
        return None
    if isinstance(thing, type):
        found: Any = sys.modules.get(str(module))
        for name in thing.__qualname__.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return package if found is thing or is_native(thing, inherited=False) else None
    # A wrapper takes the name of what it wraps, so its own code must be opaque too.
    home = getattr(thing, "__globals__", {"__name__": module}).get("__name__")
    return package if packages.opaque(str(home)) else None


def opaque_package_of(thing: Any) -> str | None:
    """Of a class or function whose name says all about it."""
    if isinstance(thing, (type, types.FunctionType)):
        return known_by_name(thing, thing.__module__)
    return None


def is_native(cls: type, *, inherited: bool = True) -> bool:
    """Whether instances may hold state that Python cannot see."""
    return any(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or type(vars(base).get("__new__")) is types.BuiltinFunctionType
        for base in (cls.__mro__ if inherited else (cls,))
        if not inherited or (base not in (object, types.SimpleNamespace, typing.Generic))
    )


def name_of(cls: type) -> tuple[str | None, ...]:
    """All that a scan takes from a class that it does not enter."""
    return opaque_package_of(cls), module_name(str(cls.__module__)), cls.__qualname__, cls.__name__
