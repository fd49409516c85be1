"""The headers that a compile may read, found without running a preprocessor.

Conditions are ignored and every match in every folder counts, so it errs toward a miss.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelcache._core.errors import Unencodable
from kernelcache._core.key import digest
from kernelcache._sources import files, packages

# Printed IR escapes its quotes.
_INCLUDE = re.compile(r"""(?:#\s*include(?:_next)?|__has_include\s*\()\s*\\*["<]([^"<>\\\n]+)""")
_BY_MACRO = re.compile(r"#[ \t]*include[ \t]+[A-Z_]")
_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".cu")
_LIKE_A_HEADER = re.compile(rf"[\w./+-]+(?:{'|'.join(map(re.escape, _SUFFIXES))})\b")
# What lies here was installed by hand, so it is followed like a project's own.
LOCAL = "/usr/local/include"
# A folder with more is not a project's headers, and looking would cost as much as compiling.
_MAX_FILES = 20_000


class _Header(NamedTuple):
    digest: str
    includes: tuple[str, ...]
    has_macro: bool


def _parse(text: str) -> tuple[tuple[str, ...], bool]:
    has_macro = bool(_BY_MACRO.search(text))
    names = _INCLUDE.findall(text) + (_LIKE_A_HEADER.findall(text) if has_macro else [])
    return tuple(dict.fromkeys(names)), has_macro


def included(text: str) -> tuple[str, ...]:
    return _parse(text)[0] if "include" in text else ()


@functools.lru_cache(maxsize=8192)
def _read(path: str, _state: files.Signature) -> _Header:
    with open(path, "rb") as file:
        data = file.read()
    return _Header(digest(data), *_parse(data.decode("latin-1")))


def _header(path: str) -> _Header | None:
    state = files.signature(path)
    if state is None:
        return None
    return (_read.__wrapped__ if state.is_racy else _read)(path, state)


class Search:
    """`folders` are the user's, and are followed fully.

    In `system` folders only the named header counts, with the rest of its own library.
    """

    def __init__(self, folders: Sequence[str], system: Sequence[str] = ()) -> None:
        self._folders, self._system = folders, system
        self._shallow = {*system} - {*folders, LOCAL}
        self._seen: set[str] = set()
        self._found: dict[str, list[str]] = {}
        self._has_macro = False
        # Every name that was asked for, found or not.
        self.names: set[str] = set()

    def add_text(self, text: str, flags: str = "") -> None:
        if "include" in text:
            names, has_macro = _parse(text)
            self._has_macro |= has_macro
            self.add(names)
        if self._has_macro:
            self.add(_LIKE_A_HEADER.findall(flags))

    def add(self, names: Iterable[str]) -> None:
        # NVRTC and -include look in the working folder too.
        pending = [(name, ".") for name in names][::-1]
        while pending:
            name, beside = pending.pop()
            self.names.add(name)
            for folder in (beside, *self._folders, *self._system):
                path = os.path.join(folder, name)
                header = _header(path)
                if header is None or (real := os.path.realpath(path)) in self._seen:
                    continue
                self._seen.add(real)
                label = os.path.basename(name) if os.path.isabs(name) else name
                self._found.setdefault(f"file {label}", []).append(header.digest)
                inner = header.includes
                if folder in self._shallow and not os.path.isabs(name):
                    library = name.partition("/")[0] + "/"
                    inner = tuple(other for other in inner if other.startswith(library))
                else:
                    self._has_macro |= header.has_macro
                pending += [(other, os.path.dirname(path)) for other in reversed(inner)]

    def add_shadows(self, hidden_files: frozenset[str], hidden_folders: frozenset[str]) -> None:
        """A user's header that is named like the toolchain's may be included in its place."""
        for folder in filter(os.path.isdir, self._folders):
            for name in sorted(os.listdir(folder)):
                if name in hidden_folders and os.path.isdir(f"{folder}/{name}"):
                    self._add_whole(f"{folder}/{name}", f"file {name}/")
                elif name in hidden_files:
                    self.add([name])

    def _add_whole(self, folder: str, label: str, suffixes: tuple[str, ...] = ("",)) -> None:
        below = list(itertools.islice(files.below(folder), _MAX_FILES))
        if len(below) == _MAX_FILES:
            raise Unencodable(f"it may include any of the files in {folder}, which are too many")
        rows = [
            (name, f"{folder}/{name}", state) for name, state in below if name.endswith(suffixes)
        ]
        self._found.setdefault(label, []).append(packages.listing_digest(rows))

    def facts(self) -> dict[str, str]:
        if self._has_macro:  # a macro can spell any name
            self._has_macro = False
            for folder in filter(os.path.isdir, self._folders):
                self._add_whole(folder, "file that a macro may name", _SUFFIXES)
        return {label: digest("".join(found))[:32] for label, found in self._found.items()}


def reached(names: Iterable[str], through: str, folder: str) -> list[str]:
    """The headers in `folder` that the names lead to, directly or by those in `through`."""
    folder, pending = os.path.normpath(folder), [(name, through) for name in names]
    seen: set[str] = set()
    while pending:
        name, beside = pending.pop()
        for base in (beside, through, folder):
            path = os.path.normpath(os.path.join(base, name))
            if path not in seen and (header := _header(path)):
                seen.add(path)
                pending += [(other, os.path.dirname(path)) for other in header.includes]
    return sorted(path[len(folder) + 1 :] for path in seen if path.startswith(f"{folder}/"))
