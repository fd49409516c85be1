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
from typing import NamedTuple

from kernelcache._host.collector import collector_paused
from kernelcache._inputs import files
from kernelcache._inputs.files import digests
from kernelcache._inputs.kinds import (
    EXISTS,
    FILE,
    HEADER_SUFFIXES,
    HEADERS,
    SPELLING,
    STATUS,
    TREE,
    Origin,
    headers_below,
)
from kernelcache._inputs.manifest import Manifest, in_one_look
from kernelcache._inputs.programs import assembly, macros
from kernelcache._model import pattern

_SPELLINGS = (
    *(("\r\n", "\n"), ("\r", "\n"), ("\f", " "), ("\v", " "), ("\ufeff", "")),
    *(("??/", "\\"), ("??=", "#"), ("%:", "#")),
)
_CONTINUED = pattern(r"\\[ \t]*\n")
_COMMENT = pattern(r"/\*.*?\*/", re.DOTALL)
_COMMENTED = pattern(
    r"#[ \t]*(?:(?:inc|imp|emb|def|if|elif)[^\n]*?)?/\*.*?\*/(?:/\*.*?\*/|[^\n])*", re.DOTALL
)
# A pattern that starts with fixed text is ten times as fast, so each start has its own.
_INCLUDES = [
    pattern(start + r"""\s*\\?(["<])([^"<>\\\n]+)""")
    for start in (
        r"#\s*(?:include(?:_next)?|import|embed)",
        r"__has_(?:include(?:_next)?|embed)\s*\(",
        r"#[ \t]*(?:el)?if\b[^\n\"<]*\w\(",  # a macro of any name may wrap that test
    )
]
_BY_MACRO = pattern(
    r"#[ \t]*(?:include(?:_next)?|embed)[ \t]+([A-Za-z_].*?)[ \t]*(?:(?:[ \t]/\*|//).*)?$",
    re.MULTILINE,
)
# A test for a header that a macro names, also through a wrapper such as `_CCCL_HAS_INCLUDE`.
_TESTED = [
    pattern(start + r"\s*\(\s*([A-Za-z_]\w*(?:\((?:[^()\n]|\([^()\n]*\))*\))?)\s*\)")
    for start in ("has_(?:include(?:_next)?|embed)", "HAS_(?:INCLUDE(?:_NEXT)?|EMBED)")
]
_WRAPPER = pattern(r"\s*#\s*define\s+\w*(?:\(|$)")
_LIKE_A_HEADER = pattern(rf"[\w./+-]+(?:{'|'.join(map(re.escape, HEADER_SUFFIXES))})\b")
# With a line number beside it, a file's path is part of a message.
_OWN_PATH = pattern(
    r"__(?:FILE__|BASE_FILE__|builtin_FILE)(?![^;]{0,80}(?:__LINE__|__builtin_LINE))"
)
_OF_LOCATION = pattern(r"file_name\b(?![^;]{0,80}\bline\s*\()")  # of `std::source_location`
_ONCE = pattern(r"pragma[ \t]+once")
# Below the folder above a compiler's own.
_SYSTEM = (
    *("local/include", "include", "include/*-linux-gnu", "include/cccl", "include/c++/*"),
    *("include/*-linux-gnu/c++/*", "lib*/gcc/*/*/include", "lib*/gcc/*/*/include/c++"),
    *("lib*/gcc/*/*/include/c++/*-linux-gnu", "lib*/clang/*/include", "*/sysroot/usr/include"),
)
# Where conda installs headers.
_OF_ENVIRONMENT = tuple(
    f"{home}/{name}/" for home in (sys.prefix, sys.base_prefix) for name in ("include", "targets")
)
# A folder with one of these, or a folder in that, is the CUDA toolkit's or Python's.
_MARKS = ("cuda_runtime.h", "../cuda_runtime.h", "Python.h")


