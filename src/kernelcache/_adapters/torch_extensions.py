"""torch.utils.cpp_extension: the modules that `load` and `load_inline` build."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import sysconfig
import time
from typing import Any

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import ninja
from kernelcache.adapter import is_on, require, settings, wrap

NAME = "torch_extensions"
_CHECKS = ("verify_ninja_availability", "get_compiler_abi_compatibility_and_version")
_BUILD = "_write_ninja_file_and_build_library"


def check(library: Any) -> None:
    for name in (*_CHECKS, _BUILD, "_join_cuda_home"):
        require(library, name)
    require(library, "_run_ninja_build", ["build_directory"])


def install(library: Any) -> None:
    for name in _CHECKS:
        wrap(library, name, ninja.check_on_miss)
    wrap(library, _BUILD, ninja.preparing(NAME))
    wrap(library, "_join_cuda_home", ninja.find_toolkit)
    wrap(library, "_run_ninja_build", _run)
    if theirs := getattr(library, "FileBaton", None):
        library.FileBaton = lambda path, *args, **kwargs: (
            _Baton(path) if is_on(NAME) else theirs(path, *args, **kwargs)
        )


def _run(original: Any, build_directory: str, *args: Any, **kwargs: Any) -> None:
    def run(folder: str) -> None:
        original(folder, *args, **kwargs)

    if not ninja.is_preparing():  # setuptools comes here too, for objects only
        return run(build_directory)
    # Its headers and libraries count by content too.
    abi = {
        "compiler torch": str(sys.modules["torch"].__version__),
        "python": sysconfig.get_config_var("SOABI"),
    }
    return ninja.build(NAME, build_directory, run, PatchesBelow("torch", original), abi)


class _Baton:
    """Up to torch 2.13 the lock is a file that a killed build leaves. This one dies with it."""

    def __init__(self, path: str) -> None:
        self._path = f"{path}.kernelcache"  # torch without us would wait for `path` to go
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        """Builds go on without the lock where there is none to be had."""
        deadline = time.monotonic() + settings().lock_timeout
        with contextlib.suppress(OSError):
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        return True

    def release(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            with contextlib.suppress(OSError):  # closing is not enough if a fork has a copy
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
