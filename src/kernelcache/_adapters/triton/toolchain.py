"""Triton's files, tools and settings, found without hashing it or starting a process."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.runtime.jit import JITFunction

from kernelcache._adapters.patches import Patches, UsersCode
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Policy,
    cached,
    settings,
    snapshot,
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
LANGUAGES = ("triton.language", "triton.experimental.gluon.language")
_OFF = ("", "0", "false", "off", "none")
# What launches, tunes, stores or calls the compiler. A monkeypatch of anything else counts.
_AROUND_THE_COMPILER = (
    r"triton\.(?:testing|profiler|tools|knobs|_internal_testing|runtime\.(?!jit\b))"
    r"|triton\.(?!_|backends|compiler|experimental|language|runtime)\w+$"
    r"|.*\.(?:driver|compile|CompiledKernel|KernelInterface|MockTensor|LazyDict|AsmDict)\b"
    r"|.*_specialization$"
    r"|.*\.JITFunction\.(?:run|warmup|preload|create_binder|_do_compile|_call_hook|__\w+)$"
)


class _TritonsPatches(Patches):
    """With its own JIT functions, since Triton compiles a copy of their text and signature."""

    def found(self) -> list[UsersCode]:
        edited = (one for one in _own_functions(len(sys.modules)) if not _is_as_defined(one))
        texts = (UsersCode(f"text of {one.__name__}", (one.src, _defaults(one))) for one in edited)
        self._registries["triton.backends.backends"] = _compilers_of_backends()
        return [*super().found(), *texts]


def _compilers_of_backends() -> dict[str, Any]:
    """A plug-in for another vendor compiles no kernel that we cache."""
    held = sys.modules["triton.backends"].backends.items()
    return {name: one.compiler for name, one in held if _is_for_cached_target(one.compiler)}


def _is_for_cached_target(compiler: type) -> bool:
    return any(base.__name__ in ("CUDABackend", "HIPBackend") for base in compiler.__mro__)


@functools.lru_cache(maxsize=1)
def _own_functions(_module_count: int) -> list[Any]:
    modules = [vars(one) for name, one in [*sys.modules.items()] if name.startswith(LANGUAGES)]
    found = (one for names in modules for one in [*names.values()] if isinstance(one, JITFunction))
    return list({id(one): one for one in found}.values())


def _defaults(function: Any) -> list[Any]:
    return [one.default for one in function.signature.parameters.values()]


def _is_as_defined(function: Any) -> bool:
    has_defaults = all(map(operator.is_, _defaults(function), (p.default for p in function.params)))
    return has_defaults and "".join(function.raw_src).endswith(function.src)


patches = _TritonsPatches([NAME], lambda name: not re.match(_AROUND_THE_COMPILER, name))


@functools.cache
def compiler() -> str:
    state = Inputs().package(NAME, skip=_NOT_THE_COMPILER.__contains__)
    return f"{triton.__version__} {state.split()[-1]}"  # vendors rename the project


def architecture(target: Any) -> str:
    if target.backend != "cuda":
        return str(target.arch)
    return f"sm_{target.arch}{'a' if int(target.arch) >= 90 else ''}"


def variables(target: Any, given: Mapping[str, str] | None = None) -> dict[str, str]:
    """The settings that are not at their defaults, by the names of their variables."""
    found = dict(get_cache_invalidating_env_vars() if given is None else given)
    now = snapshot()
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


def why_real_compile(given: Mapping[str, str]) -> str:
    wanted = [name for name in given if name in _SWITCHES or _has_side_effects(name)]
    return f"{wanted[0]} is set" if wanted else ""


def why_left_to_triton() -> str:
    """The user has plugged something into Triton that its own cache is meant to work with."""
    if knobs.cache.manager_class is not None:
        return "Triton has a cache manager of the user's"
    if getattr(knobs.runtime, "add_stages_inspection_hook", None) is not None:
        return "a hook changes Triton's pipeline"
    now = snapshot()
    # Inductor's workers have only the variables.
    torch = getattr(sys.modules.get("torch._inductor.config"), "force_disable_caches", False)
    if torch or "1" in map(now.get, _TORCH_SWITCHES):
        return "torch's caches are switched off"
    return next((f"{name} is set" for name in _PLUGINS if now.get(name)), "")


def add(inputs: Inputs, target: Any, given: Mapping[str, str], *, of_tuning: bool = False) -> None:
    inputs.values({f"variable {name}": value for name, value in given.items()})
    inputs.values({"target": architecture(target), "compiler triton": compiler()})
    patches.add(inputs)
    if target.backend == "cuda":
        inputs.value("compiler ptxas", Inputs().program(_ptxas(target, of_tuning)))
    elif library := getattr(knobs.amd, "codegen_path", None):
        inputs.file(library)


def _ptxas(target: Any, of_tuning: bool) -> str:
    choose = sys.modules["triton.backends.nvidia.compiler"].get_ptxas
    arguments = (int(target.arch),) if _takes_arch(choose) else ()
    if (name := _knob_of(choose, arguments)) is None:
        return str(choose(*arguments).path)
    knob = vars(type(knobs.nvidia))[name]
    chosen = vars(knobs.nvidia).get(name) or snapshot().get(knob.key)
    # Inductor points the variable at torch's ptxas when it compiles, but not when its own cache
    # hits. A winner is no code, so a restart need not tune again for that.
    if of_tuning and chosen and os.path.dirname(chosen).endswith("/torch/bin"):
        chosen = None
    return str((chosen and shutil.which(chosen)) or knob.default_path)


@functools.cache
def _takes_arch(choose: Any) -> bool:
    return bool(inspect.signature(choose).parameters)


@functools.cache
def _knob_of(choose: Any, arguments: tuple[int, ...]) -> str | None:
    """The name of the knob that Triton's `get_ptxas` returns. None if that has been replaced.

    Reading the knob would start ptxas, so the function runs on knobs that are their own names.
    """
    names = SimpleNamespace(**{name: name for name in knobs.nvidia.knob_descriptors})
    code, known = getattr(choose, "__code__", None), {"knobs", "nvidia", *vars(names)}
    if code is None or code.co_freevars or not known.issuperset(code.co_names):
        return None
    return str(FunctionType(code, {"knobs": SimpleNamespace(nvidia=names)})(*arguments))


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
    local = settings()._replace(remote=None)
    return cached(_OwnKey(compute), Policy(work="other", report=False, helper=True, settings=local))
