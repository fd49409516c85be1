"""Finds the earlier entry that best explains a miss."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kernelcache._core.entry import Header
from kernelcache._core.errors import BadEntry
from kernelcache._core.key import ARGUMENT, ARGUMENTS_LENGTH, FAMILY_LENGTH, Address
from kernelcache._store.directory import Directory

# These bound an explanation to a few milliseconds, however large the family.
MAX_DATED = 256
MAX_READ = 24

# The entry of each family that this process used last: often the nearest, and in a large
# family not among the few that we date.
last_used: dict[str, str] = {}


def nearest(directory: Directory, address: Address, facts: Mapping[str, str]) -> Header | None:
    """One for the same arguments if there is any, else the newest of the most similar."""
    names = directory.family(address.family)
    prefix = address.name[: FAMILY_LENGTH + 1 + ARGUMENTS_LENGTH]
    alike = [name for name in names if name.startswith(prefix) and name != address.name]
    folder = f"{directory.path}/{os.path.dirname(directory.relative(address))}"
    dated = []
    for name in (alike or names)[:MAX_DATED]:
        try:
            dated.append((os.stat(f"{folder}/{name}").st_mtime_ns, name))
        except OSError:
            continue
    newest = [name for _, name in sorted(dated, reverse=True)[:MAX_READ]]
    candidates = list(filter(None, map(Address.parse, newest)))
    if address.family in last_used:
        candidates.insert(0, Address(address.family, last_used[address.family]))
    headers = []
    for other in candidates:
        try:
            if other != address:
                headers.append(directory.header(other))
        except (OSError, BadEntry):
            continue
    return min(headers, key=lambda header: _distance(header, facts), default=None)


def _distance(header: Header, facts: Mapping[str, str]) -> tuple[bool, int]:
    theirs = {**header.notes, **header.parts}
    differing = [name for name in {*theirs, *facts} if theirs.get(name) != facts.get(name)]
    return any(name.startswith(ARGUMENT) for name in differing), len(differing)
