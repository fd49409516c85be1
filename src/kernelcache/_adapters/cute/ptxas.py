"""quack and FlashAttention can assemble a kernel's dumped PTX with a `ptxas` of the user's.

They do so when the kernel is loaded, inside the DSL's own engine. So a hit puts the dump back and
lets the DSL build that engine. The cubin is an entry of its own.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from kernelcache._adapters.cute import toolchain
from kernelcache.adapter import Artifact, Compile, Inputs, Output, cached, digest, wrap

PTX, _CUBIN = "ptx", "cubin"
_MODULES = ("quack.dsl.cute_dsl_ptxas", "flash_attn.cute.cute_dsl_ptxas")


def chosen() -> str | None:
    """The `ptxas` that one of them has been told to use."""
    path = None
    for module in filter(None, map(sys.modules.get, _MODULES)):
        if getattr(module, "_original_load_cuda_library", None):
            path = module.CUTE_DSL_PTXAS_PATH
            if not hasattr(module._compile_ptx, "_kernelcache_hook"):
                wrap(module, "_compile_ptx", lambda *a, own=path: cached(_Assembly(own, *a)))
    return path


class _Assembly(Compile[bytes]):
    op, dsl = "ptxas", toolchain.NAME

    def __init__(self, program: str, original: Any, path: Path, text: str) -> None:
        self._program, self._original, self._path, self._text = program, original, path, text

    def key(self, inputs: Inputs) -> None:
        inputs.value("traced PTX", digest(self._text))
        inputs.program(self._program, name="ptxas")

    def build(self, out: Output, inputs: Inputs) -> bytes:
        out.add(_CUBIN, cubin := bytes(self._original(self._path, self._text)))
        return cubin

    def load(self, artifact: Artifact) -> bytes:
        return artifact[_CUBIN]
