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


class tolerated:
    """A block of ours that the job can do without. An error in it costs one warning.

    `what` completes "kernelcache could not ...".
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        from kernelcache._model.errors import cause

        warn_once(self._what, f"could not {self._what} ({cause(error)}). The job goes on.")
        return True
