"""Hands an event to the files, the logger and subscribers. No sink can harm the caller."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from kernelcache._engine.sinks import event_file
from kernelcache._host import environment
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import RUN_EVENTS, Settings, changed, setting
from kernelcache._model.errors import cause
from kernelcache._model.event import CompileEvent, Outcome
from kernelcache._store.tiers import Store

if TYPE_CHECKING:
    from kernelcache._engine.sinks.recorder import Request

_in_subscriber: ContextVar[bool] = ContextVar("in_subscriber", default=False)
subscribed: dict[object, Callable[[CompileEvent], object]] = {}


def subscribe(fn: Callable[[CompileEvent], object]) -> Callable[[], None]:
    """Calls `fn` with each event of this process, memory hits included, in the caller's thread.

    Returns a function that ends the subscription.
    """
    if not callable(fn):
        raise TypeError(f"subscribe() takes a function of one event, not {fn!r}")
    token = object()
    subscribed[token] = fn
    changed()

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


def wants_memory_hits(settings: Settings) -> bool:
    return bool(subscribed) or settings.log == "all"


def emit(event: CompileEvent, settings: Settings, store: Store | None) -> None:
    is_memory_hit = event.outcome == Outcome.MEMORY_HIT
    if store is not None and not is_memory_hit:
        _guarded(event_file.append, event, store, settings.max_size)
    if not is_memory_hit and (paths := environment.snapshot().get(RUN_EVENTS)):
        for path in paths.split(os.pathsep):
            _guarded(event_file.copy, event, path)
    if not is_memory_hit or settings.log == "all":
        if settings.log != "off" or "logging" in sys.modules:
            _guarded(_log, event, settings.log != "off")
        if settings.log != "off":
            from kernelcache._engine.sinks import tlparse

            _guarded(tlparse.write, event)
    # A subscriber that uses a cached kernel would otherwise call itself for ever.
    if subscribed and not _in_subscriber.get():
        with setting(_in_subscriber, True):
            for subscriber in list(subscribed.values()):
                _guarded(subscriber, event)


def _log(event: CompileEvent, to_stderr: bool) -> None:
    """To the `kernelcache` logger, and for KERNELCACHE_LOG to stderr."""
    import logging

    logger = logging.getLogger("kernelcache")
    logged = logger.isEnabledFor(logging.INFO)
    if logged:
        logger.info("kernelcache: %s", event, extra={"event": event})
    if to_stderr and sys.stderr is not None:
        handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        shown = logged and any(
            getattr(handler, "stream", None) is sys.stderr and handler.level <= logging.INFO
            for handler in handlers
        )
        if not shown:
            sys.stderr.write(f"kernelcache: {event}\n")


def record(op: str, request: Request | None, cost_ms: float, is_nested: bool, fails: bool) -> None:
    """A lookup with no request is listed too, unless replaying its caller will make it."""
    path = environment.snapshot().get(environment.RECORD)
    if path and (request or not is_nested):
        from kernelcache._engine.sinks import recorder

        _guarded(recorder.record, path, op, request, cost_ms, fails)


def _guarded(sink: Callable[..., object], *args: object) -> None:
    try:
        sink(*args)
    except Exception as error:
        name = getattr(sink, "__qualname__", type(sink).__name__)
        warn_once(("sink", name), f"the event sink {name} raised {cause(error)}. Going on.")
