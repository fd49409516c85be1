"""Describes the standard library's, NumPy's and torch's objects, whose fields do not tell."""

from __future__ import annotations

import contextvars
import dataclasses
import enum
import functools
import io
import os
import struct
import threading
import types
import weakref
from typing import Any

from kernelcache._inputs import files
from kernelcache._inputs.process import LOG_LEVEL_QUERIES
from kernelcache._inputs.python import bytecode, internals, known
from kernelcache._inputs.python.guards import EQUAL, ONCE, SAME
from kernelcache._inputs.python.scan import Scan, Undescribable, settings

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
    *("kernelcache._functions.memory_table.Memory", "kernelcache._functions.decorator.Cached"),
    "kernelcache._inputs.observe.watchers._Environ",
}
_LOGGERS = ("Logger", "RootLogger", "LoggerAdapter")
_OF_LOGGER = (
    *("name", "level", "parent", "propagate", "handlers", "filters", "disabled", "_cache"),
    *("manager", "logger", "extra", "merge_extra"),
)
_NAMED_VALUES = ("dtype", "device", "layout", "memory_format", "ufunc", "DType", "Dispatcher")
_TRITON_OPTIONS = ("fn", "configs", "values", "do_not_specialize", "debug", "noinline")


def describe(scan: Scan, value: Any, place: str) -> str | None:
    """None for an object that its class and fields describe."""
    kind, guards = type(value), scan.guards
    name, package = kind.__name__, str(kind.__module__).partition(".")[0]
    if kind in _HOLDERS:
        read = guards.attribute if kind in (property, dataclasses.Field) else guards.fixed
        held = f"{name}({scan.join(read(value, field) for field in _HOLDERS[kind])})"
        return held + scan.extras(value) if kind in _EXTENSIBLE else held
    scan.has_pool |= package in ("concurrent", "multiprocessing", "asyncio")
    scan.has_queue |= package in ("queue", "_queue")
    if name == "_Looking" and package == "kernelcache":  # `os.stat`, while a compile is observed
        return scan.describe(guards.fixed(value, "__wrapped__"))
    if package == "jinja2" and name == "Environment":
        return _template_environment(scan, value)
    if known.holds_settings(value):
        settings.add_holder(scan, f"{kind.__module__}.{name}", value)
    if f"{kind.__module__}.{name}" in _INERT:
        return "inert"
    if issubclass(kind, _DESCRIPTORS):
        return f"{name} {guards.fixed(value, '__qualname__')}"
    if kind is threading.Event:
        guards.attribute(value, "_flag")  # so that a memory hit looks at it
        scan.if_named.append((("is_set",), f"{place} is set", value.is_set))
        return name
    if package == "logging" and name in _LOGGERS:
        level = functools.partial(_level_of, value)
        scan.if_named.append(((*LOG_LEVEL_QUERIES, "level"), f"{place} level", level))
        return name + scan.extras(value, _OF_LOGGER)
    if package in ("numpy", "torch", "jaxlib"):
        return _numeric(scan, value, package)
    if package == "triton" and hasattr(value, "fn"):
        scan.packages.add(package)
        options = (guards.fixed(value, option, None) for option in _TRITON_OPTIONS)
        return f"{name}({scan.join(options)})"
    if package in ("typing", "typing_extensions") or name in ("GenericAlias", "UnionType"):
        return _annotation(scan, value)
    return _standard(scan, value, package)


def _standard(scan: Scan, value: Any, package: str) -> str | None:
    kind, guards = type(value), scan.guards
    if issubclass(kind, enum.Enum):
        fields = guards.fields(value)
        extra = scan.pairs(item for item in fields if not item[0][0] == item[0][-1] == "_")
        return f"{scan.describe(kind)}.{value._name_}({scan.describe(value._value_)}{extra})"
    if kind.__name__ == "_DataclassParams":
        return guards.once(repr, value)
    if package == "pathlib":
        return f"Path({scan.text(guards.once(str, value))})"
    if kind is types.MappingProxyType or (kind.__name__, package) == ("frozendict", "builtins"):
        return f"{kind.__name__}({scan.pairs(scan.guards.mapping(value))})"
    if kind is types.CodeType:
        return bytecode.parse(value).digest
    if kind is getattr(types, "LazyImportType", None):
        raise Undescribable(", a lazy import that has not run yet (use the name beforehand)")
    if kind is struct.Struct:
        return f"Struct({guards.fixed(value, 'format')!r})"
    if kind is weakref.ReferenceType:
        scan.is_weak, guards.is_complete = True, False
        return f"ref({scan.describe(value())})"
    if kind is contextvars.ContextVar:
        return f"ContextVar({scan.describe(guards.ask(internals.value_of, value, how=SAME))})"
    if issubclass(kind, threading.local):
        return f"{scan.describe(kind)}({scan.pairs(guards.fields(value), '.{}')})"
    if issubclass(kind, io.IOBase) and not issubclass(kind, (io.StringIO, io.BytesIO)):
        return "output" if guards.once(internals.is_output, value) else None
    if package == "ctypes" and hasattr(kind, "_func_flags_"):
        guards.is_complete = False
        return _shared_library(scan, os.path.basename(str(value._name)))
    return None


