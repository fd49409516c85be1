"""What Inductor's generated code has from this host: the CPU, or Triton and its ptxas."""

from __future__ import annotations

import sys

import torch
from torch._inductor import config, cpu_vec_isa

from kernelcache.adapter import Inputs, Kind, digest

_SETTINGS = "the set of Triton's settings"


def add(inputs: Inputs, source: str) -> None:
    if "cpp_fused" in source or "async_compile.cpp" in source:
        for part in ("CPU features", "CPU threads"):
            inputs.add(_CPU, part, part)
    if "async_compile.triton(" in source:
        for part in (*_triton_parts(), _SETTINGS):
            inputs.add(_TRITON, part, part)


def add_triton(inputs: Inputs) -> None:
    """Triton's settings and ptxas, whether or not Inductor has yet switched to torch's ptxas."""
    from kernelcache._adapters.triton import toolchain

    target = sys.modules["triton"].runtime.driver.active.get_current_target()
    if target.backend in toolchain.BACKENDS:
        found = toolchain.variables(target).items()
        settings = {name: value for name, value in found if not name.endswith("_PATH")}
        toolchain.add(inputs, target, settings, of_tuning=True)


def _cpu(part: str) -> str:
    if part == "CPU features":
        return str(cpu_vec_isa.pick_vec_isa())
    return "any" if config.cpp.dynamic_threads else str(torch.get_num_threads())


def _triton_parts() -> dict[str, str]:
    add_triton(inputs := Inputs())
    return inputs.as_key("").readable()


def _triton(part: str) -> str:
    parts = _triton_parts()
    return digest(sorted(parts))[:32] if part == _SETTINGS else parts.get(part, "")


_CPU, _TRITON = Kind("torch CPU", _cpu), Kind("torch Triton", _triton)
