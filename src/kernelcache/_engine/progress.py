"""One line on a terminal while the job waits for compiles. Logs and pipes get nothing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from kernelcache._host import environment

# Seconds. A shorter wait needs no explanation.
SHOW_AFTER = 3.0
# A cold start is many short waits in a row. Those closer together than this count as one.
_SAME_WAIT = 1.0
_REDRAW = 0.25
_ERASE = "\x1b[K"


class Step:
    """Something that the job waits for. With a `total`, its owner counts up `done`."""

    def __init__(self, text: str, total: int) -> None:
        self.text, self.total, self.done = text, total, 0


class _Line:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._steps: list[Step] = []
        self._since = self._ended = -_SAME_WAIT
        self._is_drawn = self._has_thread = False

    def add(self, step: Step) -> None:
        with self._lock:
            if not self._steps and time.monotonic() - self._ended > _SAME_WAIT:
                self._since = time.monotonic()
            self._steps.append(step)
            if not self._has_thread:
                with contextlib.suppress(RuntimeError):  # no more threads
                    threading.Thread(target=self._run, name="kernelcache-line", daemon=True).start()
                    self._has_thread = True

    def remove(self, step: Step) -> None:
        with self._lock:
            self._steps.remove(step)
            self._ended = time.monotonic()
            if self._is_drawn and not self._steps:
                self._is_drawn = False
                _draw("")

    def _run(self) -> None:
        while True:
            time.sleep(_REDRAW)
            with self._lock:
                if not self._steps:
                    self._has_thread = False
                    return
                if (seconds := time.monotonic() - self._since) >= SHOW_AFTER:
                    counts = [f"{s.text} {s.done}/{s.total}, " for s in self._steps if s.total]
                    subject = next((s.text for s in self._steps if not s.total), "")
                    self._is_drawn = True
                    _draw(f"kernelcache: {seconds:.0f} s, {''.join(counts[:1])}{subject}")


def _draw(text: str) -> None:
    """The cursor goes back to the start, so that the job's own output overwrites the line."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        descriptor = sys.stderr.fileno()
        width = os.get_terminal_size(descriptor).columns or 80
        text = "".join(c if c.isprintable() else "?" for c in text.rstrip(", "))
        os.write(descriptor, f"\r{text[: width - 1]}{_ERASE}\r".encode("ascii", "replace"))


def _is_watched() -> bool:
    try:
        descriptor = sys.stderr.fileno()
    except (OSError, ValueError, AttributeError):
        return False
    if not os.isatty(descriptor) or environment.snapshot().get("TERM") == "dumb":
        return False
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()  # or the job is in the background
    except OSError:  # torchrun gives each rank a session of its own
        return True


_line = _Line()
os.register_at_fork(after_in_child=lambda: globals().update(_line=_Line()))


@contextlib.contextmanager
def shown(text: str, total: int = 0) -> Iterator[Step]:
    step, line = Step(text, total), _line if _is_watched() else None
    if line:
        line.add(step)
    try:
        yield step
    finally:
        if line is _line:
            line.remove(step)
