"""Digests of files, and whether loaded code still matches its file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelcache._core.key import digest
from kernelcache._sources import bytecode

# Timestamps are coarse, so a file this young can change again and keep them.
RACY_NS = 2_000_000_000


class Signature(NamedTuple):
    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, status: os.stat_result) -> Signature:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_racy(self) -> bool:
        return abs(time.time_ns() - self.ctime) < RACY_NS


def signature(path: str) -> Signature | None:
    """None unless `path` is a regular file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return Signature.of(status) if stat.S_ISREG(status.st_mode) else None


_CLOCK_BOOTTIME = 7  # conda's Pythons lack the name


def _process_start() -> int:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
        age = time.clock_gettime_ns(_CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, IndexError):
        return 0
    return time.time_ns() - age if age >= 0 else 0


# Nothing was imported before this, so an older file is as it was when imported.
STARTED = _process_start()

_digests: dict[tuple[str, object], tuple[Signature, str]] = {}


def _memoised(path: str, compute: Callable[[str], str]) -> str | None:
    now = signature(path)
    if now is None:
        return None
    known = _digests.get((path, compute))
    if known is not None and known[0] == now:
        return known[1]
    is_racy, found = now.is_racy, compute(path)
    if not is_racy:
        _digests[path, compute] = (now, found)
    return found


def hash_file(path: str) -> str:
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def content_digest(path: str) -> str | None:
    return _memoised(path, hash_file)


# Code, then a string or a comment.
_PIECE = re.compile(
    rb"([^\"'#]*)(?:("
    rb'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    rb"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    rb'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
    rb"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'"
    rb"|[\"'])|#[^\n]*|\Z)",
    re.DOTALL,
)


def _hash_source(path: str) -> str:
    with open(path, "rb") as file:
        pieces = _PIECE.findall(file.read())
    code = b"".join([before + b"\0" if string else before for before, string in pieces])
    lines = filter(None, map(bytes.rstrip, code.splitlines()))
    return digest(b"\n".join(lines) + b"\0".join([string for _, string in pieces if string]))


def source_digest(path: str) -> str | None:
    """Of a Python file, without its comments and blank lines."""
    return _memoised(path, _hash_source)


def below(
    root: str, skip: Callable[[str], bool] = lambda name: False
) -> Iterator[tuple[str, Signature]]:
    """The files in a folder, by relative path and in a fixed order. Links are followed."""
    pending = [""]
    seen: set[str] = set()
    while pending:
        folder = pending.pop()
        with os.scandir(os.path.join(root, folder)) as listing:
            items = sorted(listing, key=lambda item: item.name)
        for item in items:
            if item.name in ("__pycache__", ".git") or skip(item.name):
                continue
            if item.is_file():
                yield folder + item.name, Signature.of(item.stat())
            elif item.is_dir() and (not item.is_symlink() or _first(seen, item.path)):
                pending.append(f"{folder}{item.name}/")


def _first(seen: set[str], link: str) -> bool:
    target = os.path.realpath(link)
    is_first = target not in seen
    seen.add(target)
    return is_first


def still_matches(scan: bytecode.Scan, now: Signature, was_read: bool) -> bool:
    """Whether loaded code is what its file says now.

    A DSL reads the file again when it first traces a function, so the two must agree.
    `was_read` says that it has done so already, at a time that we do not know.
    """
    if scan.vouched != now:
        code = scan.code
        is_untouched = scan.vouched is None and now.ctime < STARTED
        if not is_untouched and (
            was_read or (scan.digest, code.co_firstlineno) not in _compiled(code.co_filename, now)
        ):
            return False
        scan.vouched = now
    return True


@functools.lru_cache(maxsize=64)
def _compiled(path: str, _state: Signature) -> set[tuple[str, int]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with open(path, "rb") as file:
            module = compile(file.read(), path, "exec", dont_inherit=True)
        return {
            (bytecode.Scan(code).digest, code.co_firstlineno) for code in bytecode.nested(module)
        }
    return set()
