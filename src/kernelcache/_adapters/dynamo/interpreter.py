"""Finds monkeypatches of Dynamo itself. Those of the rest of torch count with each graph."""

from __future__ import annotations

import functools
import operator
import sys
from types import FunctionType, MethodType
from typing import Any

from kernelcache._adapters.dynamo.describer import refused, short
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside

# The modules that interpret a frame. Dynamo imports them all at its start.
_MODULES = """
    symbolic_convert output_graph side_effects codegen guards trace_rules resume_execution utils
    bytecode_transformation convert_frame variables.base variables.builder variables.builtin
    variables.constant variables.ctx_manager variables.dicts variables.functions variables.iter
    variables.higher_order_ops variables.lists variables.misc variables.nn_module variables.tensor
    variables.torch variables.user_defined
"""


class _SearchedNamespace:
    """A module or a class. It is searched again only after one of its names was bound anew."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._values: list[Any] = []
        self._aliases = ""

    def aliases(self) -> str:
        """The functions that stand under another name than their own."""
        names = vars(self._owner)
        values = list(names.values())
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            found = []
            for name, function in zip(list(names), map(_unhooked, values), strict=False):
                if type(function) is FunctionType:
                    if is_outside(home(function)):
                        raise refused(f"{self._owner.__name__}.{name} in Dynamo is monkeypatched")
                    if function.__name__ != name:
                        found.append(f"{name}={function.__qualname__}")
            self._values, self._aliases = values, " ".join(sorted(found))
        return self._aliases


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
    return short([space.aliases() for space in _namespaces()])


def _unhooked(value: Any) -> Any:
    while True:
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif type(value) is FunctionType and home(value).startswith("kernelcache."):
            value = vars(value).get("_kernelcache_hook")
        else:
            return value
