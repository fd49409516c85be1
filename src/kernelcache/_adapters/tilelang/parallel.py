"""TileLang's pools. Its threads get the caller's settings, and its processes fill our cache."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

import tilelang

from kernelcache._adapters.tilelang import kernels, key, switches
from kernelcache._adapters.tilelang.request import Request, back_end_for
from kernelcache.adapter import (
    FirstUse,
    cause,
    is_on,
    override,
    process_count,
    settings,
    with_settings,
    wrap,
)
from kernelcache.adapter import missing as missing_entry


class _Threads(concurrent.futures.ThreadPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_on("tilelang"):  # so that no_compile() and override() reach the task
            return super().submit(contextvars.copy_context().run, function, *args, **kwargs)
        return super().submit(function, *args, **kwargs)


class _Concurrent:
    """The `concurrent` package as TileLang sees it."""

    ThreadPoolExecutor = _Threads

    def __getattr__(self, name: str) -> Any:
        return self if name == "futures" else getattr(concurrent.futures, name)


def install() -> None:
    for name in ("tilelang.jit", "tilelang.autotuner.tuner"):
        vars(sys.modules[name])["concurrent"] = _Concurrent()
    if hasattr(sys.modules["tilelang.jit"], "_par_compile_process"):  # from 0.1.16 on
        wrap(sys.modules["tilelang.jit"], "_par_compile_process", _in_processes, binds=True)


def _in_processes(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Workers compile what is missing, and then threads ask for every kernel as usual.

    So a kernel that a worker would compile differently, for want of a callback that only this
    process has, is compiled here.
    """
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    funcs, workers = given.pop("funcs"), given["num_workers"]
    is_valid = funcs and not switches.is_off() and (workers is None or workers > 0)
    if not (is_on("tilelang") and is_valid):
        return original(*args, **kwargs)
    back_end, _ = back_end_for(given)
    if not back_end.is_supported:
        return original(*args, **kwargs)
    given |= back_end.keywords()
    missing = _missing(funcs, given)
    failed = _fill(missing, funcs, given) if missing else set()
    wanted = [index for index in range(len(funcs)) if index not in failed]
    with override(recompile=False if missing else None):
        found = tilelang.par_compile([funcs[index] for index in wanted], **given)
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(funcs))]


def _missing(funcs: list[Any], given: dict[str, Any]) -> dict[str, list[int]]:
    """For each entry that a worker could add, which functions want it."""
    policy = switches.policy()
    missing: dict[str, list[int]] = {}
    if settings().on_compile == "error":
        return missing
    for index, func in enumerate(funcs):
        with contextlib.suppress(Exception):  # the threads will meet the same error, and report it
            if name := missing_entry(kernels.TileLangKernel(Request.of(func, given)), policy):
                missing.setdefault(name, []).append(index)
    return missing


def _fill(missing: dict[str, list[int]], funcs: list[Any], given: dict[str, Any]) -> set[int]:
    """Returns the functions that failed, if errors are to be ignored."""
    import multiprocessing

    failed: set[int] = set()
    pool = concurrent.futures.ProcessPoolExecutor(
        min(len(missing), given["num_workers"] or process_count()),
        mp_context=multiprocessing.get_context("spawn"),
    )
    work, folder = with_settings(_work), switches.assigned_folder()
    try:
        tasks = {
            pool.submit(work, funcs[indices[0]], given, name, folder): indices
            for name, indices in missing.items()
        }
        for task in concurrent.futures.as_completed(tasks):
            try:
                task.result()
            except Exception as error:
                if not given["ignore_error"]:
                    raise
                failed.update(tasks[task])
                tilelang.logger.warning("function %d did not compile: %s", tasks[task][0], error)
    finally:
        pool.shutdown(cancel_futures=True)
    return failed


def _work(func: Any, given: dict[str, Any], name: str, folder: str | None) -> None:
    FirstUse.install_now("tilelang")
    tilelang.env.TILELANG_CACHE_DIR = folder
    try:
        request = Request.of(func, given)
        if key.key_of(request).address.name == name:
            kernels.kernel_for(request)
    except Exception as error:  # TVM's exceptions cannot be sent to another process
        raise RuntimeError(f"{cause(error)}\n{traceback.format_exc()}") from None
