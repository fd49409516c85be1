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
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from kernelcache._core.errors import BadEntry
from kernelcache._core.key import Address
from kernelcache._store.directory import (
    ENTRIES,
    EVENTS,
    EVICTED,
    HASHES,
    LOCK,
    TEMPORARY,
    TOUCH_INTERVAL,
    Directory,
)
from kernelcache._store.lock import Got

# Trimming below the limit leaves room for many writes before the next scan.
HEADROOM = 0.9
# A write takes milliseconds, so an older temporary file was left by a killed writer. The
# hour allows for hosts whose clocks disagree; where room is short, a minute has to do.
ABANDONED_AFTER = 3600
WRITTEN_WITHIN = 60
EVENTS_KEPT_FOR = 30 * 86400
# Event files are always recent, and would otherwise push kernels out of a full cache.
EVENTS_SHARE = 0.25
MAX_EVICTED_KEYS = 20_000

# A call's result, shortcut and source list. Headroom is not made at their cost.
_NEWEST = 3
# How often one writer trims again for others who wrote meanwhile.
_MAX_ROUNDS = 16
# A deletion can wait 2 ms for a file server, or for a disk that discards. Those waits overlap.
_DELETERS, _BATCH = 16, 64
_TOTAL = struct.Struct(">QQdQQd")
_TOTAL_LOCK, _TRIM_LOCK = 0, 1
_EVICTED_KEY_SIZE = 8
_TEMPORARY_NAME = re.compile(re.escape(TEMPORARY) + "[0-9a-f]{16}")
_HIT = re.compile(rb'"compiled":false,.*"entry":"([0-9a-f]{64})".*"time":(\d+\.\d+)')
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


class Removal(NamedTuple):
    """`error` is the first reason why a file could not be deleted."""

    removed: Usage
    stuck: Usage
    error: OSError | None


class _Total(NamedTuple):
    """The content of the lock file."""

    bytes: int = 0
    files: int = 0
    measured: float = 0.0
    # These only grow, so a trimmer can tell what was written during its scan.
    bytes_written: int = 0
    files_written: int = 0
    zeroed: float = 0.0  # by `stats --zero`


Progress = Callable[[list[File]], Iterable[File]]


def usage(files: Collection[File]) -> Usage:
    return Usage(sum(file.size for file in files), len(files))


def _below(directory: Directory, relative: str) -> list[str]:
    """Links are not followed: they lead out of the cache."""
    try:
        with os.scandir(f"{directory.path}/{relative}") as items:
            return sorted(item.name for item in items if item.is_dir(follow_symlinks=False))
    except OSError:
        return []


def _top_folders(directory: Directory) -> list[str]:
    return [name for name in _below(directory, "") if name in _NAMES]


def folders(directory: Directory) -> list[str]:
    """Our folders that exist."""
    top = _top_folders(directory)
    shards = _below(directory, ENTRIES) if ENTRIES in top else []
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
    share: float = 1.0,
    files: Iterable[File] | None = None,
    progress: Progress = iter,
) -> tuple[Removal, Usage]:
    """Deletes until the folder is within the limits. Returns what went and what is left.

    With `share`, it goes on to that part of them. `files` is a scan that has not yet begun.
    """
    now, before = time.time(), _read_total(directory)
    unused = float("inf") if older_than is None else older_than
    ages = {TEMPORARY: ABANDONED_AFTER, EVENTS: min(EVENTS_KEPT_FOR, unused)}
    kept: list[File] = []
    doomed: list[File] = []
    for file in scan(directory) if files is None else files:
        (doomed if now - file.used > ages.get(file.kind, unused) else kept).append(file)
    # The lock and the list of evicted keys count too. A tiny cache does without the list.
    room = evicted_room(max_size) if max_files > 2 + _NEWEST else 0
    own, left = _own_usage(directory), usage(kept)
    if doomed:
        own = Usage(_TOTAL.size + room, 1 + bool(room))
    if own.bytes + left.bytes > max_size * share or own.files + left.files > max_files * share:
        limit = Usage(max_size - _TOTAL.size - room, max_files - 1 - bool(room))
        kept, surplus = _choose(_newest_first(directory, kept), limit, share)
        doomed = surplus + doomed
    removal = remove(directory, doomed, progress, room=room)
    left = usage(kept)
    left = Usage(left.bytes + removal.stuck.bytes, left.files + removal.stuck.files)
    if before is not None:
        own = _own_usage(directory)
        # Others have gone on writing. Counting some of that twice only trims earlier.
        with contextlib.suppress(OSError):
            _update(
                directory,
                lambda total: total._replace(
                    bytes=own.bytes
                    + left.bytes
                    + _since(total.bytes_written, before.bytes_written),
                    files=own.files
                    + left.files
                    + _since(total.files_written, before.files_written),
                    measured=now,
                ),
            )
    return removal, left


