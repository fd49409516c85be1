"""The user's own sinks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kernelcache._host.settings import config

if TYPE_CHECKING:
    from kernelcache._model.event import CompileEvent

subscribed: dict[object, Callable[[CompileEvent], object]] = {}


def subscribe(fn: Callable[[CompileEvent], object]) -> Callable[[], None]:
    """Calls `fn` with each event of this process, memory hits included, in the caller's thread.

    Returns a function that ends the subscription.
    """
    if not callable(fn):
        raise TypeError(f"subscribe() takes a function of one event, not {fn!r}")
    token = object()
    subscribed[token] = fn
    config.changed()

    def unsubscribe() -> None:
        subscribed.pop(token, None)

    return unsubscribe


@contextlib.contextmanager
def capture() -> Iterator[list[CompileEvent]]:
    """Collects the events of all threads in a list while the block runs."""
    events: list[CompileEvent] = []
    unsubscribe = subscribe(events.append)
    try:
        yield events
    finally:
        unsubscribe()
