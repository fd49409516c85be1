"""Warnings. They go through `logging`, since `-W error` must not turn one into a failure."""

from __future__ import annotations

import re
import sys

_warned: dict[object, object] = {}


def warn_once(topic: object, message: str) -> None:
    """Warns unless this process has already warned about `topic`."""
    claim = object()
    if _warned.setdefault(topic, claim) is claim:
        from kernelcache._base.environment import redactor

        text = redactor().text(message)
        try:
            import logging
        except (OSError, ImportError):  # no descriptor is free
            print(f"kernelcache: {text}", file=sys.stderr)
        else:
            logging.getLogger("kernelcache").warning("kernelcache: %s", text)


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
