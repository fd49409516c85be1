"""CuTe DSL. This is the surface that `_registry.Adapter` describes."""

from __future__ import annotations

import sys

from kernelcache._adapters.cute.kernel import follow, shortcut_to
from kernelcache._adapters.cute.planted import add_roots
from kernelcache._adapters.cute.toolchain import NAME
from kernelcache._adapters.cute.toolchain import shortcut_parts as key_parts

PACKAGES = frozenset({"cutlass", "tvm_ffi", "cuda"})

__all__ = [
    "NAME",
    "PACKAGES",
    "activate",
    "add_roots",
    "follow",
    "holds_lock",
    "key_parts",
    "shortcut_to",
]


def activate() -> None:
    from kernelcache._adapters.cute import backend  # a warm process has no use for it

    backend.activate()


def holds_lock() -> bool:
    holders = (("cutlass.base_dsl.dsl_lock", "dsl_lock"), (f"{__name__}.backend", "lock"))
    locks = [getattr(sys.modules.get(module), name, None) for module, name in holders]
    return any(lock is not None and lock._is_owned() for lock in locks)
