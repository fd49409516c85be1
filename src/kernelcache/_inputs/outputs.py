"""The files and folders that a compile makes itself. What it reads back from them is no input."""

from __future__ import annotations

import os
import posix


class Outputs:
    """We hear of a write before it happens, and it may fail or be skipped.

    So what lay at the path before stays an input until it has been replaced.
    """

    def __init__(self) -> None:
        # Real path -> the state of what lay there, or "" if nothing that counts did.
        self.before: dict[str, str] = {}
        # The kind and the subject of each input that was noted while its write was still to come.
        self.noted_early: set[tuple[str, str]] = set()
        # What a shell script may write, or skip and then look for in vain.
        self.optional: set[str] = set()

    def expect(self, path: str) -> None:
        """A folder that is there already keeps its files, so it never becomes an output."""
        path = os.path.realpath(path)
        if not self.holds(path) and not posix.access(f"{path}/", os.F_OK):
            self.before[path] = _state(path)

    def add(self, path: str) -> None:
        """For what has been made already."""
        self.before[os.path.realpath(path)] = ""

    def update(self, before: dict[str, str]) -> None:
        self.before |= before | self.before

    def is_expected(self, path: str) -> bool:
        return bool(self.before) and os.path.realpath(path) in self.before

    def holds(self, path: str) -> bool:
        path = os.path.realpath(path) if self.before else ""
        while path:
            if (state := self.before.get(path)) == "" or (state and state != _state(path)):
                return True
            path = path.rpartition("/")[0]
        return False


def _state(path: str) -> str:
    try:
        status = posix.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
