"""Compile-only mode, and blocks that forbid compiles."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from kernelcache._host.environment import COMPILE_ONLY
from kernelcache._host.settings.config import careful, override, setting

compile_only = ContextVar("compile_only", default=bool(os.environ.get(COMPILE_ONLY)))


def is_compile_only() -> bool:
    """Whether this thread or task is inside `compile_only_mode()`."""
    return compile_only.get()


@contextlib.contextmanager
def compile_only_mode() -> Iterator[None]:
    """Cached calls fill the cache and return kernels that do nothing. Blocks may nest."""
    with setting(compile_only, True), setting(careful, True):
        yield


def no_compile() -> contextlib.AbstractContextManager[None]:
    """In this thread or task, a call that would compile raises `CompileForbidden` instead."""
    return override(on_compile="error")


class IdleKernel:
    """Does nothing in compile-only mode, and runs the real kernel anywhere else."""

    __slots__ = ("__weakref__", "_kernelcache_kernel")

    def __init__(self, kernel: Any) -> None:
        self._kernelcache_kernel = kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return None if compile_only.get() else self._kernelcache_kernel(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        # Binding a kernel to a device needs that device, so it waits for a real launch.
        kernel = self._kernelcache_kernel
        if not compile_only.get():
            return kernel.to(*args, **kwargs)
        return IdleKernel(_Deferred(lambda: kernel.to(*args, **kwargs)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_kernelcache_kernel"), name)


class _Deferred:
    def __init__(self, make: Any) -> None:
        self._make = make
        self._made: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._made is None:
            self._made = self._make()
        return self._made(*args, **kwargs)


def for_caller(result: Any) -> Any:
    """A result as this mode hands it out. Data, such as a cubin, is always real."""
    return IdleKernel(result) if compile_only.get() and callable(result) else result


def real(result: Any) -> Any:
    return result._kernelcache_kernel if type(result) is IdleKernel else result
