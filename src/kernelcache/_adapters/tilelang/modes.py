"""Makes TileLang compile for the `target` setting, and launch nothing in compile-only mode."""

from __future__ import annotations

import sys
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.jit.adapter.libgen import LibraryGenerator

from kernelcache.adapter import is_compile_only, is_on, settings, wrap


def _chosen() -> str:
    return (is_on("tilelang") and settings().target) or ""


def _detect_target(original: Any) -> Any:
    arch = _chosen()
    if not arch:
        return original()
    is_cuda = arch.startswith("sm_")
    return tvm.target.Target(
        {"kind": "cuda", "arch": arch} if is_cuda else {"kind": "hip", "mcpu": arch}
    )


def _detect_arch(original: Any) -> Any:
    return _chosen() if _chosen().startswith("sm_") else original()


def _load_library(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The cython back end sets a library up on the GPU at once, which fails without one."""
    library = original(*args, **kwargs)
    if is_compile_only() and is_on("tilelang") and not torch.cuda.is_available():
        library.init = lambda: 0
    return library


def _unwritten_outputs(kernel: Any, args: tuple[Any, ...]) -> Any:
    """So that the code after a launch still runs. None where a shape needs the real launch."""
    outputs = list(kernel.out_idx)
    inputs = [parameter for index, parameter in enumerate(kernel.params) if index not in outputs]
    sizes: dict[str, int] = {}
    device = None
    for parameter, value in zip(inputs, args, strict=False):
        if isinstance(value, torch.Tensor):
            sizes |= zip(map(str, parameter.shape), value.shape, strict=False)
            device = device or value.device
    made = []
    for parameter in (kernel.params[index] for index in outputs):
        shape = [sizes.get(text, text) for text in map(str, parameter.shape)]
        if not all(str(size).isdecimal() for size in shape):
            return None
        made.append(torch.empty([*map(int, shape)], dtype=parameter.torch_dtype(), device=device))
    return made[0] if len(made) == 1 else made


def install() -> None:
    wrap(sys.modules["tilelang.backend.target"], "auto_detect_target", _detect_target)
    wrap(sys.modules["tilelang.cuda.target"], "_detect_torch_cuda_arch", _detect_arch)
    wrap(LibraryGenerator, "load_lib", _load_library)
    original = tilelang.JITKernel.__call__
    # In place of TileLang's one line where it is that, since a wrapper would slow every launch.
    is_one_line = original.__code__.co_names == ("torch_function",)

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compile_only() and is_on("tilelang"):
            return _unwritten_outputs(self, args)
        if is_one_line:
            return self.torch_function(*args, **kwargs)
        return original(self, *args, **kwargs)

    tilelang.JITKernel.__call__ = launch
