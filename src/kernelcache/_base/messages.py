"""Warnings. They go through `logging`, since `-W error` must not turn one into a failure."""

from __future__ import annotations

import re

_warned: dict[object, object] = {}


def warn_once(topic: object, message: str) -> None:
    """Warns unless this process has already warned about `topic`."""
    claim = object()
    if _warned.setdefault(topic, claim) is claim:
        import logging

        from kernelcache._base.environment import redactor

        logging.getLogger("kernelcache").warning("kernelcache: %s", redactor().text(message))


def cause(error: BaseException) -> str:
    """An exception in a few words."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    try:
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # the DSL's colours
        lines = [line.strip() for line in text.splitlines() if line.strip()]
    except Exception:
        lines = []
    return type(error).__name__ + (f": {lines[0]}" if lines else "")
