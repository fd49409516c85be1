"""Finds adapters by name. Each is loaded when its DSL is reached, or named by an entry."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from kernelcache._core.entry import Entry
    from kernelcache._core.key import Address
    from kernelcache._sources.walk import Walk

# The DSLs whose compiles a cached function may return: name -> (its package, our module).
_TRACING = {"cutedsl": ("cutlass", "kernelcache._adapters.cute")}


class Adapter(Protocol):
    """A module that knows a tracing DSL. Loading it must not import the DSL."""

    NAME: str
    # The opaque packages that `key_parts` accounts for.
    PACKAGES: frozenset[str]

    def add_roots(self, walk: Walk) -> None:
        """Adds what others have planted inside the DSL."""

    def key_parts(self) -> dict[str, str]:
        """The target, the toolchain and the settings, as a shortcut's key needs them."""

    def activate(self) -> None:
        """Hooks the DSL's back end, now or when it is imported."""

    def holds_lock(self) -> bool:
        """Whether this thread holds a lock that other threads need in order to compile."""

    def shortcut_to(
        self, result: object
    ) -> tuple[Address, dict[str, Any], dict[str, bytes]] | None:
        """The entry that `result` came from, with the meta and payloads of a shortcut to it.

        None if the result is not the DSL's. Raises Unencodable if it cannot be rebuilt.
        """

    def follow(self, shortcut: Entry, entry: Entry) -> Any:
        """Rebuilds the result."""


@functools.cache
def adapter(name: str) -> Adapter:
    return cast("Adapter", importlib.import_module(_TRACING[name][1]))


def adapters_for(packages: Collection[str] | Mapping[str, object]) -> list[Adapter]:
    return [adapter(name) for name, (package, _) in _TRACING.items() if package in packages]


def imported_adapters() -> list[Adapter]:
    return adapters_for(sys.modules)
