"""Notices which variables the user's code reads while it runs."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from kernelcache._config import setting

# Stands for a loop over all variables, or a copy of them.
EVERY_VARIABLE = "*"
# These read the environment on behalf of their caller.
_GO_BETWEENS = {
    "os",
    "collections.abc",
    "_collections_abc",
    "string",
    "copy",
    "collections",
    "configparser",
    __name__,
}


class Reads:
    def __init__(self, modules: Collection[str]) -> None:
        self.names: set[str] = set()
        self.modules = modules
        self.earlier_threads = set(sys._current_frames())


_here: ContextVar[tuple[Reads, ...]] = ContextVar("environment_reads", default=())
_active: list[Reads] = []
_guard = threading.Lock()


def _note(name: str) -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_globals.get("__name__") in _GO_BETWEENS or frame.f_code.co_name == "expandvars"
    ):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")) if frame else None
    # A thread that started during a call may be working for it.
    thread = threading.get_ident()
    for reads in _here.get() or [other for other in _active if thread not in other.earlier_threads]:
        if module in reads.modules:
            reads.names.add(name)


class _Watched(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, (str, bytes)):
            _note(os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        _note(EVERY_VARIABLE)
        return super().__iter__()


def _swap(old: type, new: type) -> None:
    for environ in (os.environ, os.environb):
        if type(environ) is old:
            environ.__class__ = new


@contextlib.contextmanager
def watch(modules: Collection[str]) -> Iterator[set[str]]:
    """Yields the names that code in `modules` reads. What a DSL reads is in its adapter's key."""
    reads = Reads(modules)
    with _guard:
        _active.append(reads)
        _swap(os._Environ, _Watched)
    try:
        with setting(_here, (*_here.get(), reads)):
            yield reads.names
    finally:
        with _guard:
            _active.remove(reads)
            if not _active:
                _swap(_Watched, os._Environ)


def _new_guard() -> None:
    global _guard
    _guard = threading.Lock()


os.register_at_fork(after_in_child=_new_guard)