def _since(now: int, before: int) -> int:
    return now - before if now >= before else now  # the folder was deleted meanwhile


def _own_usage(directory: Directory) -> Usage:
    try:
        return Usage(_TOTAL.size + os.lstat(f"{directory.path}/{EVICTED}").st_size, 2)
    except OSError:
        return Usage(_TOTAL.size, 1)


def _newest_first(directory: Directory, files: list[File]) -> list[File]:
    """Hits touch a file once an hour at most, so the latest events order it within the hour."""
    hits: dict[str, float] = {}
    # Enough for a small cache, and only a small one turns over within an hour.
    for file in sorted(file for file in files if file.kind == EVENTS)[-8:]:
        with (
            contextlib.suppress(OSError),
            open(f"{directory.path}/{file.folder}/{file.name}", "rb") as events,
        ):
            events.seek(max(file.size - (256 << 10), 0))
            for entry, when in _HIT.findall(events.read()):
                hits[entry.decode()] = max(float(when), hits.get(entry.decode(), 0.0))

    def used(file: File) -> float:
        hit = hits.get(file.name[-64:], 0.0)
        return hit if 0 < hit - file.used <= TOUCH_INTERVAL else file.used

    return sorted(files, key=used, reverse=True)


def _choose(files: list[File], limit: Usage, share: float) -> tuple[list[File], list[File]]:
    """What stays and what goes, of files in the order in which they deserve to stay."""
    now = time.time()
    kept = [file for file in files if file.kind == TEMPORARY and now - file.used < WRITTEN_WITHIN]
    size, count = usage(kept)
    doomed: list[File] = []
    entries = event_size = event_files = 0
    is_full = False
    for file in files:
        kind = file.kind
        if kind == TEMPORARY:
            if now - file.used >= WRITTEN_WITHIN:
                doomed.append(file)
            continue
        if kind == EVENTS:
            is_surplus = (
                event_size + file.size > limit.bytes * EVENTS_SHARE
                or event_files >= limit.files * EVENTS_SHARE
            )
        else:  # one file that could never fit must not take all older ones with it
            is_surplus = event_size + file.size > limit.bytes
        if not is_surplus:
            part = 1.0 if entries < _NEWEST else share
            is_full |= size + file.size > limit.bytes * part or count + 1 > limit.files * part
        if is_surplus or is_full:
            doomed.append(file)
            continue
        kept.append(file)
        size, count, entries = size + file.size, count + 1, entries + (kind == ENTRIES)
        if kind == EVENTS:
            event_size, event_files = event_size + file.size, event_files + 1
    return kept, doomed


def remove(
    directory: Directory,
    files: list[File],
    progress: Progress = iter,
    *,
    room: int,
) -> Removal:
    """Notes the entries as evicted, in a list that is cut to `room` bytes."""
    removed, stuck, error = [], [], None
    for file, refusal in zip(progress(files), _unlink_all(directory, files), strict=True):
        if refusal is None:
            removed.append(file)
        elif not isinstance(refusal, FileNotFoundError):
            stuck.append(file)
            error = error or refusal
    if ENTRIES in _top_folders(directory):
        keys = [_evicted_key(file.name) for file in removed if file.kind == ENTRIES]
        with contextlib.suppress(OSError, BadEntry):
            earlier = directory.read(EVICTED, touch=False) or b""
            if not room:
                os.unlink(f"{directory.path}/{EVICTED}")
            elif keys or len(earlier) > room:
                directory.write(EVICTED, (b"".join(keys) + earlier)[:room])
    return Removal(usage(removed), usage(stuck), error)


