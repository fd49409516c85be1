"""The keys that were trimmed last, so that a miss can say so.

evicted = key*      the last 8 bytes of each key's digest, the latest first
"""

from __future__ import annotations

import contextlib
import os

from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store.local.directory import EVICTED, Directory

MAX_KEYS = 20_000
_KEY_SIZE = 8


def room(max_size: int) -> int:
    """How many bytes the list may take."""
    return min(MAX_KEYS, max_size // 100 // _KEY_SIZE) * _KEY_SIZE


def add(directory: Directory, names: list[str], room: int) -> None:
    with contextlib.suppress(OSError, BadEntry):
        earlier = directory.read(EVICTED, touch=False) or b""
        if not room:
            os.unlink(f"{directory.path}/{EVICTED}")
        elif names or len(earlier) > room:
            directory.write(EVICTED, (b"".join(map(_key, names)) + earlier)[:room])


def has(directory: Directory, address: Address) -> bool:
    try:
        return _key(address.name) in (directory.read(EVICTED, touch=False) or b"")
    except (OSError, BadEntry):
        return False


def _key(name: str) -> bytes:
    return bytes.fromhex(name[-2 * _KEY_SIZE :])
