"""The files that the assembler reads for `.incbin` and `.include`. No depfile lists them.

A search finds a directive that is spelled out. To put one together takes two things: assembly that
is more than plain strings, and a dot whose word is left open. Code that lacks either is safe.
"""

from __future__ import annotations

import enum
import itertools
import os
import re
from collections.abc import Sequence

from kernelcache._inputs import files
from kernelcache._model import pattern

# A pattern that starts with fixed text is ten times as fast, so each spelling has its own.
_DIRECTIVES = [
    pattern(rf"\.{start}(?i:bin\b|lude(?=[ \t\"\\/]))(?!\s*[=({{])")
    for start in ("i[nN][cC]", "I[nN][cC]")
]
# As in `options.include`, but not in the string "\n.include".
_OBJECT = pattern(r"(?<!\\)[\w)\]]\Z")
_IN_STRING = pattern(r'[ \t]*\\"([^"\\\n%]+)\\"')
_BARE = pattern(r'[ \t]*"([^"\\\n%]+)"')
_RAW_STRING = pattern(r'R"\w*\(')

_NOT_CODE = pattern(
    r"""(?s)(R"(\w*)\(.*?\)\2"|"(?:\\.|[^"\\\n])*")|'(?:\\.|[^'\\\n])'|//[^\n]*|/\*.*?\*/"""
    r"|#[ \t]*(?:(?:include|if|ifn?def|elif|else|endif)\b|define[ \t]+_*asm_*\b)[^\n]*"
)
_MACRO = r"\.(?:(?:alt)?macro|ire?pc?)\b"  # the assembler's own
_OPEN_STRING = pattern(
    r"""(?i)(?:[\s"(,;:]|\\[nt])\.(?:["\\%&]|\)\w*"\Z|i(?:n(?:c(?:bi?|l(?:ud?)?)?)?)?\b)"""
    rf"|\\[0-7xu]|{_MACRO}"
)
# Outside strings, since a macro can make a string of it. Not `a.b`, `...`, `.5` or `.field = 1`.
_OPEN_DOT = pattern(r"""\.(?<![\w)\]}>".]\.)(?![.\d]|\w+\s*=)""")
_ASM = pattern(r"asm(?:(?<!\wasm)|(?<=\b__asm))(?:__)?\b(?![/-]\w)")  # and no folder
_PLAIN = pattern(r'(?:\s+_*(?:volatile|inline|goto)_*)*\s*\((?:\s*"")+\s*[:)]')
_BARE_MACRO = pattern(rf"(?i){_MACRO}[ \t]+\w")
_WORD = pattern(r'(?i)"?\binc(?:lude|bin)\b')
_USES_MACROS = pattern(r"#\s*(?:define|include)")
# Assembly for the preprocessor by a flag, or with a -D that may hold a part of a directive.
_PREPROCESSED = pattern(r"(?ms)assembler-with-cpp|\A(?=.*\.(?:S|sx)$).*^-D\s*\w+=\.?inc")
_CONTINUED = pattern(r"\\[ \t\r]*\n")


class _Sign(enum.Flag):
    MACROS = enum.auto()  # assembly that is more than plain strings
    OPEN_DOT = enum.auto()
    WORD = enum.auto()  # a directive's name without its dot


def files_in(text: str) -> list[str]:
    """Their names. An empty one stands for any that is not spelled out in one piece."""
    names = []
    for found in (found for one in _DIRECTIVES for found in one.finditer(text)):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        if found[0].lower() == ".include" and _OBJECT.search(before[-2:]):
            continue
        # Inside a C string, a bare quote ends the string, and a macro may follow.
        is_in_string = '"' in _RAW_STRING.sub("", before)
        name = (_IN_STRING if is_in_string else _BARE).match(text, found.end())
        names.append(name[1] if name else "")
    return [*dict.fromkeys(names)]


class Search:
    """Whether the files of one compile may put a directive together."""

    def __init__(self, words: Sequence[str], *, assembles: bool) -> None:
        self._is_needed = assembles
        self._signs = _Sign.MACROS if _PREPROCESSED.search("\n".join(words)) else _Sign(0)
        self._of_libraries: list[str] = []

    def add_text(self, text: str) -> None:
        if self._is_needed:
            self._signs |= _signs_in(text)

    def add_file(self, path: str, *, is_projects: bool) -> None:
        if is_projects and self._is_needed:
            self._signs |= files.computed(path, _signs_of) or _Sign(0)
        else:
            self._of_libraries.append(path)

    def may_hide_a_file(self) -> bool:
        """A library can do so only with a word that the project gives it."""
        paths = self._of_libraries if _Sign.WORD in self._signs else ()
        each = itertools.chain([self._signs], (files.computed(one, _signs_of) for one in paths))
        return any(_Sign.MACROS | _Sign.OPEN_DOT in signs for signs in each if signs)


def _signs_of(path: str) -> _Sign:
    with open(path, "rb") as file:
        text = os.fsdecode(file.read())
    if "\0" in text:  # a program that a flag names, or data that is embedded
        return _Sign(0)
    # The preprocessor runs over all of such a file, and no `asm` marks it.
    has_macros = path.endswith((".S", ".sx")) and bool(_USES_MACROS.search(text))
    return _signs_in(text) | (_Sign.MACROS if has_macros else _Sign(0))


def _signs_in(text: str) -> _Sign:
    code = _NOT_CODE.sub(_reduced, _CONTINUED.sub("", text))
    is_plain = all(_PLAIN.match(code, found.end()) for found in _ASM.finditer(code))
    found = {
        _Sign.MACROS: not is_plain or _BARE_MACRO.search(code),
        _Sign.OPEN_DOT: '"?"' in code or _OPEN_DOT.search(code),
        _Sign.WORD: _WORD.search(code),
    }
    return _Sign(sum(sign.value for sign in found if found[sign]))


def _reduced(found: re.Match[str]) -> str:
    """Nothing of a comment, and of a string only what matters here."""
    if not (string := found[1]):
        return " "
    return '"?"' if _OPEN_STRING.search(string) else string if _WORD.match(string) else '""'
