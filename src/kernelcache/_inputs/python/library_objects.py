"""Describes the standard library's, NumPy's and torch's objects, whose fields do not tell."""

from __future__ import annotations

import contextvars
import copyreg
import dataclasses
import enum
import functools
import gc
import io
import os
import struct
import sys
import threading
import types
import typing
import weakref
from typing import TYPE_CHECKING, Any

from kernelcache._base.encoding import MISSING
from kernelcache._base.key import digest
from kernelcache._inputs import files
from kernelcache._inputs.process import LOG_LEVEL_QUERIES
from kernelcache._inputs.python import bytecode
from kernelcache._inputs.python.ownership import opaque_package_of

if TYPE_CHECKING:
    from kernelcache._inputs.python.values import Values

MAX_ARRAY_BYTES = 64 << 20

# These are what the named attributes hold.
_HOLDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    # Its type is among the class's annotations, and its name is its key.
    dataclasses.Field: ("default", "default_factory", "init", "compare", "metadata"),
}
_EXTENSIBLE = (functools.partial, staticmethod, classmethod)
_DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
)
# Their state differs between processes, and is no input to a compile.
_INERT = {
    *("os._Environ", "_thread.lock", "_thread.RLock", "threading.Condition"),
    *("threading.Barrier", "threading.Semaphore", "threading.BoundedSemaphore"),
    "concurrent.futures.thread.ThreadPoolExecutor",
    *("collections._tuplegetter", "_collections._tuplegetter", "_abc._abc_data"),
    *("kernelcache._engine.memory.Memory", "kernelcache._engine.decorator.Cached"),
    "kernelcache._inputs.watchers._Environ",
}
_LOGGERS = ("Logger", "RootLogger", "LoggerAdapter")
_OF_LOGGER = (
    *("name", "level", "parent", "propagate", "handlers", "filters", "disabled", "_cache"),
    *("manager", "logger", "extra", "merge_extra"),
)
_OF_TYPE = ("__bound__", "__constraints__", "__supertype__", "__value__")
_NAMED_VALUES = ("dtype", "device", "layout", "memory_format", "ufunc", "DType", "Dispatcher")
_TRITON_OPTIONS = ("fn", "configs", "values", "do_not_specialize", "debug", "noinline")


class Undescribable(Exception):
    """The text continues the name of the binding: ".field, a socket, ..."."""


def describe(values: Values, value: Any, place: str) -> str | None:
    """None for an object that its class and fields describe."""
    kind = type(value)
    name, package = kind.__name__, str(kind.__module__).partition(".")[0]
    if kind in _HOLDERS:
        held = f"{name}({values.join(getattr(value, field) for field in _HOLDERS[kind])})"
        return held + values.extras(value) if kind in _EXTENSIBLE else held
    values.scan.has_pool |= package in ("concurrent", "multiprocessing", "asyncio")
    values.scan.has_queue |= package in ("queue", "_queue")
    if name == "_Looking" and package == "kernelcache":  # `os.stat`, while a compile is observed
        return values.describe(value.__wrapped__)
    if package == "jinja2" and name == "Environment":
        return _template_environment(values, value)
    if package in ("torch", "jax") and name.endswith(("Module", "Config")) and not callable(value):
        values.scan.settings.add_holder(f"{kind.__module__}.{name}", value)
    if f"{kind.__module__}.{name}" in _INERT:
        return "inert"
    if issubclass(kind, _DESCRIPTORS):
        return f"{name} {value.__qualname__}"
    if kind is threading.Event:
        values.scan.reflection.if_named(("is_set",), f"{place} is set", value.is_set)
        return name
    if package == "logging" and name in _LOGGERS:
        values.scan.reflection.if_named(
            LOG_LEVEL_QUERIES,
            f"{place} level",
            lambda: (value.getEffectiveLevel(), value.manager.disable),
        )
        return name + values.extras(value, _OF_LOGGER)
    if package in ("numpy", "torch", "jaxlib"):
        return _numeric(values, value, package)
    if package == "triton" and hasattr(value, "fn"):
        values.scan.packages.add(package)
        return f"{name}({values.join(getattr(value, option, None) for option in _TRITON_OPTIONS)})"
    if package in ("typing", "typing_extensions") or name in ("GenericAlias", "UnionType"):
        return _annotation(values, value)
    return _standard(values, value, package)


def _standard(values: Values, value: Any, package: str) -> str | None:
    kind = type(value)
    if issubclass(kind, enum.Enum):
        fields = values.guards.mapping(vars(value))
        extra = values.pairs(item for item in fields if not item[0][0] == item[0][-1] == "_")
        return f"{values.describe(kind)}.{value._name_}({values.describe(value._value_)}{extra})"
    if kind.__name__ == "_DataclassParams":
        return repr(value)
    if package == "pathlib":
        return f"Path({values.text(str(value))})"
    if kind is types.MappingProxyType:
        return f"view({values.pairs(values.guards.mapping(value))})"
    if kind is types.CodeType:
        return bytecode.parse(value).digest
    if kind is struct.Struct:
        return f"Struct({value.format!r})"
    if kind is weakref.ReferenceType:
        values.scan.is_weak = True
        return f"ref({values.describe(value())})"
    if kind is contextvars.ContextVar:
        now = _value_of(value)
        values.guards.probe(lambda: _value_of(value) is now)
        return f"ContextVar({values.describe(now)})"
    if issubclass(kind, threading.local):
        values.guards.probe(lambda: id(vars(value)))  # another thread sees another dict
        return f"{values.describe(kind)}({values.pairs(values.guards.mapping(vars(value)), '.{}')})"
    if issubclass(kind, io.IOBase) and not issubclass(kind, (io.StringIO, io.BytesIO)):
        return None if value.closed or value.readable() else "output"
    if package == "ctypes" and hasattr(kind, "_func_flags_"):
        return _shared_library(values, os.path.basename(str(value._name)))
    return None


