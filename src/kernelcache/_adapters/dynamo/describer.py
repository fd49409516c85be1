"""Describes live objects in words that are the same in every process.

A function counts by its code, defaults, closure and attributes, and a class by all its members.
Globals do not count here, since each one that Dynamo reads is a fact of its own.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
import logging
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch.utils import _pytree

from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Uncacheable, encode

PLAIN = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size),
}
CONTAINERS = {
    *(tuple, list, set, frozenset, dict, collections.OrderedDict, collections.defaultdict),
    *(collections.deque, types.MappingProxyType, type({}.keys())),
}
OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OperatorBase)
_BUILT_IN = {
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    types.MethodWrapperType,
}
# Objects that are nothing but these attributes.
_PARTS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools._lru_cache_wrapper: ("__wrapped__",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    contextvars.ContextVar: ("name",),
    torch.Stream: ("device", "stream_id"),
    torch.cuda.Stream: ("device", "stream_id"),
    dataclasses.Field: tuple(dataclasses.Field.__slots__),
    type(dataclasses.MISSING): (),
    type(vars(dataclasses)["_HAS_DEFAULT_FACTORY"]): (),
    type(vars(dataclasses)["_FIELD"]): ("name",),
    object: (),
}
# Python or Dynamo adds these on first use, or they hold an address or a line number.
_INCIDENTAL = {
    *("__slotnames__", "__dict__", "__weakref__", "__firstlineno__", "__warningregistry__"),
    *("_abc_impl", "_torchdynamo_wrapper_id", "___needs_generation_tag_patch"),
    *("___needs_mutation_patch", "__annotations_cache__", "__dynamo_disable"),
}
# These count only if the traced code names them.
_IF_NAMED = ("__doc__", "__annotations__")
TUPLE_SCOPE = "namedtuple_"
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9
# A table with more items is taken for data, which Dynamo can only read through guards.
_MAX_ITEMS, _MAX_DEPTH = 512, 12


def refused(why: str) -> Uncacheable:
    return Uncacheable(why, quiet=True)


def short(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def shown(plain: object) -> str:
    """As an entry keeps it. Text may be a secret."""
    return short(plain) if type(plain) in (str, bytes) else _exact(plain)


def _exact(plain: object) -> str:
    """The text of a NaN leaves out its sign and its payload."""
    return repr(plain if plain == plain else encode(plain))


def realized(variable: Any) -> Any:
    """`isinstance` would make Dynamo realize a lazy variable, and guard it."""
    return variable.unwrap() if hasattr(type(variable), "unwrap") else variable


def name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', None)}.{getattr(thing, '__qualname__', None)}"


def at_path(module: str, name: str) -> Any:
    """What an imported module has under a qualified name, found without running any code."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found


def is_at_its_path(thing: Any) -> bool:
    return at_path(str(thing.__module__), thing.__qualname__) is thing


def is_module_scope(scope: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(str(scope.get("__name__"))), "__dict__", None) is scope


def tuple_scope(name: str) -> dict[str, Any]:
    """The globals that `collections.namedtuple` gives to the `__new__` of each class."""
    return {"_tuple_new": tuple.__new__, "__builtins__": {}, "__name__": name}


def is_tuple_scope(scope: dict[str, Any]) -> bool:
    name = str(scope.get("__name__"))
    return name.startswith(TUPLE_SCOPE) and scope == tuple_scope(name)


