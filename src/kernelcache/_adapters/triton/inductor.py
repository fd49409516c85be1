"""Brings Inductor's compile workers under the cache."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache._adapters.triton import inductor_bundles
from kernelcache.adapter import (
    InWorker,
    for_children,
    is_on,
    require,
    when_imported,
    with_settings,
    wrap,
)

_has_enabled_workers = False
_waiting: dict[str, Callable[[ModuleType], None]] = {}


# The modules that we hook, each with the name that it must have got to.
_POOL, _JOBS = "torch._inductor.compile_worker.subproc_pool", "torch._inductor.async_compile"
_BUNDLER = "torch._inductor.triton_bundler"
_NEEDED = {
    _POOL: "python_subprocess_env",
    _JOBS: "_worker_compile_triton",
    _BUNDLER: "TritonBundler",
}


def install() -> None:
    hooks = {_POOL: _hook_pool, _JOBS: _hook_jobs, _BUNDLER: inductor_bundles.install}
    for name, hook in hooks.items():
        if _is_half_run(name):
            _when_complete(name, hook)
        else:
            when_imported("inductor", name, hook)


def _is_half_run(name: str) -> bool:
    module = sys.modules.get(name)
    is_running = module is not None and getattr(module.__spec__, "_initializing", False)
    return is_running and not hasattr(module, _NEEDED[name])


def _when_complete(name: str, hook: Callable[[ModuleType], None]) -> None:
    """For a module that is importing Triton right now, so that no import hook can follow it.

    We try again when the pool starts, and at each of these imports of a graph's compile.
    """
    _waiting[name] = hook
    for other in ("graph", "compile_fx", "scheduler"):
        when_imported("inductor", f"torch._inductor.{other}", _hook_waiting)


def _hook_waiting(_: object = None) -> None:
    for name in [name for name in _waiting if not _is_half_run(name)]:
        when_imported("inductor", name, _waiting.pop(name))


def _hook_pool(pool: ModuleType) -> None:
    require(pool, "python_subprocess_env")
    wrap(pool, "python_subprocess_env", _pool_environment)


def _pool_environment(original: Any) -> dict[str, str]:
    """Inductor replaces PYTHONPATH, which is how `kernelcache run` reaches other processes."""
    global _has_enabled_workers
    _hook_waiting()
    variables: dict[str, str] = original()
    if is_on("triton"):
        _has_enabled_workers = True
        variables = for_children(variables, "target")
    return variables


def _hook_jobs(module: Any) -> None:
    module._worker_compile_triton = _WorkerFunction(require(module, "_worker_compile_triton"))


class _WorkerFunction:
    """The function that workers run. It is pickled for each kernel, and takes the settings along.

    Workers live long: they may be older than `enable()`, `configure()` or `no_compile()`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        global _has_enabled_workers
        _has_enabled_workers |= is_on("triton")
        # Inductor names its own target, and a worker tunes nothing.
        if _has_enabled_workers:
            job = functools.partial(_for_a_graph, self._function)
            return functools.partial, (with_settings(job, "target", "share_tuning"),)
        return functools.partial, (self._function,)


def _for_a_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with InWorker():
        return function(*args, **kwargs)
