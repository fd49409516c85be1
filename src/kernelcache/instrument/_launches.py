"""What the proxies for Triton's and Helion's kernels have in common."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from kernelcache._adapters import triton
from kernelcache._engine import hooks, sinks
from kernelcache._engine.instrumented import InstrumentedCall
from kernelcache._host import releases
from kernelcache._host.settings import config
from kernelcache._model import Totals
from kernelcache._model.errors import Unsupported
from kernelcache.instrument._keys import KeyFn, custom_key, default_key

_P = TypeVar("_P", bound="Proxy")


class Audience:
    """False only while no sink wants memory hits. A change of settings sets it again."""

    may_listen = True


config.on_change.append(lambda: setattr(Audience, "may_listen", True))


@functools.cache
def _watch_triton() -> None:
    """Without the cache, Triton's compiles still have to be seen."""
    hooks.FirstUse.install_now("triton")
    if not releases.may_run("triton"):
        return
    try:
        triton.check(sys.modules["triton"])
    except Unsupported as unsupported:
        hooks.step_aside("triton", unsupported)
        return
    from kernelcache._adapters.triton import kernels

    kernels.install()


class Instrument:
    """The name and totals of one kernel. `owns` tells its compiles from any other's."""

    __slots__ = ("dsl", "key_fn", "launches", "op", "owns", "totals")

    def __init__(self, op: str, dsl: str, key_fn: KeyFn, owns: Callable[[Any], bool]) -> None:
        self.op, self.dsl, self.key_fn, self.owns = op, dsl, key_fn, owns
        self.totals = Totals()
        self.launches = 0
        if "triton" in sys.modules:
            _watch_triton()

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        return custom_key(self.key_fn, args, kwargs)

    def count_hits(self) -> Totals:
        """A launch that nobody hears only counts itself. Those that did not compile were hits."""
        self.totals.hits = max(self.totals.hits, self.launches - 1 - self.totals.misses)
        return self.totals

    def observe(self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One event for the launch, even if it is a memory hit."""
        settings = config.settings()
        if not config.careful.get():  # a block's settings say nothing about other threads
            Audience.may_listen = Audience.may_listen and sinks.wants_memory_hits(settings)
        if not sinks.wants_memory_hits(settings):
            return run()
        Audience.may_listen = True

        def key() -> str | None:
            custom = self.key(args, kwargs)
            return default_key(args, kwargs) if custom is None and not observer.last else custom

        with InstrumentedCall(self.op, self.dsl, key, self.count_hits()) as observer:
            return run()


class Proxy:
    """Reads and writes of attributes go to the kernel."""

    __slots__ = ("__weakref__", "_instrument", "_kernel")
    _instrument: Instrument
    _kernel: Any

    @classmethod
    def over(cls: type[_P], kernel: Any, instrument: Instrument, **methods: object) -> _P:
        """Each proxy has a class of its own, since Python looks for special methods there."""
        about = {"__module__": getattr(kernel, "__module__", None), "__doc__": kernel.__doc__}
        proxy: _P = type(cls.__name__, (cls,), {"__slots__": (), **about, **methods})()
        proxy._kernel, proxy._instrument = kernel, instrument
        return proxy

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_kernel"), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in Proxy.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._kernel, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._kernel, name)

    def __repr__(self) -> str:
        return f"<{self._instrument.op}: instrumented {self._kernel!r}>"
