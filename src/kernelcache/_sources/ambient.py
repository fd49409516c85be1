"""Inputs outside the program's own objects: variables, the GPU, programs, global modes."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from kernelcache._core.key import digest
from kernelcache._runtime import environment, target
from kernelcache._sources import packages, programs
from kernelcache._sources.library_objects import LOG_LEVEL_QUERIES

DEVICE_QUERIES = {
    *("get_device_capability", "get_device_properties", "get_device_name", "HardwareInfo"),
    *("is_bf16_supported", "mem_get_info", "get_compute_capability_major_minor"),
    *("detect_gpu_arch", "get_device_info", "get_device_attribute", "get_current_target"),
    *("cuDeviceGetAttribute", "cuDeviceGetName", "cudaDeviceGetAttribute"),
    *("cudaGetDeviceProperties", "getDeviceProperties", "compute_capability", "device_kind"),
    *("nvmlDeviceGetName", "nvmlDeviceGetCudaComputeCapability", "nvidia-smi", "-arch=native"),
}
_SPAWNS = {"subprocess", "system", "popen", "posix_spawn", "posix_spawnp"}

# Process-wide modes: the name that code reads one by, its module, the path to it there, and
# its value in a process that has not imported that module.
_MODES: dict[str, tuple[str, str, object]] = {
    **dict.fromkeys(("argv", "parse_args", "parse_known_args"), ("sys", "argv", None)),
    "is_compile_only": ("kernelcache", "is_compile_only", False),
    "get_default_dtype": ("torch", "get_default_dtype", "torch.float32"),
    "is_grad_enabled": ("torch", "is_grad_enabled", True),
    "is_autocast_enabled": ("torch", "is_autocast_enabled", False),
    "are_deterministic_algorithms_enabled": (
        "torch",
        "are_deterministic_algorithms_enabled",
        False,
    ),
    "get_float32_matmul_precision": ("torch", "get_float32_matmul_precision", "highest"),
    "allow_tf32": ("torch", "backends.cuda.matmul.allow_tf32", False),
    "deterministic": ("torch", "backends.cudnn.deterministic", False),
    "device_count": ("torch", "cuda.device_count", None),
    "get_rank": ("torch.distributed", "get_rank", None),
    "get_world_size": ("torch.distributed", "get_world_size", None),
}


class DifferentGpus(Exception):
    pass


class Ambient:
    """Decides once, from a walk's names and strings, what to look at in each lookup."""

    def __init__(self, names: Collection[str], strings: set[str]) -> None:
        # The shell sets "_" to the command's path, and code is full of that string.
        self._strings = strings - {"_"}
        self._modes = [name for name in _MODES if name in names]
        self._queries_gpu = not (
            DEVICE_QUERIES.isdisjoint(names) and DEVICE_QUERIES.isdisjoint(strings)
        )
        self._asks_log_level = any(name in names for name in LOG_LEVEL_QUERIES)
        self.spawns = not _SPAWNS.isdisjoint(names)
        # The paths of the programs that the last `facts` counted.
        self.programs: set[str] = set()
        self._uses_nvrtc = "nvrtcCompileProgram" in names or "Program" in names
        self._variables: tuple[Mapping[str, str], dict[str, str]] | None = None

    def counts(self, variable: str) -> bool:
        return variable in self._strings or variable.startswith("KERNELCACHE_")

    def facts(self, arguments: Iterable[object] = ()) -> dict[str, str]:
        """Variables come with their raw values, which the caller must mask."""
        variables = environment.snapshot()
        if self._variables is None or self._variables[0] is not variables:
            self._variables = (variables, self._read_variables(variables))
        found = dict(self._variables[1])
        for name in self._modes:
            found[f"mode {name}"] = _mode(*_MODES[name])
        if self._asks_log_level:
            found["log levels"] = _log_levels()
        if self._queries_gpu:
            models = {gpu.model for gpu in target.gpus()}
            if len(models) > 1:
                raise DifferentGpus("it asks about the GPU, and this host has several kinds")
            found["GPU model"] = models.pop() if models else "none"
        if self.spawns:
            given = [str(value) for value in arguments if isinstance(value, (str, os.PathLike))]
            strings = {*self._strings, *self._variables[1].values(), *given}
            named, self.programs = programs.named_by(strings)
            found |= named
            if any("-march=native" in text for text in strings):
                found["CPU features"] = cpu_features()
        if self._uses_nvrtc:
            found["compiler nvrtc"] = _nvrtc()
        return found

    def _read_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        found = {name: variables[name] for name in variables.keys() & self._strings}
        found |= {name: target.resolved(name) for name in target.VARIABLES.keys() & self._strings}
        return {
            f"variable {name}": value
            for name, value in found.items()
            if not name.startswith("KERNELCACHE_")
        }


def _mode(module: str, path: str, default: object) -> str:
    value: Any = sys.modules.get(module)
    try:
        value = functools.reduce(getattr, path.split("."), value)
        value = value() if callable(value) else value
    except Exception:
        value = default
    # The command line may hold secrets, and starts with a path.
    return digest(repr(value[1:])) if path == "argv" else str(value)


def _log_levels() -> str:
    """Debug output is often compiled in by a logger's level."""
    root = getattr(sys.modules.get("logging"), "root", None)
    loggers = {"": root, **root.manager.loggerDict} if root else {}
    verbose = {
        name: logger.level
        for name, logger in loggers.items()
        if 0 < getattr(logger, "level", 0) < 30
    }
    return str(sorted(verbose.items()))


@functools.cache
def cpu_features() -> str:
    with open("/proc/cpuinfo") as file:
        return digest(next((line for line in file if line.startswith(("flags", "Features"))), ""))


@functools.cache
def _nvrtc() -> str:
    """Every NVRTC that could be loaded: asking the library itself would cost a hit 50 ms."""
    return digest("".join(sorted({packages.file_digest(path) for path in _nvrtc_candidates()})))


def _nvrtc_candidates() -> Iterator[str]:
    variables = environment.snapshot()
    folders = variables.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += [f"{site}/nvidia/{name}/lib" for site in sys.path for name in ("cuda_nvrtc", "cu13")]
    folders += [f"{variables[home]}/lib" for home in ("CONDA_PREFIX",) if home in variables]
    homes = [variables.get("CUDA_HOME"), variables.get("CUDA_PATH"), "/usr/local/cuda"]
    for folder in (*folders, *(f"{home}/lib64" for home in homes if home)):
        with contextlib.suppress(OSError):
            yield from (
                os.path.realpath(f"{folder}/{name}")
                for name in os.listdir(folder)
                if name.startswith("libnvrtc.so")
            )
