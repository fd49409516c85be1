"""Describes one value as text that is the same in every process where the value is."""

from __future__ import annotations

import collections
import contextvars
import copyreg
import enum
import functools
import io
import os
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kernelcache._core.encoding import MISSING, fields_of, stated_key
from kernelcache._core.key import digest
from kernelcache._sources import packages
from kernelcache._sources.recipe import StandIn

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk

# A GEMM reaches 20,000 values. Past this limit it is a data set, and tracing is cheaper.
MAX_VALUES = 500_000
MAX_ARRAY_BYTES = 64 << 20
# Longer descriptions become digests.
_MAX_TEXT = 100

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_ATOMS = {type(None), bool, float, complex, bytes, range, type(Ellipsis), type(NotImplemented)}
_DATA = {*_ATOMS, int, str, tuple, list, dict, set, frozenset}
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_SCALARS = (int, float, str, bytes)
_DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
)
# Their state differs between processes, and is no input to a compile.
_INERT = {
    *("logging.Logger", "logging.RootLogger", "logging.LoggerAdapter", "os._Environ"),
    *("_thread.lock", "_thread.RLock", "threading.Event", "threading.Condition"),
    *("threading.Barrier", "threading.Semaphore", "threading.BoundedSemaphore"),
    *("kernelcache._memory.Memory", "kernelcache._decorator.Cached"),
    *("collections._tuplegetter", "_collections._tuplegetter", "_abc._abc_data"),
}
_DSL_BOOKKEEPING = (
    *("_dsl_", "_decorator_location", "_preprocessed", "_original_code", "__pyir_", "_pyir_"),
    *("set_name_prefix", "_kernelcache", "__signature__"),
)


class Undescribable(Exception):
    """The text continues the name of the binding: ".field, a socket, ..."."""


def is_bookkeeping(attribute: str) -> bool:
    return attribute.startswith(_DSL_BOOKKEEPING)


def own_attributes(value: object, name: str) -> dict[str, Any] | None:
    """The instance's dict, if reading `name` does nothing but look there."""
    kind = type(value)
    if kind in _DATA or isinstance(value, type) or callable(value):
        return None
    if kind is not types.SimpleNamespace and kind.__getattribute__ is not object.__getattribute__:
        return None
    if hasattr(type(getattr(kind, name, None)), "__set__"):
        return None
    own = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
    return own if type(own) is dict and name in own else None


def _is_known_by_name(thing: Any, module: object) -> str | None:
    """The opaque package that defines `thing` once and for all, under its own name."""
    package = packages.opaque(module) if isinstance(module, str) else None
    if package is None or "<locals>" in thing.__qualname__:
        return None
    if isinstance(thing, type):
        found: Any = sys.modules.get(str(module))
        for name in thing.__qualname__.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return package if found is thing or _is_native(thing, inherited=False) else None
    # A wrapper takes the name of what it wraps, so its own code must be opaque too.
    home = getattr(thing, "__globals__", {"__name__": module}).get("__name__")
    return package if packages.opaque(str(home)) else None


def opaque_package_of(thing: Any) -> str | None:
    """Of a class or function whose name says all about it."""
    if isinstance(thing, (type, types.FunctionType)):
        return _is_known_by_name(thing, thing.__module__)
    return None


def _is_native(cls: type, *, inherited: bool = True) -> bool:
    """Whether instances may hold state that Python cannot see."""
    return any(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or type(vars(base).get("__new__")) is types.BuiltinFunctionType
        for base in (cls.__mro__ if inherited else (cls,))
        if not inherited or (base not in (object, types.SimpleNamespace, typing.Generic))  # type: ignore[comparison-overlap]
    )


