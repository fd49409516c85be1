"""Tuning results: small entries of plain data, for any library's autotuner.

A kernel that communicates hangs if one rank benchmarks while another waits or hits, and we
cannot tell which kernels do. So in a job of several ranks we add no reuse and no waiting,
except for the kernels that `share_tuning` names.
"""

from __future__ import annotations

import contextlib
import fnmatch
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kernelcache import _cache
from kernelcache._config import settings
from kernelcache._core.entry import Entry
from kernelcache._core.event import Outcome
from kernelcache._core.key import ARGUMENT, Key, to_json
from kernelcache._lookup import Lookup
from kernelcache._modes import is_compile_only
from kernelcache._runtime import environment, target
from kernelcache._runtime.messages import cause, warn_once
from kernelcache._store.tiers import open_store

_T = TypeVar("_T")

CODEC = "tuning"
_RESULT = "result"
# Each launcher's variable that marks a rank, and those for how many ranks there are.
_LAUNCHERS = {
    "RANK": ("WORLD_SIZE",),
    "LOCAL_RANK": ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    "SLURM_STEP_ID": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    "OMPI_COMM_WORLD_RANK": ("OMPI_COMM_WORLD_SIZE",),
    "PMI_RANK": ("PMI_SIZE",),
    "PMIX_RANK": ("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"),
}


def has_several_ranks() -> bool:
    """In doubt it does: a rank that is not told how many there are may be one of many."""
    variables = environment.snapshot()
    for rank, sizes in _LAUNCHERS.items():
        size = next((variables[name].strip() for name in sizes if variables.get(name)), None)
        if size != "1" and (size is not None or variables.get(rank)):
            return True
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return (getattr(jax, "num_processes", None) or 1) > 1


def is_shared(name: str) -> bool:
    """Whether the tuning results of the kernel `module.function` are stored and reused here."""
    now = settings()
    spellings = (name, name.rpartition(".")[2])
    is_named = any(
        fnmatch.fnmatchcase(spelling, pattern)
        for pattern in now.share_tuning
        for spelling in spellings
    )
    return (is_named or not has_several_ranks()) and open_store(now) is not None


def gpu_model() -> str:
    """Of the GPU that a benchmark would run on."""
    cuda: Any = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return str(cuda.get_device_name())
    models = {gpu.model for gpu in target.gpus()}
    if len(models) > 1:
        raise RuntimeError("this host has several kinds of GPU")
    return models.pop() if models else "none"


def tuned(
    name: str,
    dsl: str,
    parts: Callable[[], Mapping[str, str]],
    *,
    tune: Callable[[], tuple[_T, Any]],
    restore: Callable[[Any], _T],
    untuned: Callable[[], _T],
    compiles: bool = False,
    again: bool = False,
    was_own_hit: Callable[[], bool] = bool,
    new_lookup: Callable[[str, str, Callable[[], str]], Lookup] = Lookup,
) -> _T:
    """The result of tuning the kernel `name`, found once across processes where it is shared.

    `parts` names what the result depends on, apart from the GPU model. If it raises, nothing
    is stored. `tune` benchmarks, and returns the result with JSON data for it, or with None
    if it is not worth keeping. `restore` makes the result from such data, and may raise.
    `untuned` stands in for `tune` in compile-only mode.

    `compiles` says that `tune` compiles candidates past the cache, so `on_compile` applies
    to it as a whole. `again` replaces a stored result. `was_own_hit` says afterwards that
    `tune` took the result from the library's own cache.
    """
    key = _key(name, dsl, parts) if is_shared(name) else None
    if key is None:
        return untuned() if is_compile_only() else tune()[0]
    lookup = new_lookup(f"tuning of {name}", dsl, lambda: _arguments(key))

    def load(entry: Entry) -> _T:
        if again:
            raise _cache.Miss("tuning was forced")
        return restore(json.loads(entry.payload(_RESULT)))

    def build() -> tuple[_T, _cache.Record | None]:
        if compiles:
            lookup.check_policy()
        # Candidates that pass through the cache report their own time.
        with lookup.timing("compile") if compiles else contextlib.nullcontext():
            result, data = tune()
        if was_own_hit():
            lookup.reached(Outcome.DISK_HIT)
            lookup.reason, lookup.ms["compile"] = "from the library's own cache", 0.0
        else:
            lookup.did_compile()
        if data is None:
            lookup.uncacheable = "not stored: tuning gave no usable result"
            if lookup.compiled:
                lookup.reached(Outcome.UNCACHEABLE)
            return result, None
        try:
            return result, _cache.Record(CODEC, {_RESULT: to_json(data).encode()})
        except (TypeError, ValueError) as error:
            _cache.cannot_store(lookup, f"it is not plain data ({cause(error)})")
            return result, None

    if is_compile_only():
        try:
            return _cache.find(lookup, key, load)
        except _cache.Miss:
            pass
        return untuned()
    with lookup:
        result = _cache.fetch(lookup, key, load, build, compiles=False)
        lookup.ms["trace"] = 0.0  # a benchmark is neither a trace nor a compile
        return result


def _key(name: str, dsl: str, parts: Callable[[], Mapping[str, str]]) -> Key | None:
    try:
        return Key(f"tuning {dsl} {name}", {**parts(), "GPU model": gpu_model()})
    except Exception as error:
        warn_once(("tuning", name), f"the tuning of {name} is not stored ({cause(error)}).")
        return None


def _arguments(key: Key) -> str:
    named = (item for item in key.readable().items() if item[0].startswith(ARGUMENT))
    return ", ".join(f"{name.removeprefix(ARGUMENT)}={value}" for name, value in named)
