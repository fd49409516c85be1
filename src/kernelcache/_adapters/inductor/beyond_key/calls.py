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
from torch._subclasses.fake_tensor import is_fake

from kernelcache._adapters.inductor.beyond_key.owners import is_custom, op_name
from kernelcache.adapter import setting

# Given an op's name, it returns a block for the call.
Around = Callable[[str], contextlib.AbstractContextManager[None]]
_Listeners = tuple[Around, Callable[[str], None]]

_around: ContextVar[_Listeners | None] = ContextVar("around_custom_op", default=None)
_lock, _users = threading.Lock(), 0
_originals: dict[Any, Any] = {}


def _hooked(original: Any) -> Any:
    @functools.wraps(original)
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        listeners = _around.get()
        if listeners is None or not is_custom(name := op_name(op)):
            return original(op, *args, **kwargs)
        around, ran = listeners
        with around(name):
            result = original(op, *args, **kwargs)
        if _are_real([args, kwargs, result]):
            ran(name)
        return result

    return call


def _are_real(values: list[Any]) -> bool:
    """A trace passes fake tensors, or else gets them back."""
    leaves = torch.utils._pytree.tree_leaves(values)
    tensors = [one for one in leaves if isinstance(one, torch.Tensor)]
    return bool(tensors) and not any(is_fake(one) or one.is_meta for one in tensors)


@contextlib.contextmanager
def each_within(around: Around, ran: Callable[[str], None]) -> Iterator[None]:
    """`ran` hears of each op whose real kernel was run."""
    global _users
    with _lock:
        _users += 1
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket) if _users == 1 else ():
            _originals[kind] = kind.__call__
            kind.__call__ = _hooked(kind.__call__)
    try:
        with setting(_around, (around, ran)):
            yield
    finally:
        with _lock:
            _users -= 1
            for kind in _originals if not _users else ():
                kind.__call__ = _originals[kind]
