"""The folders and files that a compiler's flags name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

_FOLDER = ("-isystem", "-iquote", "-idirafter", "-I", "--include-path", "--system-include")
_HEADER = ("-include", "-imacros", "--pre-include")
_LIBRARY_FOLDER = ("-L", "--library-path")
_MORE_FLAGS = ("@", "-optf", "--options-file")
# It may stand inside another option, as in -Xcompiler=-Wall,-Ifolder. nvcc takes lists too.
_PATH_OPTION = re.compile(
    rf"""(?<![^\s,="'])({"|".join((*_FOLDER, *_LIBRARY_FOLDER, *_HEADER, *_MORE_FLAGS))})"""
    r"""([=\s]*)("[^"]+"|'[^']+'|[^\s,"']+(?:,[^-\s,"'][^\s,"']*)*)"""
)
_IN_DEFINITION = re.compile(r"""(?<![^\s,=])-D\s*\w+=[^\s"']*(?:["'][^"'\n]*)?\Z""")
_LIBRARY = re.compile(r"(?<![^\s,=])-l\s*(:?)([\w.+-]+)")
_INPUT = re.compile(r"""[^\s,="']+\.(?:a|o|so|c|cc|cpp|cu|ptx|cubin|bc)(?:\.\d+)*(?![^\s,"'])""")


def _paths(match: re.Match[str]) -> list[str]:
    return [match[3][1:-1]] if match[3][0] in "\"'" else match[3].split(",")


def with_paths(text: str, change: Callable[[str], str]) -> str:
    """The flags with `change` applied to each path. A path inside a -D is part of the code."""

    def changed(match: re.Match[str]) -> str:
        if _IN_DEFINITION.search(text, 0, match.start()):
            return match[0]
        quote = match[3][0] if match[3][0] in "\"'" else ""
        paths = ",".join(change(path) for path in _paths(match))
        return f"{match[1]}{match[2]}{quote}{paths}{quote}"

    return _PATH_OPTION.sub(changed, text)


class Flags:
    """`text` includes the flags in option files, and `files` are those and what gets linked."""

    def __init__(self, text: str, cwd: str, library_folders: list[str]) -> None:
        self.text, self._cwd = text, cwd
        self.folders: list[str] = []
        self.headers: list[str] = []
        self.files: list[str] = []
        self._library_folders = library_folders
        self._read(text)
        self.files += [os.path.join(cwd, path) for path in _INPUT.findall(self.text)]
        for is_exact, name in _LIBRARY.findall(self.text):
            names = [name] if is_exact else [f"lib{name}.so", f"lib{name}.a"]
            paths = [f"{folder}/{name}" for folder in self._library_folders for name in names]
            # The driver's library differs on each host, and is only linked by name.
            self.files += paths if name != "cuda" else ()

    def _read(self, text: str) -> None:
        for match in _PATH_OPTION.finditer(text):
            option, paths = match[1], [os.path.join(self._cwd, path) for path in _paths(match)]
            if option in _FOLDER:
                self.folders += paths
            elif option in _HEADER:
                self.headers += _paths(match)
            elif option in _LIBRARY_FOLDER:
                self._library_folders += paths
            for path in paths if option in _MORE_FLAGS else ():
                if path not in self.files and os.path.isfile(path):
                    self.files.append(path)
                    with open(path, errors="replace") as file:
                        self.text += "\n" + (more := file.read())
                    self._read(more)
