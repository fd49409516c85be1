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
from typing import Any, TypeVar

from kernelcache._base import environment, target
from kernelcache._base.config import settings
from kernelcache._base.errors import Miss
from kernelcache._base.key import Key, to_json
from kernelcache._base.messages import cause, warn_once
from kernelcache._base.modes import is_compile_only
from kernelcache._engine import fetch
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.compiles import Compile, remembered
from kernelcache._engine.lookup import Lookup
from kernelcache._inputs.inputs import Inputs
from kernelcache._store.opening import open_store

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
    return target.gpu_model()


class Tuning(Compile[_T]):
    """The tuning of the kernel `name`. A subclass has `key`, `tune`, `restore` and `untuned`.

    `compiles` says that `tune` compiles candidates past the cache, so `on_compile` applies to it
    as a whole. `again` replaces a stored result.
    """

    compiles = again = False

    def __init__(self, name: str, dsl: str) -> None:
        self.name, self.op, self.dsl = name, f"tuning of {name}", dsl
        self.family = f"tuning {dsl} {name}"

    def tune(self) -> tuple[_T, Any]:
        """Benchmarks. Returns the result, and JSON data for it or None to store nothing."""
        raise NotImplementedError

    def restore(self, data: Any) -> _T:
        raise NotImplementedError

    def untuned(self) -> _T:
        """Stands in for `tune` in compile-only mode."""
        raise NotImplementedError

    def was_own_hit(self) -> bool:
        """Whether `tune` took its result from the library's own cache."""
        return False

    def result(self, lookup: Lookup) -> _T:
        """Found once across processes where the tuning is shared. `lookup` has not begun."""
        self._lookup, key = lookup, self._full_key() if is_shared(self.name) else None
        if key is None:
            return self.untuned() if is_compile_only() else self.tune()[0]
        lookup.key = key
        if is_compile_only():
            with contextlib.suppress(Miss):
                return fetch.find(lookup, key, self.load)
            return self.untuned()

        def from_store() -> _T:
            result = fetch.fetch(lookup, key, self, compiles=False)
            lookup.ms["trace"] = 0.0  # a benchmark is neither a trace nor a compile
            return result

        with lookup:
            return remembered(lookup, key, self, from_store)

    def _full_key(self) -> Key | None:
        inputs = Inputs()
        try:
            self.key(inputs)
            inputs.value("GPU model", gpu_model())
            return inputs.as_key(self.family)
        except Exception as error:
            warn_once(self.family, f"the {self.op} is not stored ({cause(error)}).")
            return None

    def load(self, artifact: Artifact) -> _T:
        if self.again:
            raise Miss("tuning was forced")
        return self.restore(json.loads(artifact[_RESULT]))

    def build(self, out: Output, inputs: Inputs) -> _T:
        lookup = self._lookup
        if self.compiles:
            lookup.check_policy()
        # Candidates that pass through the cache report their own time.
        with lookup.timing("compile") if self.compiles else contextlib.nullcontext():
            result, data = self.tune()
        if self.was_own_hit():
            lookup.hit_elsewhere("from the library's own cache")
        else:
            lookup.did_compile()
        try:
            if data is None:
                lookup.cannot_store("not stored: tuning gave no usable result", quiet=True)
            else:
                out.add(_RESULT, to_json(data).encode())
                out.codec = CODEC
        except (TypeError, ValueError) as error:
            lookup.cannot_store(f"it is not plain data ({cause(error)})")
        return result
