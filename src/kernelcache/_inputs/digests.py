"""Digests of large files and of many files. The cache folder keeps them for later processes."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Protocol

from kernelcache._base.key import digest
from kernelcache._inputs import files

# A name for the digest, a path and the state of the file there.
Listing = list[tuple[str, str, files.Signature]]
# Less than this is quicker to hash than to look up.
_LARGE, _MANY = 1 << 20, 32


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


def of_listing(listing: Listing) -> str:
    memo = digest(
        "\n".join(f"{path} {a} {b} {c} {d} {name}" for name, path, (a, b, c, d) in listing)
    )
    if memo in _known:
        return _known[memo]
    is_large = len(listing) > _MANY or sum(state.size for _, _, state in listing) > _LARGE
    memos = open_memos() if is_large else None
    kept = memos.read_memo(memo).decode("latin-1") if memos else ""
    if kept[64:] == digest(memo + kept[:64]):
        return _known.setdefault(memo, kept[:64])
    is_racy = any(state.is_racy for _, _, state in listing)
    found = digest("\n".join(f"{name} {_content(path, state)}" for name, path, state in listing))
    if not is_racy:
        _known[memo] = found
        if memos:
            memos.write_memo(memo, (found + digest(memo + found)).encode())
    return found


def _content(path: str, state: files.Signature) -> str:
    """A wheel's RECORD vouches for a large file of the right size that is no newer than it."""
    site = site_of(path) if state.size > _LARGE else None
    if site:
        relative = os.path.relpath(path, site)
        hint = relative.partition("/")[0][:3]
        for info in sorted(dist_infos(site), key=lambda name: hint not in name.lower()):
            with contextlib.suppress(OSError, ValueError):
                record = f"{site}/{info}/RECORD"
                with open(record, encoding="utf-8") as file:
                    _, found, rest = f"\n{file.read()}".partition(f"\n{relative},sha256=")
                if found:
                    hashed, size = rest.partition("\n")[0].split(",")
                    if int(size) == state.size and state.mtime <= os.stat(record).st_mtime_ns:
                        return base64.urlsafe_b64decode(hashed + "=").hex()
                    break
    return files.content_digest(path) or ""


@functools.cache
def dist_infos(site: str) -> list[str]:
    return [name for name in files.names_in(site) if name.endswith(".dist-info")]


def site_of(folder: str) -> str | None:
    for _ in range(7):
        folder = os.path.dirname(folder)
        if dist_infos(folder):
            return folder
    return None
