"""What only reflection can read. It counts if some reached code names a way to read it."""

from __future__ import annotations

import copyreg
import dataclasses
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from kernelcache._core.encoding import MISSING
from kernelcache._sources import chains

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk

# Code that uses one of these names can reach what no walk finds.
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
# Common strings, and attributes of `sys` that hold paths.
_PATHS = {"argv", "executable", "prefix"}


def _annotations(walk: Walk, label: str, function: FunctionType) -> None:
    if "_decorator_location" not in vars(function):  # a DSL's function has had its turn
        annotations = walk.guards.attribute(function, "__annotations__")
        walk.annotations(label, annotations, function.__globals__)


def _signature(walk: Walk, label: str, function: FunctionType) -> None:
    # A DSL states the signatures of its own functions when it traces them.
    if "__signature__" in vars(function) and "_decorator_location" not in vars(function):
        walk.bind(f"{label}.__signature__", vars(function)["__signature__"], "code")


def _function_doc(walk: Walk, label: str, function: FunctionType) -> None:
    walk.bind(f"{label}.__doc__", walk.guards.attribute(function, "__doc__"), "code")


def _globals(walk: Walk, label: str, function: FunctionType) -> None:
    walk.whole(function.__globals__)


def _class_doc(walk: Walk, label: str, cls: type) -> None:
    if not dataclasses.is_dataclass(cls):  # whose generated text may hold addresses
        walk.bind(f"{label}.__doc__", vars(cls).get("__doc__"), "code")


def _bases(walk: Walk, label: str, cls: type) -> None:
    walk.bind(f"{label}.__orig_bases__", vars(cls).get("__orig_bases__"), "code")


def _subclasses(walk: Walk, label: str, cls: type) -> None:
    found: list[type] = walk.guards.probe(lambda: type.__subclasses__(cls))
    walk.bind(f"{label}.__subclasses__", found, "code")


def _reducer(walk: Walk, label: str, cls: Any) -> None:
    table: Any = copyreg.dispatch_table
    if (reducer := walk.guards.item(table, cls)) is not MISSING:
        walk.bind(f"{label}.__reduce__", reducer, "code")


_DOC = ("__doc__", "getdoc")
# What it applies to, the names by which code reads it, and how to count it.
_ASPECTS: tuple[tuple[type, tuple[str, ...], Callable[[Walk, str, Any], None]], ...] = (
    (
        FunctionType,
        ("__annotations__", "get_type_hints", "get_annotations", "annotation", "return_annotation"),
        _annotations,
    ),
    (FunctionType, ("signature", "__signature__"), _signature),
    (FunctionType, _DOC, _function_doc),
    (FunctionType, ("__globals__",), _globals),
    (type, _DOC, _class_doc),
    (type, ("__orig_bases__", "get_original_bases"), _bases),
    (type, ("__subclasses__",), _subclasses),
    (type, ("copy", "deepcopy", "dumps"), _reducer),
)


class Reflection:
    def __init__(self) -> None:
        # The standard modules that are handed around as values.
        self.modules: list[ModuleType] = []
        # For each aspect, how many of the walk's labelled things have been looked at.
        self._counted = [0] * len(_ASPECTS)
        self._waiting: list[tuple[tuple[str, ...], str, Callable[[], object]]] = []

    def if_named(self, readers: tuple[str, ...], name: str, read: Callable[[], object]) -> None:
        """Counts a state of some object if code uses one of the names in `readers`."""
        self._waiting.append((readers, name, read))

    def add_to(self, walk: Walk) -> bool:
        """Returns whether there was anything new to look at."""
        labelled, added = walk.labelled(), False
        for index, (kind, readers, count) in enumerate(_ASPECTS):
            if not walk.names.isdisjoint(readers):
                new, self._counted[index] = labelled[self._counted[index] :], len(labelled)
                for label, thing in new:
                    if issubclass(type(thing), kind):
                        count(walk, label, thing)
                        added = True
        for readers, name, read in list(self._waiting):
            if not walk.names.isdisjoint(readers) and walk.first_time(name, readers):
                walk.bind(name, walk.guards.probe(read))
        for module in list(self.modules):  # as in getattr(sys, "flag", None)
            if walk.first_time(id(module), "size"):
                walk.guards.probe(vars(module).__len__)
            for name in sorted((walk.strings & vars(module).keys()) - _PATHS):
                if not name.startswith("__") and walk.first_time(id(module), name, "getattr"):
                    chains.from_module(walk, module, (name,))
                    added = True
        return added
