"""Finds the earlier entry that best explains a miss."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from kernelcache._base.entry import Header
from kernelcache._base.errors import BadEntry
from kernelcache._base.key import ARGUMENT, ARGUMENTS_LENGTH, FAMILY_LENGTH, Address
from kernelcache._store.directory import ENTRIES, Directory

# These bound an explanation to a few milliseconds, however large the family.
MAX_DATED = 256
MAX_READ = 24

# The entry of each family that this process used last: often the nearest, and in a large
# family not among the few that we date.
last_used: dict[str, str] = {}


def nearest(directory: Directory, address: Address, inputs: Mapping[str, str]) -> Header | None:
    """One for the same arguments if there is any, else the newest of the most similar."""
    names = directory.family(address.family)
    prefix = address.name[: FAMILY_LENGTH + 1 + ARGUMENTS_LENGTH]
    alike = [name for name in names if name.startswith(prefix) and name != address.name]
    candidates = list(filter(None, map(Address.parse, newest(directory, alike or names))))
    if address.family in last_used:
        candidates.insert(0, Address(address.family, last_used[address.family]))
    headers = []
    for other in candidates:
        try:
            if other != address:
                headers.append(directory.header(other))
        except (OSError, BadEntry):
            continue
    return min(headers, key=lambda header: _distance(header, inputs), default=None)


def newest(directory: Directory, names: list[str]) -> list[str]:
    dated = []
    for name in names[:MAX_DATED]:
        with contextlib.suppress(OSError):
            dated.append(
                (os.stat(f"{directory.path}/{ENTRIES}/{name[:2]}/{name}").st_mtime_ns, name)
            )
    return [name for _, name in sorted(dated, reverse=True)[:MAX_READ]]


def _distance(header: Header, inputs: Mapping[str, str]) -> tuple[bool, int]:
    theirs = header.inputs
    differing = [name for name in {*theirs, *inputs} if theirs.get(name) != inputs.get(name)]
    return any(name.startswith(ARGUMENT) for name in differing), len(differing)
