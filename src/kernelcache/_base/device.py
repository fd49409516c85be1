"""Which GPUs this process sees, found without initialising CUDA.

A process that has initialised CUDA cannot use it in forked children. So we ask the driver
only if the program has initialised it, and otherwise NVML or a helper process.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import NamedTuple

_COMPUTE_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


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
    gpus = _ask_driver(cuda)
    if gpus is None and visible is not None and visible.strip()[:1] in ("", "-"):
        return ()
    if gpus is None:
        gpus = _ask_nvml(visible)
    return _ask_helper() if gpus is None else gpus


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


def _ask_driver(cuda: ctypes.CDLL) -> tuple[Gpu, ...] | None:
    count, number = ctypes.c_int(), ctypes.c_int()
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    gpus = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), index)
        capability = []
        for attribute in _COMPUTE_CAPABILITY:
            cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, index)
            capability.append(number.value)
        gpus.append(Gpu(name.value.decode(errors="replace"), *capability))
    return tuple(gpus)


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


def _ask_helper() -> tuple[Gpu, ...]:
    import json
    import subprocess

    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", __file__], capture_output=True, check=True, timeout=60
        )
        return tuple(Gpu(*gpu) for gpu in json.loads(answer.stdout))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise RuntimeError("the GPU could not be identified; set KERNELCACHE_TARGET") from error


if __name__ == "__main__":
    import json

    _cuda = ctypes.CDLL("libcuda.so.1")
    _cuda.cuInit(0)
    print(json.dumps(_ask_driver(_cuda) or ()))
