"""The fastest configuration of each of Inductor's Triton kernels.

We answer in place of the benchmarks, and not in torch's cache of winners. In torch 2.11 that
cache misses the candidates that a kernel adds once it is loaded, so those are timed at each start.
"""

from __future__ import annotations

import contextlib
import copy
import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kernelcache._adapters.inductor.benchmark import InductorTuner, is_wanted
from kernelcache.adapter import Miss, is_on, require, setting, tune, wrap

# A kernel first picks one of its candidates. With coordinate descent, it goes on from that one.
_CHOICE, _DESCENT = "choice", "descent"
_OPTIONS = ("num_warps", "num_stages")
# The kernel whose configuration is being chosen. Others are benchmarked for a report.
_tuned: ContextVar[Any] = ContextVar("tuned", default=None)


def check() -> None:
    require(compile_tasks, "_set_triton_ptxas_path")
    for name in (
        *("autotune_to_one_config", "benchmark_all_configs", "_coordinate_descent_tuning"),
        *("recheck_autotune_cache", "_precompile_config"),
    ):
        require(CachingAutotuner, name)
    require(CoordescTuner, "autotune", ("func", "baseline_config"))


def install() -> None:
    wrap(CachingAutotuner, "autotune_to_one_config", _for_kernel)
    wrap(CachingAutotuner, "benchmark_all_configs", _choose)
    wrap(CachingAutotuner, "_coordinate_descent_tuning", _for_kernel)
    wrap(CoordescTuner, "autotune", _descend)
    wrap(CachingAutotuner, "recheck_autotune_cache", _move_to_this_folder)
    wrap(CachingAutotuner, "recheck_autotune_cache", _with_torchs_ptxas)
    wrap(CachingAutotuner, "_precompile_config", _with_torchs_ptxas)


class _Winner(InductorTuner):
    """The file's name is a digest of the kernel's source, which decides on the candidates."""

    def __init__(self, kernel: Any, step: str, run: Callable[[], Any]) -> None:
        name = str(kernel.inductor_meta.get("kernel_name", "kernel"))
        super().__init__(name, f"{step} {os.path.basename(kernel.filename)}", {})
        self._kernel, self._run = kernel, run
        self.is_on_gpu = kernel.device_props.type != "cpu"
        self.may_talk = kernel.custom_kernel  # only a kernel of the user's can


class _Choice(_Winner):
    def search(self) -> tuple[Any, Any]:
        timings = self._run()
        fastest = min(timings, key=timings.get)
        return timings, _data(fastest.config) if math.isfinite(timings[fastest]) else None

    def restore(self, data: Any) -> dict[Any, float]:
        kernel = self._kernel
        fastest = [one for one in kernel.launchers if _data(one.config) == data]
        if not fastest and not kernel.inductor_meta.get("coordinate_descent_tuning"):
            raise Miss("its winner is no longer a candidate")
        return {(fastest or kernel.launchers)[0]: 0.0}


class _Descent(_Winner):
    baseline: Any

    def search(self) -> tuple[Any, Any]:
        config = self._run()
        return config, _data(config)

    def restore(self, data: Any) -> Any:
        if data == _data(self.baseline):
            return self.baseline  # torch marks this very object as tuned
        config = copy.deepcopy(self.baseline)
        vars(config).update({name: data[name] for name in ("kwargs", *_OPTIONS)})
        return config


def _is_kept(kernel: Any) -> bool:
    meta = kernel.inductor_meta
    is_off = meta.get("force_disable_caches") or not meta.get("autotune_local_cache", True)
    return not is_off and bool(kernel.filename) and is_wanted()


def _data(config: Any) -> dict[str, Any]:
    return {"kwargs": dict(config.kwargs), **{name: getattr(config, name) for name in _OPTIONS}}


def _for_kernel(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(_tuned, kernel):
        return original(kernel, *args, **kwargs)


def _choose(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    if _tuned.get() is not kernel or not _is_kept(kernel):
        return original(kernel, *args, **kwargs)
    return tune(_Choice(kernel, _CHOICE, lambda: original(kernel, *args, **kwargs)))


def _descend(
    original: Any, tuner: Any, func: Any, baseline_config: Any, *args: Any, **more: Any
) -> Any:
    def run() -> Any:
        return original(tuner, func, baseline_config, *args, **more)

    kernel = _tuned.get()
    if kernel is None or not _is_kept(kernel):
        return run()
    descent = _Descent(kernel, _DESCENT, run)
    descent.baseline = baseline_config
    return tune(descent)


def _move_to_this_folder(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """A stored graph's kernels name the folder of the host that made it, and would write there."""

    def moved(path: str) -> str:
        return os.path.join(cache_dir(), *path.split(os.sep)[-2:])

    if is_on("inductor") and kernel.filename:
        kernel.filename = moved(kernel.filename)
        owner = getattr(kernel.save_cache_hook, "__self__", None)
        if owner is not None and owner.local_cache:
            owner.local_cache = (owner.local_cache[0], moved(owner.local_cache[1]))
    return original(kernel, *args, **kwargs)


def _with_torchs_ptxas(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor switches this process to torch's ptxas only if a compile finds no worker ready.

    Kernels that come later, the user's too, must get the same ptxas at each start, or they would
    miss. So loading a stored graph switches too.
    """
    if is_on("inductor"):
        # Generated kernels hold this memoised hash, which Inductor too takes before the switch.
        with contextlib.suppress(RuntimeError):  # there is no GPU
            torch.utils._triton.triton_hash_with_backend()
        compile_tasks._set_triton_ptxas_path()
    return original(kernel, *args, **kwargs)
