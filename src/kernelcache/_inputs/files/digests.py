"""Digests of large files and of many files. The cache folder keeps them for later processes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from kernelcache._inputs import files
from kernelcache._model.key import digest

# A name for the digest, a path and the state of the file there.
Listing = list[tuple[str, str, files.Signature]]
# A path, an offset and a length.
_Piece = tuple[str, int, int]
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


def remembered(question: str, answer: Callable[[], str]) -> str:
    """For an answer that follows from the question alone. This host keeps it as a memo."""
    memos, memo = open_memos(), digest(question)
    kept = memos.read_memo(memo) if memos else b""
    if kept[:64] == digest(memo.encode() + kept[64:]).encode():
        return kept[64:].decode()
    found = answer()
    if memos:
        memos.write_memo(memo, (digest(memo + found) + found).encode())
    return found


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


def of_tree(folder: str) -> str:
    """Of the names and the content of all files below a folder. Empty if there is no folder."""

    def ask() -> tuple[str, list[str]]:
        if not os.path.isdir(folder):
            return "", [folder]
        folders: list[str] = []
        listing = [(n, f"{folder}/{n}", at) for n, at in files.below(folder, folders=folders)]
        return of_listing(listing), [*folders, *(path for _, path, _ in listing)]

    return files.while_unchanged((of_tree, folder), ask)


def of_listing(listing: Listing) -> str:
    def combine(contents: list[str]) -> str:
        pairs = zip(listing, contents, strict=True)
        return digest("\n".join(f"{name} {content}" for (name, _, _), content in pairs))

    # `zip(*listing)` would make an iterator for each file, and so set off a garbage collection.
    names, paths, states = (tuple(map(operator.itemgetter(n), listing)) for n in range(3))
    question = (of_listing, names, paths)
    return files.while_unchanged(question, lambda: (_stored(listing, combine), paths), states)


def all_match(paths: tuple[str, ...], digests: tuple[str, ...]) -> bool:
    """Whether each of the digests is the first half of `of_file` of its path."""
    states = files.signatures(paths)
    if states is None:
        return False

    def combine(contents: list[str]) -> str:
        return digest(str(tuple(digest(f" {now}")[:32] for now in contents) == digests))

    def ask() -> tuple[bool, tuple[str, ...]]:
        listing = list(zip(digests, paths, states, strict=True))
        return _stored(listing, combine, "all match\n") == digest("True"), paths

    return files.while_unchanged((all_match, digests, paths), ask, states)


def _stored(listing: Listing, combine: Callable[[list[str]], str], question: str = "") -> str:
    """A digest of the files' contents. The cache folder keeps it if it takes long to find."""
    asked, states = time.time_ns(), [state for _, _, state in listing]
    is_large = len(states) > _MANY or sum(state.size for state in states) > _LARGE
    # Some images zero all times, and then a patched file can have the very state of the original.
    is_dated = not any(state.ctime == state.mtime < _Y2K for state in states)
    memos = open_memos() if is_large and is_dated else None
    if memos is None:
        return combine(_contents(listing))
    lines = [f"{path} {a} {b} {c} {d} {name}" for name, path, (a, b, c, d) in listing]
    memo = digest(question + "\n".join(lines))
    if any(state.size > _PIECE for state in states):
        memo = digest(f"{memo} in pieces")  # release 0.1.0 hashed such files whole
    kept = memos.read_memo(memo)
    if kept[64:] == digest(memo.encode() + kept[:64]).encode():
        return kept[:64].decode()
    found = combine(_contents(listing))
    if files.are_settled(states, asked):
        memos.write_memo(memo, (found + digest(memo + found)).encode())
    return found


def _contents(listing: Listing) -> list[str]:
    """Large files are hashed in pieces on all cores, since a new host waits for this."""
    pieces = [_pieces(path, state.size) for _, path, state in listing]
    small = [each[0] for each in pieces if len(each) == 1]
    share = max(len(small) // _SMALL_THREADS + 1, 8 * _MANY)
    batches = [[piece] for each in pieces if len(each) > 1 for piece in each]
    batches += [small[start : start + share] for start in range(0, len(small), share)]
    hashed = dict(itertools.chain.from_iterable(_in_threads(batches)))
    return [
        hashed[each[0]] if len(each) == 1 else digest("".join(map(hashed.__getitem__, each)))
        for each in pieces
    ]


def _pieces(path: str, size: int) -> list[_Piece]:
    if size <= _PIECE:
        return [(path, 0, sys.maxsize)]
    return [(path, start, _PIECE) for start in range(0, size, _PIECE)]


def _in_threads(batches: list[list[_Piece]]) -> list[list[tuple[_Piece, str]]]:
    def work(batch: list[_Piece]) -> list[tuple[_Piece, str]]:
        return [(piece, files.hash_file(*piece)) for piece in batch]

    if (count := min(len(os.sched_getaffinity(0)), _MAX_THREADS, len(batches))) > 1:
        # At its limit of threads, or while it exits, the process hashes on this thread.
        with contextlib.suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(count) as pool:
                return list(pool.map(work, batches))
    return list(map(work, batches))


@functools.cache
def dist_infos(site: str) -> list[str]:
    return [name for name in files.names_in(site) if name.endswith(".dist-info")]


def site_of(folder: str) -> str | None:
    for _ in range(7):
        folder = os.path.dirname(folder)
        if dist_infos(folder):
            return folder
    return None
