"""Makes Triton compile for the `target` setting."""

from __future__ import annotations

import os
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from kernelcache.adapter import is_compile_only, is_on, on_change, settings, target


class _TargetDriver:
    """Stands in for the driver of a GPU that this host does not have.

    On a host with another GPU it does so only in compile-only mode: a launch needs its own code.
    """

    def __init__(self, arch: str, displaced: Any, has_gpu: bool) -> None:
        self.arch, self.displaced, self._has_gpu = arch, displaced, has_gpu
        self._answers: dict[str, Any] = {
            "get_current_target": lambda: _gpu_target(arch),
            # Triton keeps kernels by device, so these stay apart from a real one's.
            "get_current_device": lambda: arch,
            "get_current_stream": lambda *_: 0,
        }
        self._answers |= target.stand_in_for_triton()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._has_gpu and not (name in self._answers and is_compile_only()):
            return getattr(self.displaced or triton.runtime.driver.default, name)
        if name not in self._answers:
            raise AttributeError(
                f"kernelcache: this host has no GPU, so Triton can compile for {self.arch} but "
                f"has no {name}. Use compile_only_mode() or kernel.warmup()."
            )
        return self._answers[name]


def _gpu_target(arch: str) -> Any:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch[3:].rstrip("af")), 32)
    return GPUTarget("hip", arch, 64 if len(arch) == len("gfx942") else 32)


def _present() -> set[str]:
    """The architectures of this host's GPUs. AMD's are not known without starting the driver."""
    try:
        found = {gpu.arch.rstrip("af") for gpu in target.gpus()}
    except RuntimeError:
        return {"unknown"}
    return found or ({"unknown"} if os.path.exists("/dev/kfd") else set())


def _follow_target() -> None:
    drivers = triton.runtime.driver
    arch = settings().target if is_on("triton") else None
    active = drivers._active
    if isinstance(active, _TargetDriver):
        if active.arch == arch:
            return
        drivers.set_active(active.displaced)
    if arch is not None and (present := _present()) != {arch.rstrip("af")}:
        drivers.set_active(_TargetDriver(arch, drivers._active, bool(present)))


def install() -> None:
    on_change.append(_follow_target)
    _follow_target()