def _unlink_all(directory: Directory, files: list[File]) -> Iterator[OSError | None]:
    def unlink(file: File) -> OSError | None:
        try:
            os.unlink(f"{directory.path}/{file.folder}/{file.name}")
        except OSError as error:
            return error.with_traceback(None)
        return None

    done = 0
    if len(files) > _BATCH:
        # No threads may be had at a limit, or while the interpreter shuts down.
        with contextlib.suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor

            pool = ThreadPoolExecutor(_DELETERS, "kernelcache-trim")
            try:
                batches = (files[i : i + _BATCH] for i in range(0, len(files), _BATCH))
                for results in pool.map(lambda batch: list(map(unlink, batch)), batches):
                    yield from results
                    done += len(results)
            finally:
                pool.shutdown(cancel_futures=True)
    yield from map(unlink, files[done:])


def evicted_room(max_size: int) -> int:
    return min(MAX_EVICTED_KEYS, max_size // 100 // _EVICTED_KEY_SIZE) * _EVICTED_KEY_SIZE


def was_evicted(directory: Directory, address: Address) -> bool:
    try:
        return _evicted_key(address.name) in (directory.read(EVICTED, touch=False) or b"")
    except (OSError, BadEntry):
        return False


def _evicted_key(name: str) -> bytes:
    return bytes.fromhex(name[-2 * _EVICTED_KEY_SIZE :])


def account(
    directory: Directory, added: Usage, max_size: int, max_files: int, *, is_hit: bool = False
) -> None:
    """Notes a write, and trims if the folder has outgrown a limit."""
    total: _Total | None = _update(
        directory,
        lambda total: total._replace(
            bytes=total.bytes + added.bytes,
            files=total.files + added.files,
            bytes_written=total.bytes_written + added.bytes,
            files_written=total.files_written + added.files,
        ),
    )
    for _ in range(_MAX_ROUNDS):
        if total is None:
            return
        is_full = total.bytes > max_size or total.files > max_files
        # The total misses what killed writers left and what was deleted by hand. A second
        # for each file keeps scans rare in a large folder, and a hit never pays for one.
        is_old = abs(time.time() - total.measured) > min(max(total.files, 60), 86400)
        if not is_full and (is_hit or not is_old):
            return
        with _locked(directory, _TRIM_LOCK, None) as (_descriptor, got):
            # Far past a limit, whoever holds the lock may have stopped.
            if got is Got.NOTHING and total.bytes <= 2 * max_size and total.files <= 2 * max_files:
                return
            # A total that was only too high must still make room, or each write would scan.
            trim(directory, max_size, max_files, share=HEADROOM if is_full else 1.0)
        # Those who wrote meanwhile found the lock taken, and have left their trimming to us.
        written, total = total.bytes_written, _read_total(directory)
        if total is not None and total.bytes_written == written:
            return


def zeroed(directory: Directory) -> float:
    """When the statistics were last set to zero."""
    total = _read_total(directory)
    return total.zeroed if total and 0 < total.zeroed < time.time() + 86400 else 0.0


def zero(directory: Directory, when: float) -> None:
    """The mark is in the lock file, since that alone is never trimmed."""
    if EVENTS in _top_folders(directory):
        _update(directory, lambda total: total._replace(zeroed=when))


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


def _unpacked(data: bytes) -> _Total:
    return _Total(*_TOTAL.unpack_from(data)) if len(data) >= _TOTAL.size else _Total()


def _read_total(directory: Directory) -> _Total | None:
    """None outside a cache folder, where a file named "lock" is someone else's."""
    try:
        data = directory.read(LOCK, touch=False) if _top_folders(directory) else None
    except (OSError, BadEntry):
        return None
    return None if data is None else _unpacked(data)


def _update(directory: Directory, change: Callable[[_Total], _Total]) -> _Total:
    with _locked(directory, _TOTAL_LOCK, 0.1) as (descriptor, _):
        total = change(_unpacked(os.pread(descriptor, _TOTAL.size, 0)))
        os.pwrite(descriptor, _TOTAL.pack(*(min(field, (1 << 63) - 1) for field in total)), 0)
    return total
