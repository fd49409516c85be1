"""Makes Triton compile for the `target` setting, and launch nothing in compile-only mode."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, NoReturn

import triton
from triton.backends.compiler import GPUTarget

from kernelcache import _config
from kernelcache._adapters import hooks
from kernelcache._modes import _compile_only
from kernelcache._runtime import target


class _CompilingDriver:
    """Stands in for the driver of a GPU that this host does not have."""

    def __init__(self, arch: str, displaced: Any) -> None:
        self.arch, self.displaced = arch, displaced

    def get_current_target(self) -> Any:
        return _gpu_target(self.arch)

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps kernels by device, so these stay apart from a real one's

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"kernelcache: the target is {self.arch} (KERNELCACHE_TARGET), and this host has no "
            f"such GPU, so Triton can compile but has no {name}. Use compile_only_mode() or "
            "kernel.warmup(), or unset the target."
        )


def _gpu_target(arch: str) -> Any:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch[3:].rstrip("af")), 32)
    return GPUTarget("hip", arch, 64 if len(arch) == len("gfx942") else 32)


def _is_present(arch: str) -> bool:
    with contextlib.suppress(Exception):
        if arch.startswith("sm_"):
            return (target.present_arch() or "").rstrip("af") == arch.rstrip("af")
        if os.path.exists("/dev/kfd"):
            return bool(triton.runtime.driver.default.get_current_target().arch == arch)
    return False


def _follow_target() -> None:
    drivers = triton.runtime.driver
    arch = _config.settings().target if hooks.is_on("triton") else None
    active = drivers._active
    if isinstance(active, _CompilingDriver):
        if active.arch == arch:
            return
        drivers.set_active(active.displaced)
    if arch is not None and not _is_present(arch):
        drivers.set_active(_CompilingDriver(arch, drivers._active))


def is_idle() -> bool:
    """Whether launches only compile."""
    return _compile_only.get() and hooks.is_on("triton")


def install() -> None:
    _config.on_change.append(_follow_target)
    _follow_target()
    compile_only = _compile_only.get

    # In place of Triton's one line, not around it: a wrapper would slow every launch.
    def launcher(self: Any, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(
            *args, grid=grid, warmup=compile_only() and is_idle(), **kwargs
        )

    triton.KernelInterface.__getitem__ = launcher