class Directives(NamedTuple):
    """What one file's text says to the preprocessor."""

    names: list[tuple[bool, str]]  # each with whether it is in quotes
    by_macro: Sequence[str] = ()  # what follows each #include that spells no name
    definitions: Sequence[macros.Macro] = ()
    uses_own_path: bool = False
    is_read_once: bool = False
    uses_own_time: bool = False
    assembled: Sequence[str] = ()  # the files that its assembly reads: see `assembly.files_in`


def _as_preprocessed(text: str) -> str:
    """With continued lines joined, and then once more each directive that holds a comment, without.

    Removing every comment would take a lexer, since a string may look like the start of one.
    """
    for other, usual in _SPELLINGS:
        text = text.replace(other, usual)
    text = _CONTINUED.sub("", text)
    commented = (found for found in _COMMENTED.finditer(text) if _starts_line(text, found.start()))
    return "\n".join([text, *(_COMMENT.sub(" ", found[0]) for found in commented)])


def _starts_line(text: str, at: int) -> bool:
    before = text[text.rfind("\n", 0, at) + 1 : at].strip()
    return not before or before.endswith("*/")


def _parsed(text: str) -> Directives:
    text = _as_preprocessed(text)
    by_macro = [found[1] for found in _BY_MACRO.finditer(text) if _starts_line(text, found.start())]
    names = [(mark == '"', name) for one in _INCLUDES for mark, name in one.findall(text)]
    names += [(True, name) for name in _LIKE_A_HEADER.findall(text)] if by_macro else []
    for found in (found for one in _TESTED for found in one.finditer(text)):
        # In a wrapper's own definition, the name is only a parameter.
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        by_macro.append(macros.ANY if _WRAPPER.match(line) else found[1])
    has_path = _OWN_PATH.search(text) or ("source_location" in text and _OF_LOCATION.search(text))
    marks = bool(has_path), bool(_ONCE.search(text)), "__TIMESTAMP__" in text
    assembled = assembly.files_in(text)
    names += [(True, name) for name in assembled if name]
    return Directives([*dict.fromkeys(names)], by_macro, macros.defined_in(text), *marks, assembled)


def _read(path: str) -> Directives:
    with open(path, "rb") as file:
        data = file.read()
    # A flag may name a program, as -ccbin does.
    return Directives([]) if data.startswith(b"\x7fELF") else _parsed(os.fsdecode(data))


def outline(text: str) -> str:
    """Only the lines that decide which headers are read."""
    found = _parsed(text)
    lines = [f'#include "{n}"' if is_quoted else f"#include <{n}>" for is_quoted, n in found.names]
    lines += [f"#include {use}" for use in found.by_macro]
    lines += [f'.incbin "{name}"' for name in found.assembled]
    # Kernels often differ only in their numbers, and should share one search.
    defined = (one for one in found.definitions if found.by_macro or not one.body[0].isdigit())
    return "\n".join(
        [*lines, *(f"#define {one.name}{one.parameters} {one.body}" for one in defined)]
    )


def as_source(included: Sequence[str], words: Sequence[str]) -> str:
    """The text that the flags -include and -D stand for. Any header in a -D value may be read."""
    given = re.findall(r"(?:^|[\s,=])(?:-D|--define-macro=?)\s*(\w+)=(.*)", "\n".join(words))
    names = [*included, *(name for _, value in given for name in _LIKE_A_HEADER.findall(value))]
    lines = [f"#define {name} {value}" for name, value in given]
    return "\n".join([*lines, *(f'#include "{name}"' for name in names)])


def label(name: str, origin: str) -> str:
    return f"toolchain file {name}" if origin == Origin.TOOLCHAIN else f"file {name}"


def system_folders(homes: Iterable[str]) -> list[str]:
    """Where compilers that are installed in these folders look by themselves."""
    patterns = (f"{glob.escape(home)}/{pattern}" for home in homes for pattern in _SYSTEM)
    return [*dict.fromkeys(path for pattern in patterns for path in sorted(glob.glob(pattern)))]


