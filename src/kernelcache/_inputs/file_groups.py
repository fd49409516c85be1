"""Checks the thousands of files in a manifest by their states, with one memo for each group."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kernelcache._host.collector import collector_paused
from kernelcache._inputs import files
from kernelcache._inputs.absent import TOOLCHAIN_FILE
from kernelcache._inputs.files import digests
from kernelcache._inputs.kinds import FILE

if TYPE_CHECKING:
    from kernelcache._inputs.manifest import Input


def grouped(inputs: Iterable[Input]) -> tuple[list[FileGroup], list[Input]]:
    """The groups of files, and the inputs that are no files.

    The toolchain's, the packages' and the user's are apart. So neither an edit nor an absent
    toolchain makes us read the others again.
    """
    lists: list[list[Input]] = [[], [], [], []]
    toolchain, installed, own, others = lists
    for one in inputs:
        if one.kind != FILE:
            others.append(one)
        elif one.label.startswith(TOOLCHAIN_FILE):
            toolchain.append(one)
        else:
            (installed if "-packages/" in one.subject else own).append(one)
    return [FileGroup(group) for group in (toolchain, installed, own) if group], others


class FileGroup:
    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs
        present = sorted(one for one in inputs if one.state)
        self._paths = [one.subject for one in present]
        self._digests = [one.state for one in present]
        self._absent = [one.subject for one in inputs if not one.state]
        self._matched: list[files.Signature] | None = None

    @collector_paused()
    def is_unchanged(self) -> bool:
        """False only means that each must be looked at."""
        settled = time.time_ns() - files.RACY_NS
        found = files.signatures(self._paths)
        if found is None or files.has_any(self._absent):
            return False
        if found != self._matched:
            if not digests.all_match(list(zip(self._digests, self._paths, found, strict=True))):
                return False
            self._matched = found if all(one.ctime < settled for one in found) else None
        return True
