"""Keeps a folder under its limits, least recently used first.

Writers add what they write to a running total in the lock file, and whoever takes it past a
limit measures the folder and trims. Only files with our own names are ever deleted.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kernelcache._core.errors import BadEntry
from kernelcache._core.key import Address
from kernelcache._store.directory import ENTRIES, EVENTS, EVICTED, HASHES, TEMPORARY, Directory
from kernelcache._store.lock import Got

# Trimming below the limit leaves room for many writes before the next scan.
HEADROOM = 0.9
# A write takes milliseconds, so an older temporary file was left by a killed writer.
ABANDONED_AFTER = 3600
EVENTS_KEPT_FOR = 30 * 86400
# The running total drifts, since deletions by hand do not lower it.
MEASURE_EVERY = 86400
MAX_EVICTED_KEYS = 20_000

_TOTAL = struct.Struct(">QQQ")  # bytes, files, when they were last measured
_TOTAL_LOCK, _TRIM_LOCK = 0, 1
_EVICTED_KEY_SIZE = 8
_TEMPORARY_NAME = re.compile(re.escape(TEMPORARY) + "[0-9a-f]{16}")
_NAMES = {
    ENTRIES: re.compile("[0-9a-f]{16}-[0-9a-f]{64}"),
    EVENTS: re.compile(r"\d{4}-\d\d-\d\d-.+-\d+(\.old)?\.jsonl"),
    HASHES: re.compile("[0-9a-f]{64}"),
}


class File(NamedTuple):
    used: float
    size: int
    folder: str  # relative to the cache folder
    name: str

    @property
    def kind(self) -> str:
        """ENTRIES, EVENTS, HASHES or TEMPORARY."""
        return TEMPORARY if self.name.startswith(TEMPORARY) else self.folder.partition("/")[0]


class Usage(NamedTuple):
    bytes: int
    files: int


def folders(directory: Directory) -> list[str]:
    """Our folders that exist. Links are not followed: they lead out of the cache."""

    def below(relative: str) -> list[str]:
        try:
            with os.scandir(f"{directory.path}/{relative}") as items:
                return sorted(item.name for item in items if item.is_dir(follow_symlinks=False))
        except OSError:
            return []

    top = [name for name in below("") if name in _NAMES]
    shards = below(ENTRIES) if ENTRIES in top else []
    found = [f"{ENTRIES}/{name}" for name in shards if re.fullmatch("[0-9a-f]{2}", name)]
    return ["", *found, *(name for name in top if name != ENTRIES)]


def scan(directory: Directory, among: Iterable[str] | None = None) -> Iterator[File]:
    """Our files, but for the lock and the list of evicted keys."""
    for folder in folders(directory) if among is None else among:
        pattern = _NAMES.get(folder.partition("/")[0], _TEMPORARY_NAME)
        with contextlib.suppress(OSError), os.scandir(f"{directory.path}/{folder}") as items:
            for item in items:
                if pattern.fullmatch(item.name) or _TEMPORARY_NAME.fullmatch(item.name):
                    try:
                        if item.is_file(follow_symlinks=False):
                            status = item.stat(follow_symlinks=False)
                            yield File(status.st_mtime, status.st_size, folder, item.name)
                    except OSError:
                        continue


def trim(
    directory: Directory,
    max_size: int,
    max_files: int,
    *,
    older_than: float | None = None,
    files: Iterable[File] | None = None,
    progress: Callable[[list[File]], Iterable[File]] = iter,
) -> tuple[Usage, Usage]:
    """Deletes until the folder is within the limits. Returns what was removed and what is left."""
    now = time.time()
    ages = {TEMPORARY: ABANDONED_AFTER, EVENTS: EVENTS_KEPT_FOR}
    # The lock and the list of evicted keys count too.
    evicted_size = min(MAX_EVICTED_KEYS, max_size // 100 // _EVICTED_KEY_SIZE) * _EVICTED_KEY_SIZE
    size, count = _TOTAL.size + evicted_size, 2
    before = _read_total(directory)
    doomed, full = [], False
    for file in sorted(scan(directory) if files is None else files, reverse=True):
        age, kind = now - file.used, file.kind
        if age > ages.get(kind, age) or (
            kind != TEMPORARY and older_than is not None and age > older_than
        ):
            doomed.append(file)
            continue
        if kind != TEMPORARY:  # a young one is still being written
            # One file that could never fit must not take all older ones with it.
            too_large = file.size > max_size
            full = full or (not too_large and (size + file.size > max_size or count >= max_files))
            if full or too_large:
                doomed.append(file)
                continue
        size, count = size + file.size, count + 1
    removed, evicted = Usage(0, 0), []
    for file in progress(doomed):
        try:
            os.unlink(f"{directory.path}/{file.folder}/{file.name}")
        except FileNotFoundError:
            continue
        except OSError:
            size, count = size + file.size, count + 1
            continue
        removed = Usage(removed.bytes + file.size, removed.files + 1)
        if file.kind == ENTRIES:
            evicted.append(_evicted_key(file.name))
    with contextlib.suppress(OSError, BadEntry):
        if evicted:
            earlier = directory.read(EVICTED) or b""
            directory.write(EVICTED, (b"".join(evicted) + earlier)[:evicted_size])
        if before is not None:
            # Others have gone on writing. Counting some of that twice only trims earlier.
            _update(
                directory,
                lambda s, c, _: (size + max(s - before[0], 0), count + max(c - before[1], 0), now),
            )
    return removed, Usage(size - _TOTAL.size - evicted_size, count - 2)


def was_evicted(directory: Directory, address: Address) -> bool:
    try:
        return _evicted_key(address.name) in (directory.read(EVICTED, touch=False) or b"")
    except (OSError, BadEntry):
        return False


def _evicted_key(name: str) -> bytes:
    return bytes.fromhex(name[-2 * _EVICTED_KEY_SIZE :])


def account(directory: Directory, added: Usage, max_size: int, max_files: int) -> None:
    """Notes a write, and trims if the folder has outgrown a limit."""
    size, count, measured = _update(
        directory, lambda size, count, measured: (size + added.bytes, count + added.files, measured)
    )
    is_full = size > max_size or count > max_files
    if is_full or abs(time.time() - measured) > MEASURE_EVERY:
        # Far past a limit, whoever holds the lock must have stopped.
        far_past = size > 2 * max_size or count > 2 * max_files
        with _locked(directory, _TRIM_LOCK, None) as (_, got):
            if got is not Got.NOTHING or far_past:
                share = HEADROOM if is_full else 1
                trim(directory, int(max_size * share), int(max_files * share))


@contextlib.contextmanager
def _locked(directory: Directory, offset: int, timeout: float | None) -> Iterator[tuple[int, Got]]:
    lock = directory.lock(offset)
    try:
        try:
            got = lock.acquire(timeout)
        except OSError:  # no locks here: the total is a little less exact
            got = Got.AT_ONCE
        yield lock.descriptor, got
    finally:
        lock.release()


def _read_total(directory: Directory) -> tuple[int, ...] | None:
    try:
        data = directory.read("lock", touch=False)
    except (OSError, BadEntry):
        return None
    if data is None:
        return None
    return _TOTAL.unpack(data) if len(data) == _TOTAL.size else (0, 0, 0)


def _update(
    directory: Directory, change: Callable[[int, int, int], tuple[int, int, float]]
) -> tuple[int, int, float]:
    with _locked(directory, _TOTAL_LOCK, 0.1) as (descriptor, _):
        data = os.pread(descriptor, _TOTAL.size, 0)
        size, count, measured = change(
            *(_TOTAL.unpack(data) if len(data) == _TOTAL.size else (0,) * 3)
        )
        limit = (1 << 63) - 1
        os.pwrite(descriptor, _TOTAL.pack(min(size, limit), min(count, limit), int(measured)), 0)
    return size, count, measured
