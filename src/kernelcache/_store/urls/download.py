"""Brings this host's copy of a bundle up to date: for a job in a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import BinaryIO, NoReturn

from kernelcache._host.settings import Settings, urls
from kernelcache._store import bundle
from kernelcache._store.bundle import BadBundle, Bundle
from kernelcache._store.local.directory import Directory
from kernelcache._store.network.failures import Denied, described
from kernelcache._store.network.watch import LAST_RESORT, Watch, watched
from kernelcache._store.tiers import Store
from kernelcache._store.urls import copies, progress
from kernelcache._store.urls.copies import Note, WantedCopy
from kernelcache._store.urls.servers import server_of

# For a cache that has no size limit of its own.
MAX_SIZE = 64 << 30
# How many times KERNELCACHE_REMOTE_TIMEOUT the server may be silent. Giving up costs every kernel
# in the bundle, unless there is a copy.
_PATIENCE, _PATIENCE_WITH_COPY = 10, 3
# The locks of compiles and of the remote's entries lie below this offset.
_LOCKS = 3 << 61


def refresh(request: WantedCopy, *, afresh: bool = False) -> Note:
    """One process of a host asks, and the others take its answer. `afresh` ignores the copy."""
    directory = Directory(request.folder)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without locks, each downloads it
            lock = directory.lock(_LOCKS + int(request.relative[-15:], 16))
            stack.callback(lock.release)
            lock.acquire(LAST_RESORT)
        note = Note() if afresh else copies.read_note(request)
        if not copies.is_current(note, request):
            note = _ask(request, note)._replace(checked=time.time(), asker=request.asker)
            with contextlib.suppress(OSError):  # the next process then asks again
                directory.write(f"{request.relative}.json", json.dumps(note).encode())
    return note


def _ask(request: WantedCopy, note: Note) -> Note:
    try:
        old: os.stat_result | None = Bundle(request.path).status
    except (BadBundle, OSError):
        old = None
    known = note.version if old and old.st_ino == note.inode else ""
    silence = request.timeout * (_PATIENCE_WITH_COPY if old else _PATIENCE)
    limit, directory = min(request.max_size, MAX_SIZE), Directory(request.folder)
    try:
        server = server_of(
            request.url, request.token, limit, checks_signatures=request.checks_signatures
        )
        download = Watch(lambda: server.fetch(known)).result(silence)
        if download is None:
            with contextlib.suppress(OSError):  # trimming takes it for used
                os.utime(request.path)
            return Note(version=known, inode=note.inode, is_usable=True)
        label = f"Downloading {urls.shown(request.url)}"
        with directory.replacing(request.relative) as file, progress.bar(label, request.pid) as bar:
            Watch(lambda: _copy(download.chunks, file, limit, bar)).result(silence)
            new = Bundle(f"/proc/self/fd/{file.fileno()}").status
    except Exception as error:
        problem = str(error) if isinstance(error, BadBundle) else described(error, request.url)
        # A bundle that was withdrawn, or that this job may not have, is not to live on here.
        is_usable = old is not None and not isinstance(error, Denied)
        return Note(version=known, inode=note.inode, is_usable=is_usable, problem=problem)
    store = Store(directory, Settings(max_size=request.max_size, max_files=request.max_files))
    store.account(new.st_size, 2)
    return Note(version=download.version, inode=new.st_ino, is_usable=True)


def _copy(
    chunks: Iterable[bytes], file: BinaryIO, limit: int, show: Callable[[int, int], None]
) -> None:
    """A bundle begins with its length, so what is none, too large or endless is refused early."""
    start, size = b"", None
    for chunk in watched(chunks):
        file.write(chunk)
        if size is None and len(start := start + chunk) >= bundle.START_SIZE:
            size = bundle.stated_size(start)
        if size is not None:
            if size > limit:
                advice = "" if size > MAX_SIZE else " (KERNELCACHE_MAX_SIZE)"
                raise BadBundle(f"it has {size:,} bytes, and the limit is {limit:,}{advice}")
            if file.tell() > size:
                raise BadBundle("it goes on past its end")
            show(file.tell(), size)
    file.flush()


def for_command(url: str, now: Settings, *, afresh: bool = False) -> Bundle:
    """A command never forks, so it downloads by itself. Raises BadBundle or OSError."""
    request = WantedCopy.of(url, now, time.time())
    note = refresh(request, afresh=afresh)
    return copies.opened(
        request, note._replace(is_usable=False) if afresh and note.problem else note
    )


def main() -> NoReturn:
    try:
        connection = socket.socket(fileno=0)
        connection.setblocking(True)
        note = refresh(WantedCopy(*json.loads(connection.makefile("rb").readline())))
        connection.sendall(f"{json.dumps(note)}\n".encode())
    finally:
        os._exit(0)  # a request that hangs must not keep it alive
