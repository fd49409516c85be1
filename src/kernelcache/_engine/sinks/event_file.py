"""Events as JSON lines, in one file for each host, user and day."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from typing import Any

from kernelcache._host.settings.config import settings
from kernelcache._model.reason import as_stored
from kernelcache._store.local.directory import EVENTS, event_step
from kernelcache._store.tiers import Store

# A full file becomes the day's ".old" file, so a day holds twice this at most. That is
# about 200,000 events.
MAX_FILE_SIZE = 32 << 20

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@functools.lru_cache(maxsize=4)
def _stem(day: int, host: str, uid: int) -> str:
    date = time.strftime("%Y-%m-%d", time.gmtime(day * 86400))
    return f"{EVENTS}/{date}-{re.sub(r'[^A-Za-z0-9._-]', '_', host) or 'host'}-{uid}"


def _line(event: dict[str, Any]) -> bytes:
    return f"{_to_json(as_stored(event))}\n".encode()


def copy(event: dict[str, Any], path: str) -> None:
    """To the file of `run --summary`, which is gone if this process has outlived the run."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        try:
            os.write(descriptor, _line(event))
        finally:
            os.close(descriptor)


def append(event: dict[str, Any], store: Store, max_size: int) -> None:
    line = _line(event)
    stem = _stem(int(event["time"] // 86400), event["host"], os.geteuid())
    # A read-only or full folder has its warning when an entry cannot be stored.
    with contextlib.suppress(OSError):
        descriptor = store.directory.open(f"{stem}.jsonl", os.O_RDWR | os.O_APPEND)
        try:
            end = os.lseek(descriptor, 0, os.SEEK_END)
            if end and os.pread(descriptor, 1, end - 1) != b"\n":
                line = b"\n" + line  # a torn line must not spoil this one
            os.write(descriptor, line)
            size = os.lseek(descriptor, 0, os.SEEK_CUR)
        finally:
            os.close(descriptor)
        step = event_step(max_size)
        is_new = size == len(line)
        steps = size // step - (size - len(line)) // step + is_new
        # Events never crowd kernels out of a small cache.
        if size > min(MAX_FILE_SIZE, max_size // 20):
            path = f"{store.directory.path}/{stem}"
            with contextlib.suppress(FileNotFoundError):  # another process may be faster
                if os.stat(f"{path}.jsonl").st_size >= size:
                    os.replace(f"{path}.jsonl", f"{path}.old.jsonl")
        if steps:
            from kernelcache._store.local import listing, trim

            added, limits = (
                listing.Usage(steps * step, int(is_new)),
                (max_size, settings().max_files),
            )
            trim.account(store.directory, added, *limits, is_hit=not event["compiled"])