def _level_of(logger: Any) -> tuple[int, int]:
    return logger.getEffectiveLevel(), logger.manager.disable


def _template_environment(scan: Scan, value: Any) -> str:
    """With `auto_reload`, Jinja looks at a template's file each time, and that is observed."""
    scan.packages.add("jinja2")
    loaders = ("FileSystemLoader", "PackageLoader", "DictLoader", "NoneType")
    reloads = value.auto_reload and type(value.loader).__name__ in loaders
    fields = scan.guards.fields(value)
    counted = [(name, item) for name, item in fields if not (reloads and name == "cache")]
    return f"Environment({scan.pairs(counted, '.{}')})"


def _shared_library(scan: Scan, name: str) -> str:
    paths = files.loaded_with(name)
    if not paths or not all(scan.file(path, None) for path in paths):
        raise Undescribable(f", the library {name}, whose file is unknown")
    return f"library {name}"


def _annotation(scan: Scan, value: Any) -> str:
    origin, parts = scan.guards.once(internals.annotation_parts, value)
    if type(origin) is str:
        return f"{origin}({scan.join(parts)})" if parts else origin
    return f"{scan.describe(origin)}[{scan.join(parts)}]"


def _numeric(scan: Scan, value: Any, package: str) -> str | None:
    kind = type(value)
    scan.packages.add(package)
    if package == "numpy" and hasattr(value, "tobytes"):
        scan.has_arrays |= hasattr(value, "ctypes")
        if content := scan.guards.ask(internals.array_digest, value):
            return content
        raise Undescribable(", an array that is too large, or holds objects or metadata")
    if hasattr(kind, "__dlpack__"):
        if scan.tensors_by_type and package == "torch":
            return f"{value.dtype}{tuple(value.shape)}{value.stride()}"
        raise Undescribable(", a tensor, whose contents we do not read")
    if kind.__name__ == "ufunc" and value.__name__.endswith("(vectorized)"):
        raise Undescribable(", a ufunc, which hides its function")
    if package == "numpy" and kind.__name__.endswith(("DType", "dtype")):
        if text := scan.guards.ask(internals.dtype_text, value, how=EQUAL if value.names else ONCE):
            return text
        raise Undescribable(", a dtype with metadata")
    if kind.__name__.endswith(_NAMED_VALUES):
        return scan.guards.fixed(value, "__name__", "") or scan.guards.once(str, value)
    if kind.__name__ == "PyTreeDef":
        return f"tree({scan.join(scan.guards.once(internals.tree_parts, value))})"
    if kind.__module__ == "torch._ops":
        raise Undescribable(", a torch operator, whose code we cannot find")
    if kind.__name__ == "CustomOpDef":
        return f"custom_op({scan.describe(scan.guards.fixed(value, '_init_fn'))})"
    return None


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def reduced(scan: Scan, value: Any) -> str:
    kind = type(value)
    try:
        # First, since the hash of an MLIR value from an earlier trace crashes the process.
        internals.reduced(value)
        has_hash = any("__hash__" in vars(base) for base in kind.__mro__[:-1])
        is_frozen = has_hash and _is_hashable(value)
        # No guard can look inside one that is mutable, and no later answer is the same object.
        state = scan.guards.ask(internals.reduced, value, how=ONCE if is_frozen else SAME)
    except Exception:  # the object refuses to be copied
        name = f"{kind.__module__}.{kind.__qualname__}"
        raise Undescribable(f", a {name} whose state we cannot see") from None
    return f"({state if isinstance(state, str) else scan.join(state)})"
