"""The `kernelcache` logger, and KERNELCACHE_LOG's lines on stderr."""

from __future__ import annotations

import sys

from kernelcache._model.event import CompileEvent


def write(event: CompileEvent, to_stderr: bool) -> None:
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
