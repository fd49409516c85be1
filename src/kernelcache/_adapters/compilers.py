"""C, C++ and CUDA compilers by their content, followed through wrapper scripts and ccache."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from kernelcache._runtime import environment
from kernelcache._sources import files, packages

_OF_NVCC = (
    *("bin/nvcc.profile", "bin/ptxas", "bin/cudafe++", "bin/fatbinary"),
    *("nvvm/bin/cicc", "nvvm/libdevice/libdevice.10.bc", "include/cuda_runtime_api.h"),
)
_WORD = re.compile(r"[\w./+-]+")
_COMPILER_NAME = re.compile(r"(^|[/-])(g\+\+|gcc|c\+\+|cc|clang(\+\+)?|nvcc)(-[\d.]+)?$")
# Wrappers are a few lines long.
_MAX_SCRIPT = 1 << 16


class Compilers(NamedTuple):
    digest: str  # of the programs, and of those that they start
    scripts: str  # the text of any wrappers, which may add flags


def identify(*names: str) -> Compilers:
    """Each name is a path, or is looked up on PATH."""
    now = environment.snapshot()

    def ask() -> tuple[Compilers, list[str]]:
        scripts: dict[str, str] = {}
        paths = [*dict.fromkeys(path for name in names for path in _run_by(name, now, scripts))]
        rows = rows_of(paths)
        # By the names as given too, so that a link which is pointed elsewhere is noticed.
        given = {path for name in names for path in itertools.islice(_on_path(name, now), 1)}
        answer = Compilers(packages.listing_digest(rows)[:32], "\n".join(scripts.values()))
        return answer, [*given, *(path for _, path, _ in rows)]

    return while_unchanged((names, now.get("PATH")), ask)


def _on_path(name: str, now: Mapping[str, str]) -> Iterator[str]:
    folders = [""] if "/" in name else now.get("PATH", os.defpath).split(os.pathsep)
    paths = (os.path.join(folder, name) for folder in folders)
    return (path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path))


def _run_by(name: str, now: Mapping[str, str], scripts: dict[str, str]) -> Iterator[str]:
    found = next(_on_path(f"{name}/gcc" if os.path.isdir(name) else name, now), None)
    if found is None or (path := os.path.realpath(found)) in scripts:
        return
    yield path
    program = os.path.basename(path)
    if program in ("ccache", "sccache", "distcc", "icecc"):  # it runs the next of that name
        for other in _on_path(os.path.basename(found), now):
            if os.path.realpath(other) != path:
                yield from _run_by(other, now, scripts)
                break
    elif script := _script(path):
        scripts[path] = script
        for word in filter(_COMPILER_NAME.search, _WORD.findall(script)):
            yield from _run_by(word, now, scripts)
    else:
        home = os.path.dirname(os.path.dirname(path))
        if program == "nvcc":
            yield from (f"{home}/{helper}" for helper in _OF_NVCC)
        for base in (f"{home}/lib/gcc", f"{home}/libexec/gcc") if program != "nvcc" else ():
            for machine in names_in(base):
                for version in names_in(f"{base}/{machine}"):
                    if program.endswith(f"-{version}") or not program[-1].isdigit():
                        yield f"{base}/{machine}/{version}/cc1plus"


def _script(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            return file.read(_MAX_SCRIPT).decode(errors="replace")
    return ""


def rows_of(paths: Iterable[str]) -> list[tuple[str, str, files.Signature]]:
    return [("", path, state) for path in paths if (state := files.signature(path))]


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


_Answer = TypeVar("_Answer")
# Question -> the files and folders behind its answer, their states then, and the answer.
_known: dict[object, tuple[list[str], list[tuple[int, int] | None], Any]] = {}


def while_unchanged(question: object, ask: Callable[[], tuple[_Answer, list[str]]]) -> _Answer:
    """`ask` also returns the paths that it looked at. Checking those is ten times as fast."""
    known = _known.get(question)
    if known is None or known[1] != _changed_at(known[0]):
        settled = time.time_ns() - files.RACY_NS
        answer, paths = ask()
        known = paths, _changed_at(paths), answer
        if all(state is None or state[1] < settled for state in known[1]):
            _known[question] = known
    return cast("_Answer", known[2])


def _changed_at(paths: list[str]) -> list[tuple[int, int] | None]:
    states: list[tuple[int, int] | None] = []
    for path in paths:
        try:
            status = os.stat(path)
            states.append((status.st_ino, status.st_ctime_ns))
        except OSError:
            states.append(None)
    return states
