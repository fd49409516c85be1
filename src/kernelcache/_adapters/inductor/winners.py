"""The fastest configuration of each of Inductor's Triton kernels.

We answer in place of the benchmarks, and not in torch's cache of winners. In torch 2.11 that
cache misses the candidates that a kernel adds once it is loaded, so those are timed at each start.
"""

from __future__ import annotations

import contextlib
import copy
import math
import os
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kernelcache._adapters.inductor import measured
from kernelcache._adapters.inductor.measured import Measured
from kernelcache._host.settings.config import setting
from kernelcache._tuning import tuning
from kernelcache.adapter import Miss, SplitLookup, is_on, require, wrap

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
    require(CachingAutotuner, "precompile", ("warm_cache_only",))
    require(CoordescTuner, "autotune", ("func", "baseline_config"))


def install() -> None:
    wrap(CachingAutotuner, "autotune_to_one_config", _for_kernel)
    wrap(CachingAutotuner, "benchmark_all_configs", _choose)
    wrap(CachingAutotuner, "_coordinate_descent_tuning", _for_kernel)
    wrap(CoordescTuner, "autotune", _descend)
    wrap(CachingAutotuner, "precompile", _keep_torchs_winner)
    wrap(CachingAutotuner, "recheck_autotune_cache", _move_to_this_folder)
    wrap(CachingAutotuner, "recheck_autotune_cache", _with_torchs_ptxas)
    wrap(CachingAutotuner, "_precompile_config", _with_torchs_ptxas)


def _winner(kernel: Any, step: str, restore: Any = lambda data: data) -> Measured | None:
    """The file's name is a digest of the kernel's source, which decides on the candidates."""
    meta = kernel.inductor_meta
    name = str(meta.get("kernel_name", "kernel"))
    is_off = meta.get("force_disable_caches") or not meta.get("autotune_local_cache", True)
    # Only a kernel of the user's can communicate with other ranks.
    is_private = kernel.custom_kernel and not tuning.is_shared(name)
    if is_off or is_private or not kernel.filename or not measured.is_wanted():
        return None
    subject = f"{step} {os.path.basename(kernel.filename)}"
    return Measured(name, subject, {}, restore, is_on_gpu=kernel.device_props.type != "cpu")


def _data(config: Any) -> dict[str, Any]:
    return {"kwargs": dict(config.kwargs), **{name: getattr(config, name) for name in _OPTIONS}}


def _choose(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    def restore(data: Any) -> dict[Any, float]:
        fastest = [one for one in kernel.launchers if _data(one.config) == data]
        if not fastest and not kernel.inductor_meta.get("coordinate_descent_tuning"):
            raise Miss("its winner is no longer a candidate")
        return {(fastest or kernel.launchers)[0]: 0.0}

    def measure(lookup: SplitLookup) -> tuple[Any, Any]:
        lookup.tuning()
        timings = original(kernel, *args, **kwargs)
        fastest = min(timings, key=timings.get)
        return timings, _data(fastest.config) if math.isfinite(timings[fastest]) else None

    winner = _winner(kernel, _CHOICE, restore) if _tuned.get() is kernel else None
    return winner.result(measure) if winner else original(kernel, *args, **kwargs)


def _for_kernel(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(_tuned, kernel):
        return original(kernel, *args, **kwargs)


def _descend(
    original: Any, tuner: Any, benchmark: Any, baseline: Any, *args: Any, **more: Any
) -> Any:
    def restore(data: Any) -> Any:
        if data == _data(baseline):
            return baseline  # torch marks this very object as tuned
        config = copy.deepcopy(baseline)
        vars(config).update({name: data[name] for name in ("kwargs", *_OPTIONS)})
        return config

    def measure(lookup: SplitLookup) -> tuple[Any, Any]:
        lookup.tuning()
        config = original(tuner, benchmark, baseline, *args, **more)
        return config, _data(config)

    kernel = _tuned.get()
    winner = _winner(kernel, _DESCENT, restore) if kernel is not None else None
    return winner.result(measure) if winner else original(tuner, benchmark, baseline, *args, **more)


def _keep_torchs_winner(
    original: Any, kernel: Any, warm_cache_only: bool = False, **more: Any
) -> Any:
    """Where torch's own cache has answered, there is no benchmark for us to see."""
    result = original(kernel, warm_cache_only, **more)
    is_hit = (kernel.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
    if is_hit and not warm_cache_only and kernel.compile_results:
        config = kernel.compile_results[0].config

        def measure(lookup: SplitLookup) -> tuple[Any, Any]:
            lookup.found_elsewhere("from torch's own cache")
            return None, _data(config)

        for step in (_CHOICE, _DESCENT)[: 1 + bool(getattr(config, "found_by_coordesc", False))]:
            if winner := _winner(kernel, step):
                winner.result(measure, lock=False)
    return result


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
        with contextlib.suppress(Exception):
            torch.utils._triton.triton_hash_with_backend()
        compile_tasks._set_triton_ptxas_path()
    return original(kernel, *args, **kwargs)
