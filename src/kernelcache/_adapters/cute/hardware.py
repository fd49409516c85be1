"""`cutlass.utils.HardwareInfo` compiles an empty kernel in every process, to ask about the GPU.

It gets the cubin by asking for a dump, which would otherwise always be a real compile.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kernelcache._adapters.cute import toolchain
from kernelcache.adapter import (
    Artifact,
    Compile,
    Frame,
    Inputs,
    Output,
    Policy,
    cached,
    enclosing,
    is_on,
)

KIND = "cute_hardware_probe"
_CUBIN = "cubin"


def replay(_request: object, _is_retargeted: bool) -> None:
    from cutlass import cute, utils

    # Its constructor needs a GPU, and its kernel does not.
    function = object.__new__(utils.HardwareInfo)._host_function
    with tempfile.TemporaryDirectory() as folder:
        cute.compile(function, options=f"--dump-dir={folder} --keep-cubin")


def compile_probe(function: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    options = str(kwargs.get("options"))
    is_probe = function.__module__.startswith("cutlass.") and "--keep-cubin" in options
    if not is_probe or not (enclosing() or any(map(is_on, ("cute", "quack")))):
        return run()
    probe = _HardwareProbe(run)
    with Frame("cutlass.HardwareInfo", toolchain.NAME, request=(KIND, dict)) as frame:
        # The holder of this key's lock needs the DSL's lock, which our caller may hold.
        return cached(probe, Policy(wait=not toolchain.holds_lock()), frame)


class _HardwareProbe(Compile[Any]):
    family = "cutedsl HardwareInfo"

    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run

    def key(self, inputs: Inputs) -> None:
        inputs.values(toolchain.shortcut_parts())

    def build(self, out: Output, inputs: Inputs) -> Any:
        compiled = self._run()
        out.add(_CUBIN, compiled.artifacts.CUBIN)
        return compiled

    def load(self, artifact: Artifact) -> Any:
        return SimpleNamespace(artifacts=SimpleNamespace(CUBIN=artifact[_CUBIN]))
