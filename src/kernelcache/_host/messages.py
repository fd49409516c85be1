"""Warnings. They go through `logging`, since `-W error` must not turn one into a failure."""

from __future__ import annotations

import sys

_warned: dict[object, object] = {}


def warn_once(topic: object, message: str) -> None:
    """Warns unless this process has already warned about `topic`."""
    claim = object()
    if _warned.setdefault(topic, claim) is claim:
        from kernelcache._host.environment import redactor

        text = redactor().text(message)
        try:
            import logging
        except (OSError, ImportError):  # no descriptor is free
            print(f"kernelcache: {text}", file=sys.stderr)
        else:
            logging.getLogger("kernelcache").warning("kernelcache: %s", text)
