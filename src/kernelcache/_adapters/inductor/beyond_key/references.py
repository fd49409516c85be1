"""Which of torch's objects may lead to code that takes part in a compile, and what each holds."""

from __future__ import annotations

import collections
import functools
import gc
import re
import threading
import types
from collections.abc import Iterable
from typing import Any

import torch

from kernelcache._adapters.inductor.beyond_key.owners import home, is_custom, is_outside, op_name
from kernelcache.adapter import copies, functions

# Modules below `torch`, and names in them, that cannot shape a graph after torch has made its key.
_HARMLESS = (
    # Dynamo runs in every process, and inlines these into the graph that the key holds.
    *("_dynamo", "_guards", "nn.modules", "nn.parallel", "nn.init", "nn.utils", "nn.parameter"),
    *("optim", "distributions", "compile", "compiler"),
    # A graph that uses this is traced in every process. So is one that takes an opaque object.
    *("distributed", "_library.opaque_object", "_library.fake_class_registry"),
    # These come with each operator: see ops.py and dispatcher.py.
    *("library", "_custom_op", "_native"),
    # No part of torch.compile.
    *("onnx", "jit", "_jit_internal", "ao", "quantization", "export", "_export", "testing", "hub"),
    *("package", "serialization", "load", "save", "_weights_only_unpickler", "multiprocessing"),
    *("profiler", "autograd.profiler", "_logging", "_strobelight", "monitor", "manual_seed"),
    *("utils.data", "utils.tensorboard", "utils.cpp_extension", "utils.collect_env", "futures"),
    # These act when a graph runs, or store and load it.
    *("_inductor.cudagraph_trees", "_inductor.runtime.compile_tasks", "_inductor.remote_cache"),
    *("_inductor.compile_worker", "cuda._queued_calls", "cuda._lazy_seed_tracker", "cuda.nvtx"),
    # Memos, and lists of names.
    *("_subclasses.fake_tensor.FakeTensorMode.cache", "fx.operator_schemas._type_eval_globals"),
    *("utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE", "fx._compatibility"),
    *("fx.graph._custom_builtins", "_inductor.utils._registered_caches"),
)
is_harmless = re.compile(rf"torch\.({'|'.join(map(re.escape, _HARMLESS))})(\.|$)").match
# The data of a compile, which may lead to the user's whole model.
_DATA: tuple[str, ...] = (
    "Tensor",
    "Module",
    "Node",
    "Graph",
    "Interpreter",
    "ShapeEnv",
    "FakeTensorMode",
)
# torch's own patterns are a third of all its objects. See registered.py for those of others.
_DATA += ("PatternExpr",)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools._lru_cache_wrapper: ("__wrapped__",),
}
# Memos, names, and the kernels that a custom op calls when the graph runs.
_SKIPPED_FIELDS = {"_dispatch_cache", "_backend_fns", "_init_fn", "_lib", "_tags", "_dir"}
_SKIPPED_FIELDS |= {"_overload_names"}
# The names of dicts that start empty, and only ever get the data or the results of compiles.
_FOR_DATA = re.compile(
    r"cache|^__|kwargs|_field_defaults|assumptions|_meta(data)?(_|$)|_to_(id|kernel|future)$"
    r"|constant_args",
    re.IGNORECASE,
)
_SEQUENCES = (list, tuple, collections.deque)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@functools.cache
def takes_part(module: str) -> bool:
    return module.partition(".")[0] == "torch" and not is_harmless(module)


def is_for_data(key: object) -> bool:
    return type(key) is str and _is_name_for_data(key)


@functools.lru_cache(maxsize=1024)  # each operator has tables of the same names
def _is_name_for_data(name: str) -> bool:
    return _FOR_DATA.search(name) is not None


def is_namespace(value: object) -> bool:
    return issubclass(type(value), type | types.ModuleType)


def name_of(namespace: Any) -> str:
    is_class = isinstance(namespace, type)
    return f"{namespace.__module__}.{namespace.__qualname__}" if is_class else namespace.__name__


def is_entered(value: Any, where: str) -> bool:
    kind: Any = type(value)
    if kind is types.FunctionType:
        return value.__closure__ is not None
    if issubclass(kind, type):
        return takes_part(where) and not where.startswith("torch._C")
    if issubclass(kind, dict):
        return not dict.__contains__(value, "__builtins__")  # some module's globals
    return _has_parts(kind) and not is_custom(op_name(value))


@functools.cache
def _has_parts(kind: type) -> bool:
    if kind in _WRAPPERS or issubclass(kind, (*_SEQUENCES, threading.local, types.SimpleNamespace)):
        return True
    is_data = any(base.__name__ in _DATA for base in kind.__mro__)
    return not is_data and (takes_part(str(kind.__module__)) or kind.__module__ == "collections")


def items(value: Any) -> Iterable[tuple[Any, Any]]:
    """It runs none of the value's own code, and copies what another thread may change."""
    kind = type(value)
    if kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__, strict=True)
        return [(name, held) for name, cell in cells for held in gc.get_referents(cell)]
    if issubclass(kind, dict):
        return list(dict.items(value))
    if kind in _WRAPPERS:
        return [(name, getattr(value, name)) for name in _WRAPPERS[kind]]
    if issubclass(kind, _SEQUENCES):
        return list(enumerate(value))
    if issubclass(kind, type | threading.local | types.ModuleType):
        return list(vars(value).items())
    if not copies.has_dict(kind):
        return list(enumerate(one for one in gc.get_referents(value) if one is not kind))
    fields = object.__getattribute__(value, "__dict__")
    return [item for item in list(fields.items()) if item[0] not in _SKIPPED_FIELDS]


def mutable_part(value: Any) -> Any:
    """The dict or list in which a later registration would show, or None."""
    kind = type(value)
    if issubclass(kind, dict | list | collections.deque):
        return value
    if issubclass(kind, type):
        return gc.get_referents(vars(value))[0]  # the dict behind the read-only view
    has_fields = copies.has_dict(kind) and kind is not types.FunctionType and kind not in _WRAPPERS
    return object.__getattribute__(value, "__dict__") if has_fields else None


def outline(value: Any, depth: int = 2) -> str:
    """Text for one of torch's objects: its kind, and the plain data in it."""
    kind = type(value)
    is_pattern = any(base.__name__ == "PatternExpr" for base in kind.__mro__)
    if is_pattern or op_name(value) or kind in (str, int, float, bool, type(None), torch.dtype):
        return _ADDRESS.sub("", repr(value))
    is_named = kind is types.BuiltinFunctionType or issubclass(kind, type)
    name = value.__code__.co_name if kind is types.FunctionType else kind.__name__
    name = value.__name__ if is_named else name
    where = home(value)
    if not depth or is_outside(where) or issubclass(kind, type) or not is_entered(value, where):
        return str(name)
    # A table in it may be a memo.
    is_partial = kind is functools.partial
    parts = [one for _, one in items(value) if is_partial or not issubclass(type(one), dict | list)]
    return f"{name}({', '.join(outline(one, depth - 1) for one in parts)})"


def defaults_of(function: Any) -> str:
    """With replaced code, and the same of its closure, where `boolean_dispatch` keeps functions."""
    held = (function, *gc.get_referents(*function.__closure__ or ()))
    inner = [one for one in held if type(one) is types.FunctionType]
    found: list[object] = [(one.__defaults__, one.__kwdefaults__) for one in inner]
    found += (functions.code_text(one.__code__) for one in inner if functions.has_other_code(one))
    return _ADDRESS.sub("", f"{function.__name__} {found}")
