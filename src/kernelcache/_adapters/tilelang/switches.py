"""Lookups that follow TileLang's own cache switches."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import tilelang

from kernelcache import _cache
from kernelcache._adapters.tilelang import toolchain
from kernelcache._core.errors import CompileForbidden, Unencodable
from kernelcache._lookup import Lookup
from kernelcache._runtime.messages import cause
from kernelcache._sources.packages import ChangedWhileLoaded

_T = TypeVar("_T")

_OFF = "TileLang's cache is switched off"
# Where a caller that swallows its compiles' errors, as the autotuner does, hears of these.
forbidden: ContextVar[list[CompileForbidden] | None] = ContextVar("forbidden", default=None)


def is_off() -> bool:
    return not tilelang.env.is_cache_enabled()


def unless_uncached(lookup: Lookup, make_key: Callable[[], _T]) -> _T | None:
    """None if the cache is off or there is no key. The lookup then knows why."""
    if is_off():
        lookup.reason = _OFF
        return None
    try:
        with lookup.timing("trace"):
            return make_key()
    except Exception as error:
        is_ours = isinstance(error, (Unencodable, ChangedWhileLoaded))
        _cache.cannot_store(lookup, str(error) if is_ours else cause(error))
        return None


def assigned_folder() -> str | None:
    """What a program assigned to `env.TILELANG_CACHE_DIR`, unless it only put the old one back."""
    variable = vars(type(tilelang.env))["TILELANG_CACHE_DIR"]
    if variable._forced_value is None:
        return None
    assigned = os.fspath(variable._forced_value)
    return None if assigned == os.environ.get(variable.key, variable._get_default()) else assigned


def new_lookup(op: str, dsl: str, key: Callable[[], str]) -> Lookup:
    """An assigned folder holds a cache of its own, which shares nothing with any other."""
    lookup = Lookup(op, dsl, key)
    if assigned := assigned_folder():
        first, *rest = (
            f"{os.path.abspath(root)}/kernelcache" for root in assigned.split(os.pathsep)
        )
        layers = tuple(filter(os.path.isdir, rest))
        lookup.settings = lookup.settings._replace(dir=first, read_only=layers, remote=None)
    return lookup


@contextlib.contextmanager
def looking_up(op: str, key: Callable[[], str]) -> Iterator[Lookup]:
    try:
        with new_lookup(op, toolchain.NAME, key) as lookup:
            yield lookup
    except CompileForbidden as error:
        if (heard := forbidden.get()) is not None:
            heard.append(error)
        raise
