"""Puts the stand-in's answers in torch, CUDA's Python bindings, CuTe DSL and Triton's driver."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from kernelcache._engine import hooks
from kernelcache._host import adapters, device
from kernelcache._jobs.stand_in import answers
from kernelcache._jobs.stand_in.answers import DRIVER, TORCH, Properties, profile
from kernelcache._model.decoding import resolve

# Each value's name in torch, in cudaDeviceProp and in Triton.
_NAMES = {
    "compute_capability_major": ("major", "major", ""),
    "compute_capability_minor": ("minor", "minor", ""),
    "multiprocessor_count": (
        "multi_processor_count",
        "multiProcessorCount",
        "multiprocessor_count",
    ),
    "total_memory": ("total_memory", "totalGlobalMem", ""),
    "l2_cache_size": ("L2_cache_size", "l2CacheSize", ""),
    "warp_size": ("warp_size", "warpSize", "warpSize"),
    "clock_rate": ("clock_rate", "clockRate", "sm_clock_rate"),
    "memory_clock_rate": ("memory_clock_rate", "memoryClockRate", "mem_clock_rate"),
    "global_memory_bus_width": ("memory_bus_width", "memoryBusWidth", "mem_bus_width"),
    "integrated": ("is_integrated", "integrated", ""),
    "multi_gpu_board": ("is_multi_gpu_board", "isMultiGpuBoard", ""),
    "max_threads_per_block": ("max_threads_per_block", "maxThreadsPerBlock", ""),
    "max_threads_per_multiprocessor": (
        "max_threads_per_multi_processor",
        "maxThreadsPerMultiProcessor",
        "",
    ),
    "max_registers_per_block": ("", "regsPerBlock", "max_num_regs"),
    "max_registers_per_multiprocessor": ("regs_per_multiprocessor", "regsPerMultiprocessor", ""),
    "max_shared_memory_per_block": ("shared_memory_per_block", "sharedMemPerBlock", ""),
    "max_shared_memory_per_block_optin": (
        "shared_memory_per_block_optin",
        "sharedMemPerBlockOptin",
        "max_shared_mem",
    ),
    "max_shared_memory_per_multiprocessor": (
        "shared_memory_per_multiprocessor",
        "sharedMemPerMultiprocessor",
        "",
    ),
}
IN_TORCH, IN_RUNTIME, IN_TRITON = (
    {row[column]: name for name, row in _NAMES.items() if row[column]} for column in range(3)
)
# These would start CUDA if they heard of a GPU, as torch does for a fake tensor.
_TOLD_THE_TRUTH = ("torch.", "kernelcache._adapters.", "triton.", "tilelang.", "tvm.", "tvm_ffi.")


class _Fields:
    """A structure of a device's properties."""

    def __init__(self, values: Properties, texts: Mapping[str, Callable[[], object]]) -> None:
        self._values, self._texts = values, texts

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._texts:
            return self._texts[name]()
        if (found := self._values.get(name)) is not None:
            return found
        answers.guess(name, (*TORCH, *DRIVER))
        raise AttributeError(f"kernelcache: this host has no GPU, and its profile has no {name}")

    def __repr__(self) -> str:
        return f"<kernelcache's stand-in for {profile().name or profile().arch}>"


