"""A bar for the bytes of a transfer, on stderr if that is a terminal."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def bar(label: str, pid: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the bytes so far and in all. The bar ends with the process `pid`."""
    # A job may have only the standard library.
    if not (sys.stderr and sys.stderr.isatty() and importlib.util.find_spec("rich")):
        yield lambda done, total: None
        return
    from rich import console, progress

    colours = None if os.environ.get("NO_COLOR") else "auto"
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        console=console.Console(stderr=True, color_system=colours),  # type: ignore[arg-type]
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as shown:
        task = shown.add_task(label, total=None)

        def show(done: int, total: int) -> None:
            shown.update(task, completed=done, total=total)
            if not os.path.exists(f"/proc/{pid}"):  # the terminal is the shell's again
                shown.stop()

        yield show
