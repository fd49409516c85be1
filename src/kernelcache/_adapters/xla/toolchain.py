"""What JAX's key misses of the compiler and the host."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from kernelcache._inputs.files import digests
from kernelcache._inputs.process import cpu_features
from kernelcache._model.patterns import pattern
from kernelcache.adapter import (
    Inputs,
)

# The wheels whose code ends up in a GPU executable, or chooses its algorithms.
_GPU_WHEELS = pattern(r"jax_(cuda|rocm)|nvidia_(cuda_nvcc|nvvm|nvjitlink|cudnn|cublas)")


def add(inputs: Inputs, backend: Any, options: Any) -> None:
    inputs.package("jaxlib")
    if backend.platform == "cpu":
        inputs.value("CPU features", cpu_features())
    elif backend.platform == "gpu":
        inputs.values(_gpu_wheels())
        home = options.executable_build_options.debug_options.xla_gpu_cuda_data_dir
        ptxas = f"{home}/bin/ptxas"
        inputs.program(ptxas if os.path.exists(ptxas) else "ptxas", name="ptxas")


@functools.cache
def _gpu_wheels() -> dict[str, str]:
    names = (name for site in reversed(sys.path) for name in digests.dist_infos(str(site)))
    found = (name.removesuffix(".dist-info").partition("-") for name in names)
    return {f"compiler {name}": version for name, _, version in found if _GPU_WHEELS.match(name)}
