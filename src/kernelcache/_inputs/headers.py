"""The headers that a compile may read, found without running a preprocessor.

Conditions are ignored, and a name counts in every folder, present or absent. So a header in a
branch that is off costs a miss, and a new header that hides an old one is noticed.
"""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from kernelcache._inputs import files
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.states import FILE, FOLDER

_INCLUDE = re.compile(
    r"""(?:#\s*(?:include(?:_next)?|embed)|__has_include\s*\(|\.incbin)\s*\\?(["<])([^"<>\\\n]+)"""
)
_BY_MACRO = re.compile(r"^[ \t]*#[ \t]*include[ \t]+[A-Za-z_]", re.MULTILINE)
_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".cu")
_LIKE_A_HEADER = re.compile(rf"[\w./+-]+(?:{'|'.join(map(re.escape, _SUFFIXES))})\b")
# Below the folder above a compiler's own.
_SYSTEM = (
    *("local/include", "include", "include/*-linux-gnu", "include/cccl", "include/c++/*"),
    *("include/*-linux-gnu/c++/*", "lib*/gcc/*/*/include", "lib*/gcc/*/*/include/c++"),
    *("lib*/gcc/*/*/include/c++/*-linux-gnu", "lib*/clang/*/include", "*/sysroot/usr/include"),
)
# A folder with more is not a project's headers, and looking would cost as much as compiling.
_MAX_FILES = 20_000

# Each name with whether it is in quotes, and whether a macro spells another.
_Includes = tuple[list[tuple[bool, str]], bool]


def _parse(text: str) -> _Includes:
    has_macro = bool(_BY_MACRO.search(text))
    names = [(mark == '"', name) for mark, name in _INCLUDE.findall(text)]
    names += [(True, name) for name in _LIKE_A_HEADER.findall(text)] if has_macro else []
    return list(dict.fromkeys(names)), has_macro


def _read(path: str) -> _Includes:
    with open(path, encoding="latin-1") as file:
        return _parse(file.read())


def system_folders(homes: Iterable[str]) -> list[str]:
    """Where compilers that are installed in these folders look by themselves."""
    patterns = (f"{glob.escape(home)}/{pattern}" for home in homes for pattern in _SYSTEM)
    return [*dict.fromkeys(path for pattern in patterns for path in sorted(glob.glob(pattern)))]


def _is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(("/usr/include", "/usr/lib", "/usr/local/cuda"))


class Search:
    """Adds headers to a manifest. `folders` are those that flags and variables name."""

    def __init__(self, manifest: Manifest, folders: Sequence[str], system: Sequence[str]) -> None:
        self._manifest, self._folders = manifest, list(dict.fromkeys((*folders, *system)))
        self._own = [f for f in folders if f not in system and not _is_installed(f"{f}/")]
        self._seen: set[object] = set()

    def add_file(self, path: str) -> None:
        if includes := files.computed(path, _read):
            self._follow(includes, os.path.dirname(path))

    def add_text(self, text: str, folder: str) -> None:
        self._follow(_parse(text), folder)

    def _follow(self, first: _Includes, start: str) -> None:
        pending = [(first, start, True)]
        while pending:
            (names, has_macro), beside, is_own = pending.pop()
            if has_macro and is_own:  # it can spell any name
                names = [*names, *self._all_headers(beside)]
            for is_quoted, name in names:
                folders = [beside] if is_quoted else []
                folders += self._folders if self._is_new(name) else ()
                for folder in folders:
                    path, is_named = os.path.join(folder, name), folder in self._own
                    is_users = is_named or (is_own and folder == beside) or name[0] == "/"
                    if not self._is_new((path,)):
                        continue
                    state = files.signature(path)
                    if state or is_users:
                        label = os.path.basename(name) if name[0] == "/" else name
                        self._manifest.add(FILE, path, f"file {label}")
                    if state and self._is_new(state) and (inner := files.computed(path, _read)):
                        pending.append((inner, os.path.dirname(path), is_users))

    def _is_new(self, thing: object) -> bool:
        count = len(self._seen)
        self._seen.add(thing)
        return len(self._seen) > count

    def _all_headers(self, beside: str) -> list[tuple[bool, str]]:
        found = []
        for folder in filter(self._is_new, [(folder, "") for folder in (beside, *self._own)]):
            root = folder[0] or "."
            below = files.below(root) if os.path.isdir(root) else ()
            names = [name for name, _ in itertools.islice(below, _MAX_FILES)]
            if len(names) == _MAX_FILES:
                self._manifest.untracked.append(f"a macro may include any file in {root}")
                return []
            found += [(True, name) for name in names if name.endswith(_SUFFIXES)]
            for inner in {os.path.dirname(name) for _, name in found}:
                self._manifest.add(FOLDER, os.path.join(root, inner))
        return found
