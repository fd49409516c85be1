"""Notices what the user's code starts, opens, unpickles and evaluates while it runs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any

_STARTS = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.system": 0}  # where the command is
_READS = {"open", "os.listdir", "os.scandir"}
_EVENTS = {*_STARTS, *_READS, "pickle.find_class", "exec"}


class Seen:
    def __init__(self, modules: Collection[str]) -> None:
        self.modules = modules
        self.commands: list[str] = []
        self.paths: list[str] = []
        # The module and the name of each class or function.
        self.unpickled: list[tuple[str, str]] = []
        self.evaluated: list[CodeType] = []


_active: list[Seen] = []
_is_listening = False


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if not _active or event not in _EVENTS:
        return
    with contextlib.suppress(Exception):
        frame: FrameType | None = sys._getframe(1)
        while frame and _works_for_its_caller(str(frame.f_globals.get("__name__"))):
            frame = frame.f_back
        module = str(frame.f_globals.get("__name__")) if frame else None
        for seen in [seen for seen in _active if module in seen.modules]:
            if event in _STARTS:
                command = args[_STARTS[event]]
                words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
                seen.commands += map(os.fsdecode, words)
            elif event == "exec":
                seen.evaluated.append(args[0])
            elif event not in _READS:
                seen.unpickled.append(args)
            elif not isinstance(args[0], int) and not (event == "open" and args[2] & os.O_WRONLY):
                seen.paths.append(os.fsdecode(args[0] or "."))


def _works_for_its_caller(module: str) -> bool:
    """The import system opens files too, but those are code, and counted as such."""
    top = module.partition(".")[0]
    is_import = module.startswith(
        ("importlib._bootstrap", "_frozen_importlib", "zipimport", "linecache")
    )
    return not is_import and (
        top in ("numpy", "torch") or (top in sys.stdlib_module_names and top != "__main__")
    )


@contextlib.contextmanager
def watch(modules: Collection[str]) -> Iterator[Seen]:
    """Of code in `modules`, in any thread. A hook cannot be removed, so it is added only here."""
    global _is_listening
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_hook)
    seen = Seen(modules)
    _active.append(seen)
    try:
        yield seen
    finally:
        _active.remove(seen)