def _is_installed(path: str) -> bool:
    if "-packages/" in path or path.startswith(("/usr/include", "/usr/lib", "/usr/local/cuda")):
        return True
    if path.replace("/./", "/").startswith(_OF_ENVIRONMENT):
        return True
    # As `pip install --target` leaves a package.
    site = _site_of(path.partition("/./")[0])
    return site is not None and path[len(site) + 1 :].partition("/")[0] in sys.modules


_site_of = functools.lru_cache(256)(digests.site_of)


class HeaderSearch:
    """Adds headers to a manifest. `folders` are those that flags and variables name."""

    def __init__(
        self,
        manifest: Manifest,
        folders: Sequence[str],
        system: Sequence[str],
        cwd: str,
        in_assembly: assembly.Search,
    ) -> None:
        self._cwd, self._assembly = cwd, in_assembly
        by_real_path = {os.path.realpath(f): f for f in reversed((*folders, *system))}
        self._manifest, self._folders = manifest, list(by_real_path.values())[::-1]
        real_system = set(map(os.path.realpath, system))
        self._toolchain = tuple(
            f"{folder}/"
            for real, folder in by_real_path.items()
            if real in real_system or any(os.path.isfile(f"{real}/{mark}") for mark in _MARKS)
        )
        self._named = [f for f in self._folders if f"{f}/" not in self._toolchain]
        self._own = [f for f in self._named if not _is_installed(f"{f}/")]
        self._seen: set[object] = set()
        self._own_files: dict[str, Directives] = {}
        self._own_texts: list[Directives] = []
        self._by_content: dict[str, str] = {}
        self._definitions: dict[str, set[macros.Macro]] = {}
        # What follows each such #include, the folder of its file, and whether that is the user's.
        self._by_macro: dict[tuple[str, str, bool], None] = {}
        # Most names are looked for in vain, and in a folder that lacks even their first part.
        self._is_folder = functools.cache(
            lambda folder, top: os.path.isdir(os.path.join(folder, top))
        )

    def add_file(self, path: str) -> None:
        if found := files.computed(path, _read):
            self._own_files[path] = found
            self._assembly.add_file(path, is_projects=not _is_installed(path))
            self._add(found, os.path.dirname(path))

    def add_text(self, text: str, folder: str) -> None:
        self._assembly.add_text(text)
        self._own_texts.append(found := _parsed(text))
        self._add(found, folder)

    def _add(self, first: Directives, start: str) -> None:
        with in_one_look(), collector_paused():
            self._follow(first, start)
        self._add_own_paths()
        if self._assembly.may_hide_a_file():
            self._manifest.untracked.append("macros in its assembly may read a file")

    def _follow(self, first: Directives, start: str) -> None:
        pending = [(first, start, True)]
        self._add_precompiled(first.names, start)
        while pending:
            found, beside, is_own = pending.pop()
            for definition in found.definitions:
                self._definitions.setdefault(definition.name, set()).add(definition)
            # A library's wrapper is found by its name where it is used.
            uses = [use for use in found.by_macro if is_own or use != macros.ANY]
            self._by_macro |= dict.fromkeys((use, beside, is_own) for use in uses)
            if "" in found.assembled:
                self._manifest.untracked.append("a macro names a file for .incbin or .include")
            elif found.assembled:  # the assembler looks in the working folder first
                pending.append((Directives([(True, n) for n in found.assembled]), self._cwd, True))
            # A project's macro may be defined in ways that we do not follow.
            others = self._all_headers(beside) if found.by_macro and is_own else []
            for is_quoted, name in (*found.names, *others):
                folders = [beside] if is_quoted else []
                folders += self._folders if self._is_new(name) else ()
                for folder in folders:
                    is_users = (
                        folder in self._own or (is_own and folder == beside) or name[0] == "/"
                    )
                    if inner := self._add_header(folder, name, is_users):
                        path = os.path.join(folder, name)
                        pending.append((inner, os.path.dirname(path), is_users))
            pending = pending or self._named_by_macros()

    def _add_header(self, folder: str, name: str, is_users: bool) -> Directives | None:
        """Returns its directives if it exists and is new."""
        top = name.partition("/")[0] if "/" in name else ""
        if top and not self._is_folder(folder, top):
            # One input for all the names below it: torch's headers have thousands.
            if (is_users or folder in self._named) and self._is_new((folder, top, "")):
                self._manifest.add(EXISTS, os.path.join(folder, top), f"folder {top}")
            return None
        if not self._is_new((path := os.path.join(folder, name),)):
            return None
        state = files.signature(path)
        if state or is_users or folder in self._named:
            shown = os.path.basename(name) if name[0] == "/" else name
            origin = self._origin(folder, path, is_users)
            content = self._manifest.add(FILE, path, label(shown, origin), origin)
            if content and origin == Origin.PROJECT:
                self._add_if_twin(os.path.normpath(path), content)
        if not (state and self._is_new(state) and (found := files.computed(path, _read))):
            return None
        if is_users and not _is_installed(path):
            self._own_files[path] = found
        self._assembly.add_file(path, is_projects=origin == Origin.PROJECT)
        return found

    def _add_precompiled(self, names: Iterable[tuple[bool, str]], beside: str) -> None:
        """gcc and clang read one in place of a header that the source or a flag includes.

        gcc takes it from any folder of the search, even from one that lacks the header.
        """
        for is_quoted, name in names:
            for folder in [beside] * is_quoted + self._folders:
                # clang looks for one only beside a header that a flag includes, which has quotes.
                for end in (".gch", ".pch") if is_quoted else (".gch",):
                    path = os.path.join(folder, name + end)
                    origin = self._origin(folder, path, is_users=folder == beside)
                    if self._manifest.add(EXISTS, path, origin=origin):
                        self._manifest.add(TREE if os.path.isdir(path) else FILE, path, "", origin)

    def _add_if_twin(self, path: str, content: str) -> None:
        """For `#pragma once`, two equal files are one if their times agree, or their inodes."""
        first = self._by_content.setdefault(content, path)
        if first != path and (found := files.computed(path, _read)) and found.is_read_once:
            for one, field in itertools.product((first, path), ("st_mtime", "st_ino")):
                self._manifest.add(STATUS[field], one, f"the copies of {os.path.basename(one)}")

    def _add_own_paths(self) -> None:
        """Code that knows its own path can read a file beside it, so its binary cannot move.

        A macro tells the path or the time of whichever file it is used in.
        """
        every = (*self._own_files.values(), *self._own_texts)
        for path in self._own_files if any(one.uses_own_path for one in every) else ():
            name = f"the path of {os.path.basename(path)}, whose code uses __FILE__,"
            self._manifest.add(SPELLING, path, name)
        for path in self._own_files if any(one.uses_own_time for one in every) else ():
            self._manifest.add(STATUS["st_mtime"], path, f"the mtime of {os.path.basename(path)}")

    def _named_by_macros(self) -> list[tuple[Directives, str, bool]]:
        """The names that are new, now that more definitions are known."""
        pending = []
        for use, beside, is_own in self._by_macro:
            names = macros.headers_named(use, self._definitions)
            if names is None and self._is_new((beside, "", "")):  # as in Boost: count the library
                above = [f for f in self._folders if f"{beside}/".startswith(f"{f}/")] or [beside]
                top = beside[len(above[-1]) :].strip("/").partition("/")[0]
                origin = self._origin(above[-1], beside, is_own)
                self._manifest.add(TREE, os.path.join(above[-1], top), f"folder {top}", origin)
            if new := [name for name in names or () if self._is_new((beside, name))]:
                pending.append((Directives(new), beside, is_own))
                self._add_precompiled(new if is_own else (), beside)
        return pending

    def _origin(self, folder: str, path: str, is_users: bool) -> str:
        if not is_users and self._is_toolchains(folder):
            return Origin.TOOLCHAIN
        return Origin.PACKAGE if _is_installed(path) else Origin.PROJECT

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
            if (names := headers_below(root)) is None:
                self._manifest.untracked.append(f"a macro may include any file in {root}")
                return []
            found += [(True, name) for name in names]
            self._manifest.add(HEADERS, root, "the list of headers that a macro may name")
        return found
