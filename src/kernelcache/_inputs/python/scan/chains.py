"""Follows `name.attribute.attribute`, so that of a module or an object only the rest counts."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

from kernelcache._inputs.files import packages
from kernelcache._inputs.python import internals
from kernelcache._inputs.python.bytecode import INCREMENT, Chain
from kernelcache._inputs.python.scan import Scan, settings
from kernelcache._model import MISSING
from kernelcache._model.key import digest

_DATA = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)),
    *(tuple, list, dict, set, frozenset),
}
_MODULE_INTERNALS = {
    *("__file__", "__name__", "__spec__", "__path__", "__package__", "__loader__", "__cached__"),
    *("__builtins__", "__warningregistry__"),
}


def from_all(scan: Scan, namespace: dict[str, Any], *, submodules: bool = True) -> None:
    """Every name of a module, for code that may read any."""
    if not scan.first_time(id(namespace)):
        return
    prefix, order = f"{namespace.get('__name__')}.", []
    scan.whole_modules.append(namespace)
    for name, value in scan.guards.mapping(namespace):
        is_submodule = (
            issubclass(type(value), ModuleType)
            and object.__getattribute__(value, "__dict__").get("__name__") == prefix + name
        )
        if name not in ("__doc__", "__annotations__") and (submodules or not is_submodule):
            from_globals(scan, namespace, (name,))
            if name not in _MODULE_INTERNALS:
                scan.held[id(value)] = value
        # Imports and Python's own names come in any order.
        if not (issubclass(type(value), ModuleType) or name.startswith(("__", "@"))):
            order.append(name)
    scan.note(f"constant the order of {scan.namespace(namespace)}", digest(" ".join(order)))


def from_globals(scan: Scan, namespace: dict[str, Any], chain: Chain) -> None:
    if not scan.first_time(id(namespace), chain):
        return
    name, label = chain[0], scan.namespace(namespace)
    # The label says as much, without the path. "@" starts the helpers of pytest's asserts.
    if name in _MODULE_INTERNALS or name.startswith("@"):
        scan.note_own_name(namespace, name)
        return
    value = scan.guards.item(namespace, name)
    if value is MISSING:
        if scan.guards.item(namespace, "__getattr__") is not MISSING:
            from_globals(scan, namespace, ("__getattr__",))
        fallback = scan.guards.item(namespace, "__builtins__")
        if fallback is MISSING:
            fallback = scan.guards.once(internals.loaded, "builtins")
        value = scan.guards.item(fallback if type(fallback) is dict else vars(fallback), name)
    from_value(scan, namespace, f"{label}.{name}", value, chain[1:])


def from_value(
    scan: Scan, holder: object, name: str, value: Any, rest: Chain, *, is_named: bool = True
) -> None:
    """Goes on through modules and plain attributes. What it stops at counts as a whole.

    `holder` tells apart the bindings that have one name, as a module and an object may.
    """
    kind = type(value)
    if not scan.notes_writes and (kind, *rest) in ((int, INCREMENT), (list, "append")):
        scan.logs += [(name.rpartition(".")[2], value, len(value))] if kind is list else ()
        return  # only written here: a counter or a log
    if (
        rest
        and rest[0] not in (INCREMENT, "__dict__", "__class__")
        and not internals.is_lazy(value)
    ):
        if issubclass(kind, ModuleType):
            label = from_module(scan, value, rest)
            if scan.first_time(name, id(holder), "module"):
                scan.note(f"code {name}", label)
            return
        own = _own_attributes(scan, value, rest[0])
        if own is not None:
            from_value(
                scan,
                own,
                f"{name}.{rest[0]}",
                scan.guards.field(own, rest[0]),
                rest[1:],
                is_named=False,
            )
            return
    if scan.first_time(name, id(holder)):
        scan.bind(name, value, is_named=is_named)


def from_module(scan: Scan, module: ModuleType, chain: Chain) -> str:
    """Returns the module's label."""
    namespace = vars(module)
    dotted = str(namespace.get("__name__"))
    package = packages.opaque(dotted)
    if package is not None:
        scan.packages.add(package)
        scan.names.add(dotted)
        if scan.first_time(id(namespace), chain):
            _from_opaque(scan, module, f"{dotted}.{chain[0]}", chain)
        return dotted
    if scan.first_time(id(module), "class") and (
        scan.guards.attribute(module, "__class__") is not ModuleType
    ):
        scan.module(module)
    from_globals(scan, namespace, chain)
    return scan.namespace(namespace)


