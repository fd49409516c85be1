"""Lists the files of a cache folder. Only those with our own names count, or are ever deleted."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from kernelcache._model import pattern
from kernelcache._store.local.directory import (
    BUNDLES,
    ENTRIES,
    EVENTS,
    HASHES,
    TEMPORARY,
    TOUCH_INTERVAL,
    Directory,
)

_TEMPORARY_NAME = pattern(re.escape(TEMPORARY) + "[0-9a-f]{16}")
_NAMES = {
    ENTRIES: pattern("[0-9a-f]{16}-[0-9a-f]{64}"),
    EVENTS: pattern(r"\d{4}-\d\d-\d\d-.+-\d+(\.old)?\.jsonl"),
    HASHES: pattern("[0-9a-f]{64}"),
    BUNDLES: pattern(r"[0-9a-f]{64}(\.json)?"),
}
_HIT = pattern(rb'"compiled":false,.*"entry":"([0-9a-f]{64})".*"time":(\d+\.\d+)')


class File(NamedTuple):
    used: float
    size: int
    folder: str  # relative to the cache folder
    name: str

    @property
    def kind(self) -> str:
        """ENTRIES, EVENTS, HASHES, BUNDLES or TEMPORARY."""
        return TEMPORARY if self.name.startswith(TEMPORARY) else self.folder.partition("/")[0]


class Usage(NamedTuple):
    bytes: int
    files: int


def usage(files: Collection[File]) -> Usage:
    return Usage(sum(file.size for file in files), len(files))


def _below(directory: Directory, relative: str) -> list[str]:
    """Links are not followed: they lead out of the cache."""
    try:
        with os.scandir(f"{directory.path}/{relative}") as items:
            return sorted(item.name for item in items if item.is_dir(follow_symlinks=False))
    except OSError:
        return []


def top_folders(directory: Directory) -> list[str]:
    return [name for name in _below(directory, "") if name in _NAMES]


def folders(directory: Directory) -> list[str]:
    """Our folders that exist."""
    top = top_folders(directory)
    shards = _below(directory, ENTRIES) if ENTRIES in top else []
    found = [f"{ENTRIES}/{name}" for name in shards if re.fullmatch("[0-9a-f]{2}", name)]
    return ["", *found, *(name for name in top if name != ENTRIES)]


def files_in(directory: Directory, among: Iterable[str] | None = None) -> Iterator[File]:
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


def with_latest_use(directory: Directory, files: list[File]) -> list[File]:
    """Hits touch a file once an hour at most, so the latest events date it within the hour."""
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

    def dated(file: File) -> File:
        hit = hits.get(file.name[-64:], 0.0)
        return file._replace(used=hit) if 0 < hit - file.used <= TOUCH_INTERVAL else file

    return list(map(dated, files)) if hits else files
