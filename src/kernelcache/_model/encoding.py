"""The canonical, typed encoding of arguments.

A value becomes JSON data: None, booleans, strings and small integers stand for themselves,
and everything else is a list that starts with a tag. Two values encode alike exactly when
they have the same types and contents, whatever the order of their sets.

Functions and classes are encoded by name, which does not tell what they do. So they are
also collected as *roots*, in the order of the encoding, for the caller to look into.
"""

from __future__ import annotations

import enum
import functools
import os
import struct
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from kernelcache._model import MISSING
from kernelcache._model.errors import Unencodable

# GEMM configurations nest four deep and hold some hundred values.
MAX_DEPTH = 32
MAX_VALUES = 100_000

KEY_ATTRIBUTES = ("__kernelcache_key__", "__quack_cache_key__")

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools._lru_cache_wrapper)
_SEQUENCES: dict[type, str] = {tuple: "tuple", list: "list"}
_SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}
_BASES: tuple[Any, ...] = (int, float, str, bytes, tuple, frozenset)


# In a worker of Ray or Dask: the script whose functions were sent here as those of `__main__`.
sending_script: str | None = None


def module_name(name: str | None) -> str:
    """A script has one name, whether it is run, spawned, imported or sent to a worker."""
    if name not in ("__main__", "__mp_main__"):
        return name or "?"
    if sending_script is not None:
        return sending_script
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    spec, path = namespace.get("__spec__"), namespace.get("__file__")
    if spec is not None:
        return str(spec.name)
    return os.path.splitext(os.path.basename(path))[0] if path else "__main__"


def reference(thing: Any) -> str:
    """A class or function as "module:name". `resolve` finds it again."""
    return f"{module_name(getattr(thing, '__module__', None))}:{thing.__qualname__}"


def states_key(value: object) -> str | None:
    """The attribute by which `value` states its own identity, if any."""
    if isinstance(value, type):
        return None
    try:
        # Not getattr: a proxy or a mock claims to have every attribute.
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        own = ()
    for name in KEY_ATTRIBUTES:
        if name in own or hasattr(type(value), name):
            return name
    return None


def stated_key(value: object) -> Any:
    """The identity that `value` states for itself, or MISSING."""
    if (name := states_key(value)) is None:
        return MISSING
    key = getattr(value, name)
    is_method = isinstance(key, types.MethodType) or (
        isinstance(key, types.FunctionType) and key.__code__.co_argcount == 0
    )
    return key() if is_method else key


def fields_of(value: object) -> dict[str, Any]:
    """Everything that an instance holds, in its slots and its dict."""
    found = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if type(slot) is types.MemberDescriptorType:
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    try:
        return {**found, **object.__getattribute__(value, "__dict__")}
    except AttributeError:
        return found


def has_fixed_order(members: Collection[Any]) -> bool:
    """Whether a set's order follows from its history alone. The hash of a string is random."""
    kinds = set(map(type, members))
    if kinds == {tuple}:
        kinds = {type(item) for member in members for item in member}
    return kinds <= {int, float, bool}


