"""Instrumentation of CuTe DSL compile functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from kernelcache._engine.instrumented import InstrumentedCall
from kernelcache._functions.decorator import jit_cache
from kernelcache._model import Totals
from kernelcache._model.reason import Outcome
from kernelcache.instrument._keys import KeyFn, custom_key, default_key

if TYPE_CHECKING:
    from kernelcache._functions.decorator import CachedFunction

_DSL = "cutedsl"
_F = TypeVar("_F", bound=Callable[..., Any])
_P = ParamSpec("_P")
_R = TypeVar("_R")


def instrument_cutedsl_compile(op: str, *, key_fn: KeyFn = None) -> Callable[[_F], _F]:
    """Reports each call of a compile function as one event named `op`.

    The function may have our `jit_cache`, another cache with `cache_info()`, or none.
    `key_fn` takes its arguments and returns the event's `key`.
    """

    def decorate(fn: Any) -> Any:
        if isinstance(fn, (staticmethod, classmethod)):
            return type(fn)(decorate(fn.__func__))
        cached, wrapper = getattr(fn, "_kernelcache_cached", (None, None))
        if cached is None or wrapper is not fn:
            return _over_any(fn, op, key_fn)

        def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with InstrumentedCall(
                op, _DSL, lambda: custom_key(key_fn, args, kwargs), cached.totals
            ):
                return cached.call(args, kwargs)

        # The same fast path, so a memory hit that nobody hears costs what it did.
        return cached.wrapper(call)

    return decorate


def instrumented_cutedsl_cache(
    op: str, *, key_fn: KeyFn = None
) -> Callable[[Callable[_P, _R]], CachedFunction[_P, _R]]:
    """`instrument_cutedsl_compile` over `jit_cache`."""
    return lambda fn: instrument_cutedsl_compile(op, key_fn=key_fn)(jit_cache(fn, op=op))


def _counts(fn: Any) -> tuple[int, int, int] | None:
    with contextlib.suppress(Exception):  # the function need have no cache
        info = fn.cache_info()
        return int(info.hits), int(info.misses), getattr(info, "currsize", 0)
    return None


def _over_any(fn: Any, op: str, key_fn: KeyFn) -> Any:
    totals = Totals()

    @functools.wraps(fn)
    def instrumented(*args: Any, **kwargs: Any) -> Any:
        def key() -> str:
            custom = custom_key(key_fn, args, kwargs)
            return default_key(args, kwargs) if custom is None else custom

        before = _counts(fn)
        with InstrumentedCall(op, _DSL, key, totals) as observer:
            result = fn(*args, **kwargs)
            after = _counts(fn)
            if before is None or after is None:
                observer.otherwise(Outcome.UNCACHEABLE, "the function has no cache")
            elif after[1] > before[1]:
                observer.otherwise(Outcome.COMPILED, "its own cache missed", after[:2])
            else:
                is_new = after[2] != before[2]
                observer.otherwise(
                    Outcome.DISK_HIT if is_new else Outcome.MEMORY_HIT, "", after[:2]
                )
            return result

    for name in ("cache", "cache_info", "cache_clear"):
        if hasattr(fn, name):
            setattr(instrumented, name, getattr(fn, name))
    return instrumented
