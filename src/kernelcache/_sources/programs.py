"""The programs that a function starts, such as nvcc, by their content."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

from kernelcache._core.key import digest
from kernelcache._runtime import environment
from kernelcache._sources import packages

# What these compilers read or run by themselves.
_C_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_NVCC_VARIABLES = ("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN", *_C_VARIABLES)
_NVCC_HELPERS = ("ptxas", "../nvvm/bin/cicc")
_WORD = re.compile(r"[\w./+-]{2,}")
# A wrapper script is a few lines long.
_MAX_SCRIPT = 1 << 13


def _is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _which(word: str) -> list[str]:
    if word.startswith("-") or word == sys.executable:
        return []
    folders = environment.snapshot().get("PATH", os.defpath).split(os.pathsep)
    places = [word] if "/" in word else (f"{folder}/{word}" for folder in folders)
    return next(([path] for path in places if _is_program(path)), [])


def _with_helpers(path: str) -> Iterator[str]:
    yield path
    wrapped = []
    with contextlib.suppress(OSError), open(path, "rb") as file:
        text = file.read(_MAX_SCRIPT + 1)
        if text.startswith(b"#!") and len(text) <= _MAX_SCRIPT:
            words = _WORD.findall(text.partition(b"\n")[2].decode("latin-1"))
            wrapped = [word for word in words if word.startswith("/") and _is_program(word)]
    yield from wrapped
    for program in (path, *wrapped):
        if os.path.basename(program) == "nvcc":
            home = os.path.dirname(os.path.realpath(program))
            yield from (f"{home}/{helper}" for helper in _NVCC_HELPERS)


def _facts(name: str, paths: list[str]) -> dict[str, str]:
    contents = [packages.file_digest(each) for path in paths for each in _with_helpers(path)]
    variables = environment.snapshot()
    read = [
        each for each in (_NVCC_VARIABLES if name == "nvcc" else _C_VARIABLES) if each in variables
    ]
    return {f"compiler {name}": digest("".join(contents))} | {
        f"variable {each}": variables[each] for each in read
    }


def named_by(strings: Iterable[str]) -> tuple[dict[str, str], set[str]]:
    """Before a call: facts about each program that a string starts with, and their paths."""
    words = {
        text.split(None, 1)[0]
        for text in strings
        if text.strip() and "\n" not in text and "\0" not in text
    }
    # A path is often put together, as in `cuda_home / "bin" / "nvcc"`.
    folders = sorted(word for word in words if word.startswith("/") and os.path.isdir(word))
    by_name: dict[str, list[str]] = {}
    for word in sorted(word for word in words if len(word) > 1):
        inside = (f"{folder}{part}/{word}" for folder in folders for part in ("", "/bin"))
        by_name.setdefault(os.path.basename(word), []).extend(
            [*_which(word), *filter(_is_program, inside)]
        )
    facts: dict[str, str] = {}
    for name, paths in by_name.items():
        facts |= _facts(name, paths) if paths else {}
    return facts, {os.path.realpath(path) for paths in by_name.values() for path in paths}


def _state(word: str) -> str:
    return digest(repr(_facts(os.path.basename(word), _which(word))))


def started_by(commands: list[str], counted: set[str]) -> dict[str, str]:
    """After a call: the programs in its commands that the key lacks. Its entry keeps them."""
    words = {*commands, *(word for command in commands for word in _WORD.findall(command))}
    return {
        word: _state(word)
        for word in sorted(words)
        if "\0" not in word
        and (found := _which(word))
        and os.path.realpath(found[0]) not in counted
    }


def changed(started: Mapping[str, str]) -> str | None:
    """The name of a program that is no longer as `started_by` found it."""
    return next(
        (os.path.basename(word) for word, state in started.items() if _state(word) != state), None
    )
