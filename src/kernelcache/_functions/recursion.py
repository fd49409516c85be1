"""Keeps our own frames from using up the recursion limit of a cached function that calls itself."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

# Enough for some hundred levels. Far more could overflow the C stack, which kills the process.
_MOST_FRAMES = 6000

# What each running call needs on top of the program's own limit.
_needed: list[int] = []


@contextlib.contextmanager
def room_for_our_frames() -> Iterator[None]:
    """Raises the limit by the number of our frames, while the stack is more than half full."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        ours = 0
    else:
        ours = min(_count_ours(sys._getframe()), _MOST_FRAMES)
    if not ours:
        yield
        return
    before = max(_needed, default=0)
    _needed.append(ours)
    _follow(before)
    try:
        yield
    finally:
        before = max(_needed)
        _needed.remove(ours)
        _follow(before)


def _count_ours(frame: FrameType | None) -> int:
    count = 0
    while frame is not None:
        count += frame.f_globals.get("__name__", "").startswith("kernelcache.")
        frame = frame.f_back
    return count


def _follow(before: int) -> None:
    with contextlib.suppress(RecursionError):  # this thread is deeper than the lower limit
        sys.setrecursionlimit(sys.getrecursionlimit() + max(_needed, default=0) - before)
