"""TileLang: its kernels on every CUDA back end and on the CPU, and its autotuner."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from kernelcache._engine import hooks
from kernelcache._model.errors import Unsupported

_CACHE = "KernelCache."
# Module -> the names that we need there, with the parameters that we pass by keyword.
_NEEDED: dict[str, dict[str, tuple[str, ...]]] = {
    "tilelang": {"_LIB_PATH": (), "env.is_autotune_cache_disabled": ()},
    "tilelang.env": {"TL_LIBS": (), "TILELANG_TEMPLATE_PATH": (), "EnvVar._get_default": ()},
    "tilelang.cache": {"_resolve_cache_dispatch": ()},
    "tilelang.cache.kernel_cache": {
        _CACHE + "cached": ("backend_context", "pass_configs", "compile_flags", "verbose"),
        _CACHE + "_build_kernel": ("host_kernel_source", "kernel_params", "backend_context"),
        _CACHE + "_memory_cache": (),
        _CACHE + "_save_so_cubin_to_disk": (),
        _CACHE + "_save_wrapper_kernel_code_to_disk": (),
        _CACHE + "_tag_kernel_cache_entry": (),
    },
    "tilelang.cache.cuda_binary_cache": {"CUDABinaryCache.load": (), "CUDABinaryCache.save": ()},
    "tilelang.contrib.nvcc": {"compile_cuda": ("target_format", "arch", "options")},
    "tilelang.backend.target": {"auto_detect_target": ()},
    "tilelang.cuda.target": {"_detect_torch_cuda_arch": ()},
    "tilelang.jit.adapter.libgen": {"LibraryGenerator.load_lib": ()},
    "tilelang.jit": {
        "_par_compile_process": ("funcs", "num_workers", "ignore_error"),
        "_merge_func_compile_args": (),
        "concurrent.futures": (),
    },
    "tilelang.autotuner.tuner": {
        "AutoTuner.run": ("on_trial",),
        "AutoTuner.generate_cache_key": (),
        "AutoTuner._ensure_jit_functions": (),
        "AutoTuner._merge_pass_configs_into_compile_args": (),
        "AutoTuner._resolve_num_compile_workers": (),
        "AutoTuner._memory_cache": (),
        "AutoTuneImpl": (),
        "AutoTuner._benchmark_target": (),
        "TrialReporter.emit": ("status", "index", "latency", "error"),
        "_PASS_CONFIGS_KEY": (),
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
            hooks.require(module, path, parameters)
    if not hasattr(vars(type(tilelang.env)).get("TILELANG_CACHE_DIR"), "_forced_value"):
        raise Unsupported("its TILELANG_CACHE_DIR has changed")


@functools.cache
def install(tilelang: ModuleType) -> None:
    if tilelang.env.is_light_import():  # a tool of TileLang's that loads no compiler
        return
    from kernelcache._adapters.tilelang import callbacks, cubins, kernels, modes, parallel, tuning

    callbacks.install(is_pristine=getattr(tilelang.__spec__, "_initializing", False))
    cubins.install()
    kernels.install()
    parallel.install()
    tuning.install()
    modes.install()
