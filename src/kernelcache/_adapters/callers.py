"""Names a lookup after the instrumented launch that it is part of.

A launch that nobody hears may cost next to nothing, so it leaves no note of itself. The few
launches that lead to a lookup are found on the stack instead.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Protocol

from kernelcache import _cache
from kernelcache._lookup import Lookup


class Call(Protocol):
    def owns(self, function: object) -> bool:
        """Whether this JIT function is the instrumented kernel, or is generated from it."""

    def lookup(self, key: Callable[[], str]) -> Lookup: ...


# The code of each function that makes instrumented launches, and how to read its frame.
launchers: dict[CodeType, Callable[[FrameType], Call]] = {}


def current_call() -> Call | None:
    """What a lookup does on its way, such as compiling candidates, keeps its own name."""
    frame: FrameType | None = sys._getframe(1) if launchers else None
    while frame is not None and frame.f_code is not _cache.fetch.__code__:
        if frame.f_code in launchers:
            return launchers[frame.f_code](frame)
        frame = frame.f_back
    return None


def lookup_for(function: object, op: str, dsl: str, key: Callable[[], str]) -> Lookup:
    call = current_call()
    return call.lookup(key) if call and call.owns(function) else Lookup(op, dsl, key)
