"""The headers that a compile may read, found without running a preprocessor.

Conditions are ignored, and a name counts in every folder, present or absent. So a header in a
branch that is off costs a miss, and a new header that hides an old one is noticed.
"""

from __future__ import annotations

import functools
import glob
import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence

from kernelcache._inputs import files
from kernelcache._inputs.absent import TOOLCHAIN_FILE
from kernelcache._inputs.files import digests
from kernelcache._inputs.kinds import EXISTS, FILE, HEADER_SUFFIXES, HEADERS
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.patterns import pattern

# A pattern that starts with fixed text is ten times as fast, so each start has its own.
_INCLUDES = [
    pattern(start + r"""\s*\\?(["<])([^"<>\\\n]+)""")
    for start in (r"#\s*(?:include(?:_next)?|embed)", r"__has_include\s*\(", r"\.incbin")
]
_BY_MACRO = pattern(r"#[ \t]*include[ \t]+[A-Za-z_]")
_LIKE_A_HEADER = pattern(rf"[\w./+-]+(?:{'|'.join(map(re.escape, HEADER_SUFFIXES))})\b")
# Below the folder above a compiler's own.
_SYSTEM = (
    *("local/include", "include", "include/*-linux-gnu", "include/cccl", "include/c++/*"),
    *("include/*-linux-gnu/c++/*", "lib*/gcc/*/*/include", "lib*/gcc/*/*/include/c++"),
    *("lib*/gcc/*/*/include/c++/*-linux-gnu", "lib*/clang/*/include", "*/sysroot/usr/include"),
)
# A folder with one of these, or a folder in that, is the CUDA toolkit's or Python's.
_MARKS = ("cuda_runtime.h", "../cuda_runtime.h", "Python.h")
# A folder with more is not a project's headers, and looking would cost as much as compiling.
_MAX_FILES = 20_000

# Each name with whether it is in quotes, and whether a macro spells another.
Includes = tuple[list[tuple[bool, str]], bool]


def includes_in(text: str) -> Includes:
    starts = (found.start() for found in _BY_MACRO.finditer(text))
    has_macro = any(not text[text.rfind("\n", 0, at) + 1 : at].strip() for at in starts)
    names = [(mark == '"', name) for one in _INCLUDES for mark, name in one.findall(text)]
    names += [(True, name) for name in _LIKE_A_HEADER.findall(text)] if has_macro else []
    return list(dict.fromkeys(names)), has_macro


def _read(path: str) -> Includes:
    with open(path, encoding="latin-1") as file:
        return includes_in(file.read())


def named_in_definitions(flags: str) -> list[str]:
    """The headers that flags such as -DCONFIG="a.h" may have a macro include."""
    values = re.findall(r"-D\s*\w+=(.*)", flags)
    return [name for value in values for name in _LIKE_A_HEADER.findall(value)]


def system_folders(homes: Iterable[str]) -> list[str]:
    """Where compilers that are installed in these folders look by themselves."""
    patterns = (f"{glob.escape(home)}/{pattern}" for home in homes for pattern in _SYSTEM)
    return [*dict.fromkeys(path for pattern in patterns for path in sorted(glob.glob(pattern)))]


def is_installed(path: str) -> bool:
    if "-packages/" in path or path.startswith(("/usr/include", "/usr/lib", "/usr/local/cuda")):
        return True
    # As `pip install --target` leaves a package.
    site = _site_of(path.partition("/./")[0])
    return site is not None and path[len(site) + 1 :].partition("/")[0] in sys.modules


_site_of = functools.lru_cache(256)(digests.site_of)


class Search:
    """Adds headers to a manifest. `folders` are those that flags and variables name."""

    def __init__(self, manifest: Manifest, folders: Sequence[str], system: Sequence[str]) -> None:
        by_real_path = {os.path.realpath(f): f for f in reversed((*folders, *system))}
        self._manifest, self._folders = manifest, list(by_real_path.values())[::-1]
        real_system = set(map(os.path.realpath, system))
        self._toolchain = tuple(
            f"{folder}/"
            for real, folder in by_real_path.items()
            if real in real_system or any(os.path.isfile(f"{real}/{mark}") for mark in _MARKS)
        )
        self._named = [f for f in self._folders if f"{f}/" not in self._toolchain]
        self._own = [f for f in self._named if not is_installed(f"{f}/")]
        self._seen: set[object] = set()
        # Most names are looked for in vain, and in a folder that lacks even their first part.
        self._is_folder = functools.cache(
            lambda folder, top: os.path.isdir(os.path.join(folder, top))
        )

    def add_file(self, path: str) -> None:
        if includes := files.computed(path, _read):
            self.add_includes(includes, os.path.dirname(path))

    def add_text(self, text: str, folder: str) -> None:
        self.add_includes(includes_in(text), folder)

    def add_includes(self, first: Includes, start: str) -> None:
        pending = [(first, start, True)]
        while pending:
            (names, has_macro), beside, is_own = pending.pop()
            if has_macro and is_own:  # it can spell any name
                names = [*names, *self._all_headers(beside)]
            for is_quoted, name in names:
                folders = [beside] if is_quoted else []
                folders += self._folders if self._is_new(name) else ()
                top = name.partition("/")[0] if "/" in name else ""
                for folder in folders:
                    is_users = (
                        folder in self._own or (is_own and folder == beside) or name[0] == "/"
                    )
                    if top and not self._is_folder(folder, top):
                        # One input for all the names below it: torch's headers have thousands.
                        if (is_users or folder in self._named) and self._is_new((folder, top, "")):
                            self._manifest.add(EXISTS, os.path.join(folder, top), f"folder {top}")
                        continue
                    if not self._is_new((path := os.path.join(folder, name),)):
                        continue
                    state = files.signature(path)
                    if state or is_users or folder in self._named:
                        is_toolchains = not is_users and self._is_toolchains(folder)
                        shown = os.path.basename(name) if name[0] == "/" else name
                        label = (TOOLCHAIN_FILE if is_toolchains else "file ") + shown
                        self._manifest.add(FILE, path, label)
                    if state and self._is_new(state) and (inner := files.computed(path, _read)):
                        pending.append((inner, os.path.dirname(path), is_users))

    def _is_toolchains(self, folder: str) -> bool:
        return folder not in self._named and f"{folder}/".startswith(self._toolchain)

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
            found += [(True, name) for name in names if name.endswith(HEADER_SUFFIXES)]
            for inner in {os.path.dirname(name) for _, name in found}:
                label = f"the list of headers that a macro may name in {inner or 'its folder'}"
                self._manifest.add(HEADERS, os.path.join(root, inner), label)
        return found
