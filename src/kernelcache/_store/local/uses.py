"""Copies of the entries that a job uses or makes, for `kernelcache run --bundle`.

Each process copies an entry to the run's own folder when it uses it. So the bundle does not depend
on which tier had the entry, on whether that tier keeps it, or on how the process ends.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from kernelcache._host.messages import warn_once
from kernelcache._model.entry import RESULT, SHORTCUT, Entry, sources_address, stages_address
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._store.local.directory import Directory

# A process that could not copy an entry deletes this file, which works on a full disk too.
COMPLETE = "complete"


def _folders(paths: str) -> list[Directory]:
    """A run's folder is gone if this process has outlived the run."""
    return [Directory(path) for path in paths.split(os.pathsep) if os.path.isdir(path)]


def keep(paths: str, entry: Entry, get: Callable[[Address], Entry | None]) -> None:
    """With the entry that a shortcut leads to, and what `show` and a miss's reason read."""
    header = entry.header
    target = header.points_to if header.kind == SHORTCUT else None
    sources = sources_address(digest) if (digest := header.inputs.get("sources")) else None
    stages = stages_address(header.address) if header.kind == RESULT else None
    for folder in _folders(paths):
        try:
            folder.put(header.address, entry.data)
        except (OSError, BadEntry) as error:
            with contextlib.suppress(OSError):
                os.unlink(f"{folder.path}/{COMPLETE}")
            warn_once(folder.path, f"cannot copy entries for --bundle ({cause(error)}).")
        for other in filter(None, (target, sources, stages)):
            with contextlib.suppress(BadEntry):
                if not folder.has(other) and (found := get(other)):
                    keep(folder.path, found, get)


def forget(paths: str, address: Address) -> None:
    for folder in _folders(paths):
        with contextlib.suppress(OSError):
            folder.remove(address)
