"""Reads a function or a class: its code, its file, and every name that it uses."""

from __future__ import annotations

import abc
import contextlib
import enum
import sys
from types import FunctionType, ModuleType
from typing import Annotated, Any, ForwardRef, Literal, get_args, get_origin

from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.scan import Definition, Scan, chains, file_label, is_bookkeeping
from kernelcache._model.key import digest

# Code that uses one of these names can reach what no scan finds.
UNFOLLOWABLE = {
    **dict.fromkeys(
        (
            *("import_module", "__import__", "spec_from_file_location", "run_path", "run_module"),
            *("resolve_name", "entry_points"),
        ),
        "imports a module by a computed name",
    ),
    **dict.fromkeys(("f_globals", "f_locals", "getmodule"), "looks into frames or modules"),
}
# Code that uses these can read any of its module's names.
_READ_GLOBALS = ("globals", "eval", "exec")
# What Python keeps in a class for itself, or fills in later.
_CLASS_INTERNALS = {
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__"),
    *("__slotnames__", "__abstractmethods__", "_abc_impl", "__annotations__", "__doc__"),
    *("__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("_value2member_map_", "_unhashable_values_", "_unhashable_values_map_", "_hashable_values_"),
}


def add_function(scan: Scan, function: FunctionType, label: str) -> None:
    guards, namespace = scan.guards, function.__globals__
    attributes = dict(guards.mapping(function.__dict__))
    # CuTe DSL swaps in rewritten code when it first traces a function.
    code = attributes.get("_original_code") or guards.attribute(function, "__code__")
    parsed = bytecode.parse(code)
    name = guards.attribute(function, "__name__")
    scan.note(f"code {label}", digest(f"{parsed.digest} {scan.namespace(namespace)} {name}"))
    scan.codes.append(code)
    cells: dict[str, Any] = {}
    scan.definitions.append(Definition(parsed, namespace, cells))
    scan.names |= parsed.names
    scan.strings |= parsed.strings
    if scan.by_file:
        _source(scan, parsed, namespace, was_read="_original_code" in attributes)
    for name in ("__defaults__", "__kwdefaults__"):
        if guards.attribute(function, name):
            scan.bind(f"{label}.{name}", getattr(function, name))
    added = [name for name in attributes if not is_bookkeeping(name)]
    for name in added:
        scan.bind(f"{label}.{name}", attributes[name])
    if added != sorted(added):
        scan.note(f"constant the order of {label}", digest(" ".join(added)))
    if "_decorator_location" in attributes:  # a DSL reads its annotations
        scan.dsl_modules.add(str(namespace.get("__name__")))
        add_annotations(scan, label, annotations_of(scan, function), namespace)
    for chain in (*parsed.globals, *(parsed.stored if scan.notes_writes else ())):
        chains.from_globals(scan, namespace, chain)
    is_reflective = any(
        (name,) in parsed.globals and name not in namespace for name in _READ_GLOBALS
    )
    if is_reflective:
        chains.from_all(scan, namespace)
    # IPython's `%autoreload` writes a new closure into the function, past Python's rules.
    if function.__closure__ and guards.attribute(function, "__closure__"):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            used = [chain for chain in parsed.free if chain[0] == name and not is_reflective]
            value = cells[name] = scan.cell(cell)
            if is_reflective:
                scan.held[id(value)] = value
            for chain in used or [(name,)]:
                chains.from_value(scan, cell, f"{label}.{name}", value, chain[1:])
    if not parsed.names.isdisjoint(UNFOLLOWABLE):
        scan.give_up(f"{label} {UNFOLLOWABLE[min(parsed.names & UNFOLLOWABLE.keys())]}")
    if parsed.unreadable:
        scan.give_up(f"{label} has bytecode that we cannot read ({parsed.unreadable})")
    if parsed.imports:
        scan.follow_imports(scan, parsed, namespace)


def _source(
    scan: Scan, parsed: bytecode.Parsed, namespace: dict[str, Any], *, was_read: bool
) -> None:
    path = parsed.code.co_filename
    if path == "<dynamic-code>" and isinstance(script := namespace.get("__file__"), str):
        # cloudpickle has replaced the file's name. The sender's key counts that file.
        scan.file(script, namespace.get("__name__"), is_loaded=True)
        return
    state = scan.file(path, namespace.get("__name__"), is_loaded=True)
    if state is not None and not bytecode.still_matches(parsed, state, was_read):
        scan.give_up(f"{file_label(path, namespace.get('__name__'))} changed after it was imported")


def add_class(scan: Scan, cls: type, label: str) -> None:
    members = scan.guards.mapping(internals.class_dict(cls))
    if cls.__module__ == "__main__":  # cloudpickle sorts them. `reflection` counts their order.
        members.sort(key=lambda member: str(member[0]))
    scan.bind(
        label,
        (
            type(cls),
            scan.guards.attribute(cls, "__name__"),
            scan.guards.attribute(cls, "__bases__"),
            tuple(name for name, _ in members if name not in _CLASS_INTERNALS),
        ),
        "code",
    )
    for name, value in members:
        if name not in _CLASS_INTERNALS:
            scan.bind(f"{label}.{name}", value, "code" if callable(value) else "constant")
    if isinstance(cls, enum.EnumMeta) and not issubclass(cls, enum.Flag):  # a flag's is a cache
        by_value = scan.guards.mapping(vars(cls).get("_value2member_map_", {}))
        if aliases := tuple(one for one in by_value if one[0] is not one[1]._value_):
            scan.bind(f"{label}._value2member_map_", aliases)
    if flags := scan.guards.ask(internals.matches_as, cls):
        scan.note(f"constant {label}.__flags__", str(flags))
    if isinstance(cls, abc.ABCMeta) and (others := scan.guards.ask(internals.registered, cls)):
        scan.bind(f"{label}.register", others, "code")
    annotations = dict(members).get("__annotations__")
    if sys.version_info >= (3, 14):
        annotations = scan.guards.once(internals.annotations_of, cls)
    if isinstance(annotations, dict):
        scan.guards.mapping(annotations)
        module = scan.guards.once(internals.loaded, cls.__module__)
        add_annotations(scan, label, annotations, getattr(module, "__dict__", {}))


def annotations_of(scan: Scan, function: FunctionType) -> Any:
    with contextlib.suppress(NameError):
        return scan.guards.attribute(function, "__annotations__")
    return scan.guards.once(internals.annotations_of, function)


def add_annotations(
    scan: Scan, label: str, annotations: dict[str, Any], namespace: dict[str, Any]
) -> None:
    if annotations:
        scan.is_in_annotation = True
        scan.bind(f"{label}.__annotations__", annotations, "code")
        scan.is_in_annotation = False
    _add_forward_references(scan, [*annotations.values()], namespace)


def _add_forward_references(scan: Scan, pending: list[Any], namespace: dict[str, Any]) -> None:
    """The names in strings at any depth, as in `list["Dtype"]`, and in the aliases so named."""
    seen: set[int] = set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is str:
            for chain in bytecode.chains_in(value):
                chains.from_globals(scan, namespace, chain)
                found = namespace.get(chain[0])
                for name in chain[1:]:
                    is_holder = type(found) is ModuleType or issubclass(type(found), type)
                    found = vars(found).get(name) if is_holder else None
                pending.append(found)
        elif type(value) is list:  # the parameters of a `Callable`
            pending += value
        elif type(value) is ForwardRef:
            module = value.__forward_module__  # a `TypedDict` notes it
            home = scan.guards.once(internals.loaded, module) if module else None
            if (names := getattr(home, "__dict__", namespace)) is namespace:
                pending.append(value.__forward_arg__)
            else:
                _add_forward_references(scan, [value.__forward_arg__], names)
        elif type(value).__module__ in ("typing", "types", "collections.abc"):
            origin = get_origin(value)
            pending += get_args(value)[: {Literal: 0, Annotated: 1}.get(origin)]
