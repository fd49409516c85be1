"""tvm_ffi.cpp: the modules that `load`, `load_inline`, `build` and `build_inline` build."""

from __future__ import annotations

from typing import Any

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import ninja
from kernelcache.adapter import is_on, require, wrap

NAME = "tvm_ffi"


def check(library: Any) -> None:
    require(library, "build_ninja", ["build_dir"])
    require(library, "_build_impl")
    require(library, "_find_cuda_home")


def install(library: Any) -> None:
    wrap(library, "_build_impl", ninja.preparing(NAME))
    wrap(library, "_find_cuda_home", ninja.find_toolkit)
    wrap(library, "build_ninja", _run)


def _run(original: Any, build_dir: str) -> None:
    if is_on(NAME):
        ninja.build(NAME, build_dir, original, PatchesBelow(NAME, original))
    else:
        original(build_dir)
