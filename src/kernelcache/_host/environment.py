"""A cheap, read-only view of the environment."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelcache._model.redact import Redactor

# Private variables, by which `kernelcache run` and the pytest plugin reach child processes.
RUN_STARTED = "_KERNELCACHE_RUN_STARTED"  # when `run` asked for the layers that are URLs
RUN_USES = "_KERNELCACHE_RUN_USES"  # the folders of `run --bundle`
SETTINGS_FILE = "_KERNELCACHE_SETTINGS_FILE"  # for a child that starts outside the project
NOT_FROM_FILE = "_KERNELCACHE_NOT_FROM_FILE"  # settings that the project's file must not give
RECORD = "_KERNELCACHE_RECORD"
RECORD_BASE = "_KERNELCACHE_RECORD_BASE"  # recorded paths count from this folder
COMPILE_ONLY = "_KERNELCACHE_COMPILE_ONLY"
DEVICE = "_KERNELCACHE_DEVICE"  # the profile of a GPU to stand in for, as JSON
WORKER = "_KERNELCACHE_WORKER"  # a process that replays recordings, with the GPU hidden
AHEAD = "_KERNELCACHE_AHEAD"  # the private folder of `run --ahead`
HIDDEN_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}

_seen: tuple[Any, Mapping[str, str]] = (None, {})
_redactor: tuple[Mapping[str, str], Redactor] | None = None


def snapshot() -> Mapping[str, str]:
    """The variables. It stays the same object until one of them changes."""
    global _seen
    # Comparing the encoded dict takes 2 µs, where reading os.environ takes 100.
    raw = getattr(os.environ, "_data", os.environ)
    seen = _seen
    if raw != seen[0]:
        raw = dict(raw)
        seen = _seen = (raw, {os.fsdecode(name): os.fsdecode(raw[name]) for name in raw})
    return seen[1]


def only_in_c(name: str) -> str | None:
    """The value that native code and child processes get, if `os.environ` has another.

    `os.putenv` and C's `setenv` do that. It is empty for a variable that they have removed.
    """
    value = _getenv()(os.fsencode(name))
    text = None if value is None else os.fsdecode(value)
    return None if text == snapshot().get(name) else text or ""


@functools.cache
def _getenv() -> Any:
    import ctypes

    # Holding the GIL, so that no other thread sets a variable meanwhile.
    return ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.pythonapi))


def working_folder() -> str:
    """Like os.getcwd, but a folder that was deleted still has a path."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/proc/self/cwd"


def redactor() -> Redactor:
    global _redactor
    variables = snapshot()
    if _redactor is None or _redactor[0] is not variables:
        from kernelcache._model.redact import Redactor

        _redactor = (variables, Redactor(variables))
    return _redactor[1]


def redacted(text: str) -> str:
    """A constant's text for a reason, unless it may hold a secret."""
    return redactor().constant(text)


def is_bundling() -> bool:
    """Whether `--bundle` will pack what this process uses. It must then all come through us."""
    return RUN_USES in snapshot()


def process_age() -> float:
    """In seconds, and up to one clock tick too many. Raises OSError, ValueError or IndexError."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return since_boot() - ticks / os.sysconf("SC_CLK_TCK")


def since_boot() -> float:
    """Seconds, on the clock by which Linux gives each process's start."""
    return time.clock_gettime(7)  # CLOCK_BOOTTIME, whose name conda's Pythons lack


def python() -> str:
    """In an embedded or frozen interpreter, `sys.executable` is the application."""
    if os.path.basename(sys.executable or "").startswith("python"):
        return sys.executable
    return "{}/bin/python{}.{}".format(sys.base_exec_prefix, *sys.version_info)
