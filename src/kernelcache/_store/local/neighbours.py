"""Finds the earlier entry that best explains a miss."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from kernelcache._model.entry import Header
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import ARGUMENT, ARGUMENTS_LENGTH, FAMILY_LENGTH, Address, digest
from kernelcache._store.local.directory import ENTRIES, HASHES, Directory, last_used

# These bound an explanation to a few milliseconds, however large the family.
MAX_DATED = 256
MAX_READ = 24
_MANY, _INDEX_AGE, _ROW = 2000, 3600, FAMILY_LENGTH // 2 + 32


def nearest(directory: Directory, address: Address, inputs: Mapping[str, str]) -> Header | None:
    """One for the same arguments if there is any, else the newest of the most similar."""
    names = _names_around(directory, address)
    candidates = list(filter(None, map(Address.parse, newest(directory, names))))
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


def _names_around(directory: Directory, address: Address) -> list[str]:
    """Some of the entries for the same arguments, or else of the same family."""
    index = _index(directory, address)
    for prefix in (address.name[: FAMILY_LENGTH + 1 + ARGUMENTS_LENGTH], f"{address.family}-"):
        names: list[str] = []
        start, end = bytes.fromhex(prefix.replace("-", "")), len(index)
        while len(names) < MAX_DATED and (end := index.rfind(start, _ROW, end)) > 0:
            row = index[end : end + _ROW].hex()
            name = f"{row[:FAMILY_LENGTH]}-{row[FAMILY_LENGTH:]}"
            names += [name] * (name != address.name and end % _ROW == 0)
        if names:
            break
    return names


def _index(directory: Directory, address: Address) -> bytes:
    """The names in an entry's folder, in rows of bytes after a row that holds the time.

    Listing 40,000 names takes 30 ms, so a large folder's index is kept for an hour. Each miss adds
    the entry that it is about to store. A name that is missing or too many only costs a reason.
    """
    path, now = f"{HASHES}/{digest(f'folder {address.family[:2]}')}", int(time.time())
    with contextlib.suppress(OSError, BadEntry):
        index = directory.read(path, touch=False) or b""
        if 0 <= now - int.from_bytes(index[:_ROW], "big") < _INDEX_AGE and not len(index) % _ROW:
            flags = os.O_WRONLY | os.O_APPEND
            with contextlib.suppress(OSError), open(directory.open(path, flags), "wb") as file:
                file.write(bytes.fromhex("".join(address)))
            return index
    others = filter(None, map(Address.parse, directory.family(address.family[:2])))
    index = now.to_bytes(_ROW, "big") + bytes.fromhex("".join(map("".join, (*others, address))))
    if len(index) > _MANY * _ROW:
        with contextlib.suppress(OSError):
            directory.write(path, index)
    return index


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
