"""Inputs outside the program's own objects: variables, the GPU and global modes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Container, Mapping
from typing import Any

from kernelcache._host import environment, target
from kernelcache._model.key import digest

LOG_LEVEL_QUERIES = ("isEnabledFor", "getEffectiveLevel")
_NVRTC = ("nvrtcCompileProgram", "Program")
DEVICE_QUERIES = {
    *("get_device_capability", "get_device_properties", "get_device_name", "HardwareInfo"),
    *("is_bf16_supported", "mem_get_info", "get_compute_capability_major_minor"),
    *("detect_gpu_arch", "get_device_info", "get_device_attribute", "get_current_target"),
    *("cuDeviceGetAttribute", "cuDeviceGetName", "cudaDeviceGetAttribute"),
    *("cudaGetDeviceProperties", "getDeviceProperties", "compute_capability", "device_kind"),
    *(
        "nvmlDeviceGetName",
        "nvmlDeviceGetCudaComputeCapability",
        "nvidia-smi",
        "-arch=native",
        "gcnArchName",
        "rocminfo",
        "libcuda.so",
        "libcuda.so.1",
    ),
}

# Process-wide modes: the name that code reads one by, its module, the path to it there, and
# its value in a process that has not imported that module.
_MODES: dict[str, tuple[str, str, object]] = {
    **dict.fromkeys(("argv", "parse_args", "parse_known_args"), ("sys", "argv", None)),
    "is_compile_only": ("kernelcache", "is_compile_only", False),
}


class ProcessInputs:
    """Decides once, from a scan's names and strings, what to look at in each lookup."""

    def __init__(self, names: Collection[str], strings: Container[str]) -> None:
        self._strings = strings
        self._modes = [name for name in _MODES if name in names]
        self._queries = {query for query in DEVICE_QUERIES if query in names or query in strings}
        self._asks_log_level = any(name in names for name in LOG_LEVEL_QUERIES) or (
            "getLogger" in names and "level" in names
        )
        self._uses_nvrtc = any(name in names for name in _NVRTC)
        self._variables: tuple[Mapping[str, str], dict[str, str]] | None = None

    @staticmethod
    def telling(names: set[str]) -> set[str]:
        """Those of a scan's names that make a difference here."""
        return names & {*_MODES, *DEVICE_QUERIES, *LOG_LEVEL_QUERIES, "getLogger", "level", *_NVRTC}

    def inputs(self) -> dict[str, str]:
        """Variables come with their raw values, which the caller must mask."""
        variables = environment.snapshot()
        if self._variables is None or self._variables[0] is not variables:
            self._variables = (variables, self._read_variables(variables))
        found = dict(self._variables[1])
        found |= self.settings()
        if how := unusual_floats():
            found["mode of floating point"] = how
        if self._queries:
            found["GPU model"] = target.gpu_model(self._queries)
        if self._uses_nvrtc:
            from kernelcache._inputs.files import executables

            found["compiler nvrtc"] = executables.nvrtc()
        return found

    def settings(self) -> dict[str, str]:
        """Those that the code names, and that a program may change while it runs."""
        found = {f"mode {name}": _mode(*_MODES[name]) for name in self._modes}
        return found | {"log levels": _log_levels(self._strings)} if self._asks_log_level else found

    def named_among(self, variables: Mapping[str, str]) -> list[str]:
        """The variables that the key counts."""
        return [part.partition(" ")[2] for part in self._read_variables(variables)]

    def _read_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        found = {name: value for name, value in variables.items() if name in self._strings}
        found |= {name: target.resolved(name) for name in target.VARIABLES if name in self._strings}
        found.pop("_", None)  # the shell sets it to the command's path, and code is full of it
        return {
            f"variable {name}": value
            for name, value in found.items()
            if not name.startswith("KERNELCACHE_")
        }


def has_usual_floats(one: float) -> bool:
    """`not unusual_floats()`, in a third of the time."""
    return one + 1e-30 == one - 1e-30 and 5e-324 * one > 0


def unusual_floats(one: float = 1.0, small: float = 1e-30, smallest: float = 5e-324) -> str:
    """How this thread's arithmetic differs from the default. Python would fold constants."""
    found = [
        "rounds up" * (one + small > one),
        ("rounds down" if -one - small < -one else "rounds toward zero") * (one - small < one),
        "flushes to zero" * (not smallest * one),
    ]
    return ", ".join(filter(None, found))


def _mode(module: str, path: str, default: object) -> str:
    value: Any = sys.modules.get(module)
    try:
        value = functools.reduce(getattr, path.split("."), value)
        value = value() if callable(value) else value
    except AttributeError:  # its module is not imported
        value = default
    # The command line may hold secrets, and starts with a path.
    return digest(repr(value[1:])) if path == "argv" else str(value)


def _log_levels(named: Container[str]) -> str:
    """Libraries set quiet levels on import, so those count only for loggers that the code names."""
    root = getattr(sys.modules.get("logging"), "root", None)
    loggers = {"": root, **root.manager.loggerDict} if root else {}
    levels = {name: getattr(logger, "level", 0) for name, logger in loggers.items()}
    counted = {
        name: level
        for name, level in levels.items()
        if level != (0 if name else 30) and (level < 30 or not name or name in named)
    }
    return str([*sorted(counted.items()), *filter(None, [root and root.manager.disable])])


@functools.cache
def cpu_features() -> str:
    with open("/proc/cpuinfo") as file:
        return digest(next((line for line in file if line.startswith(("flags", "Features"))), ""))
