"""Tuning results: small entries of plain data, for any library's autotuner.

A kernel that communicates hangs if one rank benchmarks while another waits or hits. So in a job of
several ranks nobody waits, and a result is used only if its kernels show no way to wait for
another rank. The kernels that `share_tuning` names are treated as in a job of one.
"""

from __future__ import annotations

import contextlib
import fnmatch
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from kernelcache._engine import fetch
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.compiles import Compile, remembered
from kernelcache._engine.lookup import Lookup
from kernelcache._host import environment, target
from kernelcache._host.messages import warn_once
from kernelcache._host.modes import is_compile_only
from kernelcache._host.settings.config import settings
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import CompileForbidden, Miss, cause
from kernelcache._model.key import Address, Key, to_json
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
    """Whether the tuning results of the kernel `module.function` are reused whatever it does."""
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

    compiles = again = has_tuned = is_shared = False
    address: Address | None = None
    why_unstored = "tuning gave no usable result"

    def __init__(self, name: str, dsl: str) -> None:
        self.name, self.op, self.dsl = name, f"tuning of {name}", dsl
        self.family = f"tuning {dsl} {name}"
        # Why each stored result that was tried is of no use, and the last one that was loaded.
        self.rejected: dict[bytes, str] = {}
        self._loaded = b""

    def tune(self) -> tuple[_T, Any]:
        """Benchmarks. Returns the result, and JSON data for it or None to store nothing."""
        raise NotImplementedError

    def restore(self, data: Any) -> Any:
        raise NotImplementedError

    def use(self, found: Any) -> _T:
        """The result from what `restore` gave. Raises if the winner does not compile or load."""
        return found  # type: ignore[no-any-return]

    def untuned(self) -> _T:
        """Stands in for `tune` in compile-only mode."""
        raise NotImplementedError

    def was_own_hit(self) -> bool:
        """Whether `tune` took its result from the library's own cache."""
        return False

    def has_hooks(self) -> bool:
        """Whether code of the user's may run in the benchmark, and so may call a collective."""
        return True

    def unpack(self, data: Any, artifact: Artifact) -> Any:
        return self.restore(data)

    def pack(self, out: Output) -> None:
        """Adds to the entry, beside the data."""

    def find_related(self, lookup: Lookup) -> Any:
        """A result under another key that serves this one too. Raises Miss."""
        raise Miss

    def after_store(self, lookup: Lookup) -> None:
        """Lets `find_related` find the new entry."""

    def result(self, lookup: Lookup) -> _T:
        """Found once across processes where the tuning is shared. `lookup` has not begun."""
        self._lookup, self.is_shared = lookup, is_shared(self.name)
        may_reuse = self.is_shared or (lookup.store is not None and not self.has_hooks())
        key = lookup.key = self._full_key() if may_reuse else None
        if key is None:
            self.has_tuned = not is_compile_only()
            return self.tune()[0] if self.has_tuned else self.untuned()
        self.address = key.address
        if is_compile_only():
            try:
                return self.use(fetch.find(lookup, key, self.load))
            except CompileForbidden:
                raise
            except Exception:
                pass
            return self.untuned()
        with lookup:
            found = remembered(lookup, key, self, lambda: self._from_store(lookup, key))
        return self._checked(found)

    def _checked(self, found: Any) -> _T:
        """Outside the lookup, since what a compile raises must not pass for a damaged entry."""
        if self.has_tuned:
            return found  # type: ignore[no-any-return]
        try:
            return self.use(found)
        except CompileForbidden:
            raise
        except Exception as error:
            why = cause(error)
        return self.without_stored_winner(why)

    def without_stored_winner(self, why: str) -> _T:
        """Tunes again, unless another process has done so meanwhile."""
        self.rejected[self._loaded], key = f"the stored winner failed ({why})", self._lookup.key
        assert key is not None
        with Lookup(self._lookup.op, self.dsl, settings=self._lookup.settings) as self._lookup:
            self._lookup.key = key
            found = self._from_store(self._lookup, key)
        return self._checked(found)

    def _from_store(self, lookup: Lookup, key: Key) -> Any:
        with contextlib.suppress(Miss):
            return fetch.find(lookup, key, self.load)
        with contextlib.suppress(Miss):
            return self.find_related(lookup)
        found = fetch.fetch(lookup, key, self, compiles=False, may_wait=self.is_shared)
        lookup.ms["trace"] = 0.0  # a benchmark is neither a trace nor a compile
        if self.has_tuned and lookup.entry:
            self.after_store(lookup)
        return found

    def key_from(self, add: Callable[[Inputs], None], family: str) -> Key:
        add(inputs := Inputs())
        inputs.value("GPU model", gpu_model())
        return inputs.as_key(family)

    def _full_key(self) -> Key | None:
        try:
            return self.key_from(self.key, self.family)
        except Exception as error:
            warn_once(self.family, f"the {self.op} is not stored ({cause(error)}).")
            return None

    def load(self, artifact: Artifact) -> Any:
        if self.again:
            raise Miss("tuning was forced")
        content = b"".join(artifact[name] for name in artifact.names())
        if content in self.rejected:
            raise Miss(self.rejected[content])
        found = self.unpack(json.loads(artifact[_RESULT]), artifact)
        self._loaded = content
        return found

    def build(self, out: Output, inputs: Inputs) -> _T:
        lookup = self._lookup
        if self.compiles:
            lookup.check_policy()
        # Candidates that pass through the cache report their own time.
        with lookup.timing("compile") if self.compiles else contextlib.nullcontext():
            result, data = self.tune()
        self.has_tuned = True
        if self.was_own_hit():
            lookup.hit_elsewhere("from the library's own cache")
        else:
            lookup.did_compile()
        try:
            if data is None:
                lookup.cannot_store(f"not stored: {self.why_unstored}", quiet=True)
            else:
                out.add(_RESULT, to_json(data).encode())
                self.pack(out)
                out.codec = CODEC
        except (TypeError, ValueError) as error:
            out.discard()
            lookup.cannot_store(f"it is not plain data ({cause(error)})")
        return result
