"""Describes one value as text that is the same in every process where the value is."""

from __future__ import annotations

import collections
import os
import types
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from kernelcache._inputs.files import packages, roots
from kernelcache._inputs.python import callables, internals, library_objects, settings
from kernelcache._inputs.python.guards import SAME
from kernelcache._inputs.python.library_objects import Undescribable
from kernelcache._inputs.python.ownership import is_bookkeeping, is_native
from kernelcache._inputs.python.recipe import StandIn, Text
from kernelcache._model.encoding import fields_of, stated_key, states_key
from kernelcache._model.fast_path import MISSING
from kernelcache._model.key import digest

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan

# A GEMM reaches 20,000 values. Past this limit it is a data set, and tracing is cheaper.
MAX_VALUES = 500_000
# Longer descriptions become digests.
_MAX_TEXT = 100

_ATOMS = {type(None), bool, float, complex, bytes, range, type(Ellipsis), type(NotImplemented)}
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
_SCALARS: tuple[Any, ...] = (int, float, str, bytes)


class Values:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.guards = scan.guards
        self._seen: dict[int, tuple[str, object]] = {}
        self._roots: list[str] = []
        # The folders whose place was left out of a path.
        self.folders: set[str] = set()
        self._projects: dict[tuple[str, ...], dict[str, str]] = {}
        self._name = ""
        self._count = 0
        self._budget = MAX_VALUES

    def note_root(self, namespace: dict[str, Any]) -> None:
        """Paths below a reached module's package count from there, since a checkout may move."""
        path = self.guards.item(namespace, "__file__")
        if isinstance(path, str) and os.path.isabs(path):
            depth = str(namespace.get("__name__")).count(".") + path.endswith("__init__.py")
            root = path.rsplit("/", max(depth, 1))[0]
            if root and root not in self._roots:
                self._roots.append(root)

    @property
    def name(self) -> str:
        """Of the binding that is being described."""
        return self._name

    def objects(self) -> list[object]:
        """All that has been described."""
        return [value for _, value in self._seen.values()]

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
            return _short(self.guards.once(repr, value) if kind is range else repr(value))
        if value is MISSING:
            return "undefined"
        if kind is tuple:  # whether two equal tuples are one object is an accident
            return _short(f"({self.join(value)})")
        seen = self._seen.get(id(value))
        if seen is not None:
            return seen[0]
        # Where it was first seen stands for its identity: `mode is FAST` depends on that.
        self._count += 1
        place = f"{self._name}#{self._count}"
        self._seen[id(value)] = (place, value)
        text = _short(self._object(value, place))
        # One list under two names is not the same as two equal lists.
        again = text if kind.__hash__ is not None else f"{text} #{digest(place)[:8]}"
        self._seen[id(value)] = (again, value)
        return text

    def text(self, text: str) -> str:
        self.scan.strings.add(text)
        if "/" in text and (found := roots.PATH_IN_ARGUMENT.fullmatch(text)):
            known = {str(index): folder for index, folder in enumerate(self._roots)}
            if not roots.holding(found[2], known):
                known = self._project(
                    tuple(sorted({m.partition(".")[0] for m in self.scan.modules}))
                )
            self.folders.update(known[name] for name in roots.holding(found[2], known)[:1])
            text = found[1] + roots.portable(found[2], known)
        return _short(repr(text))

    def _project(self, tops: tuple[str, ...]) -> dict[str, str]:
        if tops not in self._projects:
            self._projects[tops] = self.guards.once(roots.of_project, tops)
            self.guards.mapping(self._projects[tops])
        return self._projects[tops]

    def join(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.describe, values))

    def pairs(self, pairs: Iterable[tuple[Any, Any]], step: str = "[{!r}]") -> str:
        described = []
        for key, value in pairs:
            if self.scan.by_field:
                described.append(self.describe(key))
                name = self._name + step.format(key if type(key) is str else described[-1])
                self.scan.bind(self.scan.label(object(), name)[0], value)
                continue
            try:
                described.append(f"{self.describe(key)}: {self.describe(value)}")
            except Undescribable as error:
                shown = step.format(key) if type(key) in (str, int) else "[...]"
                raise Undescribable(f"{shown}{error}") from None
        return ", ".join(described)

    def extras(self, value: object, usual: Collection[str] = ()) -> str:
        """The attributes that a program has added to a wrapper or a library's object."""
        added = [
            (name, item)
            for name, item in self.guards.fields(value)
            if not (name in usual or name.startswith("__") or is_bookkeeping(name))
        ]
        return f"({self.pairs(added, '.{}')})" if added else ""

    def _object(self, value: Any, place: str) -> str:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._container(value, kind)
        if issubclass(kind, type):
            scan = self.scan
            return (
                callables.named(scan, value)
                or callables.native_code(scan, value)
                or scan.cls(value)
            )
        if issubclass(kind, StandIn):
            for name in value.COUNTED:
                self.guards.fixed(value, name)
        if issubclass(kind, Text):
            return str(value.text_for(self.scan))
        if issubclass(kind, StandIn):
            return self.describe(value.describe_to(self.scan, place))
        if issubclass(kind, types.ModuleType):
            name = str(vars(value).get("__name__"))
            package = packages.opaque(name)
            self.scan.packages.add(package or packages.STANDARD)
            self.scan.names.add(name)
            if package == packages.STANDARD and not name.startswith("kernelcache"):
                self.scan.reflection.modules.append(value)
            elif package in settings.PACKAGES:
                self.scan.settings.add_holder(name, value)
            return f"module {name if package else self.scan.module(value)}"
        key = self._stated(value)
        if key is not MISSING:
            return f"{self.describe(kind)}({self.describe(key)})"
        return (
            callables.describe(self, value)
            or library_objects.describe(self, value, place)
            or self._instance(value, place)
        )

    def _stated(self, value: object) -> Any:
        try:
            if not states_key(value):
                return MISSING
            return self.guards.ask(stated_key, value, how=SAME)
        except Exception as error:
            raise Undescribable(f", whose own key raised {type(error).__name__}") from None

    def _container(self, value: Any, base: type) -> str:
        if base is dict:
            return "{" + self.pairs(self.guards.mapping(value)) + "}"
        if base is tuple:
            return f"({self.join(tuple.__iter__(value))})"
        items = self.guards.contents(value)
        if base is collections.deque:
            return f"deque([{self.join(items)}], {self.guards.fixed(value, 'maxlen')})"
        return "{" + self.join(items) + "}" if base in (set, frozenset) else f"[{self.join(items)}]"

    def _instance(self, value: Any, place: str) -> str:
        kind = type(value)
        if "_kernelcache" in getattr(value, "__dict__", ()) and not isinstance(
            value, types.SimpleNamespace
        ):
            marker = self.guards.fixed(value, "_kernelcache")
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
                text += self.describe(self.guards.attribute(value, "default_factory"))
        elif base is not None:
            text += f"({self.describe(self.guards.once(internals.plain_value, value))})"
        elif is_native(kind):
            text += library_objects.reduced(self, value)
            if is_native(kind, inherited=False):
                return text
        fields = fields_of(value)
        own = self.guards.attribute(value, "__dict__") if kind.__dictoffset__ else None
        if type(own) is dict:
            self.guards.mapping(own)
        for name in fields.keys() - (own or ()):
            self.guards.attribute(value, name)
        if hasattr(kind, "__slots__") and any(vars(c).get("__slots__") for c in kind.__mro__):
            self.guards.ask(internals.count_fields, value)  # an empty slot may be filled
        # An instance of a built-in's subclass is a value, as its base is.
        identity = "" if base else f" {digest(place)[:8]}"
        return f"{text}({self.pairs(fields.items(), '.{}')}){identity}"


def _short(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else digest(text)
