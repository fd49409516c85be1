"""Everything that a walk looked at, kept so that a later call can check it in microseconds."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from kernelcache._core.encoding import MISSING

_T = TypeVar("_T")


class Guards:
    """Read through these methods. The lists are flat, so that checking loops in C."""

    def __init__(self) -> None:
        self._items: tuple[list[Any], list[str], list[Any]] = ([], [], [])
        self._attributes: tuple[list[Any], list[str], list[Any]] = ([], [], [])
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._contents: list[Any] = []
        self._probes: list[tuple[Callable[[], object], object]] = []

    def item(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        namespaces, names, values = self._items
        namespaces.append(namespace)
        names.append(name)
        values.append(value)
        return value

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, MISSING)
        owners, names, values = self._attributes
        owners.append(owner)
        names.append(name)
        values.append(value)
        return value

    def contents(self, container: Collection[_T]) -> list[_T]:
        contents = list(container)
        self._containers.append(container)
        self._lengths.append(len(contents))
        self._contents += contents
        return contents

    def mapping(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return list(
            zip(self.contents(mapping.keys()), self.contents(mapping.values()), strict=True)
        )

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
            for namespace, name, value in zip(*self._items, strict=True)
            if type(value) in (bool, int, float, str, tuple) and namespace.get(name) is not value
        }

    def hold(self) -> bool:
        missing, same = itertools.repeat(MISSING), operator.is_
        namespaces, keys, items = self._items
        owners, names, attributes = self._attributes
        try:
            return (
                all(map(same, map(dict.get, namespaces, keys, missing), items))
                and all(map(same, map(getattr, owners, names, missing), attributes))
                and list(map(len, self._containers)) == self._lengths
                and all(map(same, itertools.chain.from_iterable(self._containers), self._contents))
                and all(read() == value for read, value in self._probes)
            )
        except Exception:
            return False
