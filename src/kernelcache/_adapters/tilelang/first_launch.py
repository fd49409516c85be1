"""The cutedsl back end makes its cubin at a kernel's first launch. That is an entry of its own."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from kernelcache import _cache
from kernelcache._adapters import hooks
from kernelcache._adapters.tilelang import switches, toolchain
from kernelcache._core.entry import Entry
from kernelcache._core.key import Key, digest
from kernelcache._lookup import Lookup

_CODEC, _CUBIN = "tilelang-cubin", "binary"
# Names in the Python module that TileLang generates for each kernel.
_GENERATE, _IS_NEEDED, _PATH = "_generate_cubin_if_needed", "_cubin_needs_generation", "_cubin_path"


def attach(kernel: Any, op: str, text: Callable[[], str]) -> None:
    module = vars(kernel.adapter.pymodule)
    if not {_GENERATE, _IS_NEEDED, _PATH} <= module.keys():
        hooks.step_aside("tilelang", f"its cutedsl modules have no {_GENERATE}")
        return
    original, source = module[_GENERATE], kernel.adapter.get_generated_module_source()

    def generate(*args: Any) -> None:
        if not hooks.is_on("tilelang"):
            original(*args)
            return
        with switches.looking_up(f"cubin of {op}", text) as lookup:
            _fetch(lookup, module, source, lambda: _unobserved(original, args))

    vars(generate)["__signature__"] = inspect.signature(original)
    module[_GENERATE] = generate


def _unobserved(generate: Callable[..., None], args: tuple[Any, ...]) -> None:
    """The CuTe adapter leaves a compile alone if its caller counts it and stores nothing."""
    with Lookup("", "", str) as inner:
        inner.is_silent = inner.is_compiling = True
        inner.uncacheable = "the caller keeps the cubin"
        generate(*args)


def _key(source: str, name: str) -> Key:
    from kernelcache._adapters.cute import toolchain as cute

    parts = cute.shortcut_parts()
    del parts["target"]  # the source names its own
    parts |= {"traced code": digest(source)[:32], "compiler tilelang": toolchain.compiler()}
    return Key(f"tilelang {name}", parts)


def _fetch(lookup: Lookup, module: dict[str, Any], source: str, run: Callable[[], None]) -> None:
    path = os.fspath(module[_PATH])

    def load(entry: Entry) -> None:
        # Another thread may be launching from it already.
        temporary = f"{path}.{os.urandom(8).hex()}"
        with open(temporary, "xb") as file:
            file.write(entry.payload(_CUBIN))
        os.replace(temporary, path)

    def build() -> tuple[None, _cache.Record]:
        run()
        with open(path, "rb") as file:
            return None, _cache.Record(_CODEC, {_CUBIN: file.read()})

    name = " ".join(module.get("_dynamic_smem_bytes", ()))
    if not module[_IS_NEEDED] or _wants_cutlass_launcher(module):
        lookup.uncacheable = "TILELANG_CUTEDSL_HOST_LAUNCHER asks for more than a cubin"
    elif key := switches.unless_uncached(lookup, lambda: _key(source, name)):
        _cache.fetch(lookup, key, load, build)
        return
    with lookup.compiling():
        run()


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
