"""TileLang: its kernels on every CUDA back end and on the CPU, and its autotuner."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from kernelcache.adapter import Unsupported, require

_CACHE, _TUNER = "KernelCache.", "AutoTuner."
# Module -> the names that we need there, with the parameters that we pass by keyword.
_NEEDED: dict[str, dict[str, tuple[str, ...]]] = {
    "tilelang": {"_LIB_PATH": (), "env.is_autotune_cache_disabled": (), "JITKernel.__call__": ()},
    "tilelang.env": {"TL_LIBS": (), "TILELANG_TEMPLATE_PATH": (), "EnvVar._get_default": ()},
    "tilelang.cache": {"_resolve_cache_dispatch": ("target", "execution_backend", "verbose")},
    "tilelang.cache.kernel_cache": {
        _CACHE + "cached": ("target", "pass_configs", "compile_flags", "verbose"),
        _CACHE + "_build_kernel": ("host_kernel_source", "kernel_params"),
        _CACHE + "_memory_cache": (),
        _CACHE + "_save_so_cubin_to_disk": (),
        _CACHE + "_save_wrapper_kernel_code_to_disk": (),
        _CACHE + "_safe_write_file": ("path", "mode", "operation"),
        _CACHE + "_safe_write_executable": ("executable", "path", "export_kwargs"),
        _CACHE + "_tag_kernel_cache_entry": (),
    },
    "tilelang.cache.cuda_binary_cache": {"CUDABinaryCache.load": (), "CUDABinaryCache.save": ()},
    "tilelang.contrib.nvcc": {"compile_cuda": ("target_format", "arch", "options")},
    "tilelang.engine.lower": {"extrac_params": ()},
    "tilelang.backend.target": {"auto_detect_target": ()},
    "tilelang.cuda.target": {"_detect_torch_cuda_arch": ()},
    "tilelang.jit.adapter.libgen": {"LibraryGenerator.load_lib": ()},
    "tilelang.jit": {"concurrent.futures": ()},
    "tilelang.autotuner.tuner": {
        _TUNER + "run": ("warmup", "rep"),
        _TUNER + "generate_cache_key": (),
        _TUNER + "_load_result_from_disk": ("key",),
        _TUNER + "_save_result_to_disk": ("key",),
        _TUNER + "_ensure_jit_functions": (),
        _TUNER + "_resolve_num_compile_workers": (),
        _TUNER + "_prepare_compile_execution": (),
        _TUNER + "_benchmark_worker_loop": ("result_queue",),
        _TUNER + "_benchmark_target": (),
        _TUNER + "_memory_cache": (),
        "AutoTuneImpl": (),
        "concurrent.futures": (),
    },
    "tvm_ffi": {"core._register_global_func": ()},
}


def check(tilelang: ModuleType) -> None:
    """Raises Unsupported unless TileLang has every private name that we need."""
    if tilelang.env.is_light_import():
        return
    for name, needed in _NEEDED.items():
        try:
            module = importlib.import_module(name)
        except ImportError:
            raise Unsupported(f"it has no {name}") from None
        for path, parameters in needed.items():
            require(module, path, parameters)
    if not hasattr(vars(type(tilelang.env)).get("TILELANG_CACHE_DIR"), "_forced_value"):
        raise Unsupported("its TILELANG_CACHE_DIR has changed")


@functools.cache
def install(tilelang: ModuleType) -> None:
    if tilelang.env.is_light_import():  # a tool of TileLang's that loads no compiler
        return
    from kernelcache._adapters.tilelang import (
        callbacks,
        cubins,
        kernels,
        modes,
        operators,
        parallel,
        tuning,
    )

    for part in (callbacks, operators, cubins, kernels, parallel, tuning, modes):
        part.install()
