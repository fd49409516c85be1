"""Describes one value as text that is the same in every process where the value is."""

from __future__ import annotations

import collections
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kernelcache._core.encoding import MISSING, fields_of, stated_key
from kernelcache._core.key import digest
from kernelcache._runtime import target
from kernelcache._sources import library_objects, packages
from kernelcache._sources.library_objects import Undescribable, memo_items
from kernelcache._sources.ownership import is_native, known_by_name, opaque_package_of
from kernelcache._sources.recipe import StandIn, Text

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk

# A GEMM reaches 20,000 values. Past this limit it is a data set, and tracing is cheaper.
MAX_VALUES = 500_000
# Longer descriptions become digests.
_MAX_TEXT = 100

_ATOMS = {type(None), bool, float, complex, bytes, range, type(Ellipsis), type(NotImplemented)}
_DATA = {*_ATOMS, int, str, tuple, list, dict, set, frozenset}
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
_SCALARS: tuple[Any, ...] = (int, float, str, bytes)
_DSL_BOOKKEEPING = (
    *("_dsl_", "_decorator_location", "_preprocessed", "_original_code", "__pyir_", "_pyir_"),
    *("set_name_prefix", "_kernelcache", "__signature__"),
)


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


class Values:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.guards = walk.guards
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
            return self.text(value)
        if kind is int:
            return str(value) if value.bit_length() < 256 else digest(hex(value))
        if kind in _ATOMS:
            return _short(repr(value))
        if value is MISSING:
            return "undefined"
        if kind is tuple:  # whether two equal tuples are one object is an accident
            return _short(f"({self.join(value)})")
        seen = self._seen.get(id(value))
        if seen is None:
            # Where it was first seen stands for its identity: `mode is FAST` depends on that.
            self._count += 1
            place = f"{self._name}#{self._count}"
            self._seen[id(value)] = (place, value)
            seen = self._seen[id(value)] = (_short(self._object(value, place)), value)
        return seen[0]

    def text(self, text: str) -> str:
        self.walk.strings.add(text)
        if text.startswith("/"):
            for index, root in enumerate(self._roots):
                if text == root or text.startswith(f"{root}/"):
                    return _short(f"<{index}>{text[len(root) :]!r}")
        return _short(repr(text))

    def join(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.describe, values))

    def pairs(self, pairs: Iterable[tuple[Any, Any]], step: str = "[{!r}]") -> str:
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
            return self.named(value) or self.native_code(value) or self.walk.cls(value)
        if issubclass(kind, Text):
            return str(value.text_for(self.walk))
        if issubclass(kind, StandIn):
            return self.describe(value.describe_to(self.walk, place))
        if issubclass(kind, types.ModuleType):
            name = str(vars(value).get("__name__"))
            package = packages.opaque(name)
            self.walk.packages.add(package or packages.STANDARD)
            self.walk.names.add(name)
            return f"module {name if package else self.walk.module(value)}"
        key = self._stated(value)
        if key is not MISSING:
            return f"{self.describe(kind)}({self.describe(key)})"
        describe = _BY_TYPE.get(kind)
        if describe is not None:
            return describe(self, value)
        return library_objects.describe(self, value) or self._instance(value, place)

    def _stated(self, value: object) -> Any:
        try:
            key = stated_key(value)
        except Exception as error:
            raise Undescribable(f", whose own key raised {type(error).__name__}") from None
        if key is not MISSING:
            self.guards.probe(object)  # it may say something else next time, so ask again
        return key

    def _container(self, value: Any, base: type) -> str:
        if base is dict:
            # A subclass may compute its items, and is described by its code anyway.
            own: Any = value if type(value) in (dict, collections.OrderedDict) else _AsDict(value)
            return "{" + self.pairs(self.guards.mapping(own)) + "}"
        if base is tuple:
            return f"({self.join(tuple.__iter__(value))})"
        items = self.guards.contents(value)
        if base in (set, frozenset):
            items.sort(key=_set_order)
            return "{" + ", ".join(sorted(map(self.describe, items))) + "}"
        return f"[{self.join(items)}]"

    def named(self, thing: Any) -> str | None:
        package = known_by_name(thing, getattr(thing, "__module__", None))
        if package is None:
            return None
        self.walk.packages.add(package)
        self.walk.names.update((thing.__name__, thing.__module__))
        return f"{thing.__module__}.{thing.__qualname__}"

    def native_code(self, thing: Any) -> str | None:
        """A function or class from an extension module counts by that module's file."""
        if isinstance(thing, type) and not is_native(thing, inherited=False):
            return None
        module = getattr(thing, "__module__", None) or getattr(
            getattr(thing, "__self__", None), "__name__", None
        )
        path = getattr(sys.modules.get(str(module)), "__file__", None)
        if not (isinstance(path, str) and path.endswith(".so")):
            path = self._extension_of(str(module))
        self.walk.file(path, module)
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
            self.walk.file(path, module)
        return paths[0]

    def _function(self, function: types.FunctionType) -> str:
        home = str(function.__globals__.get("__name__"))
        package = packages.opaque(home)
        if package is None:
            # quack's cache is skipped like ours: its counters and kernels are no inputs.
            is_cache = home.endswith("quack.cache.jit") and "cache_info" in function.__dict__
            return (
                self.describe(vars(function)["__wrapped__"])
                if is_cache
                else self.walk.function(function)
            )
        named = self.named(function)
        if named:
            return named
        # A decorator's wrapper: what counts is what it holds.
        self.walk.packages.add(package)
        attributes = dict(self.guards.namespace(function.__dict__))
        if home.startswith("kernelcache.") and "_kernelcache" in attributes:
            return self.describe(attributes["_kernelcache"])
        if home == "functools" and "registry" in attributes:  # singledispatch, without its memo
            return f"singledispatch({self.describe(attributes['registry'])})"
        held = [self.walk.cell(cell) for cell in function.__closure__ or ()]
        own = [(name, value) for name, value in attributes.items() if not is_bookkeeping(name)]
        holds = f"{self.join((*held, function.__defaults__))}; {self.pairs(own, '.{}')}"
        return f"{home}.{function.__code__.co_name}({holds})"

    def _builtin(self, function: Any) -> str:
        owner = function.__self__
        if (
            owner is not None
            and not isinstance(owner, types.ModuleType)
            and type(owner).__name__ != "PyCapsule"
        ):
            named = None if isinstance(owner, _CONTAINERS) else self.named(function)
            if type(owner) is list and function.__name__ == "append":
                return "list.append"
            return named or f"{self.describe(owner)}.{function.__name__}"
        if function.__module__ is None and owner is None:
            return str(function.__qualname__)
        return self.named(function) or str(self.native_code(function))

    def _memo(self, memo: Any) -> str:
        variable = target.RESOLVERS.get((memo.__module__.rpartition("_vendor.")[2], memo.__name__))
        if variable:
            return self._resolver(memo, variable)
        named = self.named(memo)
        if named is None:
            self.walk.memos.append((self._name, memo))
        return named or f"lru_cache({self.describe(memo.__wrapped__)})"

    def _resolver(self, memo: Any, variable: str) -> str:
        """It asks the GPU only where its variable is unset, so it counts as that variable."""
        self.walk.strings.add(variable)
        self.walk.file(
            memo.__wrapped__.__code__.co_filename, memo.__module__, self.walk.loaded_file_guards
        )

        def outdated() -> list[str]:
            held = {re.sub(r"\D", "", str(value)) for _, value in memo_items(memo)}
            return sorted(held - {re.sub(r"\D", "", target.resolved(variable))} if held else ())

        return f"{memo.__name__}{self.guards.probe(outdated)}"

    def _instance(self, value: Any, place: str) -> str:
        kind = type(value)
        if "_kernelcache" in getattr(value, "__dict__", ()) and not isinstance(
            value, types.SimpleNamespace
        ):
            marker = vars(value)["_kernelcache"]
            if isinstance(marker, StandIn) and not hasattr(value, "__wrapped__"):
                return self.describe(marker)
        text = self.describe(
            self.guards.attribute(value, "__class__") if type(value) is value.__class__ else kind
        )
        base: Any = next(
            (base for base in (*_CONTAINERS, *_SCALARS) if issubclass(kind, base)), None
        )
        if base in _CONTAINERS:
            text += self._container(value, base)
            if isinstance(value, collections.defaultdict):
                text += self.describe(value.default_factory)
        elif base is not None:
            text += f"({self.describe(base.__getnewargs__(value)[0])})"
        elif is_native(kind):
            return text + library_objects.reduced(self, value)
        fields = fields_of(value)
        own = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        if type(own) is dict:
            self.guards.mapping(own)
        for name in fields.keys() - (own or ()):
            self.guards.attribute(value, name)
        # An instance of a built-in's subclass is a value, as its base is.
        identity = "" if base else f" {digest(place)[:8]}"
        return f"{text}({self.pairs(sorted(fields.items()), '.{}')}){identity}"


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


_BY_TYPE: dict[type, Callable[[Values, Any], str]] = {
    types.FunctionType: Values._function,
    types.BuiltinFunctionType: Values._builtin,
    functools._lru_cache_wrapper: Values._memo,
}
