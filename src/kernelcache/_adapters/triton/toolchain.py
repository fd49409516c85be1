"""Triton's files, tools and settings, found without hashing it or starting a process."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars

from kernelcache._host import environment
from kernelcache._host.settings import config
from kernelcache._inputs.files import executables, packages
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Policy,
    cached,
)

NAME = "triton"
BACKENDS = {"cuda": "nvidia", "hip": "amd"}

# The GPU vendors' headers and the profiler: two thirds of the files, and of the time to list them.
_NOT_THE_COMPILER = {"include", "profiler", "cupti", "cupti-blackwell"}
# These do not change the code, or count by a file's content. Any other knob counts.
_HARMLESS = {
    *("front_end_debugging", "cuobjdump", "nvdisasm", "ptxas", "ptxas_blackwell"),
    *("libdevice_path", "libcuda_path", "libhip_path"),
}
# Variables that ask for a compile's side effects, or feed it files that we cannot see.
_SIDE_EFFECTS = ("DUMP", "TIMING", "DIAGNOSTICS", "REPRODUCER", "LLVM_DEBUG", "SWAP_MIR")
_SWITCHES = ("TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_OVERRIDE", "USE_IR_LOC")
_PLUGINS = ("TRITON_PLUGIN_PATHS", "TRITON_PASS_PLUGIN_PATH", "LLVM_PASS_PLUGIN_PATH")
_TORCH_SWITCHES = ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES")
_OFF = ("", "0", "false", "off", "none")


@functools.cache
def compiler() -> str:
    folder = os.path.dirname(triton.__file__)
    content = packages.installed_digest(NAME, folder, _NOT_THE_COMPILER.__contains__)
    return f"{triton.__version__} #{content[:16]}"


def architecture(target: Any) -> str:
    if target.backend != "cuda":
        return str(target.arch)
    return f"sm_{target.arch}{'a' if int(target.arch) >= 90 else ''}"


def variables(target: Any, given: Mapping[str, str] | None = None) -> dict[str, str]:
    """The settings that are not at their defaults, by the names of their variables."""
    found = dict(get_cache_invalidating_env_vars() if given is None else given)
    now = environment.snapshot()
    for group in (knobs.compilation, knobs.language, getattr(knobs, BACKENDS[target.backend])):
        for name, variable in _knobs(group):
            if name in vars(group) or variable in now:
                value = getattr(group, name)
                found[variable] = str(value).lower() if type(value) is bool else str(value)
    for switch in (*_SWITCHES, *filter(_has_side_effects, found)):
        if found.get(switch, "").lower() in _OFF:
            found.pop(switch, None)
    return found


@functools.cache
def _knobs(group: Any) -> list[tuple[str, str]]:
    described = group.knob_descriptors
    return [(name, knob.key) for name, knob in described.items() if name not in _HARMLESS]


def _has_side_effects(variable: str) -> bool:
    return any(word in variable for word in _SIDE_EFFECTS)


def why_real_compile(settings: Mapping[str, str]) -> str:
    wanted = [name for name in settings if name in _SWITCHES or _has_side_effects(name)]
    return f"{wanted[0]} is set" if wanted else ""


def why_left_to_triton() -> str:
    """The user has plugged something into Triton that its own cache is meant to work with."""
    if knobs.cache.manager_class is not None:
        return "Triton has a cache manager of the user's"
    if knobs.runtime.add_stages_inspection_hook is not None:
        return "a hook changes Triton's pipeline"
    now = environment.snapshot()
    # Inductor's workers have only the variables.
    torch = getattr(sys.modules.get("torch._inductor.config"), "force_disable_caches", False)
    if torch or "1" in map(now.get, _TORCH_SWITCHES):
        return "torch's caches are switched off"
    return next((f"{name} is set" for name in _PLUGINS if now.get(name)), "")


def add(
    inputs: Inputs, target: Any, settings: Mapping[str, str], *, of_tuning: bool = False
) -> None:
    inputs.values({f"variable {name}": value for name, value in settings.items()})
    inputs.values({"target": architecture(target), "compiler triton": compiler()})
    if target.backend == "cuda":
        inputs.value("compiler ptxas", executables.identify(_ptxas(target, of_tuning)).digest)


def _ptxas(target: Any, of_tuning: bool) -> str:
    name = "ptxas_blackwell" if int(target.arch) >= 100 else "ptxas"
    knob = vars(type(knobs.nvidia))[name]
    now = environment.snapshot()
    chosen = vars(knobs.nvidia).get(name) or now.get(knob.key)
    # Inductor points the variable at torch's ptxas when it compiles, but not when its own cache
    # hits. A winner is no code, so a restart need not tune again for that.
    if of_tuning and chosen and chosen == f"{packages.location('torch')}/bin/ptxas":
        chosen = None
    return str((chosen and shutil.which(chosen)) or knob.default_path)


class _OwnKey(Compile[str]):
    op, dsl = "triton_key", NAME
    family = "triton_key"

    def __init__(self, compute: Callable[[], str]) -> None:
        self._compute = compute

    def key(self, inputs: Inputs) -> None:
        inputs.value("compiler triton", compiler())

    def build(self, out: Output, inputs: Inputs) -> str:
        out.add("key", (found := self._compute()).encode())
        return found

    def load(self, artifact: Artifact) -> str:
        return artifact["key"].decode()


@functools.cache
def tritons_own_key(compute: Callable[[], str]) -> str:
    """What `triton_key()` takes 0.4 s to find. Inductor's graph caches still depend on it."""
    # Inductor asks just before it forks its workers, and a connection would not survive that.
    local = config.settings()._replace(remote=None)
    return cached(_OwnKey(compute), Policy(work="other", report=False, helper=True, settings=local))
