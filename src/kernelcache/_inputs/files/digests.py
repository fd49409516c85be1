"""Digests of large files and of many files. The cache folder keeps them for later processes."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from kernelcache._inputs import files
from kernelcache._model.key import digest

# A name for the digest, a path and the state of the file there.
Listing = list[tuple[str, str, files.Signature]]
# Less than this is quicker to hash than to look up.
_LARGE, _MANY = 1 << 20, 32
_PIECE, _MAX_THREADS = 8 << 20, 16
# Threads hide the wait for a cold disk. More of them only fight over the GIL.
_SMALL_THREADS = 4
_Y2K = 946_684_800 * 10**9


class Memos(Protocol):
    def read_memo(self, name: str) -> bytes: ...

    def write_memo(self, name: str, data: bytes) -> None: ...


# The engine sets this, since inputs know nothing of the store.
open_memos: Callable[[], Memos | None] = lambda: None  # noqa: E731
_known: dict[str, str] = {}


def listing_of(paths: Iterable[str]) -> Listing:
    return [("", path, state) for path in paths if (state := files.signature(path))]


def of_file(path: str) -> str:
    listing = listing_of([path])
    return of_listing(listing) if listing else "missing"


def of_module(path: str) -> str:
    """Of a module's source without its comments, or of its native or compiled file."""
    return (
        of_file(path) if path.endswith((".so", ".pyc")) else files.source_digest(path) or "missing"
    )


def of_listing(listing: Listing) -> str:
    def combine(contents: list[str]) -> str:
        pairs = zip(listing, contents, strict=True)
        return digest("\n".join(f"{name} {content}" for (name, _, _), content in pairs))

    return _remembered(listing, combine)


def all_match(listing: Listing) -> bool:
    """Whether each name in the listing is the first half of `of_file` of its file."""

    def combine(contents: list[str]) -> str:
        pairs = zip(listing, contents, strict=True)
        return digest(str(all(digest(f" {now}")[:32] == name for (name, _, _), now in pairs)))

    return _remembered(listing, combine, "all match\n") == digest("True")


def _remembered(listing: Listing, combine: Callable[[list[str]], str], question: str = "") -> str:
    """A digest that comes of the files' contents, found once for each state of the files."""
    lines = [f"{path} {a} {b} {c} {d} {name}" for name, path, (a, b, c, d) in listing]
    memo, sizes = digest(question + "\n".join(lines)), [state.size for _, _, state in listing]
    if max(sizes, default=0) > _PIECE:
        memo = digest(f"{memo} in pieces")  # release 0.1.0 hashed such files whole
    if memo in _known:
        return _known[memo]
    is_large = len(listing) > _MANY or sum(sizes) > _LARGE
    # Some images zero all times, and then a patched file can have the very state of the original.
    is_dated = not any(state.ctime == state.mtime < _Y2K for _, _, state in listing)
    memos = open_memos() if is_large and is_dated else None
    kept = memos.read_memo(memo).decode("latin-1") if memos else ""
    if kept[64:] == digest(memo + kept[:64]):
        return _known.setdefault(memo, kept[:64])
    is_racy = any(state.is_racy for _, _, state in listing)
    found = combine(_contents(listing))
    if not is_racy:
        _known[memo] = found
        if memos:
            memos.write_memo(memo, (found + digest(memo + found)).encode())
    return found


def _contents(listing: Listing) -> list[str]:
    """Large files are hashed in pieces on all cores, since a new host waits for this."""
    if len(listing) == 1 and listing[0][2].size <= _PIECE:
        return [files.hash_file(listing[0][1])]
    small = [(path, 0, sys.maxsize) for _, path, at in listing if at.size <= _PIECE]
    pending = [
        [(path, start, _PIECE)]
        for _, path, at in listing
        if at.size > _PIECE
        for start in range(0, at.size, _PIECE)
    ]
    share = max(len(small) // _SMALL_THREADS + 1, 8 * _MANY)
    pending += [small[start : start + share] for start in range(0, len(small), share)]
    hashed: dict[tuple[Any, ...], str] = {}

    def work() -> None:
        with contextlib.suppress(IndexError, OSError):  # the caller's thread raises it below
            while batch := pending.pop():
                for piece in batch:
                    hashed[piece] = files.hash_file(*piece)

    def of(*piece: Any) -> str:
        return hashed.get(piece) or files.hash_file(*piece)

    count = min(len(os.sched_getaffinity(0)), _MAX_THREADS, len(pending)) - 1
    threads = [threading.Thread(target=work) for _ in range(count)]
    with contextlib.suppress(RuntimeError):  # no more threads may be had
        for thread in threads:
            thread.start()
    work()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join()
    return [
        of(path, 0, sys.maxsize)
        if at.size <= _PIECE
        else digest("".join(of(path, i, _PIECE) for i in range(0, at.size, _PIECE)))
        for _, path, at in listing
    ]


@functools.cache
def dist_infos(site: str) -> list[str]:
    return [name for name in files.names_in(site) if name.endswith(".dist-info")]


def site_of(folder: str) -> str | None:
    for _ in range(7):
        folder = os.path.dirname(folder)
        if dist_infos(folder):
            return folder
    return None