class Values:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._guards = walk.guards
        self._seen: dict[int, tuple[str, object]] = {}
        self._roots: list[str] = []
        self._name = ""
        self._count = 0
        self._budget = MAX_VALUES

    def note_root(self, namespace: dict[str, Any]) -> None:
        """Paths below a reached module's package count from there, since a checkout may move."""
        path = namespace.get("__file__")
        if isinstance(path, str) and os.path.isabs(path):
            depth = str(namespace.get("__name__")).count(".") + path.endswith("__init__.py")
            root = path.rsplit("/", max(depth, 1))[0]
            if root and root not in self._roots:
                self._roots.append(root)

    def is_data_or_foreign(self, value: Any) -> bool:
        """Of an opaque module's attributes, these are the ones that a program may have set."""
        if type(value) in _DATA:
            return value is not sys.path
        if isinstance(value, (type, types.FunctionType)):
            return opaque_package_of(value) is None
        return value is not MISSING and packages.opaque(str(type(value).__module__)) is None

    def at(self, name: str, value: object) -> str:
        outer = self._name, self._count
        self._name, self._count = name, 0
        try:
            return self.describe(value)
        finally:
            self._name, self._count = outer

    def describe(self, value: Any) -> str:
        self._budget -= 1
        if self._budget < 0:
            raise Undescribable(f", which holds more than {MAX_VALUES} values")
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is int:
            return str(value) if value.bit_length() < 256 else digest(hex(value))
        if kind in _ATOMS:
            return _short(repr(value))
        if value is MISSING:
            return "undefined"
        if kind is tuple:  # whether two equal tuples are one object is an accident
            return _short(f"({self._join(value)})")
        seen = self._seen.get(id(value))
        if seen is None:
            # Where it was first seen stands for its identity: `mode is FAST` depends on that.
            self._count += 1
            place = f"{self._name}#{self._count}"
            self._seen[id(value)] = (place, value)
            seen = self._seen[id(value)] = (_short(self._object(value, place)), value)
        return seen[0]

    def _text(self, text: str) -> str:
        self._walk.strings.add(text)
        if text.startswith("/"):
            for index, root in enumerate(self._roots):
                if text == root or text.startswith(f"{root}/"):
                    return _short(f"<{index}>{text[len(root) :]!r}")
        return _short(repr(text))

    def _join(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.describe, values))

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], step: str = "[{!r}]") -> str:
        described = []
        for key, value in pairs:
            try:
                described.append(f"{self.describe(key)}: {self.describe(value)}")
            except Undescribable as error:
                shown = step.format(key) if type(key) in (str, int) else "[...]"
                raise Undescribable(f"{shown}{error}") from None
        return ", ".join(described)

    def _object(self, value: Any, place: str) -> str:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._container(value, kind)
        if issubclass(kind, type):
            return self._named(value) or self._native_code(value) or self._walk.cls(value)
        if issubclass(kind, StandIn):
            return self.describe(value.describe_to(self._walk, place))
        if issubclass(kind, types.ModuleType):
            name = str(vars(value).get("__name__"))
            package = packages.opaque(name)
            self._walk.packages.add(package or packages.STANDARD)
            return f"module {name if package else self._walk.module(value)}"
        key = self._stated(value)
        if key is not MISSING:
            return f"{self.describe(kind)}({self.describe(key)})"
        describe = _BY_TYPE.get(kind)
        if describe is not None:
            return describe(self, value)
        return self._library_object(value) or self._instance(value, place)

    def _stated(self, value: object) -> Any:
        try:
            key = stated_key(value)
        except Exception as error:
            raise Undescribable(f", whose own key raised {type(error).__name__}") from None
        if key is not MISSING:
            self._guards.probe(object)  # it may say something else next time, so ask again
        return key

    def _container(self, value: Any, base: type) -> str:
        if base is dict:
            # A subclass may compute its items, and is described by its code anyway.
            own = value if type(value) in (dict, collections.OrderedDict) else _AsDict(value)
            return "{" + self._pairs(self._guards.mapping(own)) + "}"
        if base is tuple:
            return f"({self._join(tuple.__iter__(value))})"
        items = self._guards.contents(value)
        if base in (set, frozenset):
            items.sort(key=_set_order)
            return "{" + ", ".join(sorted(map(self.describe, items))) + "}"
        return f"[{self._join(items)}]"

    def _named(self, thing: Any) -> str | None:
        package = _is_known_by_name(thing, getattr(thing, "__module__", None))
        if package is None:
            return None
        self._walk.packages.add(package)
        self._walk.names.update((thing.__name__, thing.__module__))
        return f"{thing.__module__}.{thing.__qualname__}"

    def _native_code(self, thing: Any) -> str | None:
        """A function or class from an extension module counts by that module's file."""
        if isinstance(thing, type) and not _is_native(thing, inherited=False):
            return None
        module = getattr(thing, "__module__", None) or getattr(
            getattr(thing, "__self__", None), "__name__", None
        )
        path = getattr(sys.modules.get(str(module)), "__file__", None)
        if not (isinstance(path, str) and path.endswith(".so")):
            path = self._extension_of(str(module))
        self._walk.file(path, module)
        return f"{module}.{getattr(thing, '__qualname__', thing.__name__)}"

    def _extension_of(self, module: str) -> str:
        top = module.partition(".")[0]
        paths = sorted(
            path
            for name, loaded in list(sys.modules.items())
            if name.partition(".")[0].lstrip("_") == top.lstrip("_")
            and (path := str(getattr(loaded, "__dict__", {}).get("__file__"))).endswith(".so")
        )
        if not paths:
            raise Undescribable(f", native code whose file in {module} is unknown")
        for path in paths:
            self._walk.file(path, module)
        return paths[0]

    def _function(self, function: types.FunctionType) -> str:
        home = str(function.__globals__.get("__name__"))
        package = packages.opaque(home)
        if package is None:
            return self._walk.function(function)
        named = self._named(function)
        if named:
            return named
        # A decorator's wrapper: what counts is what it holds.
        self._walk.packages.add(package)
        attributes = dict(self._guards.mapping(function.__dict__))
        if home.startswith("kernelcache.") and "_kernelcache" in attributes:
            return self.describe(attributes["_kernelcache"])
        if home == "functools" and "registry" in attributes:  # singledispatch, without its memo
            return f"singledispatch({self.describe(attributes['registry'])})"
        held = [self._walk.cell(cell) for cell in function.__closure__ or ()]
        own = [(name, value) for name, value in attributes.items() if not is_bookkeeping(name)]
        return f"{home}.{function.__code__.co_name}({self._join((*held, function.__defaults__))}; {self._pairs(own, '.{}')})"

    def _builtin(self, function: Any) -> str:
        owner = function.__self__
        if (
            owner is not None
            and not isinstance(owner, types.ModuleType)
            and type(owner).__name__ != "PyCapsule"
        ):
            named = None if isinstance(owner, _CONTAINERS) else self._named(function)
            if type(owner) is list and function.__name__ == "append":
                return "list.append"
            return named or f"{self.describe(owner)}.{function.__name__}"
        if function.__module__ is None and owner is None:
            return str(function.__qualname__)
        return self._named(function) or str(self._native_code(function))

    def _memo(self, memo: Any) -> str:
        named = self._named(memo)
        if named is None:
            self._walk.memos.append((self._name, memo))
        return named or f"lru_cache({self.describe(memo.__wrapped__)})"

    def _library_object(self, value: Any) -> str | None:
        kind = type(value)
        home = str(kind.__module__)
        package = home.partition(".")[0]
        if f"{home}.{kind.__name__}" in _INERT or isinstance(value, _DESCRIPTORS):
            return f"{kind.__name__} {getattr(value, '__qualname__', '')}"
        if isinstance(value, io.IOBase) and not isinstance(value, (io.StringIO, io.BytesIO)):
            if not value.closed and not value.readable():
                return "output"
        if isinstance(value, enum.Enum):
            extra = [(k, v) for k, v in vars(value).items() if not k.endswith("_")]
            return f"{self.describe(kind)}.{value._name_}({self.describe(value._value_)}{self._pairs(extra)})"
        if package == "pathlib":
            return f"Path({self._text(str(value))})"
        if package in ("typing", "typing_extensions") or kind.__name__ in (
            "GenericAlias",
            "UnionType",
        ):
            return self._annotation(value)
        if package in ("numpy", "torch", "jaxlib"):
            return self._array(value, package)
        if isinstance(value, threading.local):
            state = self._guards.probe(lambda: id(vars(value))) and vars(value)
            return f"{self.describe(kind)}({self._pairs(self._guards.mapping(state), '.{}')})"  # type: ignore[arg-type]
        if kind.__name__ in (
            "cython_function_or_method",
            "nb_func",
            "nb_method",
            "fused_cython_function",
        ):
            return self._named(value) or self._native_code(value)
        if package == "ctypes" and hasattr(kind, "_FuncPtr") | hasattr(kind, "_func_flags_"):
            return self._shared_library(value)
        if package == "triton" and hasattr(value, "fn"):
            self._walk.packages.add(package)
            options = [
                getattr(value, name, None)
                for name in ("configs", "values", "do_not_specialize", "debug", "noinline")
            ]
            return f"{kind.__name__}({self._join((value.fn, *options))})"
        return None

    def _shared_library(self, library: Any) -> str:
        name = os.path.basename(str(library._name))
        with open("/proc/self/maps") as maps:
            paths = {line[line.find("/") :].strip() for line in maps if f"/{name}" in line}
        if not paths or not all(self._walk.file(path, None) for path in sorted(paths)):
            raise Undescribable(f", the library {name}, whose file is unknown")
        return f"library {name}"

    def _annotation(self, value: Any) -> str:
        origin = typing.get_origin(value)
        if origin is not None:
            return f"{self.describe(origin)}[{self._join(typing.get_args(value))}]"
        return str(
            getattr(value, "__forward_arg__", None) or getattr(value, "__name__", repr(value))
        )

    def _array(self, value: Any, package: str) -> str | None:
        kind = type(value)
        self._walk.packages.add(package)
        if package == "numpy" and hasattr(value, "tobytes"):
            if value.dtype.hasobject or value.nbytes > MAX_ARRAY_BYTES:
                raise Undescribable(", an array that is too large or holds objects")
            return self._guards.probe(
                lambda: digest(f"{value.dtype}{value.shape}".encode() + value.tobytes())
            )
        if hasattr(kind, "__dlpack__"):
            raise Undescribable(", a tensor, whose contents we do not read")
        if (
            kind.__name__ in ("dtype", "device", "layout", "memory_format", "ufunc")
            or package == "numpy"
            and kind.__name__.endswith(("DType", "Dispatcher"))
        ):
            return str(getattr(value, "__name__", value))
        if kind.__module__ == "torch._ops":
            raise Undescribable(", a torch operator, whose code we cannot find")
        if kind.__name__ == "CustomOpDef":
            return f"custom_op({self.describe(value._init_fn)})"
        return None

    def _instance(self, value: Any, place: str) -> str:
        kind = type(value)
        if "_kernelcache" in getattr(value, "__dict__", ()) and not isinstance(
            value, types.SimpleNamespace
        ):
            marker = vars(value)["_kernelcache"]
            if isinstance(marker, StandIn) and not hasattr(value, "__wrapped__"):
                return self.describe(marker)
        text = self.describe(
            self._guards.attribute(value, "__class__") if type(value) is value.__class__ else kind
        )
        base = next((base for base in (*_CONTAINERS, *_SCALARS) if issubclass(kind, base)), None)
        if base in _CONTAINERS:
            text += self._container(value, base)  # type: ignore[arg-type]
            if isinstance(value, collections.defaultdict):
                text += self.describe(value.default_factory)
        elif base is not None:
            text += f"({self.describe(base.__getnewargs__(value)[0])})"  # type: ignore[attr-defined]
        elif _is_native(kind):
            return text + self._reduced(value)
        fields = fields_of(value)
        own = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        if type(own) is dict:
            self._guards.mapping(own)
        for name in fields.keys() - (own or ()):
            self._guards.attribute(value, name)
        # An instance of a built-in's subclass is a value, as its base is.
        identity = "" if base else f" {digest(place)[:8]}"
        return f"{text}({self._pairs(sorted(fields.items()), '.{}')}){identity}"

    def _reduced(self, value: Any) -> str:
        """A native object may tell its state, as it would to `copy`."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            state = reducer(value) if reducer else value.__reduce_ex__(4)
            # The default says nothing, where a class hides its state from it.
            is_default = (
                kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
            )
            if reducer is None and is_default and not hasattr(kind, "__setstate__"):
                raise TypeError
        except Exception:
            raise Undescribable(
                f", a {kind.__module__}.{kind.__qualname__} whose state we cannot see"
            ) from None
        if kind.__hash__ in (None, object.__hash__):  # mutable, and no guard can look inside
            self._guards.probe(object)
        if isinstance(state, str):
            return f"({state})"
        return f"({self._join((*state[:3], *(list(items or ()) for items in state[3:5])))})"


class _AsDict:
    def __init__(self, mapping: dict[Any, Any]) -> None:
        self.keys = functools.partial(dict.keys, mapping)
        self.values = functools.partial(dict.values, mapping)


def _short(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else digest(text)


def _set_order(value: object) -> str:
    """Fixes the order in which a set's members get their labels."""
    if type(value) in (str, int):
        return ""
    return str(getattr(value, "__qualname__", None) or getattr(value, "_name_", ""))


