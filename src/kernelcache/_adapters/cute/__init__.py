"""CuTe DSL. It traces, so it also has what `dsls.TracingDsl` and `reachable.Dsl` list.

A shortcut's hit needs only `kernel`. The hooks in `bare` wait for the first call into the DSL, and
those in `backend` for the first trace.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from kernelcache._adapters.cute import kernel
from kernelcache._adapters.cute.monkeypatches import found as patches
from kernelcache._adapters.cute.monkeypatches import obstacle
from kernelcache._adapters.cute.toolchain import NAME, holds_lock, lock
from kernelcache._adapters.cute.toolchain import shortcut_parts as key_parts
from kernelcache.adapter import Artifact, FirstUse, Output, require, when_imported

PACKAGES = frozenset({"cutlass", "tvm_ffi", "cuda"})
_WAYS_IN = (
    "cutlass.base_dsl.compiler:CompileCallable._compile",
    "cutlass.base_dsl.dsl:BaseDSL.generate_mlir",
)

__all__ = [
    "NAME",
    "PACKAGES",
    "activate",
    "check",
    "follow",
    "holds_lock",
    "install",
    "key_parts",
    "obstacle",
    "patches",
    "shortcut_to",
]


@functools.cache
def check(cutlass: ModuleType) -> None:
    """Raises Unsupported unless the DSL has every private name that we need."""
    dsl = require(cutlass, "cutlass_dsl.CuTeDSL")
    require(
        cutlass,
        "cutlass_dsl.cutlass.CutlassBaseDSL.compile_and_cache",
        ("module_hash", "no_cache", "no_jit_engine", "funcBody"),
    )
    require(
        cutlass,
        "base_dsl.dsl.BaseDSL.compile_and_jit",
        ("pipeline", "shared_libs", "function_name", "return_module"),
    )
    require(cutlass, "base_dsl.compiler.CompileCallable._compile")
    require(cutlass, "base_dsl.compiler.Compiler.jit", ("module",))
    require(cutlass, "base_dsl.compiler.CompileOptions.debug_launch_check")
    require(cutlass, "base_dsl.dsl.BaseDSL.generate_mlir", ("compile_only",))
    require(dsl, "_runtime_can_run_compiled")


@functools.cache
def install(cutlass: ModuleType) -> None:
    _first_use(cutlass)


@functools.cache
def _first_use(cutlass: ModuleType) -> FirstUse:
    def hook() -> None:
        from kernelcache._adapters.cute import bare

        bare.install(cutlass)

    return FirstUse("cute", _WAYS_IN, hook)


def activate() -> None:
    """For a cached function that is about to run, whether or not the adapters are on."""
    if not _activate.cache_info().currsize:
        with lock:
            _activate()


@functools.cache
def _activate() -> None:
    def hook_all(cutlass: ModuleType) -> None:
        from kernelcache._adapters.cute import backend

        check(cutlass)
        _first_use(cutlass).install()
        backend.install()

    when_imported("cute", "cutlass", hook_all)


def shortcut_to(result: object, out: Output) -> bool:
    origin = getattr(result, "__dict__", {}).get("_kernelcache")
    if not isinstance(origin, kernel.EntryMark):
        return False
    from kernelcache._adapters.cute import state

    state.add_shortcut(result, origin, out)
    return True


def follow(shortcut: Artifact, entry: Artifact) -> Any:
    def restore(*args: Any) -> Any:
        from kernelcache._adapters.cute import state

        return state.restore(*args)

    return kernel.load(shortcut, entry, restore)
