"""Makes `kernel[grid](...)` launch nothing in compile-only mode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import triton

from kernelcache.adapter import is_compile_only, is_on, require, wrap


def _is_idle() -> bool:
    """Whether launches only compile."""
    return is_compile_only() and is_on("triton")


def is_one_line(getitem: Any) -> bool:
    """Whether `kernel[grid]` is known to do nothing but call `kernel.run`."""
    code = getattr(getitem, "__code__", None)
    if code is None or code.co_names or hasattr(getitem, "__wrapped__"):
        return False
    inner = [one.co_names for one in code.co_consts if isinstance(one, type(code))]
    return getitem.__module__ == __name__ or inner == [("run",)]


def install() -> None:
    # In place of Triton's one line, not around it: a wrapper would slow every launch.
    def launcher(self: Any, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(
            *args, grid=grid, warmup=is_compile_only() and _is_idle(), **kwargs
        )

    def wrapper(original: Any, self: Any, grid: Any) -> Any:
        idle = functools.partial(self.run, grid=grid, warmup=True)
        return idle if _is_idle() else original(self, grid)

    if is_one_line(require(triton, "KernelInterface.__getitem__")):
        triton.KernelInterface.__getitem__ = launcher
    else:
        wrap(triton.KernelInterface, "__getitem__", wrapper)
