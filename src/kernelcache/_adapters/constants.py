"""Tells a compiler's constants from its state, which it changes itself as it runs."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, repeat
from operator import is_
from typing import Any

from kernelcache.adapter import copies, remembered

_IN_PLACE = "append|add|update|extend|insert|setdefault|pop|popitem|remove|discard|clear"
_CHANGE = re.compile(rf"(\[.*\])? *[-+|]=|\[.*\] *= |(\[.*\])?\.({_IN_PLACE})\(")


def changed_tables(
    spaces: Sequence[copies.Copy], changed: Iterable[tuple[str, Any]]
) -> Iterator[tuple[copies.Copy, dict[str, Any]]]:
    """Each by the namespace that defines it, unless the compiler itself changes it."""
    lives = [copy.live for copy in spaces]
    for name, table in list(changed):
        holds = map(is_, map(dict.get, lives, repeat(name)), repeat(table))
        for copy in compress(spaces, holds):
            names = [each for each, value in [*copy.live.items()] if value is table]
            if all(is_constant(copy.module, each) for each in names):
                yield copy, {name: table}


def is_state(copy: copies.Copy, name: str) -> bool:
    """`is_reassigned` or `is_set_elsewhere`, from a memo."""
    is_own = functools.partial(is_reassigned, copy, name)
    return _remembered(f"reassigned {copy.label}.{name}", copy.module, is_own) or is_set_elsewhere(
        copy.module, name
    )


def is_reassigned(copy: copies.Copy, name: str) -> bool:
    """Whether a function of the compiler binds that name of a module or a class anew."""
    if isinstance(copy.owner, type):
        owner = copy.owner.__name__
        word = re.escape(re.sub(rf"^_{re.escape(owner)}(?=__)", "", name))
        statement = rf"(?:\b(?:cls|{owner}|__class__)|type\(self\))\.{word}\s*[-+|]?=[^=]"
    else:
        statement = rf"\bglobal .*\b{re.escape(name)}\b"
    return re.search(statement, _text_of(copy.module)) is not None


def _mentions(text: str, name: str) -> Iterator[tuple[int, int]]:
    at = -1
    while (at := text.find(name, at + 1)) >= 0:
        if not f"_{text[at - 1]}".isidentifier():
            yield at, at + len(name)


def _start_of_statement(text: str, at: int) -> int:
    while at > 0:
        at = text.rfind("\n", 0, at)
        if re.match(r"[^\s#)\]}]", text[at + 1 : at + 2]):
            break
    return at + 1


@functools.cache
def is_constant(module: str, name: str) -> bool:
    """Whether the module assigns it, and no function or other module of the compiler changes it."""

    def search() -> bool:
        assignment = rf"\n *(?:\w+(?:, | = ))*{re.escape(name)}(?:, [\w, ]+|:.*)? = "
        return bool(re.search(assignment, _text_of(module))) and not _is_state(module, name)

    return _remembered(f"constant {name}", module, search)


@functools.cache
def is_set_elsewhere(module: str, name: str) -> bool:
    """Whether the compiler may bind that name anew from outside, also by `setattr` or a mock."""

    def search() -> bool:
        word = re.escape(name)
        assignment = rf"(?<!self)\.{word}\s*(?:[-+|]?=[^=]|, *[\w.]+ = )"
        statement = re.compile(rf"{assignment}|(?:setattr|object)\([^()]*[\"']{word}\b")
        sources = _sources(module.partition(".")[0], len(sys.modules)).values()
        return any(name in text and statement.search(text) for text in sources)

    return _remembered(f"set elsewhere {name}", module, search)


def _remembered(question: str, module: str, search: Callable[[], bool]) -> bool:
    """Searching all of the compiler's source would double the time of a first hit."""
    try:
        file = os.stat(sys.modules[module].__file__ or "")
    except (KeyError, AttributeError, OSError):  # a native module, or a table of a registry
        return False
    count = len(copies.modules_of(module.partition(".")[0]))
    question = f"{question} in {module} {file.st_ino} {file.st_mtime_ns} {count}"
    return bool(remembered(question, lambda: "yes" * search()))


def _text_of(module: str) -> str:
    from kernelcache._adapters import as_written

    return as_written.text_of(module)


def _is_state(module: str, name: str) -> bool:
    for other, text in _sources(module.partition(".")[0], len(sys.modules)).items():
        for at, end in _mentions(text, name):
            # An instance's own table leaves that of its class alone.
            is_bound = text[at - 1] == "." and not text.endswith("self.", 0, at)
            if _CHANGE.match(text, end) or (is_bound and text.startswith(" = ", end)):
                start = _start_of_statement(text, at)
                in_class = text[at - 5 : at] == "\n    " and text.startswith("class ", start)
                is_later = text.startswith(("def ", "class ", "async "), start) and not in_class
                if other != module or is_later:
                    return True
        if other == module and re.search(rf"global .*\b{re.escape(name)}\b", text):
            return True
    return False


@functools.lru_cache(maxsize=1)
def _sources(package: str, _module_count: int) -> dict[str, str]:
    modules = (name for name in list(sys.modules) if name.partition(".")[0] == package)
    return {name: _text_of(name) for name in modules if not name.endswith("_gen")}
