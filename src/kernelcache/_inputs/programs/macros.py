"""The headers that `#include MACRO` may name, by every definition that a macro has anywhere."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelcache._model import pattern

# Only a body of these characters can spell a header's name.
_DEFINE = pattern(
    r"""#[ \t]*define[ \t]+(\w+)(\([\w ,.]*\))?[ \t]+(?![ \t])"""
    r"""([\w<>"./#+(), -]{1,160}?)(?<! )[ \t]*(?:(?:[ \t]/\*|//).*)?$""",
    re.MULTILINE,
)
_USE = pattern(r'"[^"]*"|\w+')
_HEADER = pattern(r'\s*(["<])([^"<>()]+)[">]\s*')
# CUTLASS and Thrust need a few dozen.
_MAX_TEXTS = 500
# Stands for the argument of a macro that tests for a header, which may be any other macro.
ANY = "__any_header__"


class Macro(NamedTuple):
    name: str
    parameters: str  # with their brackets, or empty
    body: str


def defined_in(text: str) -> list[Macro]:
    return list(map(Macro._make, _DEFINE.findall(text)))


def headers_named(use: str, definitions: Mapping[str, set[Macro]]) -> list[tuple[bool, str]] | None:
    """Each name with whether it is in quotes. None if the macros have too many expansions."""
    if use == ANY:
        plain = (name for name, each in definitions.items() if any(map(_may_name_one, each)))
        return [one for name in plain for one in headers_named(name, definitions) or ()]
    texts, seen = [use], {use}
    for text in texts:  # grows on the way
        for expanded in set(_one_step(text, definitions)) - seen:
            seen.add(expanded)
            texts.append(expanded)
        if len(texts) > _MAX_TEXTS:
            return None
    found = filter(None, map(_HEADER.fullmatch, sorted(texts)))
    return [(name[1] == '"', name[2].strip()) for name in found]


def _may_name_one(macro: Macro) -> bool:
    return not macro.parameters and bool(_HEADER.fullmatch(macro.body)) and " " not in macro.body


def _one_step(text: str, definitions: Mapping[str, set[Macro]]) -> Iterator[str]:
    """The text with any one macro in it replaced."""
    for use in _USE.finditer(text):
        for _, parameters, body in definitions.get(use[0], ()):
            before, after = text[: use.start()], text[use.end() :]
            if not parameters:
                yield before + body + after
            elif call := re.match(r"\s*\(([^()]*)\)", after):  # inner calls go first
                names = [name.strip() for name in parameters[1:-1].split(",")]
                names = ["__VA_ARGS__" if name == "..." else name for name in names]
                values = map(str.strip, call[1].split(",", len(names) - 1))
                given = dict(zip(names, values, strict=False))
                yield before + _substituted(body, given) + after[call.end() :]


def _substituted(body: str, given: Mapping[str, str]) -> str:
    def piece(found: re.Match[str]) -> str:
        word = given.get(found[2], found[2]) if found[2] else ""
        return f'"{word}"' if found[1] else word

    return re.sub(r"\s*##\s*|(#\s*)?(\w+)", piece, body)
