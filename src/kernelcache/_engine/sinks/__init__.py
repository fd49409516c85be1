"""Hands an event to the files, the logger and subscribers. No sink can harm the caller."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kernelcache._engine.sinks import event_file
from kernelcache._host import environment
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import RUN_EVENTS, Settings, changed, setting
from kernelcache._model.errors import cause
from kernelcache._model.reason import Outcome
from kernelcache._store.tiers import Store

if TYPE_CHECKING:
    from kernelcache._engine.sinks.recorder import Request
    from kernelcache._model.event import CompileEvent

_in_subscriber: ContextVar[bool] = ContextVar("in_subscriber", default=False)
subscribed: dict[object, Callable[[CompileEvent], object]] = {}


def subscribe(fn: Callable[[CompileEvent], object]) -> Callable[[], None]:
    """Calls `fn` with each event of this process, memory hits included, in the caller's thread.

    Returns a function that ends the subscription.
    """
    if not callable(fn):
        raise TypeError(f"subscribe() takes a function of one event, not {fn!r}")
    from kernelcache._model import event  # noqa: F401 (later there may be no free descriptor)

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


def emit(fields: dict[str, Any], settings: Settings, store: Store | None) -> None:
    """`fields` are those of a `CompileEvent`, whose class takes 3 ms to make."""
    is_memory_hit = fields["outcome"] == Outcome.MEMORY_HIT
    if store is not None and not is_memory_hit:
        _guarded(event_file.append, fields, store, settings.max_size)
    if not is_memory_hit and (paths := environment.snapshot().get(RUN_EVENTS)):
        for path in paths.split(os.pathsep):
            _guarded(event_file.copy, fields, path)
    is_logged = settings.log == "all" or (
        not is_memory_hit and (settings.log != "off" or _is_logger_on())
    )
    if is_logged or subscribed:
        _guarded(_tell_listeners, fields, settings, is_logged)


def _is_logger_on() -> bool:
    logging: Any = sys.modules.get("logging")
    # Another thread may be importing it.
    get_logger = getattr(logging, "getLogger", None)
    return bool(get_logger and get_logger("kernelcache").isEnabledFor(logging.INFO))


def _tell_listeners(fields: dict[str, Any], settings: Settings, is_logged: bool) -> None:
    from kernelcache._model.event import CompileEvent

    event = CompileEvent(**fields)
    if is_logged:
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
