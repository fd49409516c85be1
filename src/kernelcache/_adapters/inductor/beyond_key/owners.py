"""Tells torch's own code and operators from those that come from outside it."""

from __future__ import annotations

import functools
import os
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from kernelcache.adapter import Tables, is_library

FOLDER = os.path.dirname(torch.__file__) + os.sep
# torch's dependencies, and the modules that generated classes name.
_COMES_WITH_TORCH = (
    *("torch", "functorch", "torchgen", "sympy", "mpmath", "networkx", "filelock", "optree"),
    *("typing_extensions", "tqdm", "z3", "pybind11_builtins"),
)
_COLLECTIVES = (
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"),
    *("fsdp", "symm_mem", "device_mesh", "coor"),
)
# torch's key holds the source of the operators in these namespaces.
_OWN_NAMESPACES = {
    *("aten", "prim", "prims", "inductor", "inductor_prims", "rngprims", "debugprims", "mkl"),
    *("mkldnn", "onednn", "profiler", "quantized", "_quantized", "quantized_decomposed"),
    *("streams", "export", "higher_order", "_native", *_COLLECTIVES),
}


@functools.cache
def is_outside(module: str) -> bool:
    is_own = module.partition(".")[0] in _COMES_WITH_TORCH or module.startswith("namedtuple_")
    return not is_own and not is_library(module)


def home(thing: Any) -> str:
    """The module whose code this is, or its class's. A wrapper's `__module__` is only a copy."""
    kind = type(thing)
    if Tables.is_mock(thing):
        return "__main__"
    if kind is FunctionType:
        names, file = thing.__globals__, thing.__code__.co_filename
        name = str(names.get("__name__", "builtins" if file.startswith("<") else file))
        is_swapped = name.startswith("torch") and not file.startswith((FOLDER, "<"))
        return file if is_swapped and file != names.get("__file__") else name
    if kind is BuiltinFunctionType or issubclass(kind, type):
        return str(thing.__module__ or "builtins")
    return str(kind.__module__)


def op_name(thing: Any) -> str:
    """As "aten::add", or "" for what is no operator."""
    bases = type(thing).__mro__  # `issubclass` is slow with an abstract class
    if torch._ops.OpOverload in bases or torch._ops.OpOverloadPacket in bases:
        return str(getattr(thing, "overloadpacket", thing)._qualified_op_name)
    if torch._ops.HigherOrderOperator in bases:
        return f"{home(thing) if is_outside(home(thing)) else 'higher_order'}::{thing.name()}"
    return ""


def is_custom(op: str) -> bool:
    return "::" in op and " " not in op and op.partition("::")[0] not in _OWN_NAMESPACES


def is_collective(op: str) -> bool:
    return op.partition("::")[0] in _COLLECTIVES
