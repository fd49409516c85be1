"""The surface of `torch._native.instrumentation`, usable without torch."""

from kernelcache._model.event import CompileEvent
from kernelcache.instrument._cutedsl import instrument_cutedsl_compile, instrumented_cutedsl_cache
from kernelcache.instrument._helion import instrument_helion_kernel, instrumented_helion_kernel
from kernelcache.instrument._triton import instrument_triton_kernel, instrumented_triton_cache

__all__ = [
    "CompileEvent",
    "instrument_cutedsl_compile",
    "instrument_helion_kernel",
    "instrument_triton_kernel",
    "instrumented_cutedsl_cache",
    "instrumented_helion_kernel",
    "instrumented_triton_cache",
]