def _holding(*attributes: str) -> Callable[[Values, Any], str]:
    def describe(values: Values, value: Any) -> str:
        return (
            f"{type(value).__name__}({values._join(getattr(value, name) for name in attributes)})"
        )

    return describe


def _context_variable(values: Values, variable: contextvars.ContextVar[Any]) -> str:
    def read() -> Any:
        try:
            return variable.get()
        except LookupError:
            return MISSING

    now = read()
    values._guards.probe(lambda: read() is now)
    return f"ContextVar({values.describe(now)})"


_BY_TYPE: dict[type, Callable[[Values, Any], str]] = {
    types.FunctionType: Values._function,
    types.BuiltinFunctionType: Values._builtin,
    functools._lru_cache_wrapper: Values._memo,
    types.MethodType: _holding("__func__", "__self__"),
    types.MethodWrapperType: _holding("__name__", "__self__"),
    staticmethod: _holding("__func__"),
    classmethod: _holding("__func__"),
    property: _holding("fget", "fset", "fdel"),
    functools.cached_property: _holding("func"),
    functools.partial: _holding("func", "args", "keywords"),
    slice: _holding("start", "stop", "step"),
    types.MappingProxyType: lambda values, proxy: values._pairs(values._guards.mapping(proxy)),
    weakref.ReferenceType: lambda values, reference: f"ref({values.describe(reference())})",
    contextvars.ContextVar: _context_variable,
}