def _from_opaque(scan: Scan, module: ModuleType, name: str, chain: Chain) -> None:
    value: Any = scan.guards.item(vars(module), chain[0])
    if value is MISSING and type(module).__name__.endswith(
        ("ConfigModule", "ConfigModuleInstance")
    ):
        value = scan.guards.attribute(module, chain[0])
    elif name.partition(".")[0] in settings.PACKAGES:
        settings.add_chain(scan, name.rpartition(".")[0], module, chain)
    if isinstance(value, type) and chain[1:]:
        _from_opaque_class(scan, name, value, chain[1:])
    if value is sys.modules:
        scan.give_up(f"it reaches {name}, and so any module")
    elif isinstance(value, ModuleType) and chain[1:]:
        # Which submodules are loaded differs between processes, so it is not an input.
        label = from_module(scan, value, chain[1:])
        if packages.opaque(label) is None:
            scan.note(f"code {name}", label)
    elif may_be_monkeypatch(value):
        from_value(scan, vars(module), name, value, chain[1:])
    elif (own := _own_name(scan, value)) != chain[0] and own and scan.first_time(name):
        home, whole = (
            scan.guards.fixed(value, part, own) for part in ("__module__", "__qualname__")
        )
        scan.note(f"code {name}", f"{home}.{whole}")


def _own_name(scan: Scan, value: Any) -> str:
    """Of a library's function, class, dtype or the like. A program may give it another's name."""
    if type(value).__name__.endswith(("dtype", "layout", "memory_format")):
        return str(value).rpartition(".")[2]
    has_name = callable(value) and not internals.is_lazy(value)
    return str(scan.guards.fixed(value, "__name__", "")) if has_name else ""


def _from_opaque_class(scan: Scan, name: str, cls: type, chain: Chain) -> None:
    """An attribute that a program may have set on it. A DSL's adapter finds those in the DSL."""
    if internals.opaque_package_of(cls) and not internals.is_inert(cls):
        members = internals.class_dict(cls)
        if may_be_monkeypatch(member := scan.guards.item(members, chain[0])):
            from_value(scan, members, f"{name}.{chain[0]}", member, chain[1:], is_named=False)


def may_be_monkeypatch(value: Any) -> bool:
    """Of an opaque module's attributes, these are the ones that a program may have set."""
    if type(value) in _DATA:
        return value is not sys.path
    if type(value) is FunctionType:  # our hook must give the key that the library's function gives
        value = vars(value).get("_kernelcache_hook", value)
    if isinstance(value, (type, FunctionType)):
        return internals.opaque_package_of(value) is None
    return value is not MISSING and packages.opaque(str(type(value).__module__)) is None


def _own_attributes(scan: Scan, value: object, name: str) -> dict[str, Any] | None:
    """The instance's dict, if reading `name` does nothing but look there."""
    kind, guards = type(value), scan.guards
    if kind in _DATA or not guards.once(internals.reads_own_dict, kind):
        return None
    own = guards.attribute(value, "__dict__")
    if type(own) is not dict or guards.field(own, name) is MISSING:
        return None
    guards.attribute(value, "__class__")
    for base in guards.fixed(kind, "__mro__")[:-1]:
        member = guards.item(internals.class_dict(base), name)
        if member is not MISSING and guards.once(internals.is_data_descriptor, member):
            return None
    return own
