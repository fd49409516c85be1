"""Brings Inductor's compile workers under the cache, and mends the binaries that it trusts."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import kernelcache
from kernelcache import _config
from kernelcache._adapters import hooks
from kernelcache._adapters.triton import files
from kernelcache._runtime import imports

_BOOT = os.path.join(os.path.dirname(kernelcache.__file__), "_boot", "site")
# Inductor names its own target, and a worker has no use for the others.
_NOT_FOR_WORKERS = ("target", "share_tuning")

_has_enabled_workers = False


def install() -> None:
    for name, hook in (
        ("torch._inductor.compile_worker.subproc_pool", _hook_pool),
        ("torch._inductor.async_compile", _hook_jobs),
        ("torch._inductor.triton_bundler", _hook_bundles),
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
        paths = filter(None, (_BOOT, variables.get("PYTHONPATH")))
        variables |= {"PYTHONPATH": os.pathsep.join(paths)}
        if _config.settings().dir:
            variables["KERNELCACHE_DIR"] = str(_config.settings().dir)
    return variables


def _hook_jobs(module: Any) -> None:
    module._worker_compile_triton = _Job(hooks.require(module, "_worker_compile_triton"))


class _Job:
    """The function that workers run. It is pickled for each kernel, and takes the settings along.

    Workers live long: they may be older than `enable()`, `configure()` or `no_compile()`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        global _has_enabled_workers
        is_on = hooks.is_on("triton")
        _has_enabled_workers |= is_on
        if not _has_enabled_workers:
            return functools.partial, (self._function,)
        now = _config.settings()._asdict() | {"adapters": "triton" if is_on else "none"}
        settings = {name: value for name, value in now.items() if name not in _NOT_FOR_WORKERS}
        return functools.partial, (_in_worker, settings, self._function)


def _in_worker(settings: dict[str, Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if value != getattr(_config.settings(), name):
                with contextlib.suppress(TypeError, ValueError):  # then the variable holds
                    stack.enter_context(_config.override(**{name: value}))
        sys.modules["kernelcache"].enable()
        return function(*args, **kwargs)


def _hook_bundles(module: Any) -> None:
    hooks.require(module, "triton_cache_dir")
    emit = hooks.require(module, "TritonBundler.read_and_emit", ("bundle",))

    def read_and_emit(bundle: Any) -> Any:
        if hooks.is_on("triton"):
            hooks.guarded("Inductor", functools.partial(_mend, bundle), module)
        return emit(bundle)

    module.TritonBundler.read_and_emit = staticmethod(read_and_emit)


def _mend(bundle: Any, module: Any) -> None:
    """On a hit in its graph cache, Inductor loads whatever lies in a folder that we unpacked."""
    for kernel in bundle.kernel_artifacts:
        held = {artifact.filename: artifact.payload for artifact in kernel.artifacts}
        # Triton's own folders have a list of their files, and stay Triton's.
        if not any(name.startswith("__grp__") for name in held):
            binaries = {name: data for name, data in held.items() if name.endswith(files.LAUNCHED)}
            files.unpack(module.triton_cache_dir(kernel.device), kernel.kernel_hash, binaries)
