"""The adapters of DSLs that trace. A cached function may return their kernels, by a shortcut."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any, Protocol, cast

from kernelcache._engine.compile import Artifact, Output
from kernelcache._host import adapters


class TracingDsl(Protocol):
    """The adapter's module. It also has what `memo.Dsl` lists."""

    NAME: str

    def activate(self) -> None:
        """Hooks the DSL's back end, now or when it is imported."""

    def holds_lock(self) -> bool:
        """Whether this thread holds a lock that other threads need in order to compile."""

    def shortcut_to(self, result: object, out: Output) -> bool:
        """Whether the result is this DSL's. Then `out.meta["entry"]` names its entry."""

    def follow(self, shortcut: Artifact, artifact: Artifact) -> Any:
        """Rebuilds the result."""


def among(packages: Collection[str]) -> list[Any]:
    found = adapters.table().values()
    return [one.load() for one in found if one.traces and one.after[0] in packages]


def imported() -> list[TracingDsl]:
    return among(sys.modules)


def named(name: str) -> TracingDsl:
    return cast("TracingDsl", adapters.table()[adapters.named(name) or name].load())


def may_wait() -> bool:
    """Waiting for another thread could deadlock while this one holds a DSL's lock."""
    return not any(dsl.holds_lock() for dsl in imported())
