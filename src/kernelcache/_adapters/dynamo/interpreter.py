"""Finds monkeypatches of Dynamo itself. Those of the rest of torch count with each graph."""

from __future__ import annotations

import functools
import gc
import operator
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from kernelcache._adapters.dynamo.describer import refused, short
from kernelcache._adapters.inductor.beyond_key import patches
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Tables, copies, copies_of, require_copies

# The modules that interpret a frame. Dynamo imports them all at its start.
_MODULES = """
    symbolic_convert output_graph side_effects codegen guards trace_rules resume_execution utils
    bytecode_transformation convert_frame variables.base variables.builder variables.builtin
    variables.constant variables.ctx_manager variables.dicts variables.functions variables.iter
    variables.higher_order_ops variables.lists variables.misc variables.nn_module variables.tensor
    variables.torch variables.user_defined
"""
_INTERPRETER = "torch._dynamo.symbolic_convert"


class _SearchedNamespace:
    """A module or a class. It is searched again only after one of its names was bound anew."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._values: list[Any] = []
        self._aliases = ""
        # Its dicts and its memoised functions, which may hold handlers.
        self._tables: list[tuple[str, Any]] = []

    def aliases(self) -> str:
        """The functions that stand under another name than their own."""
        names = vars(self._owner)
        values = list(names.values())
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            found, tables = [], []
            for name, function in zip(list(names), map(_unhooked, values), strict=False):
                self._check(name, function)
                if type(function) is FunctionType and function.__name__ != name:
                    found.append(f"{name}={function.__qualname__}")
                if type(function) in (dict, functools._lru_cache_wrapper) and name[-1] != "_":
                    tables.append((name, function))
            self._values, self._aliases = values, " ".join(sorted(found))
            self._tables = tables
        for name, table in self._tables:
            for value in _handlers(table):
                self._check(name, value)
        return self._aliases

    def _check(self, name: str, value: Any) -> None:
        value = value.func if type(value) is functools.partial else value
        if (type(value) is FunctionType or Tables.is_mock(value)) and is_outside(home(value)):
            raise refused(f"{self._owner.__name__}.{name} in Dynamo is monkeypatched")


def _handlers(table: Any) -> Iterable[Any]:
    """The values of a dict, or of the one dict that a memoised function has returned."""
    if type(table) is functools._lru_cache_wrapper:
        if table.cache_info().currsize != 1:
            return ()
        held = gc.get_referents(table)  # a bounded memo shows its results, and another its table
        held += gc.get_referents(*(one for one in held if type(one) is dict and len(one) == 1))
        dicts = [
            one for one in held if type(one) is dict and len(one) > 1 and one is not vars(table)
        ]
    else:
        dicts = [table]
    values = [one for each in dicts for one in [*each.values()]]
    return {id(one): one for one in filter(callable, values)}.values()


@functools.cache
def _namespaces() -> list[_SearchedNamespace]:
    owners: list[Any] = []
    for name in _MODULES.split():
        module = sys.modules[f"torch._dynamo.{name}"]
        classes = (one for one in vars(module).values() if issubclass(type(one), type))
        owners += [module, *(one for one in classes if one.__module__ == module.__name__)]
    return list(map(_SearchedNamespace, owners))


def state() -> str:
    """Raises Uncacheable if there is outside code in it."""
    require_copies("torch")
    if name := _changed_table():
        raise refused(f"{name} in Dynamo is monkeypatched")
    others = sorted(patches.rearranged_in(("torch._dynamo",)).items())
    return short([*(space.aliases() for space in _namespaces()), *others])


def _changed_table() -> str:
    """The name of one of the interpreter's tables. It never changes them itself."""
    changed = Tables.of("torch").changed()
    for copy in _interpreter():
        for name, table in copy.first.items():
            is_table = type(table) in (dict, list, set) and name[-1] != "_"
            if is_table and (id(table) in changed or copy.live.get(name) is not table):
                return str(name)
    return ""


@functools.cache
def _interpreter() -> list[copies.Copy]:
    return [copy for copy in copies_of("torch").namespaces if copy.module == _INTERPRETER]


def _unhooked(value: Any) -> Any:
    while True:
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif type(value) is FunctionType and home(value).startswith("kernelcache."):
            value = vars(value).get("_kernelcache_hook")
        else:
            return value
