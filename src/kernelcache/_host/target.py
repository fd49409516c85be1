"""Points every library at one GPU architecture.

The libraries read process-wide variables, so the target is process-wide too.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelcache._host import environment
from kernelcache._model.errors import Uncacheable

if TYPE_CHECKING:
    from kernelcache._host.device import Gpu

# Each library's variable, and how it spells sm_90a.
VARIABLES: dict[str, Callable[[str], str]] = {
    "CUTE_DSL_ARCH": lambda arch: arch,
    "CUTE_EXPERIMENTAL_DSL_ARCH": lambda arch: arch,
    "QUACK_ARCH": lambda arch: arch.removeprefix("sm_").rstrip("af"),
    "FLASH_ATTENTION_ARCH": lambda arch: arch.rstrip("af"),
}
# The memoised functions in which libraries turn their variable, or else the GPU, into a number.
RESOLVERS = {
    ("quack.cute_dsl_utils", "_get_device_capacity_cached"): "QUACK_ARCH",
    ("quack.cute_dsl_utils", "get_compile_target_capacity"): "CUTE_DSL_ARCH",
    ("flash_attn.cute.interface", "_get_device_arch"): "FLASH_ATTENTION_ARCH",
}

chosen: str | None = None
# Counts changes, so that a compile can tell whether the target moved under it.
generation = 0
# Under `_jobs/stand_in`: the model for code that names these queries, if not this host's.
stand_in: Callable[[set[str]], str | None] | None = None
# And what it answers in the place of Triton's driver, by the name of the driver's attribute.
stand_in_for_triton: Callable[[], dict[str, Any]] = dict
_displaced: dict[str, str | None] = {}


def choose(arch: str | None) -> None:
    """None gives the choice back to the libraries."""
    global chosen, generation
    if arch == chosen:
        return
    chosen = arch
    generation += 1
    for name, spell in VARIABLES.items():
        if arch is not None and arch.startswith("sm_"):
            _displaced.setdefault(name, os.environ.get(name))
            os.environ[name] = spell(arch)
        elif name in _displaced:
            earlier = _displaced.pop(name)
            if earlier is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = earlier
    for dsl in cute_instances():
        dsl.envar.arch = os.environ.get(f"{dsl.envar.prefix}_ARCH")
    for module, name in RESOLVERS:
        for prefix in ("", "torch._vendor."):
            memo = getattr(sys.modules.get(prefix + module), name, None)
            if hasattr(memo, "cache_clear"):
                memo.cache_clear()  # type: ignore[union-attr]


def cute_instances() -> list[Any]:
    """CuTe DSL's singletons, which copied their variables when it was imported."""
    singletons = getattr(sys.modules.get("cutlass.base_dsl.dsl"), "DSLSingletonMeta", None)
    return list(getattr(singletons, "_instances", {}).values())


def gpus() -> tuple[Gpu, ...]:
    from kernelcache._host.device import visible_gpus

    return visible_gpus(environment.snapshot().get("CUDA_VISIBLE_DEVICES"))


def driver_major() -> int | None:
    """The newest major version of CUDA that this host's driver runs."""
    from kernelcache._host import device

    return device.driver_major()


def present_arch() -> str | None:
    found = gpus()
    return found[0].arch if found else None


def _amd_gpus() -> tuple[str, ...]:
    from kernelcache._host.device import amd_gpus

    torch: Any = sys.modules.get("torch")
    if amd_gpus() or not getattr(getattr(torch, "version", None), "hip", None):
        return amd_gpus()
    try:  # the driver's files are hidden, as under WSL
        return (str(torch.cuda.get_device_properties(0).gcnArchName),)
    except Exception:  # torch's way to say that there is no GPU
        return ()


def gpu_model(queries: set[str] | None = None) -> str:
    """`queries` are how Python code asks. Anything else that asks sees this host as it is."""
    if stand_in and queries and (model := stand_in(queries)):
        return model
    models = {gpu.model for gpu in gpus()} or set(_amd_gpus())
    if len(models) > 1:
        raise Uncacheable("it asks about the GPU, and this host has several kinds")
    return models.pop() if models else "none"


def current() -> str | None:
    """For code whose DSL, if any, has no say in it."""
    amd = (re.split("[ :]", model)[0] for model in _amd_gpus())
    return chosen or present_arch() or next(amd, environment.snapshot().get("CUTE_DSL_ARCH"))


def resolved(variable: str) -> str:
    """What an architecture variable comes to, so that hosts with and without a GPU agree."""
    value = environment.snapshot().get(variable)
    if value is None:
        value = present_arch()
        if value is None:
            return "none"
    digits = value.strip().lower().removeprefix("sm").removeprefix("_")
    return VARIABLES[variable](f"sm_{digits}")
