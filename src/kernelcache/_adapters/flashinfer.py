"""FlashInfer's JIT modules. Those of its prebuilt packages never come here."""

from __future__ import annotations

import contextvars
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import answers, ninja
from kernelcache._adapters.native.build_folder import NINJA_FILE
from kernelcache.adapter import is_on, rebind, require, wrap

NAME = "flashinfer"
_SUBNINJA = "subninja "


def check(core: Any) -> None:
    require(core, "run_ninja", ["workdir", "ninja_file", "verbose", "max_jobs"])
    for name in ("build", "try_load", "write_ninja", "load"):
        require(core, f"JitSpecNvcc.{name}")
    require(core, "MissingJITCacheError")
    require(core, "FileLock")
    require(core, "build_jit_specs")


def install(core: Any) -> None:
    from flashinfer.jit import cpp_ext

    wrap(core.JitSpecNvcc, "build", functools.partial(_build, core))
    wrap(core.JitSpecNvcc, "build", ninja.preparing(NAME))
    wrap(core.JitSpecNvcc, "try_load", functools.partial(_try_load, core))
    wrap(core, "run_ninja", _run)
    # Other modules have imported these by name.
    hooks: list[tuple[Any, str, Any]] = [
        (core, "build_jit_specs", ninja.preparing(NAME)),
        (cpp_ext, "get_cuda_path", ninja.find_toolkit),
        (cpp_ext, "get_cuda_version", functools.cache(_version)),
    ]
    for owner, name, hook in hooks:
        original = getattr(owner, name)
        wrap(owner, name, hook)
        rebind({original: getattr(owner, name)}, NAME)


def _may_only_load() -> bool:
    return bool(os.environ.get("FLASHINFER_DISABLE_JIT")) and is_on(NAME)


def _build(
    core: Any, original: Any, spec: Any, verbose: Any = None, need_lock: bool = False
) -> None:
    """FLASHINFER_DISABLE_JIT forbids compiling, so its error comes only if we miss."""
    if not _may_only_load():
        original(spec, verbose, need_lock)
        return
    ninja.check_on_miss(original, spec)
    with core.FileLock(spec.lock_path, thread_local=False) if need_lock else nullcontext():
        spec.write_ninja()
        ninja.build(
            NAME, spec.build_dir, lambda _: original(spec), PatchesBelow(NAME, core.run_ninja)
        )


def _try_load(core: Any, original: Any, spec: Any) -> Any:
    """With that variable, FlashInfer looks no further than this."""
    if (module := original(spec)) is None and _may_only_load():
        with suppress(core.MissingJITCacheError):
            spec.build(need_lock=True)
            return spec.load()
    return module


def _version(original: Any) -> Any:
    """It decides on flags, and FlashInfer asks nvcc for it."""
    from flashinfer.jit import cpp_ext

    if not is_on(NAME):
        return original()
    nvcc = ninja.preparing(NAME)(cpp_ext.get_cuda_path) + "/bin/nvcc"
    return cpp_ext.Version(
        answers.of_program(NAME, "nvcc's release", nvcc, lambda: str(original()))
    )


def _run(
    original: Any, workdir: Path, ninja_file: Path, verbose: bool, max_jobs: int | None = None
) -> None:
    def build(file: Path, jobs: int | None) -> None:
        def run(folder: str) -> None:
            original(Path(folder), Path(folder, NINJA_FILE), verbose, jobs)

        ninja.build(NAME, file.parent, run, PatchesBelow(NAME, original))

    if not is_on(NAME):
        original(workdir, ninja_file, verbose, max_jobs)
    elif ninja_file == workdir / NINJA_FILE:
        build(ninja_file, max_jobs)
    else:  # `build_jit_specs` lists many modules. Each is an entry, and they share the cores.
        lines = ninja_file.read_text().splitlines()
        listed = [Path(line[len(_SUBNINJA) :]) for line in lines if line.startswith(_SUBNINJA)]
        wanted = os.environ.get("MAX_JOBS", "")
        jobs = max_jobs or (int(wanted) if wanted.isdigit() else 0) or len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(jobs) as pool:
            each = max(jobs // len(listed), 1)
            started = [pool.submit(contextvars.copy_context().run, build, f, each) for f in listed]
        for job in started:
            job.result()
