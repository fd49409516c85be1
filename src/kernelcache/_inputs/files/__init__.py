"""Files by their state and their content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import operator
import os
import posix
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from kernelcache._host import environment
from kernelcache._model import pattern
from kernelcache._model.key import digest

# Timestamps are coarse, so a file this young can change again and keep them.
RACY_NS = 2_000_000_000
# Not `os.stat`, which is slower while a compile is observed.
_stat = posix.stat
_state_in = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class Signature(NamedTuple):
    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, status: os.stat_result) -> Signature:
        return tuple.__new__(cls, _state_in(status))

    @property
    def is_racy(self) -> bool:
        return abs(time.time_ns() - self.ctime) < RACY_NS


def signature(path: str) -> Signature | None:
    """None unless `path` is a regular file."""
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return None
    return Signature.of(status) if stat.S_ISREG(status.st_mode) else None


def signatures(paths: Iterable[str]) -> list[Signature] | None:
    """None unless all are regular files. No line of Python runs for each."""
    try:
        found = list(map(_stat, paths))
    except (OSError, ValueError):
        return None
    if not all(map(stat.S_ISREG, map(operator.attrgetter("st_mode"), found))):
        return None
    return list(map(tuple.__new__, itertools.repeat(Signature), map(_state_in, found)))


def has_any(paths: list[str]) -> bool:
    """Whether any is a regular file. It is quick where few exist."""
    try:
        there = itertools.compress(paths, map(posix.access, paths, itertools.repeat(os.F_OK)))
        return any(map(signature, there))
    except ValueError:  # a name with a NUL in it
        return any(map(signature, paths))


def _process_start() -> int:
    try:
        # Less the tick by which it may be too great. Python needs longer than one to start.
        age = environment.process_age() - 1 / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, IndexError):
        return 0
    return time.time_ns() - int(age * 1e9) if age >= 0 else 0


# Nothing was imported before this, so an older file is as it was when imported.
STARTED = _process_start()

_T = TypeVar("_T")
# Question -> the paths behind its answer, their states at that time, and the answer.
_answers: dict[object, tuple[Sequence[str], Sequence[Signature | None], Any]] = {}


def state(path: str) -> Signature | None:
    """Like `signature`, but of a folder too."""
    try:
        return Signature.of(_stat(path))
    except (OSError, ValueError):
        return None


def while_unchanged(
    question: object,
    ask: Callable[[], tuple[_T, Sequence[str]]],
    states: Sequence[Signature] | None = None,
) -> _T:
    """`ask` returns an answer and the paths that it read. It runs again when one has changed.

    A caller that has just taken the states of those paths passes them.
    """
    known = _answers.get(question)
    if known is not None and known[1] == (list(map(state, known[0])) if states is None else states):
        return cast("_T", known[2])
    asked = time.time_ns()
    answer, paths = ask()
    found = list(map(state, paths)) if states is None else states
    if are_settled(found, asked):
        _answers[question] = paths, found, answer
    return answer


def are_settled(states: Iterable[Signature | None], since: int) -> bool:
    """Whether any change to these files from the time `since` on must show in their states."""
    now = time.time_ns()
    new = [one for one in states if one and one.ctime > min(STARTED, since - RACY_NS)]
    if any(since - RACY_NS < one.ctime < now + RACY_NS for one in new):
        return False
    return not new or _writable_inodes(now // (RACY_NS // 2 or 1)).isdisjoint(o.inode for o in new)


@functools.lru_cache(maxsize=1)
def _writable_inodes(_period: int) -> set[int]:
    """Of the files that this process has mapped for writing.

    Only the first write to a page changes a file's times, and that makes it racy for two periods.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return {int(line.split()[4]) for line in maps if b" rw-s " in line}
    return set()


def computed(path: str, compute: Callable[[str], _T]) -> _T | None:
    """`compute(path)`, once for each state of the file. None unless it is a regular file."""
    return while_unchanged(
        (path, compute), lambda: (compute(path) if signature(path) else None, [path])
    )


def hash_file(path: str, start: int = 0, size: int = sys.maxsize) -> str:
    # A new host hashes thousands of headers, and a file object or a large buffer doubles that time.
    hashed, end, most = hashlib.sha256(), start + size, 1 << (16 if size == sys.maxsize else 20)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while start < end and (block := os.pread(descriptor, min(end - start, most), start)):
            hashed.update(block)
            start += len(block)
    finally:
        os.close(descriptor)
    return hashed.hexdigest()


def content_digest(path: str) -> str | None:
    return computed(path, hash_file)


# Code, then a string or a comment.
_PIECE = pattern(
    rb"([^\"'#]*)(?:("
    rb'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    rb"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    rb'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
    rb"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'"
    rb"|[\"'])|#[^\n]*|\Z)",
    re.DOTALL,
)


def code_digest(source: str | bytes, *, with_lines: bool = False) -> str:
    """Of Python source without its comments. Blank lines count only `with_lines`."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    pieces = _PIECE.findall(data)
    # From Python 3.12 on, an f-string may hold its own kind of quote. We then cut it short, and
    # may take its rest for a comment.
    if sys.version_info >= (3, 12) and any(
        string.count(b"{") > string.count(b"}") and before[-2:].lower().strip(b"r")[-1:] in b"ft"
        for before, string in pieces
        if b"{" in string and before[-1:].isalpha()
    ):
        return digest(data)
    code = b"".join([before + b"\0" if string else before for before, string in pieces])
    lines = map(bytes.rstrip, code.splitlines())
    kept = b"\n".join(lines if with_lines else filter(None, lines))
    return digest(kept + b"\0".join([string for _, string in pieces if string]))


def _hash_source(path: str) -> str:
    with open(path, "rb") as file:
        return code_digest(file.read())


def source_digest(path: str) -> str | None:
    """Of a Python file, without its comments and blank lines."""
    return computed(path, _hash_source)


_name_of = operator.attrgetter("name")


def below(
    root: str, skip: Callable[[str], bool] = lambda name: False, folders: list[str] | None = None
) -> Iterator[tuple[str, Signature]]:
    """The files in a folder, by relative path and in a fixed order. Links are followed.

    `folders` gets the path of each folder that was listed.
    """
    pending = [""]
    seen: set[str] = set()
    while pending:
        folder = pending.pop()
        if folders is not None:
            folders.append(os.path.join(root, folder))
        with os.scandir(os.path.join(root, folder)) as listing:
            items = sorted(listing, key=_name_of)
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


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or "."))
    except (OSError, ValueError):
        return []


def mapped() -> set[str]:
    """The files that this process has loaded. One that is gone ends with " (deleted)"."""
    with open("/proc/self/maps", "rb") as maps:
        return set(map(os.fsdecode, {line[line.find(b"/") : -1] for line in maps if b"/" in line}))


def loaded_with(name: str) -> list[str]:
    """The loaded libraries of that name, and those that they name, but for installed ones."""
    others = {path for path in mapped() if not path.startswith("/memfd:")}
    found = sorted(path for path in others if f"/{name}" in path)
    others = {p for p in others if "-packages/" not in p and not p.startswith(("/usr/", "/lib"))}
    for path in found:  # grows on the way
        if path in others and (at := signature(path)) and at.size < 64 << 20:
            with open(path, "rb") as file:
                data = file.read()
            for other in sorted(others - {*found}):
                stem, suffix, _ = os.path.basename(other).partition(".so")
                found += [other] if suffix and os.fsencode(f"\0{stem}.so") in data else []
    return found
