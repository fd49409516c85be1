"""The running total of a folder's size. It is the content of the lock file.

    lock = bytes(u64) files(u64) measured(f64) bytes_written(u64) files_written(u64) zeroed(f64)

Numbers are big-endian, and times are seconds since the epoch. A shorter file is all zeros.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelcache._model.errors import BadEntry
from kernelcache._store.local.directory import EVENTS, LOCK, Directory
from kernelcache._store.local.listing import Usage, top_folders
from kernelcache._store.local.lock import Got

_FORMAT = struct.Struct(">QQdQQd")
SIZE = _FORMAT.size
# Bytes of the lock file.
_TALLY_LOCK, TRIM_LOCK = 0, 1


class Tally(NamedTuple):
    bytes: int = 0
    files: int = 0
    measured: float = 0.0
    # These only grow, so a trimmer can tell what was written during its listing.
    bytes_written: int = 0
    files_written: int = 0
    zeroed: float = 0.0  # by `stats --zero`


def read(directory: Directory) -> Tally | None:
    """None outside a cache folder, where a file named "lock" is someone else's."""
    try:
        data = directory.read(LOCK, touch=False) if top_folders(directory) else None
    except (OSError, BadEntry):
        return None
    return None if data is None else _unpacked(data)


def add(directory: Directory, added: Usage) -> Tally:
    return _update(
        directory,
        lambda tally: tally._replace(
            bytes=tally.bytes + added.bytes,
            files=tally.files + added.files,
            bytes_written=tally.bytes_written + added.bytes,
            files_written=tally.files_written + added.files,
        ),
    )


def correct(directory: Directory, found: Usage, before: Tally, when: float) -> None:
    """After a listing. `before` and `when` are from its start."""
    # Others have gone on writing. Counting some of that twice only trims earlier.
    _update(
        directory,
        lambda tally: tally._replace(
            bytes=found.bytes + _since(tally.bytes_written, before.bytes_written),
            files=found.files + _since(tally.files_written, before.files_written),
            measured=when,
        ),
    )


def _since(now: int, before: int) -> int:
    return now - before if now >= before else now  # the folder was deleted meanwhile


def zeroed(directory: Directory) -> float:
    """When the statistics were last set to zero."""
    tally = read(directory)
    return tally.zeroed if tally and 0 < tally.zeroed < time.time() + 86400 else 0.0


def zero(directory: Directory, when: float) -> None:
    """The mark is in the lock file, since that alone is never trimmed."""
    if EVENTS in top_folders(directory):
        _update(directory, lambda tally: tally._replace(zeroed=when))


@contextlib.contextmanager
def locked(directory: Directory, offset: int, timeout: float = 0) -> Iterator[tuple[int, Got]]:
    lock = directory.lock(offset)
    try:
        try:
            got = lock.acquire(None)
            if got is Got.NOTHING and timeout:
                got = lock.poll(timeout)
        except OSError:  # no locks here: the tally is a little less exact
            got = Got.AT_ONCE
        yield lock.descriptor, got
    finally:
        lock.release()


def _unpacked(data: bytes) -> Tally:
    return Tally(*_FORMAT.unpack_from(data)) if len(data) >= SIZE else Tally()


def _update(directory: Directory, change: Callable[[Tally], Tally]) -> Tally:
    with locked(directory, _TALLY_LOCK, 0.1) as (descriptor, _):
        tally = change(_unpacked(os.pread(descriptor, SIZE, 0)))
        os.pwrite(descriptor, _FORMAT.pack(*(min(field, (1 << 63) - 1) for field in tally)), 0)
    return tally
