"""JAX's executables, and XLA's tuning results for each fusion.

We are asked first, and then the folder that the user gave JAX, if there is one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernelcache._adapters.xla import outside, serialised
from kernelcache.adapter import is_on, require, setting, wrap

if TYPE_CHECKING:
    from kernelcache._adapters.xla.executable import Executable

_current: ContextVar[Executable | None] = ContextVar("executable", default=None)


def check(compiler: ModuleType) -> None:
    given = ("backend", "computation", "devices", "compile_options", "host_callbacks")
    require(compiler, "compile_or_get_cached", (*given, "executable_devices"))
    require(compiler, "_cache_read", ("module_name", "cache_key", "compile_options"))
    for name in ("is_cache_used", "get_cache_key", "put_executable_and_time"):
        require(compiler.compilation_cache, name)


@functools.cache
def install(compiler: ModuleType) -> None:
    wrap(compiler, "compile_or_get_cached", _compile)
    wrap(compiler, "_cache_read", _read)
    serialised.install()
    outside.install()


def _compile(
    original: Any,
    backend: Any,
    computation: Any,
    devices: Any,
    compile_options: Any,
    host_callbacks: Sequence[Any],
    executable_devices: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = (backend, computation, devices, compile_options, host_callbacks, executable_devices)
    if not is_on("xla"):
        return original(*given, *args, **kwargs)
    # Many programs import JAX only because another library does.
    from kernelcache._adapters.xla.executable import Executable

    one = Executable(*given)
    with one.lookup, setting(_current, one), one.cleanup:
        if not sys.modules["jax._src.compilation_cache"].is_cache_used(backend):
            one.compiling("JAX's compilation cache is off")
        result = original(*given, *args, **kwargs)
        one.keep(result)
        return result


def _read(original: Any, name: str, key: str, options: Any, *args: Any, **kwargs: Any) -> Any:
    one = _current.get()
    if one is None:
        return original(name, key, options, *args, **kwargs)
    return one.find(key, options, lambda: original(name, key, options, *args, **kwargs))
