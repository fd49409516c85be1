"""Notes and progress bars. They go to stderr, so that a pipe gets only what was asked for."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, TextIO, TypeVar

from kernelcache._reports.words import printable

if TYPE_CHECKING:
    from rich.console import Console

_T = TypeVar("_T")


def lenient(stream: TextIO) -> TextIO:
    if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
        stream.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    return stream


def console(stream: TextIO) -> Console:
    from rich.console import Console

    return Console(
        file=lenient(stream),
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def note(text: str) -> None:
    if text and sys.stderr:
        print(printable(text), file=lenient(sys.stderr), flush=True)


def progress(items: Collection[_T], label: str) -> Iterator[_T]:
    """Shows a bar on stderr, if that is a terminal, and takes it away afterwards."""
    if not items or not sys.stderr.isatty():
        yield from items
        return
    from rich.progress import Progress

    with Progress(
        console=console(sys.stderr), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        yield from bar.track(items, total=len(items), description=label)
