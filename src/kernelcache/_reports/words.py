"""Sizes, times, counts and names, as people read them."""

from __future__ import annotations

import contextlib
import time


def printable(text: str) -> str:
    """Spells out escape codes, line breaks and marks that reorder text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def amount(usage: tuple[int, int]) -> str:
    """Of bytes and files."""
    return f"{counted(usage[1], 'file')} ({size(usage[0])})"


def duration(ms: float) -> str:
    for unit, length, start in (("h", 3.6e6, 7.2e6), ("min", 6e4, 1.2e5), ("s", 1e3, 1e3)):
        if ms >= start:
            return f"{ms / length:.1f} {unit}"
    return f"{ms:.0f} ms" if ms >= 10 or not ms else f"{ms:.1f} ms"


def moment(seconds: float) -> str:
    with contextlib.suppress(OverflowError, OSError, ValueError):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    return "unknown"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun = (
            f"{noun[:-1]}ies" if noun.endswith("y") else noun + ("es" if noun[-1] == "s" else "s")
        )
    return f"{count:,} {noun}"
