"""Triton, and with it the kernels of Inductor and Helion."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from kernelcache.adapter import Unsupported, is_on, require, wrap

_COMPILE_USES = {"get_cache_key", "get_cache_manager", "get_group", "put_group", "CompiledKernel"}


def check(triton: ModuleType) -> None:
    """Raises Unsupported unless Triton has every private name that we need."""
    from kernelcache._adapters import autotuner as tuners

    compiler = require(triton, "compiler.compiler")
    for function, used in (("compile", _COMPILE_USES), ("CompiledKernel.__init__", {"Path"})):
        code = inspect.unwrap(require(compiler, function)).__code__
        codes = [code, *filter(inspect.iscode, code.co_consts)]
        if not used <= {name for code in codes for name in code.co_names}:
            raise Unsupported(f"its {function} has changed")
    for path in (
        *("compiler.compiler.get_cache_key", "compiler.compiler.get_cache_manager"),
        *("compiler.compiler.make_backend", "runtime.cache.triton_key"),
        *("runtime.jit.JITCallable.get_capture_scope", "JITFunction._do_compile"),
        *("runtime.build._build", "runtime.build.compile_module_from_src"),
        *("runtime.driver.set_active", "knobs.compilation.knob_descriptors"),
        *("runtime.jit.get_cache_key", "runtime._async_compile.active_mode"),
        *("_C.libtriton.get_cache_invalidating_env_vars", "AsyncCompileMode.submit"),
        *("KernelInterface.__getitem__", "runtime.Autotuner.run"),
    ):
        require(triton, path)
    if not hasattr(triton.runtime.driver, "_active"):
        raise Unsupported("its driver has no _active")
    shared = inspect.unwrap(triton.JITFunction._do_compile).__code__.co_cellvars
    if not {"src", "target", "options"} <= set(shared):
        raise Unsupported("its JITFunction._do_compile has changed")
    tuners.check(require(triton, "runtime.Autotuner"), "run")


@functools.cache
def install(triton: ModuleType) -> None:
    from kernelcache._adapters import autotuner as tuners
    from kernelcache._adapters.triton import (
        autotune,
        driver,
        inductor,
        kernels,
        launches,
        stubs,
    )

    kernels.install()
    stubs.install()
    driver.install()
    launches.install()
    tuners.install(triton.runtime.Autotuner, autotune.TritonTimings)
    _remember_key(triton.runtime)
    inductor.install()


def _remember_key(runtime: Any) -> None:
    from kernelcache._adapters.triton.toolchain import tritons_own_key

    wrap(
        runtime.cache,
        "triton_key",
        lambda original: tritons_own_key(original) if is_on("triton") else original(),
    )
    runtime.autotuner.triton_key = runtime.cache.triton_key
    runtime.cache.triton_key.cache_clear = tritons_own_key.cache_clear
