"""Keeps a folder under its limits, least recently used first.

Writers add what they write to the tally, and whoever takes it past a limit measures the folder
and trims.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kernelcache._host.messages import warn_once
from kernelcache._host.settings.quantities import NO_LIMIT
from kernelcache._store.local import evicted, tally
from kernelcache._store.local.directory import (
    ENTRIES,
    EVENTS,
    EVICTED,
    HASHES,
    TEMPORARY,
    Directory,
    event_step,
)
from kernelcache._store.local.listing import (
    File,
    Usage,
    files_in,
    top_folders,
    usage,
    with_latest_use,
)
from kernelcache._store.local.lock import Got

# Trimming below the limit leaves room for many writes before the next listing.
HEADROOM = 0.9
# A write takes milliseconds, so an older temporary file was left by a killed writer. The
# hour allows for hosts whose clocks disagree; where room is short, a minute has to do.
ABANDONED_AFTER = 3600
WRITTEN_WITHIN = 60
EVENTS_KEPT_FOR = 30 * 86400
# Event files and memos are always recent, and would otherwise push kernels out of a full cache.
EVENTS_AND_MEMOS_SHARE = 0.25
# Below this, a size limit that the entries exceed one by one has the wrong unit.
_DOUBTFUL_SIZE = 1 << 20

# A call's result, shortcut and source list. Headroom is not made at their cost.
_NEWEST = 3
# How often one writer trims again for others who wrote meanwhile.
_MAX_ROUNDS = 16
# A deletion can wait 2 ms for a file server, or for a disk that discards. Those waits overlap.
_DELETERS, _BATCH = 16, 64

# The folders and size limits that this process has refused.
_refused: set[tuple[str, int]] = set()


class TooSmall(ValueError):
    """The size limit would empty the folder."""


class Removal(NamedTuple):
    """`error` is the first reason why a file could not be deleted."""

    removed: Usage
    stuck: Usage
    error: OSError | None
    files: list[File]


Progress = Callable[[list[File]], Iterable[File]]


def trim(
    directory: Directory,
    max_size: int,
    max_files: int,
    *,
    older_than: float | None = None,
    share: float = 1.0,
    files: Iterable[File] | None = None,
    progress: Progress = iter,
    dry_run: bool = False,
) -> tuple[Removal, Usage]:
    """Deletes until the folder is within the limits. Returns what went and what is left.

    With `share`, it goes on to that part of them. `files` is a listing that has not yet begun.
    Raises TooSmall, before it has deleted anything.
    """
    now, before = time.time(), tally.read(directory)
    unused = float("inf") if older_than is None else older_than
    ages = {TEMPORARY: ABANDONED_AFTER, EVENTS: min(EVENTS_KEPT_FOR, unused)}
    kept: list[File] = []
    doomed: list[File] = []
    for file in files_in(directory) if files is None else files:
        (doomed if now - file.used > ages.get(file.kind, unused) else kept).append(file)
    check_fit(kept, max_size)
    # The lock and the list of evicted keys count too. A tiny cache does without the list.
    room = evicted.room(max_size) if max_files > 2 + _NEWEST else 0
    step = event_step(max_size)
    own, left = _own_usage(directory), _counted(kept, step)
    if doomed:
        own = Usage(tally.SIZE + room, 1 + bool(room))
    if own.bytes + left.bytes > max_size * share or own.files + left.files > max_files * share:
        limit = Usage(max_size - tally.SIZE - room, max_files - 1 - bool(room))
        kept, surplus = _choose(_newest_first(directory, kept), limit, share, step)
        doomed = surplus + doomed
    removal = remove(directory, doomed, progress, room=room, dry_run=dry_run)
    if before is not None and not dry_run:
        total = _sum(_own_usage(directory), _counted(kept, step), removal.stuck)
        with contextlib.suppress(OSError):
            tally.correct(directory, total, before, now)
    return removal, _sum(usage(kept), removal.stuck)


def _sum(*parts: Usage) -> Usage:
    return Usage(sum(part.bytes for part in parts), sum(part.files for part in parts))


def _size(file: File, step: int) -> int:
    """An event file can grow to the end of its step before the tally hears of it."""
    return (file.size // step + 1) * step if file.folder == EVENTS else file.size


def _counted(files: list[File], step: int) -> Usage:
    return Usage(sum(_size(file, step) for file in files), len(files))


def check_fit(files: list[File], max_size: int) -> None:
    if 0 < max_size < _DOUBTFUL_SIZE:
        # By bytes, since a kernel's shortcut and source list are small enough for any limit.
        sizes = [file.size for file in files if file.kind == ENTRIES]
        if 2 * sum(size for size in sizes if size > max_size) > sum(sizes):
            raise TooSmall(f"the entries are too large for a limit of {max_size:,} bytes")


def _own_usage(directory: Directory) -> Usage:
    try:
        return Usage(tally.SIZE + os.lstat(f"{directory.path}/{EVICTED}").st_size, 2)
    except OSError:
        return Usage(tally.SIZE, 1)


def _newest_first(directory: Directory, files: list[File]) -> list[File]:
    return sorted(with_latest_use(directory, files), key=lambda f: f.used, reverse=True)


def _choose(
    files: list[File], limit: Usage, share: float, step: int
) -> tuple[list[File], list[File]]:
    """What stays and what goes, of files in the order in which they deserve to stay."""
    now = time.time()
    kept = [file for file in files if file.kind == TEMPORARY and now - file.used < WRITTEN_WITHIN]
    size, count = usage(kept)
    doomed: list[File] = []
    entries = other_size = other_files = 0  # the others are event files and memos
    is_full = False
    for file in files:
        kind, added = file.kind, _size(file, step)
        if kind == TEMPORARY:
            if now - file.used >= WRITTEN_WITHIN:
                doomed.append(file)
            continue
        if kind in (EVENTS, HASHES):
            is_surplus = (
                other_size + added > limit.bytes * EVENTS_AND_MEMOS_SHARE
                or other_files >= limit.files * EVENTS_AND_MEMOS_SHARE
            )
        else:  # one file that could never fit must not take all older ones with it
            is_surplus = other_size + added > limit.bytes
        if not is_surplus:
            part = 1.0 if entries < _NEWEST else share
            is_full |= size + added > limit.bytes * part or count + 1 > limit.files * part
        if is_surplus or is_full:
            doomed.append(file)
            continue
        kept.append(file)
        size, count, entries = size + added, count + 1, entries + (kind == ENTRIES)
        if kind in (EVENTS, HASHES):
            other_size, other_files = other_size + added, other_files + 1
    return kept, doomed


def remove(
    directory: Directory,
    files: list[File],
    progress: Progress = iter,
    *,
    room: int,
    dry_run: bool = False,
) -> Removal:
    """Notes the entries as evicted, in a list that is cut to `room` bytes."""
    if dry_run:
        return Removal(usage(files), Usage(0, 0), None, files)
    removed, stuck, error = [], [], None
    for file, refusal in zip(progress(files), _unlink_all(directory, files), strict=True):
        if refusal is None:
            removed.append(file)
        elif not isinstance(refusal, FileNotFoundError):
            stuck.append(file)
            error = error or refusal
    if ENTRIES in top_folders(directory):
        evicted.add(directory, [file.name for file in removed if file.kind == ENTRIES], room)
    return Removal(usage(removed), usage(stuck), error, removed)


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


def account(
    directory: Directory, added: Usage, max_size: int, max_files: int, *, is_hit: bool = False
) -> None:
    """Notes a write, and trims if the folder has outgrown a limit."""
    total: tally.Tally | None = tally.add(directory, added)
    for _ in range(_MAX_ROUNDS):
        if total is None:
            return
        if (directory.path, max_size) in _refused:
            max_size = NO_LIMIT
        is_full = total.bytes > max_size or total.files > max_files
        # The total misses what killed writers left and what was deleted by hand. A second
        # for each file keeps listings rare in a large folder, and a hit never pays for one.
        is_old = abs(time.time() - total.measured) > min(max(total.files, 60), 86400)
        if not is_full and (is_hit or not is_old):
            return
        with tally.locked(directory, tally.TRIM_LOCK) as (_descriptor, got):
            # Far past a limit, whoever holds the lock may have stopped.
            if got is Got.NOTHING and total.bytes <= 2 * max_size and total.files <= 2 * max_files:
                return
            # A total that was only too high must still make room, or each write would list it.
            try:
                trim(directory, max_size, max_files, share=HEADROOM if is_full else 1.0)
            except TooSmall as error:
                _refused.add((directory.path, max_size))
                warn_once(
                    "limit",
                    f"not trimming {directory.path} by size: {error}. "
                    "Set KERNELCACHE_MAX_SIZE to a size such as 10G.",
                )
                continue
        # Those who wrote meanwhile found the lock taken, and have left their trimming to us.
        written, total = total.bytes_written, tally.read(directory)
        if total is not None and total.bytes_written == written:
            return
