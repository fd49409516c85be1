"""Everything that a scan looked at, kept so that a later call can check it in microseconds."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from kernelcache._base.encoding import MISSING
from kernelcache._inputs.python.versions import Versions

_T = TypeVar("_T")
# Owners, names and values.
_Rows = tuple[list[Any], list[str], list[Any]]


def _record(rows: _Rows, owner: object, name: str, value: _T) -> _T:
    rows[0].append(owner)
    rows[1].append(name)
    rows[2].append(value)
    return value


class _Contents:
    def __init__(self) -> None:
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._contents: list[Any] = []

    def add(self, container: Collection[_T]) -> list[_T]:
        contents = list(container)
        self._containers.append(container)
        self._lengths.append(len(contents))
        self._contents += contents
        return contents

    def add_mapping(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return list(zip(self.add(mapping.keys()), self.add(mapping.values()), strict=True))

    def hold(self) -> bool:
        contents = itertools.chain.from_iterable(self._containers)
        return list(map(len, self._containers)) == self._lengths and all(
            map(operator.is_, contents, self._contents)
        )


class Guards:
    """Read through these methods. The lists are flat, so that checking loops in C."""

    def __init__(self) -> None:
        self._items: _Rows = ([], [], [])
        self._fields: _Rows = ([], [], [])
        self._attributes: _Rows = ([], [], [])
        self._containers = _Contents()
        # The dicts of modules, classes and functions, whose versions can stand for them.
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._members = _Contents()
        self._versions: Versions | None = None
        self._probes: list[tuple[Callable[[], object], object]] = []

    def item(self, namespace: dict[str, Any], name: str) -> Any:
        """From a module's dict."""
        return _record(self._items, namespace, name, namespace.get(name, MISSING))

    def field(self, fields: dict[str, Any], name: str) -> Any:
        """From an instance's dict, which the interpreter may change and not count it."""
        return _record(self._fields, fields, name, fields.get(name, MISSING))

    def attribute(self, owner: object, name: str) -> Any:
        return _record(self._attributes, owner, name, getattr(owner, name, MISSING))

    def namespace(self, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
        """All of a module's, class's or function's own dict."""
        self._namespaces[id(namespace)] = namespace
        return self._members.add_mapping(namespace)

    def contents(self, container: Collection[_T]) -> list[_T]:
        return self._containers.add(container)

    def mapping(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return self._containers.add_mapping(mapping)

    def probe(self, read: Callable[[], _T]) -> _T:
        value = read()
        self._probes.append((read, value))
        return value

    def include(self, other: Guards) -> None:
        self._probes.append((other.hold, True))

    def rebound(self) -> set[str]:
        """The names that held a number or a string, and now hold something else."""
        return {
            name
            for rows in (self._items, self._fields)
            for namespace, name, value in zip(*rows, strict=True)
            if type(value) in (bool, int, float, str, tuple) and namespace.get(name) is not value
        }

    def hold(self) -> bool:
        """Call it only once the scan is over."""
        try:
            return (
                self._namespaces_hold()
                and _same(dict.get, *self._fields)
                and _same(getattr, *self._attributes)
                and self._containers.hold()
                and all(read() == value for read, value in self._probes)
            )
        except Exception:
            return False

    def _namespaces_hold(self) -> bool:
        if self._versions is None:
            namespaces = {id(namespace): namespace for namespace in self._items[0]}
            self._versions = Versions((namespaces | self._namespaces).values())
        versions = self._versions.read()
        if self._versions.unchanged(versions):
            return True
        same = _same(dict.get, *self._items) and self._members.hold()
        self._versions.accept(versions if same else None)
        return same


def _same(read: Callable[..., Any], owners: list[Any], names: list[str], values: list[Any]) -> bool:
    return all(map(operator.is_, map(read, owners, names, itertools.repeat(MISSING)), values))
