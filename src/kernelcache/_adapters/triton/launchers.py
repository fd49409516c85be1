"""The launcher of a kernel. Up to Triton 3.6 it is a C stub, which takes as long as the kernel."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import triton

# What a launcher copies from its kernel's metadata. None of it is in the stub's source.
_NO_METADATA = types.SimpleNamespace(
    **dict.fromkeys(("global_scratch_size", "global_scratch_align"), 0),
    **dict.fromkeys(("profile_scratch_size", "profile_scratch_align"), 0),
    **dict.fromkeys(("launch_cooperative_grid", "launch_pdl"), False),
    cluster_dims=(1, 1, 1),
)


def _has_stubs() -> bool:
    return hasattr(_nvidia(), "make_launcher")


def _nvidia() -> Any:
    from triton.backends.nvidia import driver

    return driver


def builders(src: Any) -> list[Callable[[], Any]]:
    """The task that builds the stub for `src`, if any. A descriptor's depends on the kernel."""
    used = getattr(triton.runtime.driver.active, "launcher_cls", None)
    if used is not _nvidia().CudaLauncher or not _has_stubs() or "tensordesc" in str(src.signature):
        return []
    return [lambda: used(src, _NO_METADATA)]


def built_meanwhile(src: Any) -> contextlib.AbstractContextManager[None]:
    from kernelcache.adapter import pool

    tasks = builders(src)
    return pool.beside(tasks[0]) if tasks else contextlib.nullcontext()


def build(kernel: Any) -> None:
    """Needs the driver's library, but no GPU."""
    if kernel.metadata.target.backend == "cuda" and _has_stubs():
        _nvidia().CudaLauncher(kernel.src, kernel.metadata)


def load(kernel: Any) -> None:
    """Raises what the first launch would, such as OutOfResources."""
    kernel._init_handles()
    refusal = kernel._run
    if getattr(getattr(refusal, "func", None), "__name__", "") == "_raise_error":
        refusal()  # it was loaded before, and had too many threads
