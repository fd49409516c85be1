"""Lookups that follow TileLang's own cache switches."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import tilelang

from kernelcache import adapter
from kernelcache._adapters.tilelang import toolchain
from kernelcache.adapter import Compile, CompileForbidden, Frame, Policy, Uncacheable, settings

_T = TypeVar("_T")
_FROM_COMPILER = re.compile(r"compil\w+ (?:kernel )?(?:error|failed)", re.IGNORECASE)
_DIAGNOSTIC = re.compile(r"(?:\(\d+\)|:\d+): error:|^ptxas.* error +:", re.MULTILINE)

# Where a caller that swallows its compiles' errors, as the autotuner does, hears of these.
forbidden: ContextVar[list[CompileForbidden] | None] = ContextVar("forbidden", default=None)


def is_off() -> bool:
    return not tilelang.env.is_cache_enabled()


def refuse_if_off() -> None:
    if is_off():
        raise Uncacheable("TileLang's cache is switched off", quiet=True)


def assigned_folder() -> str | None:
    """What a program assigned to `env.TILELANG_CACHE_DIR`, unless it only put the old one back."""
    variable = vars(type(tilelang.env))["TILELANG_CACHE_DIR"]
    if variable._forced_value is None:
        return None
    assigned = os.fspath(variable._forced_value)
    return None if assigned == os.environ.get(variable.key, variable._get_default()) else assigned


def policy(**options: Any) -> Policy:
    """An assigned folder holds a cache of its own, which shares nothing with any other."""
    now = settings()
    if assigned := assigned_folder():
        first, *rest = (f"{os.path.abspath(root)}/kernelcache" for root in assigned.split(":"))
        now = now._replace(dir=first, read_only=tuple(filter(os.path.isdir, rest)), remote=None)
    return Policy(settings=now, **options)


class TileLangCompile(Compile[_T]):
    dsl = toolchain.NAME

    def is_own_fault(self, error: Exception) -> bool:
        """TileLang raises the same whether a compiler objects to the source or is killed."""
        text = str(error)
        return not _FROM_COMPILER.search(text) or bool(_DIAGNOSTIC.search(text))


def cached(compile: TileLangCompile[_T], text: Callable[[], str], **options: Any) -> _T:
    try:
        chosen = policy(remember_failure=True)
        with Frame(compile.op, compile.dsl, chosen, text=text, **options) as frame:
            return adapter.cached(compile, chosen, frame)
    except CompileForbidden as error:
        if (heard := forbidden.get()) is not None:
            heard.append(error)
        raise
