"""Describes an object that is no plain number, string or tuple."""

from __future__ import annotations

import builtins
import collections
import types
from collections.abc import Callable
from typing import Any

from kernelcache._host.tables import Tables
from kernelcache._inputs.files import packages
from kernelcache._inputs.python import WRAPPERS, Given, Packages, Recipe, Text, internals
from kernelcache._inputs.python.guards import SAME
from kernelcache._inputs.python.scan import (
    Scan,
    Undescribable,
    callables,
    library_objects,
    settings,
)
from kernelcache._model import MISSING
from kernelcache._model.encoding import fields_of, has_fixed_order, stated_key, states_key
from kernelcache._model.key import ARGUMENT, digest

_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
_SCALARS: tuple[Any, ...] = (int, float, str, bytes)
_CHAIN = ("__cause__", "__context__", "__suppress_context__")


def describe(scan: Scan, value: Any, place: str) -> str:
    if internals.is_lazy(value):
        raise Undescribable(", a lazy module that has not run yet (use it beforehand)")
    if scan.replace is not None and (other := scan.replace(value)) is not value:
        return scan.describe(other)
    kind = type(value)
    if kind is not types.FunctionType and Tables.is_mock(value):  # each look makes it grow
        raise Undescribable(", a mock")
    if value is vars(builtins):  # `exec` puts it into a namespace. Code reads it by its names.
        return "builtins"
    if kind in _CONTAINERS:
        return _container(scan, value, kind)
    if issubclass(kind, type):
        return callables.named(scan, value) or callables.native_code(scan, value) or scan.cls(value)
    if kind in _OURS:
        return _OURS[kind](scan, value, place)
    if issubclass(kind, types.ModuleType):
        name = str(vars(value).get("__name__"))
        package = packages.opaque(name)
        scan.packages.add(package or packages.STANDARD)
        scan.names.add(name)
        if package == packages.STANDARD and not name.startswith("kernelcache"):
            scan.standard_modules.append(value)
        elif package in settings.PACKAGES:
            settings.add_holder(scan, name, value)
        return f"module {name if package else scan.module(value)}"
    if wrapper := _wrapper(scan, value):
        return wrapper
    key = _stated(scan, value)
    if key is not MISSING:
        return f"{scan.describe(kind)}({scan.describe(key)})"
    return (
        callables.describe(scan, value)
        or library_objects.describe(scan, value, place)
        or _instance(scan, value, place)
    )


def _stated(scan: Scan, value: object) -> Any:
    try:
        if not states_key(value):
            return MISSING
        return scan.guards.ask(stated_key, value, how=SAME)
    except Exception as error:
        raise Undescribable(f", whose own key raised {type(error).__name__}") from None


def _container(scan: Scan, value: Any, base: type) -> str:
    if base is dict:
        return "{" + scan.pairs(scan.guards.mapping(value)) + "}"
    if base is tuple:
        return f"({scan.join(tuple.__iter__(value))})"
    items = scan.guards.contents(value)
    if base in (set, frozenset) and len(items) > 1 and not has_fixed_order(items):
        scan.set_names.add(scan.binding.rpartition(".")[2].partition("#")[0])
    if base is collections.deque:
        return f"deque([{scan.join(items)}], {scan.guards.fixed(value, 'maxlen')})"
    return "{" + scan.join(items) + "}" if base in (set, frozenset) else f"[{scan.join(items)}]"


def _instance(scan: Scan, value: Any, place: str) -> str:
    kind = type(value)
    if scan.uncacheable and internals.is_foreign_native(kind):
        raise Undescribable(", a native object")  # there is no key to gain by running its code
    if "_kernelcache" in getattr(value, "__dict__", ()) and not isinstance(
        value, types.SimpleNamespace
    ):
        marker = scan.guards.fixed(value, "_kernelcache")
        if _listed_as(type(marker)) and not hasattr(value, "__wrapped__"):
            return scan.describe(marker)
    text = scan.describe(
        scan.guards.attribute(value, "__class__") if type(value) is value.__class__ else kind
    )
    base: Any = next((base for base in (*_CONTAINERS, *_SCALARS) if issubclass(kind, base)), None)
    if base in _CONTAINERS:
        text += _container(scan, value, base)
        if isinstance(value, collections.defaultdict):
            text += scan.describe(scan.guards.attribute(value, "default_factory"))
    elif base is not None:
        text += f"({scan.describe(scan.guards.once(internals.plain_value, value))})"
    elif internals.is_native(kind):
        text += library_objects.reduced(scan, value)
        if issubclass(kind, BaseException):  # what a copy of one leaves out
            text += scan.join(scan.guards.attribute(value, name) for name in _CHAIN)
            scan.if_named.append((("__traceback__",), place, lambda: value.__traceback__))
        if internals.is_native(kind, inherited=False):
            return text
    fields = fields_of(value)
    own = scan.guards.attribute(value, "__dict__") if kind.__dictoffset__ else None
    if type(own) is dict:
        scan.guards.mapping(own)
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    for name, slot in (item for members in slotted for item in members.items()):
        if type(slot) is types.MemberDescriptorType:  # an empty one may be filled
            scan.guards.attribute(value, name)
    if type(own) is not dict:
        for name in fields:
            scan.guards.attribute(value, name)
    # An instance of a built-in's subclass is a value, as its base is.
    identity = "" if base else f" {digest(place)[:8]}"
    return f"{text}({scan.pairs(fields.items(), '.{}')}){identity}"


def _listed_as(kind: type) -> tuple[tuple[str, ...], str] | None:
    """What an adapter has said about this class with `scan_as`."""
    top = str(kind.__module__).partition(".")[0]
    names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__ if WRAPPERS)
    return next((WRAPPERS[n] for n in names if n in WRAPPERS and n.startswith(f"{top}.")), None)


def _wrapper(scan: Scan, value: object) -> str | None:
    if (listed := _listed_as(kind := type(value))) is None:
        return None
    attributes, package = listed
    scan.packages.add(packages.opaque(package) or package)
    held = {name: scan.guards.attribute(value, name) for name in attributes}
    if absent := [name for name in held if held[name] is MISSING]:
        raise Undescribable(f", a {kind.__qualname__} with no {absent[0]}")
    return f"{kind.__module__}.{kind.__qualname__}({scan.pairs(held.items(), '.{}')})"


def _text(scan: Scan, value: Text, place: str) -> str:
    text, detail = (scan.guards.fixed(value, name) for name in ("text", "detail"))
    return str(text) if detail is None else f"{text} #{digest(scan.describe(detail))[:16]}"


def _packages(scan: Scan, value: Packages, place: str) -> str:
    scan.packages.update(scan.guards.fixed(value, "names"))
    return "None"


def _given(scan: Scan, value: Given, place: str) -> str:
    scan.notes_writes = True
    for name, argument in scan.guards.mapping(scan.guards.fixed(value, "arguments")):
        scan.bind(name, argument, ARGUMENT.strip())
    return scan.describe(scan.guards.fixed(value, "code"))


def _recipe(scan: Scan, recipe: Recipe, place: str) -> str:
    for name in ("codec", "function", "shortcut", "sources"):
        scan.guards.fixed(recipe, name)
    scan.sources(place, recipe.sources)
    if not place.startswith("root 0#"):
        scan.recipes.append(recipe)
        if not recipe.shortcut:
            scan.give_up(f"it calls {place.partition('#')[0]}, which has shortcut=False")
    return scan.describe((recipe.function, recipe.codec))


_OURS: dict[type, Callable[[Scan, Any, str], str]] = {
    Text: _text,
    Packages: _packages,
    Given: _given,
    Recipe: _recipe,
}