def _template_environment(values: Values, value: Any) -> str:
    """With `auto_reload`, Jinja looks at a template's file each time, and that is observed."""
    values.scan.packages.add("jinja2")
    loaders = ("FileSystemLoader", "PackageLoader", "DictLoader", "NoneType")
    reloads = value.auto_reload and type(value.loader).__name__ in loaders
    fields = values.guards.mapping(vars(value))
    counted = [(name, item) for name, item in fields if not (reloads and name == "cache")]
    return f"Environment({values.pairs(counted, '.{}')})"


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _shared_library(values: Values, name: str) -> str:
    paths = files.loaded_with(name)
    if not paths or not all(values.scan.file(path, None) for path in paths):
        raise Undescribable(f", the library {name}, whose file is unknown")
    return f"library {name}"


def _annotation(values: Values, value: Any) -> str:
    origin = typing.get_origin(value)
    if origin is not None:
        return f"{values.describe(origin)}[{values.join(typing.get_args(value))}]"
    name = getattr(value, "__forward_arg__", None) or getattr(value, "__name__", repr(value))
    parts = [part for field in _OF_TYPE if (part := getattr(value, field, None))]
    return f"{name}({values.join(parts)})" if parts else str(name)


def _numeric(values: Values, value: Any, package: str) -> str | None:
    kind = type(value)
    values.scan.packages.add(package)
    if package == "numpy" and hasattr(value, "tobytes"):
        if value.dtype.hasobject or value.nbytes > MAX_ARRAY_BYTES:
            raise Undescribable(", an array that is too large or holds objects")
        return values.guards.probe(
            lambda: digest(f"{value.dtype}{value.shape}{value.strides}".encode() + value.tobytes())
        )
    if hasattr(kind, "__dlpack__"):
        if values.scan.tensors_by_type and package == "torch":
            return f"{value.dtype}{tuple(value.shape)}{value.stride()}"
        raise Undescribable(", a tensor, whose contents we do not read")
    if kind.__name__ == "ufunc" and value.__name__.endswith("(vectorized)"):
        raise Undescribable(", a ufunc, which hides its function")
    if kind.__name__.endswith(_NAMED_VALUES):
        return str(getattr(value, "__name__", value))
    if kind.__name__ == "PyTreeDef":
        node = value.node_data()
        # A registered type brings the functions that take it apart and put it together.
        registered = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {})
        is_users = node is not None and opaque_package_of(node[0]) is None
        handlers = registered.get(node[0]) if is_users else None
        return f"tree({values.join((node, handlers, *value.children()))})"
    if kind.__module__ == "torch._ops":
        raise Undescribable(", a torch operator, whose code we cannot find")
    if kind.__name__ == "CustomOpDef":
        return f"custom_op({values.describe(value._init_fn)})"
    return None


def _inside(memo: Any) -> tuple[dict[Any, Any], list[Any]]:
    """No API shows a memo's table and its linked items, but the garbage collector sees them."""
    seen = [
        item
        for item in gc.get_referents(memo)
        if not (type(item) is type and item.__name__ == "_lru_list_elem")
    ]
    end = max(
        index for index, item in enumerate(seen) if type(item) is dict and item is not vars(memo)
    )
    return seen[end], [item for item in seen[:end] if item is not type(memo)]


def memo_table(memo: Any) -> dict[Any, Any]:
    """It changes whenever the items do."""
    return _inside(memo)[0]


def memo_items(memo: Any) -> list[tuple[Any, Any]]:
    table, linked = _inside(memo)
    if memo.cache_parameters()["maxsize"] is None:
        return list(table.items())
    return list(zip(linked[::2], linked[1::2], strict=True))


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def reduced(values: Values, value: Any) -> str:
    """A native object may tell its state, as it would to `copy`."""
    kind = type(value)
    defined = {name for base in kind.__mro__[:-1] for name in vars(base)}
    reducer = copyreg.dispatch_table.get(kind)
    try:
        # The default would say nothing of a state that it cannot see.
        if reducer is None and defined.isdisjoint(("__reduce__", "__reduce_ex__", "__setstate__")):
            raise TypeError
        state = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        name = f"{kind.__module__}.{kind.__qualname__}"
        raise Undescribable(f", a {name} whose state we cannot see") from None
    if "__hash__" not in defined or not _is_hashable(value):
        # It is mutable, and no guard can look inside.
        values.guards.probe(object)
    if isinstance(state, str):
        return f"({state})"
    return f"({values.join((*state[:3], *(list(items or ()) for items in state[3:5])))})"
