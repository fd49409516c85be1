"""Instrumentation of Triton kernels."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from kernelcache._engine import hooks
from kernelcache._engine.frame import Launch, innermost
from kernelcache._host.settings.config import careful
from kernelcache.instrument._keys import KeyFn
from kernelcache.instrument._launches import Audience, Instrument, Proxy


def _launcher(kernel: Any, instrument: Instrument) -> Callable[[Any, Any], Callable[..., Any]]:
    """The proxy's `__getitem__`. It reads no attribute of the proxy, which would be slow."""
    is_plain = False
    if "triton" in sys.modules:
        from kernelcache._adapters.triton import launches

        hooks.FirstUse.install_now("triton")  # its stub is no plain launcher
        is_plain = launches.is_one_line(type(kernel).__getitem__)
    is_careful, enter, leave = careful.get, innermost.set, innermost.reset

    def getitem(_proxy: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            instrument.launches += 1
            token = enter(Launch(instrument, args, kwargs))
            try:
                if Audience.may_listen or is_careful():
                    run = functools.partial(kernel[grid], *args, **kwargs)
                    return instrument.observe(run, args, kwargs)
                if not is_plain:
                    return kernel[grid](*args, **kwargs)
                # In place of Triton's own one-line launcher, which saves most of what we cost.
                return kernel.run(*args, grid=grid, warmup=False, **kwargs)
            finally:
                leave(token)

        return launch

    return getitem


class InstrumentedTritonKernel(Proxy):
    """Launches as `kernel[grid](...)`, and is the kernel in every other way."""

    __slots__ = ()
    __getitem__: Callable[[Any], Callable[..., Any]]

    @property
    def jit_kernel(self) -> Any:
        """The kernel itself, for `torch.library.wrap_triton`, which checks its class."""
        return self._kernel


def instrument_triton_kernel(
    op: str, *, key_fn: KeyFn = None
) -> Callable[[Any], InstrumentedTritonKernel]:
    """Reports each launch as one event named `op`. Put it above `jit`, `autotune` or `heuristics`.

    `key_fn` takes the arguments of the launch and returns the event's `key`.
    """

    def decorate(kernel: Any) -> InstrumentedTritonKernel:
        if not hasattr(type(kernel), "__getitem__"):
            raise TypeError(f"instrument_triton_kernel goes above @triton.jit, not on {kernel!r}")
        layers = [kernel]
        while hasattr(layers[-1], "fn") and len(layers) < 16:
            layers.append(layers[-1].fn)
        instrument = Instrument(op, "triton", key_fn, lambda f: any(f is one for one in layers))
        return InstrumentedTritonKernel.over(
            kernel, instrument, __getitem__=_launcher(kernel, instrument)
        )

    return decorate


def instrumented_triton_cache(
    op: str, *, key_fn: KeyFn = None
) -> Callable[[Callable[..., Any]], InstrumentedTritonKernel]:
    """`instrument_triton_kernel` over `triton.jit`."""
    import triton

    return lambda fn: instrument_triton_kernel(op, key_fn=key_fn)(triton.jit(fn))
