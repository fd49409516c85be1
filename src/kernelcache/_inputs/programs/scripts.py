"""Reads shell text in which each line is one simple command, as in a wrapper that ends in `exec`.

A line has words, quotes, variables and redirections. Anything else, such as a pipe, a condition or
a pattern, could run or read what the text does not show, so it is refused.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelcache._model import pattern

# The two usual ways in which a wrapper names its own folder.
_OWN_FOLDER = ('$(dirname "$0")', "$(dirname $0)", "${0%/*}")
_VARIABLE = rf"\$[A-Za-z_]\w*|\$\{{\w+\}}|\$[\d@*]|{'|'.join(map(re.escape, _OWN_FOLDER))}"
_QUOTED = rf'{_VARIABLE}|\\.|[^"\\$`]'
_UNQUOTED = rf"""{_VARIABLE}|'[^']*'|"(?:{_QUOTED})*"|\\.|[\w@%+=:,./^-]|[^\x00-\x7f]"""
_QUOTED_PIECE, _PIECE = pattern(_QUOTED), pattern(_UNQUOTED)
_TOKEN = pattern(
    rf"[ \t]*(?:(?P<end>#[^\n]*|\n|\Z)|\d?>&[12]"
    rf"|(?:(?P<redirect>\d?>>?|<)[ \t]*)?(?P<word>(?:{_UNQUOTED})+)(?![^ \t\n<>]))"
)
_ASSIGNMENT = pattern(r"[A-Za-z_]\w*=")
# Stands between the fields of a word, since no argument can hold it.
_GAP = "\0"


class SimpleCommand(NamedTuple):
    variables: dict[str, str]  # those that are set for it alone
    words: list[str]
    source: str  # the file that is its standard input, if any
    outputs: list[str]  # the files that it overwrites


def commands_in(
    text: str, arguments: Sequence[str], value_of: Callable[[str], str]
) -> Iterator[SimpleCommand]:
    """`arguments` start with $0. Raises ValueError at a line that is no simple command."""
    text, at = text.replace("\\\n", "") + "\n", 0
    command = SimpleCommand({}, [], "", [])
    while at < len(text):
        if (token := _TOKEN.match(text, at)) is None:
            raise ValueError("a line in it is more than one simple command")
        at, word, redirect = token.end(), token["word"], token["redirect"] or ""
        if token["end"] is not None:
            if command.variables and not command.words:
                raise ValueError("it sets a shell variable")
            if any(command):
                yield command
            command = SimpleCommand({}, [], "", [])
        elif word and not redirect.endswith(">>"):  # a file that is appended to stays an input
            is_assignment = not (command.words or redirect) and _ASSIGNMENT.match(word)
            expanded = _expanded(word, arguments, value_of, splits=not (is_assignment or redirect))
            if is_assignment:
                command.variables.update([expanded.partition("=")[::2]])
            elif redirect == "<":
                command = command._replace(source=expanded)
            elif redirect:
                command.outputs.append(expanded)
            else:
                command.words.extend(filter(None, expanded.split(_GAP)))


def _expanded(
    word: str, arguments: Sequence[str], value_of: Callable[[str], str], *, splits: bool
) -> str:
    def value(variable: str) -> str:
        name = variable.strip("${}")
        if variable in _OWN_FOLDER:
            return os.path.dirname(arguments[0]) or "."
        if name in ("@", "*"):
            return (_GAP if name == "@" else " ").join(arguments[1:])
        return "".join(arguments[int(name) :][:1]) if name.isdigit() else value_of(name)

    def in_quotes(piece: str) -> str:
        if piece[0] == "\\" and piece[1] in '$`"\\':
            return piece[1]
        return value(piece) if piece[0] == "$" else piece

    def unquoted(piece: str) -> str:
        if piece[0] == '"':
            return "".join(map(in_quotes, _QUOTED_PIECE.findall(piece[1:-1])))
        if piece[0] != "$":
            return piece[1:-1] if piece[0] == "'" else piece[-1]
        if splits and re.search(r"[*?[]", value(piece)):
            raise ValueError(f"{piece} may be a pattern")
        return re.sub(r"[ \t\n]+", _GAP, value(piece)) if splits else value(piece)

    return "".join(map(unquoted, _PIECE.findall(word)))
