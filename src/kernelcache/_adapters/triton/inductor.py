"""Brings Inductor's compile workers under the cache."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache._adapters.triton import inductor_bundles
from kernelcache._engine import activation, hooks
from kernelcache._engine.inheritance import with_settings
from kernelcache._host import imports
from kernelcache._host.settings import config
from kernelcache.adapter import InWorker

_has_enabled_workers = False


def install() -> None:
    for name, hook in (
        ("torch._inductor.compile_worker.subproc_pool", _hook_pool),
        ("torch._inductor.async_compile", _hook_jobs),
        ("torch._inductor.triton_bundler", inductor_bundles.install),
    ):
        guarded = functools.partial(hooks.guarded, "Inductor", hook)
        if name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False):
            _when_complete(name, guarded)
        else:
            imports.when_imported(name, guarded)


def _when_complete(name: str, hook: Callable[[ModuleType], None]) -> None:
    """For a module that is importing Triton right now. Each graph's compile imports the other."""
    imports.when_imported("torch._inductor.graph", lambda _: hook(sys.modules[name]))


def _hook_pool(pool: ModuleType) -> None:
    hooks.require(pool, "python_subprocess_env")
    hooks.wrap(pool, "python_subprocess_env", _pool_environment)


def _pool_environment(original: Any) -> dict[str, str]:
    """Inductor replaces PYTHONPATH, which is how `kernelcache run` reaches other processes."""
    global _has_enabled_workers
    variables: dict[str, str] = original()
    if hooks.is_on("triton"):
        _has_enabled_workers = True
        paths = filter(None, (activation.SITE, variables.get("PYTHONPATH")))
        variables |= config.as_variables(leave_out=["target"]) | {"PYTHONPATH": ":".join(paths)}
    return variables


def _hook_jobs(module: Any) -> None:
    module._worker_compile_triton = _WorkerFunction(hooks.require(module, "_worker_compile_triton"))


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
        _has_enabled_workers |= hooks.is_on("triton")
        # Inductor names its own target, and a worker tunes nothing.
        if _has_enabled_workers:
            job = functools.partial(_for_a_graph, self._function)
            return functools.partial, (with_settings(job, "target", "share_tuning"),)
        return functools.partial, (self._function,)


def _for_a_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with InWorker():
        return function(*args, **kwargs)