def _answer(owner: Any, **functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        if hasattr(owner, name):
            hooks.wrap(owner, name, functools.partial(_instead, function))


def _instead(function: Callable[..., Any], _original: object, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _always(answer: Callable[[], Any]) -> Callable[..., Any]:
    """Every device is the same one."""
    return lambda *_, **__: answer()


def _for_programs(answer: object, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    caller = f"{sys._getframe(2).f_globals.get('__name__')}."
    if caller.startswith(_TOLD_THE_TRUTH) and not caller.startswith("torch._vendor."):
        return original(*args, **kwargs)
    return answer


def answer_torch(cuda: Any) -> None:
    texts = dict.fromkeys(("name", "gcnArchName"), answers.device_name)
    properties = _Fields(Properties(IN_TORCH, TORCH), texts)

    def memory() -> tuple[object, object]:
        answers.guess("free memory", TORCH)
        return properties.total_memory, properties.total_memory

    _answer(
        cuda,
        get_device_properties=_always(lambda: properties),
        get_device_name=_always(answers.device_name),
        get_device_capability=_always(answers.capability),
        mem_get_info=_always(memory),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), lambda _: -1),
    )
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    told = {"current_device": 0, "set_device": None, "synchronize": None, "current_stream": stream}
    # With only a target, a program that looks for a GPU first must still find none.
    if profile().name:
        told |= {"is_available": True, "device_count": 1}
        is_recent = profile().capability[0] >= 8
        _answer(
            cuda,
            is_bf16_supported=lambda including_emulation=True: is_recent or including_emulation,
            is_tf32_supported=lambda: is_recent,
        )
    for name, answer in told.items():
        hooks.wrap(cuda, name, functools.partial(_for_programs, answer))


def _attribute(attribute: Any, success: object, failure: object) -> tuple[object, int | None]:
    names = {number: name for name, number in device.ATTRIBUTES.items()}
    found = answers.value(names.get(int(attribute), f"attribute {int(attribute)}"), DRIVER)
    return failure if found is None else success, found


def answer_driver(driver: Any) -> None:
    """CuTe DSL does without the driver where it finds none, so a mere target changes nothing."""
    if not profile().name:
        return
    success, failure = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_NOT_SUPPORTED
    _answer(
        driver,
        cuInit=_always(lambda: (success,)),
        cuDeviceGetCount=lambda: (success, 1),
        cuDeviceGet=lambda ordinal: (success, driver.CUdevice(ordinal)),
        cuCtxGetDevice=lambda: (success, driver.CUdevice(0)),
        cuDeviceGetName=lambda length, dev: (success, profile().name.encode().ljust(length, b"\0")),
        cuDeviceGetAttribute=lambda attrib, dev: _attribute(attrib, success, failure),
        cuDeviceComputeCapability=_always(lambda: (success, *profile().capability)),
        cuDeviceTotalMem=_always(lambda: (success, answers.value("total_memory", DRIVER))),
    )


def answer_runtime(runtime: Any) -> None:
    if not profile().name:
        return
    success, failure = runtime.cudaError_t.cudaSuccess, runtime.cudaError_t.cudaErrorNotSupported
    properties = _Fields(Properties(IN_RUNTIME, DRIVER), {"name": profile().name.encode})
    _answer(
        runtime,
        cudaGetDeviceCount=lambda: (success, 1),
        cudaGetDevice=lambda: (success, 0),
        # The runtime numbers attributes as the driver does.
        cudaDeviceGetAttribute=lambda attr, device: _attribute(attr, success, failure),
        cudaGetDeviceProperties=_always(lambda: (success, properties)),
    )


@functools.cache
def _build_probe() -> None:
    """On the GPU's host, HardwareInfo compiles an empty kernel to ask about clusters."""
    if hooks.is_on("cute"):
        resolve(adapters.table()["cute"].replays["cute_hardware_probe"])({}, False)


def answer_hardware_info(module: Any) -> None:
    def clusters(_self: object, cluster_size: int, stream: object = None) -> int:
        if not 0 < cluster_size <= 32:
            raise ValueError(f"a cluster has 1 to 32 blocks, not {cluster_size}")
        _build_probe()
        return answers.clusters(cluster_size)

    _answer(
        module.HardwareInfo,
        __init__=lambda self, device_id=0: setattr(self, "device_id", device_id),
        get_max_active_clusters=clusters,
        get_l2_cache_size_in_bytes=lambda _: answers.value("l2_cache_size", DRIVER),
        get_device_multiprocessor_count=lambda _: answers.value("multiprocessor_count", DRIVER),
    )


def record_clusters(module: Any) -> None:
    """No attribute tells how many clusters fit, so a recording holds the answers that a job got."""

    def noting(original: Any, self: object, cluster_size: int, stream: object = None) -> Any:
        found = original(self, cluster_size, stream)
        if stream is None:  # a stream may have only a part of the GPU
            device.clusters[f"clusters of {cluster_size}"] = int(found)
        return found

    hooks.require(module.HardwareInfo, "get_max_active_clusters", ("cluster_size", "stream"))
    hooks.wrap(module.HardwareInfo, "get_max_active_clusters", noting)


def for_triton() -> dict[str, Any]:
    """More attributes of Triton's driver."""
    utils = SimpleNamespace(get_device_properties=_always(lambda: Properties(IN_TRITON, TORCH)))
    return {
        "utils": utils,
        "get_device_capability": _always(answers.capability),
        "get_active_torch_device": lambda: __import__("torch").device("cuda", 0),
        "get_device_interface": lambda: __import__("torch").cuda,
    }
