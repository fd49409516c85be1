"""The cutedsl back end makes its cubin at a kernel's first launch. That is an entry of its own."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernelcache._adapters.tilelang import switches, toolchain
from kernelcache.adapter import (
    Artifact,
    Frame,
    Inputs,
    Output,
    Policy,
    Uncacheable,
    digest,
    is_on,
    step_aside,
    write_file,
)

_CUBIN = "binary"
# Names in the Python module that TileLang generates for each kernel.
_GENERATE, _IS_NEEDED, _PATH = "_generate_cubin_if_needed", "_cubin_needs_generation", "_cubin_path"


def attach(kernel: Any, op: str, text: Callable[[], str]) -> None:
    module = vars(kernel.adapter.pymodule)
    if not {_GENERATE, _IS_NEEDED, _PATH} <= module.keys():
        step_aside("tilelang", f"its cutedsl modules have no {_GENERATE}")
        return
    original, source = module[_GENERATE], kernel.adapter.get_generated_module_source()

    def generate(*args: Any) -> None:
        if is_on("tilelang"):
            switches.cached(_FirstLaunchCubin(op, module, source, lambda: original(*args)), text)
        else:
            original(*args)

    vars(generate)["__signature__"] = inspect.signature(original)
    module[_GENERATE] = generate


class _FirstLaunchCubin(switches.TileLangCompile[None]):
    def __init__(self, op: str, module: dict[str, Any], source: str, run: Any) -> None:
        self.op, self._module, self._source, self._run = f"cubin of {op}", module, source, run
        self.family = f"tilelang {' '.join(module.get('_dynamic_smem_bytes', ()))}"
        self._path = Path(module[_PATH])

    def key(self, inputs: Inputs) -> None:
        from kernelcache._adapters.cute import toolchain as cute

        switches.refuse_if_off()
        if not self._module[_IS_NEEDED] or _wants_cutlass_launcher(self._module):
            why = "TILELANG_CUTEDSL_HOST_LAUNCHER asks for more than a cubin"
            raise Uncacheable(why, quiet=True)
        inputs.values(cute.shortcut_parts() | {"target": "as in its source"})
        inputs.value("traced code", digest(self._source)[:32])
        inputs.value("compiler tilelang", toolchain.compiler())

    def build(self, out: Output, inputs: Inputs) -> None:
        with _left_alone():
            self._run()
        if out.is_wanted:
            out.add(_CUBIN, self._path.read_bytes())

    def load(self, artifact: Artifact) -> None:
        write_file(self._path, artifact[_CUBIN])


def _wants_cutlass_launcher(module: dict[str, Any]) -> bool:
    mode = module.get("_host_launcher_mode", str)()
    return mode == "cutlass" and bool(module.get("_cutlass_host_launcher_supported"))


def rehearse(kernel: Any) -> None:
    """Makes the cubin without a launch. It depends on the arguments' types only."""
    import torch

    module = vars(kernel.adapter.pymodule)
    if not module.get(_IS_NEEDED):
        return
    func, args, scalars = kernel.prim_func, [], []
    for name, parameter in zip(func.params, kernel.params, strict=True):
        if name in func.buffer_map:
            shape = [int(size) if hasattr(size, "__index__") else 16 for size in _sizes(parameter)]
            args.append(torch.empty(shape, dtype=parameter.torch_dtype(), device="meta"))
        else:
            scalars.append(parameter)
    if not scalars and len(args) == len(inspect.signature(module[_GENERATE]).parameters):
        module[_GENERATE](*args)
        module[_IS_NEEDED] = False


def _sizes(parameter: Any) -> list[Any]:
    return [getattr(size, "value", size) for size in parameter.shape]


@contextlib.contextmanager
def _left_alone() -> Iterator[None]:
    """Other adapters ignore the compiles in this block, since its caller counts and keeps them."""
    with Frame("", "", Policy(helper=True)) as frame, frame.compiling():
        frame.put_off()
        frame.refuse("its caller keeps the result", quiet=True)
        yield
