"""Which GPUs this process sees, found without initialising CUDA.

A process that has initialised CUDA cannot use it in forked children. So we ask the driver
only if the program has initialised it, and otherwise NVML or a helper process.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import Any, NamedTuple

# Those of CUdevice_attribute that a kernel may depend on, and that all cards of a model share.
ATTRIBUTES = {
    "compute_capability_major": 75,
    "compute_capability_minor": 76,
    "multiprocessor_count": 16,
    "warp_size": 10,
    "max_threads_per_block": 1,
    **{f"max_block_dim_{axis}": number for number, axis in enumerate("xyz", 2)},
    **{f"max_grid_dim_{axis}": number for number, axis in enumerate("xyz", 5)},
    "max_threads_per_multiprocessor": 39,
    "max_blocks_per_multiprocessor": 106,
    "max_registers_per_block": 12,
    "max_registers_per_multiprocessor": 82,
    "max_shared_memory_per_block": 8,
    "max_shared_memory_per_block_optin": 97,
    "max_shared_memory_per_multiprocessor": 81,
    "reserved_shared_memory_per_block": 111,
    "total_constant_memory": 9,
    "l2_cache_size": 38,
    "clock_rate": 13,
    "memory_clock_rate": 36,
    "global_memory_bus_width": 37,
    "integrated": 18,
    "multi_gpu_board": 84,
    "cooperative_launch": 95,
    "cluster_launch": 120,
}
# What CuTe DSL's HardwareInfo has answered in a job that is being recorded.
clusters: dict[str, int] = {}


class Gpu(NamedTuple):
    model: str
    major: int
    minor: int

    @property
    def arch(self) -> str:
        return f"sm_{self.major}{self.minor}{'a' if self.major >= 9 else ''}"


@functools.cache
def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def driver_major() -> int | None:
    """The newest CUDA that the driver supports, or None without a driver."""
    cuda, version = _library("libcuda.so.1"), ctypes.c_int()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


@functools.cache
def visible_gpus(visible: str | None) -> tuple[Gpu, ...]:
    """In CUDA's order. `visible` is the value of CUDA_VISIBLE_DEVICES."""
    cuda = _library("libcuda.so.1")
    if cuda is None:
        return ()
    asked = _ask_driver(cuda)
    gpus = None if asked is None else _as_gpus(asked)
    if gpus is None and visible is not None and visible.strip()[:1] in ("", "-"):
        return ()
    if gpus is None:
        gpus = _ask_nvml(visible)
    return _as_gpus(_ask_helper()) if gpus is None else gpus


@functools.cache
def properties(visible: str | None) -> dict[str, Any] | None:
    """The first GPU's name and attributes, in the form of a profile. Raises RuntimeError."""
    cuda = _library("libcuda.so.1")
    if cuda is None or not visible_gpus(visible):
        return None
    return next(iter(_ask_driver(cuda, in_full=True) or _ask_helper()), None)


def _as_gpus(asked: list[dict[str, Any]]) -> tuple[Gpu, ...]:
    return tuple(
        Gpu(one["name"], one["compute_capability_major"], one["compute_capability_minor"])
        for one in asked
    )


@functools.cache
def amd_gpus() -> tuple[str, ...]:
    """As in "gfx942 with 304 compute units", from the kernel's driver."""
    import glob

    found = []
    for path in sorted(glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties")):
        with contextlib.suppress(OSError), open(path) as file:  # a container may see only some
            fields = {name: int(value) for name, value in map(str.split, file)}
            if version := fields.get("gfx_target_version"):
                arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                units = fields.get("simd_count", 0) // (fields.get("simd_per_cu") or 1)
                found.append(f"{arch} with {units} compute units")
    return tuple(found)


def _ask_driver(cuda: ctypes.CDLL, *, in_full: bool = False) -> list[dict[str, Any]] | None:
    """A clock rate takes a millisecond to read, so only the first GPU is asked about in full."""
    count, number, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    gpus = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), index)
        found: dict[str, Any] = {"name": name.value.decode(errors="replace")}
        is_full = in_full and index == 0
        for attribute, code in ATTRIBUTES.items():
            is_wanted = is_full or attribute.startswith("compute_capability")
            if is_wanted and not cuda.cuDeviceGetAttribute(ctypes.byref(number), code, index):
                found[attribute] = number.value
        if is_full and not cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), index):
            found["total_memory"] = memory.value
        gpus.append(found)
    return gpus


def _ask_nvml(visible: str | None) -> tuple[Gpu, ...] | None:
    """NVML numbers GPUs in its own way, so its answer serves only where all are alike."""
    nvml = _library("libnvidia-ml.so.1")
    if nvml is None or nvml.nvmlInit_v2():
        return None
    try:
        count, found = ctypes.c_uint(), set()
        if nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return None
        for index in range(count.value):
            handle, name = ctypes.c_void_p(), ctypes.create_string_buffer(256)
            major, minor, mig, pending = (ctypes.c_int() for _ in range(4))
            if (
                nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
                or nvml.nvmlDeviceGetName(handle, name, len(name))
                or nvml.nvmlDeviceGetCudaComputeCapability(
                    handle, ctypes.byref(major), ctypes.byref(minor)
                )
            ):
                return None
            nvml.nvmlDeviceGetMigMode(handle, ctypes.byref(mig), ctypes.byref(pending))
            if mig.value:
                return None
            found.add(Gpu(name.value.decode(errors="replace"), major.value, minor.value))
    finally:
        nvml.nvmlShutdown()
    first = (visible or "0").split(",")[0].strip()
    is_there = first.startswith("GPU-") or (first.isdigit() and int(first) < count.value)
    return tuple(found) if len(found) == 1 and is_there else None


def _ask_helper() -> list[dict[str, Any]]:
    import json
    import subprocess

    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", __file__], capture_output=True, check=True, timeout=60
        )
        return list(json.loads(answer.stdout))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise RuntimeError("the GPU could not be identified; set KERNELCACHE_TARGET") from error


if __name__ == "__main__":
    import json

    _cuda = ctypes.CDLL("libcuda.so.1")
    _cuda.cuInit(0)
    print(json.dumps(_ask_driver(_cuda, in_full=True) or ()))