class Encoder:
    """Encodes the arguments of one call.

    `fixed` stays true while nothing was seen that can change and still compare equal.
    `beyond_value` has what code can tell equal values apart by: which mutable ones are one object,
    and the order of a set where that is no accident. `instances` are the values that count by
    their content, though Python gives each an identity of its own.
    """

    def __init__(self, more: Callable[[Any], Any] | None = None) -> None:
        self._more = more
        self.roots: list[Any] = []
        self.fixed = True
        self.beyond_value: list[str] = []
        self.instances: list[Any] = []
        self._mutable: dict[int, tuple[int, object]] = {}
        self._budget = MAX_VALUES

    def encode(self, value: Any, depth: int = 0) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise Unencodable(f"it holds more than {MAX_VALUES} values")
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is int:
            return value if -(1 << 53) < value < 1 << 53 else ["int", hex(value)]
        if kind is float:
            self.fixed &= value == value
            return ["float", repr(value) if value == value else struct.pack(">d", value).hex()]
        if self._more and (own := self._more(value)) is not None:
            return own
        if depth >= MAX_DEPTH:
            raise Unencodable(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        depth += 1
        if kind.__hash__ is None:
            place = MAX_VALUES - self._budget
            if (first := self._mutable.setdefault(id(value), (place, value))[0]) != place:
                self.beyond_value.append(f"value {place} is value {first}")
            else:
                self.instances.append(value)
        if kind in _SEQUENCES:
            self.fixed &= kind is tuple
            return [_SEQUENCES[kind], *self._each(value, depth)]
        if isinstance(value, type):
            return ["class", self._root(value)]
        encoded = self._builtin(value, depth) or self._object(value, depth)
        if encoded is None:
            raise Unencodable(
                f"the type {reference(kind).replace(':', '.')} has no stable identity"
            )
        if kind.__hash__ is not None and encoded[0] in ("dataclass", "keyed", "subclass"):
            self.instances.append(value)
        return encoded

    def _each(self, values: Iterable[Any], depth: int) -> list[Any]:
        return [self.encode(value, depth) for value in values]

    def _root(self, thing: Any) -> str:
        self.roots.append(thing)
        return reference(thing)

    def _unordered(self, groups: Iterable[Iterable[Any]], depth: int) -> list[Any]:
        # The roots are sorted along with their items, or equal sets would differ in them.
        outer, items = self.roots, []
        for group in groups:
            self.roots = []
            encoded = self._each(group, depth)
            items.append((ascii(encoded), encoded, self.roots))
        items.sort(key=lambda item: item[0])
        self.roots = outer
        for item in items:
            outer += item[2]
        return [item[1] for item in items]

    def _builtin(self, value: Any, depth: int) -> list[Any] | None:
        kind = type(value)
        if kind is bytes:
            return ["bytes", value.hex()]
        if value is Ellipsis:
            return ["ellipsis"]
        if kind is complex:
            return ["complex", *self._each((value.real, value.imag), depth)]
        if kind is range or kind is slice:
            return [kind.__name__, *self._each((value.start, value.stop, value.step), depth)]
        if kind in _SETS:
            self.fixed = False  # {1} == {True}, and a set's members cannot be paired up
            if has_fixed_order(value) and [*value] != sorted(value):
                self.beyond_value.append(f"the order {[*value]}")
            return [_SETS[kind], *(item for (item,) in self._unordered(zip(value), depth))]
        if kind is dict:
            self.fixed = False
            return ["dict", *(self._each(item, depth) for item in value.items())]
        if kind is OrderedDict:
            self.fixed = False
            return ["ordered", *(self._each(item, depth) for item in value.items())]
        return None

    def _object(self, value: Any, depth: int) -> list[Any] | None:
        kind = type(value)
        try:
            key = stated_key(value)
        except Exception as error:
            raise Unencodable(f"its own key raised {type(error).__name__}") from error
        if key is not MISSING:
            self.fixed = False
            return ["keyed", self._root(kind), self.encode(key, depth)]
        if isinstance(value, enum.Enum):
            name = value._name_
            member = (
                name if name in kind.__members__ else ["value", self.encode(value.value, depth)]
            )
            return ["enum", self._root(kind), member]
        if isinstance(value, types.ModuleType):
            self.roots.append(value)
            return ["module", module_name(value.__name__)]
        if kind is types.MethodType or (
            kind is types.BuiltinMethodType
            and not isinstance(value.__self__, (types.ModuleType, type(None)))
        ):
            self.fixed = False
            if kind is types.MethodType:
                self.roots.append(value.__func__)
            return ["method", self.encode(value.__self__, depth), value.__name__]
        if kind in _FUNCTIONS:
            return ["function", self._root(value)]
        if kind is functools.partial:
            self.fixed = False
            return ["partial", *self._each((value.func, value.args, value.keywords), depth)]
        if hasattr(kind, "__dataclass_fields__"):
            # A plain subclass of a frozen one can get new attributes.
            given = vars(kind).get("__dataclass_params__")
            self.fixed &= bool(given and given.frozen and given.eq)
            return ["dataclass", self._root(kind), *self._fields(value, depth)]
        return self._library_value(value, depth) or self._subclass(value, depth)

    def _fields(self, value: object, depth: int) -> list[Any]:
        fields = fields_of(value)
        return [[name, self.encode(fields[name], depth)] for name in sorted(fields)]

    def _subclass(self, value: Any, depth: int) -> list[Any] | None:
        """A NamedTuple, a torch.Size, or another subclass of an immutable built-in."""
        for base in _BASES:
            if isinstance(value, base):
                self.fixed &= not hasattr(value, "__dict__")
                plain = base.__getnewargs__(value)[0] if base is not frozenset else base(value)
                name = self._root(type(value))
                return ["subclass", name, self.encode(plain, depth), *self._fields(value, depth)]
        return None

    def _library_value(self, value: Any, depth: int) -> list[Any] | None:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if package == "pathlib":
            return ["path", self._root(kind), str(value)]
        if package == "torch" and kind.__name__ in ("dtype", "device", "layout", "memory_format"):
            return ["torch", kind.__name__, str(value)]
        if package == "numpy":
            numpy = sys.modules["numpy"]
            self.roots.append(numpy.generic)  # so that NumPy's version and modes count
            if isinstance(value, numpy.dtype) and value.metadata is not None:
                return None
            if isinstance(value, numpy.dtype) and value.kind in "biufcmMSU":
                is_usual = numpy.dtype(value.str).char == value.char  # `long long` is not `long`
                return ["numpy.dtype", value.str if is_usual else value.byteorder + value.char]
            if (
                isinstance(value, numpy.dtype)
                and value.type is not numpy.void
                and value.kind == "V"
            ):
                return ["numpy.dtype", value.name]  # bfloat16 and its kin
            if isinstance(value, numpy.generic) and value.dtype.kind in "biufc":
                return ["numpy.scalar", value.dtype.str, value.tobytes().hex()]
        is_number = package == "cutlass" and any(b.__name__ == "Numeric" for b in kind.__mro__)
        if is_number and type(getattr(value, "value", None)) in (bool, int, float):
            self.fixed = False  # its == builds an expression
            return ["number", self._root(kind), self.encode(value.value, depth)]
        return None


def encode(value: object, more: Callable[[Any], Any] | None = None) -> Any:
    """JSON data that tells `1` from `True`, and names classes and functions. Raises Unencodable.

    `more` encodes a library's own types, as lists that start with a tag, and gives None for others.
    """
    return Encoder(more).encode(value)


def show(encoded: Any) -> str:
    """An encoded value, much as its author would write it."""
    if not isinstance(encoded, list):
        return repr(encoded)
    tag = encoded[0]
    rest: list[Any] = encoded[1:]
    if tag in ("tuple", "list", "set", "frozenset"):
        left, right = {"tuple": ("(", ")"), "list": ("[", "]")}.get(tag, ("{", "}"))
        comma = "," if tag == "tuple" and len(rest) == 1 else ""
        return left + ", ".join(map(show, rest)) + comma + right
    if tag in ("dict", "ordered"):
        return "{" + ", ".join(f"{show(key)}: {show(value)}" for key, value in rest) + "}"
    if tag in ("int", "float", "module", "numpy.dtype", "torch"):
        return str(rest[-1])
    if tag == "bytes":
        return repr(bytes.fromhex(rest[0]))
    if tag == "method":
        return f"{show(rest[0])}.{rest[1]}"
    if tag in ("class", "function", "enum", "dataclass", "subclass", "keyed", "number", "path"):
        name = str(rest[0]).rpartition(":")[2].rpartition("<locals>.")[2]
        if tag in ("class", "function"):
            return name
        if tag == "enum":
            return (
                f"{name}.{rest[1]}" if isinstance(rest[1], str) else f"{name}({show(rest[1][1])})"
            )
        if tag == "dataclass":
            return f"{name}({', '.join(f'{field[0]}={show(field[1])}' for field in rest[1:])})"
        inner = show(rest[1])
        return name + (inner if inner.startswith("(") else f"({inner})")
    return f"{tag}({', '.join(map(show, rest))})"
