"""Sees which custom ops Python code calls in a compile. A composite op leaves no other sign.

Every eager call of an op would pay for the hook, so it is in place only during such a compile.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from kernelcache._adapters.inductor.beyond_key.owners import is_custom, op_name
from kernelcache.adapter import setting

# Given an op's name, it returns a block for the call.
Around = Callable[[str], contextlib.AbstractContextManager[None]]

_around: ContextVar[Around | None] = ContextVar("around_custom_op", default=None)
_lock, _users = threading.Lock(), 0
_originals: dict[Any, Any] = {}


def _hooked(original: Any) -> Any:
    @functools.wraps(original)
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        around = _around.get()
        if around is None or not is_custom(name := op_name(op)):
            return original(op, *args, **kwargs)
        with around(name):
            return original(op, *args, **kwargs)

    return call


@contextlib.contextmanager
def each_within(around: Around) -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket) if _users == 1 else ():
            _originals[kind] = kind.__call__
            kind.__call__ = _hooked(kind.__call__)
    try:
        with setting(_around, around):
            yield
    finally:
        with _lock:
            _users -= 1
            for kind in _originals if not _users else ():
                kind.__call__ = _originals[kind]
