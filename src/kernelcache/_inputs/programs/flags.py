"""The folders and files that a compiler's flags name."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence

from kernelcache._model import pattern
from kernelcache._model.key import digest, to_json

_FOLDER = ("-isystem", "-iquote", "-idirafter", "-I", "--include-path", "--system-include")
_HEADER = ("-include", "-imacros", "--pre-include")
_LIBRARY_FOLDER = ("-L", "--library-path")
_MORE_FLAGS = ("@", "-optf", "--options-file")
# Between an option and its value, as in -Wl,-L,folder and -Xlinker -L -Xlinker folder.
_GAP = r"(?:[=\s,]+(?:(?:-X\w+|-W[alp]|--\w+-options)[=\s,]+)?)?"
# It may stand inside another option, as in -Xcompiler=-Wall,-Ifolder. nvcc takes lists too.
_PATH_OPTION = pattern(
    rf"""(?<![^\s,="'])({"|".join((*_FOLDER, *_LIBRARY_FOLDER, *_HEADER, *_MORE_FLAGS))})"""
    rf"""({_GAP})("[^"]+"|'[^']+'|[^\s,"']+(?:,[^-\s,"'][^\s,"']*)*)"""
)
_IN_DEFINITION = pattern(r"""(?<![^\s,=])-D\s*\w+=[^\s"']*(?:["'][^"'\n]*)?\Z""")
_LIBRARY = pattern(rf"""(?<![^\s,="'])-l{_GAP}([^\s,"']+(?:,[^-\s,"'][^\s,"']*)*)""")
_INPUT = pattern(r"""[^\s,="']+\.(?:a|o|so|c|cc|cpp|cu|ptx|cubin|bc)(?:\.\d+)*(?![^\s,"'])""")

_WITH_PATH = pattern(rf"({'|'.join((*_FOLDER, *_LIBRARY_FOLDER, *_HEADER))})(=?)(.*)", re.DOTALL)
# The linker copies these. A shared library's path may end up in the output, so it cannot move.
_COPIED = (".a", ".o", ".cubin")
HOST_COMPILER = ("-ccbin", "--compiler-bindir")
_ARCHITECTURE = pattern(r"(?<![a-z])(?:(?:sm|compute|lto)_\d+[af]?|gfx[0-9a-f]+)")
_CHOOSES_TARGET = pattern(r"--?(?:gencode|generate-code|(?:gpu-|offload-)?arch|(?:gpu-)?code)")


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


def with_folders(
    words: Sequence[str], spell: Callable[[str], str], files: Collection[str] = ()
) -> list[str]:
    """The arguments, with `spell` applied to the folder of each absolute path that is only read.

    `files` are further words that name such a file.
    """

    def changed(option: str, path: str) -> str:
        if not path.startswith("/"):
            return path
        if option in (*_FOLDER, *_LIBRARY_FOLDER):
            is_list = ",/" in path and not os.path.exists(path)
            return ",".join(map(spell, re.split(",(?=/)", path) if is_list else [path]))
        if option in (*_HEADER, *HOST_COMPILER) or path in files or path.endswith(_COPIED):
            return f"{spell(os.path.dirname(path))}/{os.path.basename(path)}"
        return path

    return [
        found[1] + found[2] + changed(found[1], found[3])
        if (found := _WITH_PATH.fullmatch(word))
        else changed(before, word)
        for before, word in zip(["", *words], words, strict=False)
    ]


def as_parts(commands: Iterable[Sequence[str]], places: Iterable[str]) -> dict[str, str]:
    """Parts of a key. Each flag is also a part of its own, so that a reason can name it."""
    folders = sorted({place for place in places if place.endswith("/.")}, key=len, reverse=True)
    any_folder = "|".join(map(re.escape, folders)) or "(?!)"
    unplaced = functools.partial(re.compile(f"(?:{any_folder})(?![^/,])").sub, "<folder>")
    portable = [list(map(unplaced, command)) for command in commands]
    targets: set[str] = set()
    given: dict[str, dict[str, None]] = {}
    for word in dict.fromkeys(word for command in portable for word in command):
        name, _, value = word.partition("=")
        if (found := _ARCHITECTURE.findall(word)) and (
            _CHOOSES_TARGET.match(word) or word.startswith(("arch=", *found))
        ):
            targets.update(found)
        elif word.startswith("-") and "<folder>" not in word:
            given.setdefault(f"flag {name}", {})[value or "set"] = None
    parts = {name: " ".join(values) for name, values in given.items()}
    if real := [name for name in targets if not name.startswith("compute_")] or targets:
        parts["target"] = " ".join(sorted(real))
    return parts | {"code of the commands": digest(to_json(portable))[:32]}


def quoted(word: str) -> str:
    """An argument as `Flags` reads it, which takes a space for the end of a path."""
    if " " not in word:
        return word
    if (found := _WITH_PATH.fullmatch(word)) and os.path.exists(found[3]):
        return f'{found[1]}{found[2]}"{found[3]}"'
    return f'"{word}"' if os.path.exists(word) else word


class Flags:
    """`text` includes the flags in option files, and `files` are those and what gets linked.

    `libraries` are the names of the files that -l may stand for, and `from_files` the words in
    the option files.
    """

    def __init__(self, text: str, cwd: str) -> None:
        self.text, self._cwd = text, cwd
        self.folders: list[str] = []
        self.headers: list[str] = []
        self.files: list[str] = []
        self.library_folders: list[str] = []
        self.libraries: list[str] = []
        self.from_files: list[str] = []
        self._read(text)
        self.files += [os.path.join(cwd, path) for path in _INPUT.findall(self.text)]
        for name in (name for names in _LIBRARY.findall(self.text) for name in names.split(",")):
            names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
            # The driver's library differs on each host, and is only linked by name.
            self.libraries += names if name != "cuda" else ()

    def add_whole(self, words: Sequence[str]) -> None:
        """The paths that are one argument each. They may hold commas, spaces and quotes."""
        for before, word in zip(["", *words], words, strict=False):
            found = _WITH_PATH.fullmatch(word)
            option, name = (found[1], found[3]) if found else (before, word)
            path = os.path.join(self._cwd, name)
            if option in _HEADER and name and name not in self.headers:
                self.headers.append(name)
            elif option in (*_FOLDER, *_LIBRARY_FOLDER) and name:
                folders = self.folders if option in _FOLDER else self.library_folders
                is_list = "," in name and not os.path.isdir(path)
                folders += () if is_list or path in folders else [path]

    def _read(self, text: str) -> None:
        for match in _PATH_OPTION.finditer(text):
            option, paths = match[1], [os.path.join(self._cwd, path) for path in _paths(match)]
            if option in _FOLDER:
                self.folders += paths
            elif option in _HEADER:
                self.headers += _paths(match)
            elif option in _LIBRARY_FOLDER:
                self.library_folders += paths
            for path in paths if option in _MORE_FLAGS else ():
                if path not in self.files and os.path.isfile(path):
                    self.files.append(path)
                    with open(path, "rb") as file:
                        self.text += "\n" + (more := os.fsdecode(file.read()))
                    self.from_files += shlex.split(more)
                    self._read(more)
