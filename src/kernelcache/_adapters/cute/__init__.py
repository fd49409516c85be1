"""CuTe DSL. It traces, so it also has what `dsls.TracingDsl` and `reachable.Dsl` list."""

from __future__ import annotations

from types import ModuleType

from kernelcache._adapters.cute.kernel import follow, shortcut_to
from kernelcache._adapters.cute.monkeypatches import add_roots
from kernelcache._adapters.cute.toolchain import NAME, holds_lock
from kernelcache._adapters.cute.toolchain import shortcut_parts as key_parts

PACKAGES = frozenset({"cutlass", "tvm_ffi", "cuda"})

__all__ = [
    "NAME",
    "PACKAGES",
    "activate",
    "add_roots",
    "check",
    "follow",
    "holds_lock",
    "install",
    "key_parts",
    "shortcut_to",
]


def activate() -> None:
    from kernelcache._adapters.cute import backend  # a warm process has no use for it

    backend.activate()


def check(cutlass: ModuleType) -> None:
    from kernelcache._adapters.cute import backend

    backend.check(cutlass)


def install(cutlass: ModuleType) -> None:
    from kernelcache._adapters.cute import bare

    bare.install(cutlass)
