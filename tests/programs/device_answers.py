"""Reports what torch, Triton, CUDA's bindings and CuTe DSL say about the GPU."""

import cutlass.utils
import probe
import torch
import triton
from cuda.bindings import driver, runtime

import kernelcache
from kernelcache._host.device import ATTRIBUTES

if not kernelcache.is_compile_only():
    torch.zeros(1, device="cuda")  # HardwareInfo needs a context

FIELDS = """name major minor multi_processor_count warp_size max_threads_per_multi_processor
    regs_per_multiprocessor shared_memory_per_block shared_memory_per_block_optin
    shared_memory_per_multiprocessor is_integrated total_memory L2_cache_size"""
properties, hardware = torch.cuda.get_device_properties(0), cutlass.utils.HardwareInfo()
of_runtime = runtime.cudaGetDeviceProperties(0)[1]
answers = {f"torch {name}": getattr(properties, name) for name in FIELDS.split()}
answers |= {
    f"triton {name}": value
    for name, value in triton.runtime.driver.active.utils.get_device_properties(0).items()
}
for name in ATTRIBUTES:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name.upper()}")
    answers[f"driver {name}"] = driver.cuDeviceGetAttribute(attribute, driver.cuDeviceGet(0)[1])[1]
answers |= {f"clusters of {n}": hardware.get_max_active_clusters(n) for n in (1, 2, 4)}
answers |= {
    "driver name": driver.cuDeviceGetName(256, 0)[1].partition(b"\0")[0],
    "runtime multiprocessors": of_runtime.multiProcessorCount,
    "multiprocessors": hardware.get_device_multiprocessor_count(),
    "capability": torch.cuda.get_device_capability(),
    "bf16": torch.cuda.is_bf16_supported(),
    "target": triton.runtime.driver.active.get_current_target().arch,
}
probe.report(answers)
