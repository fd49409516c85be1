"""The surface of `torch._native.instrumentation`, usable without torch."""

from kernelcache._core.event import CompileEvent
from kernelcache.instrument._cutedsl import instrument_cutedsl_compile, instrumented_cutedsl_cache

__all__ = ["CompileEvent", "instrument_cutedsl_compile", "instrumented_cutedsl_cache"]
