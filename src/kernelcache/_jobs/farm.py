"""What runs on an executor's worker, such as Dask's. The entries go back to the caller."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing import util

from kernelcache._host.environment import NOT_FROM_FILE
from kernelcache._jobs.process import WorkerProcess
from kernelcache._jobs.task import COMPILE, Precompiled, Task
from kernelcache._store.local import listing
from kernelcache._store.local.directory import ENTRIES, Directory

# The caller has looked in these already, and signs and uploads what it gets.
_UNSET = ("REMOTE", "READ_ONLY", "SIGNING_KEY", "TRUSTED_KEYS")

_guard = threading.Lock()
# Processes that are between tasks, each with its own cache folder, by their search path.
_idle: dict[tuple[object, ...], list[tuple[WorkerProcess, Directory]]] = {}


def _take(path: Sequence[str]) -> tuple[WorkerProcess, Directory]:
    with _guard, contextlib.suppress(KeyError, IndexError):
        return _idle[(os.getpid(), *path)].pop()
    folder = tempfile.mkdtemp(prefix="kernelcache-farm-")
    variables = {"KERNELCACHE_DIR": folder} | {f"KERNELCACHE_{name}": "" for name in _UNSET}
    variables[NOT_FROM_FILE] = " ".join(_UNSET).lower()
    process = WorkerProcess(variables, [*path, *sys.path])
    # The children of multiprocessing run these, but not `atexit`.
    util.Finalize(None, _discard, (process, folder), exitpriority=0)
    return process, Directory(folder)


def _discard(process: WorkerProcess, folder: str) -> None:
    process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def compile_here(
    task: Task, timeout: float, path: Sequence[str]
) -> tuple[Precompiled, list[bytes]]:
    """In a process of its own, which hides the GPU, keeps its imports and may crash."""
    process, directory = taken = _take(path)
    try:
        result = process.perform(task, COMPILE, timeout)
        names = [
            f"{file.folder}/{file.name}"
            for file in listing.files_in(directory)
            if file.kind == ENTRIES
        ]
        return result, [directory.read(name) or b"" for name in names]
    finally:
        shutil.rmtree(f"{directory.path}/{ENTRIES}", ignore_errors=True)
        with _guard:
            _idle.setdefault((os.getpid(), *path), []).append(taken)
