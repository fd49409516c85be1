"""Instrumentation of Helion kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kernelcache._engine.frame import Launch, innermost
from kernelcache._host.settings.config import careful
from kernelcache.instrument._keys import KeyFn
from kernelcache.instrument._launches import Audience, Instrument, Proxy


def _launcher(kernel: Any, instrument: Instrument) -> staticmethod[..., Any]:
    """The proxy's `__call__`. It reads no attribute of the proxy, which would be slow."""
    call, is_careful = kernel.__call__, careful.get
    enter, leave = innermost.set, innermost.reset

    def launch(*args: Any, **kwargs: Any) -> Any:
        instrument.launches += 1
        token = enter(Launch(instrument, args, kwargs))
        try:
            if Audience.may_listen or is_careful():
                return instrument.observe(functools.partial(call, *args, **kwargs), args, kwargs)
            return call(*args, **kwargs) if kwargs else call(*args)
        finally:
            leave(token)

    return staticmethod(launch)


class InstrumentedHelionKernel(Proxy):
    """Is called like the kernel, and is the kernel in every other way."""

    __slots__ = ()
    __call__: Callable[..., Any]

    @property
    def helion_kernel(self) -> Any:
        return self._kernel


def instrument_helion_kernel(
    op: str, *, key_fn: KeyFn = None
) -> Callable[[Any], InstrumentedHelionKernel]:
    """Reports each call of a Helion kernel as one event named `op`.

    `key_fn` takes the arguments of the call and returns the event's `key`.
    """

    def decorate(kernel: Any) -> InstrumentedHelionKernel:
        def owns(function: Any) -> bool:
            return function is kernel or getattr(function, "__name__", "").startswith("_helion_")

        instrument = Instrument(op, "helion", key_fn, owns)
        return InstrumentedHelionKernel.over(
            kernel, instrument, __call__=_launcher(kernel, instrument)
        )

    return decorate


def instrumented_helion_kernel(
    op: str, *, aot: bool = False, key_fn: KeyFn = None, **settings: object
) -> Callable[[Callable[..., Any]], InstrumentedHelionKernel]:
    """`instrument_helion_kernel` over `helion.kernel`, or over `helion.aot_kernel`."""
    import helion

    make = (helion.aot_kernel if aot else helion.kernel)(**settings)
    return lambda fn: instrument_helion_kernel(op, key_fn=key_fn)(make(fn))
