"""Follows `name.attribute.attribute`, so that of a module or an object only the rest counts."""

from __future__ import annotations

import builtins
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from kernelcache._core.encoding import MISSING
from kernelcache._sources import packages
from kernelcache._sources.bytecode import INCREMENT, Chain
from kernelcache._sources.ownership import class_dict, opaque_package_of

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk

_DATA = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)),
    *(tuple, list, dict, set, frozenset),
}
_MODULE_INTERNALS = {
    *("__file__", "__name__", "__spec__", "__path__", "__package__", "__loader__", "__cached__"),
    *("__builtins__", "__warningregistry__"),
}


def from_globals(walk: Walk, namespace: dict[str, Any], chain: Chain) -> None:
    if not walk.first_time(id(namespace), chain):
        return
    name, label = chain[0], walk.namespace(namespace)
    # The label says as much, without the path. "@" starts the helpers of pytest's asserts.
    if name in _MODULE_INTERNALS or name.startswith("@"):
        return
    value = walk.guards.item(namespace, name)
    if value is MISSING:
        if walk.guards.item(namespace, "__getattr__") is not MISSING:
            from_globals(walk, namespace, ("__getattr__",))
        fallback = namespace.get("__builtins__", builtins)
        value = walk.guards.item(fallback if type(fallback) is dict else vars(fallback), name)
    from_value(walk, namespace, f"{label}.{name}", value, chain[1:])


def from_value(walk: Walk, holder: object, name: str, value: Any, rest: Chain) -> None:
    """Goes on through modules and plain attributes. What it stops at counts as a whole.

    `holder` tells apart the bindings that have one name, as a module and an object may.
    """
    kind = type(value)
    if not walk.notes_writes and (kind, *rest) in ((int, INCREMENT), (list, "append")):
        return  # only written here: a counter or a log
    if rest and rest[0] not in (INCREMENT, "__dict__", "__class__"):
        if issubclass(kind, ModuleType):
            label = from_module(walk, value, rest)
            if walk.first_time(name, id(holder), "module"):
                walk.note(f"code {name}", label)
            return
        own = _own_attributes(walk, value, rest[0])
        if own is not None:
            from_value(walk, own, f"{name}.{rest[0]}", walk.guards.field(own, rest[0]), rest[1:])
            return
    if walk.first_time(name, id(holder)):
        walk.bind(name, value)


def from_module(walk: Walk, module: ModuleType, chain: Chain) -> str:
    """Returns the module's label."""
    namespace = vars(module)
    dotted = str(namespace.get("__name__"))
    package = packages.opaque(dotted)
    if package is not None:
        walk.packages.add(package)
        walk.names.add(dotted)
        if walk.first_time(id(namespace), chain):
            _from_opaque(walk, module, f"{dotted}.{chain[0]}", chain)
        return dotted
    if walk.first_time(id(module), "class") and (
        walk.guards.attribute(module, "__class__") is not ModuleType
    ):
        walk.module(module)
    from_globals(walk, namespace, chain)
    return walk.namespace(namespace)


def _from_opaque(walk: Walk, module: ModuleType, name: str, chain: Chain) -> None:
    value: Any = walk.guards.item(vars(module), chain[0])
    if value is MISSING and type(module).__name__.endswith(
        ("ConfigModule", "ConfigModuleInstance")
    ):
        value = walk.guards.attribute(module, chain[0])
    if value is sys.modules:
        walk.give_up(f"it reaches {name}, and so any module")
    elif isinstance(value, ModuleType) and chain[1:]:
        # Which submodules are loaded differs between processes, so it is not a fact.
        label = from_module(walk, value, chain[1:])
        if packages.opaque(label) is None:
            walk.note(f"code {name}", label)
    elif may_be_planted(value):
        from_value(walk, vars(module), name, value, chain[1:])
    elif isinstance(value, (type, FunctionType, BuiltinFunctionType)) and (
        value.__name__ != chain[0] and walk.first_time(name)
    ):
        walk.note(f"code {name}", f"{value.__module__}.{value.__qualname__}")


def may_be_planted(value: Any) -> bool:
    """Of an opaque module's attributes, these are the ones that a program may have set."""
    if type(value) in _DATA:
        return value is not sys.path
    if isinstance(value, (type, FunctionType)):
        return opaque_package_of(value) is None
    return value is not MISSING and packages.opaque(str(type(value).__module__)) is None


def _own_attributes(walk: Walk, value: object, name: str) -> dict[str, Any] | None:
    """The instance's dict, if reading `name` does nothing but look there."""
    kind, guards = type(value), walk.guards
    if kind in _DATA or not kind.__dictoffset__ or callable(value):
        return None
    if kind is not SimpleNamespace and kind.__getattribute__ is not object.__getattribute__:
        return None
    own = guards.attribute(value, "__dict__")
    if type(own) is not dict or name not in own:
        return None
    guards.attribute(value, "__class__")
    for base in kind.__mro__[:-1]:
        descriptor = type(guards.item(class_dict(base), name))
        if hasattr(descriptor, "__set__") or hasattr(descriptor, "__delete__"):
            return None
    return own
