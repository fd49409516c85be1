"""What JAX's key misses of the compiler and the host."""

from __future__ import annotations

import functools
import glob
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from kernelcache.adapter import Inputs, Uncacheable

# The wheels whose code ends up in a GPU executable, or chooses its algorithms.
_GPU_WHEELS = (
    *("jax_cuda", "jax_rocm", "nvidia_cuda_nvcc", "nvidia_nvvm", "nvidia_nvjitlink"),
    *("nvidia_cudnn", "nvidia_cublas"),
)
# XLA reads variables by itself. All with these prefixes count, but for those in the next list.
_VARIABLES = ("XLA_", "TF_", "NVIDIA_TF32_")
_NO_INPUTS = (
    "XLA_FLAGS",  # in JAX's key
    *("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_", "TF_FORCE_", "TF_GPU_ALLOCATOR"),  # run-time memory
    *("TF_CPP_", "TF_CONFIG", "TF_VAR_"),  # logging, TensorFlow's cluster, and Terraform
)
# Flags whose paths are no inputs: caches, and the toolkit, which counts by its ptxas.
_OTHER_PATHS = ("_cache_dir", "_cache_file", "xla_gpu_cuda_data_dir")


def add(inputs: Inputs, backend: Any, options: Any) -> None:
    inputs.package("jaxlib")
    for name in list(os.environ):
        if name.startswith(_VARIABLES) and not name.startswith(_NO_INPUTS):
            inputs.variable(name)
    _add_flags(inputs, options)
    if backend.platform == "cpu":
        inputs.cpu()
        inputs.value("CPU threads", _threads())
    elif backend.platform == "gpu":
        inputs.values(_gpu_wheels())
        home = options.executable_build_options.debug_options.xla_gpu_cuda_data_dir
        ptxas = f"{home}/bin/ptxas"
        inputs.program(ptxas if os.path.exists(ptxas) else "ptxas", name="ptxas")


def _threads() -> str:
    """XLA splits a loop into as many tasks as its pool has threads."""
    return os.getenv("PJRT_NPROC") or os.getenv("NPROC") or str(len(os.sched_getaffinity(0)))


def _add_flags(inputs: Inputs, options: Any) -> None:
    """JAX's key has the flags' text. Any flag may name a file, such as a profile."""
    text = os.getenv("XLA_FLAGS", "").strip()
    if text and not text.startswith("--"):  # XLA then reads its flags from that file
        inputs.file(text)
        text = Path(text).read_text()
    words = [*shlex.split(text), *(word for word in sys.argv if word.startswith("--xla"))]
    flags = [word.lstrip("-").partition("=")[::2] for word in words]
    for name, value in (*flags, *options.env_option_overrides):
        if "dump" in name and name.endswith(("_to", "_dir", "_file", "_path")) and value:
            raise Uncacheable("a dump was asked for", quiet=True)
        if isinstance(value, str) and not name.endswith(_OTHER_PATHS):
            for path in filter(os.path.exists, value.split(",")):
                for file in sorted(Path(path).rglob("*")) if os.path.isdir(path) else [path]:
                    inputs.file(file)


@functools.cache
def _gpu_wheels() -> dict[str, str]:
    sites = (str(site) for site in reversed(sys.path))
    names = (name for site in sites for name in glob.glob("*.dist-info", root_dir=site or "."))
    found = (name.removesuffix(".dist-info").partition("-") for name in names)
    return {f"compiler {name}": number for name, _, number in found if name.startswith(_GPU_WHEELS)}