class Describer:
    """`whole` refuses what it cannot describe. `outline` gives only the type of such an object.

    `words` are all the names and strings that the trace met. `scope` holds the frame's globals.
    """

    def __init__(self, words: Collection[str] = (), scope: dict[str, Any] | None = None) -> None:
        self._words, self._scope = words, scope
        self._named = [name for name in _IF_NAMED if name in words]
        self._skipped = _INCIDENTAL | set(_IF_NAMED).difference(self._named)
        # By id. Holding the object keeps its id from being used again.
        self.described: dict[int, tuple[Any, str]] = {}
        self.outlined: dict[int, Any] = {}
        self._numbers: dict[int, tuple[int, Any]] = {}
        self.codes: dict[str, types.CodeType] = {}
        # Functions and class members by the user's names for them, to explain a miss.
        self.parts: dict[str, set[str]] = collections.defaultdict(set)
        self._abstract: dict[int, type] = {}
        self._concrete: dict[int, Any] = {id(kind): kind for kind in (*PLAIN, *CONTAINERS)}

    def number(self, thing: Any) -> int:
        """The same for one object, however it was reached."""
        return self._numbers.setdefault(id(thing), (len(self._numbers), thing))[0]

    def whole(self, thing: Any) -> str:
        return self._any(thing, 0, is_strict=True)

    def outline(self, thing: Any) -> str:
        return self._any(thing, 1, is_strict=False)

    def type_of(self, thing: Any) -> str:
        kind = type(thing)
        self._concrete[id(kind)] = kind
        return self._once(kind, self._class)

    def virtual_bases(self) -> list[str]:
        """`isinstance` also follows `ABC.register`, which leaves no sign in either class."""
        found = []
        for kind in (*self._concrete.values(), *self._abstract.values()):
            for base in self._abstract.values():
                with contextlib.suppress(TypeError):  # a protocol may refuse the question
                    if base not in kind.__mro__ and issubclass(kind, base):
                        found.append(f"{kind.__qualname__} is a {base.__qualname__}")
        return sorted(found)

    def code(self, code: types.CodeType) -> str:
        if (known := self.described.get(id(code))) is None:
            constants = [self.outline(one) for one in code.co_consts]
            names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars)
            counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
            table = getattr(code, "co_exceptiontable", b"").hex()
            rest = (code.co_cellvars, code.co_flags, table, code.co_code.hex())
            known = self.described[id(code)] = code, short((constants, names, counts, rest))
            self.codes.setdefault(known[1], code)
        return known[1]

    def _any(self, thing: Any, depth: int, *, is_strict: bool) -> str:
        kind = type(thing)
        if kind in PLAIN:
            return _exact(thing)
        if kind is types.FunctionType:
            return self._once(thing, self._function)
        if kind is types.CodeType:
            return self.code(thing)
        if issubclass(kind, type):
            self._note_class(thing, is_strict)
            # A class that is only mentioned counts by its name, or all of torch would follow.
            is_mention = not is_strict and is_at_its_path(thing)
            return name_of(thing) if is_mention else self._once(thing, self._class)
        if issubclass(kind, types.ModuleType):
            name = vars(thing).get("__name__", "")
            return f"module {name} {sys.modules.get(name) is thing}"

        def inner(part: Any) -> str:
            return self._any(part, depth + 1, is_strict=is_strict)

        text = self._composite(thing, inner, is_strict) if depth < _MAX_DEPTH else None
        if text is not None:
            return text
        if is_strict:
            raise refused(f"an object of the class {kind.__qualname__} cannot be described")
        self.outlined[id(thing)] = thing
        return f"a {name_of(kind)}"

    def _note_class(self, kind: type, is_strict: bool) -> None:
        if is_strict and vars(kind).get("_is_protocol") and vars(kind).get("_is_runtime_protocol"):
            raise refused(f"what isinstance reads for the protocol {kind.__name__} is unknown")
        if is_strict or not is_at_its_path(kind):
            (self._abstract if isinstance(kind, abc.ABCMeta) else self._concrete)[id(kind)] = kind

    def _composite(self, thing: Any, inner: Callable[[Any], str], is_strict: bool) -> str | None:
        kind = type(thing)
        if kind in CONTAINERS:
            return self._items(thing, inner) if is_strict or len(thing) <= _MAX_ITEMS else None
        if kind in _PARTS:
            return f"{kind.__name__}({', '.join(inner(getattr(thing, n)) for n in _PARTS[kind])})"
        if kind in _BUILT_IN:
            owner = getattr(thing, "__self__", None)
            is_bound = type(owner) in PLAIN or type(owner) in CONTAINERS or type(owner) in _PARTS
            of = inner(owner) if is_bound else self.outline(owner)
            return f"{name_of(thing)} {thing.__name__} of {of} {self._treatment(thing)}"
        if kind is types.MethodType:
            return f"{inner(thing.__func__)} of {self.outline(thing.__self__)}"
        if issubclass(kind, enum.Enum):
            return f"{inner(kind)}.{thing._name_} {self._fields(thing, self.outline)}"
        if issubclass(kind, OPERATORS):
            return f"operator {thing}" if " at 0x" not in str(thing) else f"operator {thing.name()}"
        if issubclass(kind, logging.Logger):
            return f"logger {thing.name}"
        if kind is torch.torch_version.TorchVersion or _is_described_by_repr(kind):
            classes = [inner(one) for one in typing.get_args(thing)] if is_strict else []
            return (
                f"{kind.__qualname__} {thing!r} {classes}" if " at 0x" not in repr(thing) else None
            )
        if issubclass(kind, tuple) and not getattr(thing, "__dict__", None):
            return f"{inner(kind)} {inner(tuple(tuple.__iter__(thing)))}"
        if is_strict and _has_only_a_dict(kind) and not issubclass(kind, torch.nn.Module):
            return f"{inner(kind)} {self._fields(thing, inner)}"
        return None

    def _items(self, items: Any, inner: Callable[[Any], str]) -> str:
        kind = type(items)
        if hasattr(kind, "items"):
            texts = [f"{inner(key)}: {inner(value)}" for key, value in items.items()]
            texts += [inner(items.default_factory)] if kind is collections.defaultdict else []
        else:
            texts = [inner(item) for item in items]
        text = f"{kind.__name__}({', '.join(sorted(texts) if kind in (set, frozenset) else texts)})"
        return text if len(text) < 100 else short(text)

    def _fields(self, thing: Any, inner: Callable[[Any], str]) -> list[tuple[str, str]]:
        fields: Iterable[tuple[Any, Any]] = list(vars(thing).items())
        return sorted((str(n), inner(value)) for n, value in fields if n not in self._skipped)

    def _once(self, thing: Any, describe: Callable[[Any], object]) -> str:
        if (known := self.described.get(id(thing))) is None:
            self.described[id(thing)] = thing, thing.__qualname__  # for a cycle
            known = self.described[id(thing)] = thing, short((name_of(thing), describe(thing)))
        return known[1]

    def _treatment(self, function: Any) -> str:
        """`allow_in_graph` and its like leave no sign on the function."""
        return str(getattr(trace_rules.lookup_callable(function), "__name__", ""))

    def _function(self, function: types.FunctionType) -> object:
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(self.outline(cell.cell_contents))
            except ValueError:
                cells.append("empty")
        scope = function.__globals__
        own = [self.code(function.__code__), function.__name__]
        own += [self.outline(function.__defaults__), self.outline(function.__kwdefaults__)]
        own += [self.outline(getattr(function, name)) for name in self._named]
        own += [self._treatment(function)] if is_outside(home(function)) else []
        self.parts[function.__qualname__].add(short(own))
        is_known = is_module_scope(scope), is_tuple_scope(scope)
        place = (scope.get("__name__"), is_known, scope is self._scope)
        return own, cells, place, self._fields(function, self.outline)

    def _class(self, kind: type) -> object:
        # `tree_map` asks this with no guard. torch adds its own classes as a compile imports them.
        is_node = kind in _pytree.SUPPORTED_NODES and not home(kind).startswith("torch.")
        if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
            return is_node
        bases = [self._once(base, self._class) for base in (*kind.__bases__, type(kind))]
        members = self._fields(kind, self.outline)
        for name, text in members:
            member, label = vars(kind)[name], f"{kind.__qualname__}.{name}"
            if type(member) is not types.FunctionType or member.__qualname__ != label:
                self.parts[label].add(shown(member) if type(member) in PLAIN else short(text))
        return kind.__name__, bases, members, self._treatment(kind), is_node


def _is_described_by_repr(kind: type) -> bool:
    """Annotations, NumPy's numbers and dtypes, and the enumerations of native code."""
    top = kind.__module__.partition(".")[0]
    if top == "numpy":
        return any(base.__name__ in ("number", "bool", "dtype") for base in kind.__mro__)
    is_annotation = top == "typing" or kind in (types.GenericAlias, types.UnionType)
    return is_annotation or (top == "torch" and hasattr(kind, "__members__"))


def _has_only_a_dict(kind: type) -> bool:
    """Whether its objects keep nothing in slots or in native code."""
    return bool(kind.__dictoffset__) and all(
        base.__flags__ & _HEAP_TYPE
        and not vars(base).get("__slots__")
        and type(vars(base).get("__new__")) is not types.BuiltinFunctionType
        for base in kind.__mro__[:-1]
    )
