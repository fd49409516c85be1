"""Whether `kernelcache run` can turn the cache on in a command's Python, and if not, why.

There are two ways in: KERNELCACHE_ENABLE, where kernelcache is installed, and PYTHONPATH.
"""

from __future__ import annotations

import contextlib
import enum
import glob
import os
import re
import shutil
import sys
from collections.abc import Sequence

# In a shell, a makefile or Python.
_READS = re.compile(
    rb"""(\$[{(]?#?|-v +|printenv +|ifn?def +)PYTHONPATH\b|PYTHONPATH *[?+]=|["']PYTHONPATH["']"""
)
_REPLACES = re.compile(rb"(?m)^[^#\n]*(\bPYTHONPATH *:?=|(unset|-u) +PYTHONPATH\b)")
_SCRIPT_NAME = re.compile(rb"[\w./-]*\.(?:sh|bash|env|mk)\b")
# A launcher is short, and calls few others.
_MAX_SCRIPT_SIZE, _MAX_SCRIPTS = 1 << 18, 64
_PYTHON = re.compile(r"python[\d.]*t?")
# These start a program on another host, in a container, or with fresh variables.
_ELSEWHERE = {
    *("docker", "podman", "apptainer", "singularity", "enroot", "kubectl"),
    *("ssh", "srun", "sbatch", "qsub", "bsub", "sudo", "su", "systemd-run"),
}
INSTALL = "Install kernelcache in the job's environment."


class PythonPath(enum.Enum):
    """What a command, or a script that it names, does with PYTHONPATH."""

    UNTOUCHED = enum.auto()
    READ = enum.auto()
    REPLACED = enum.auto()


def use_of_pythonpath(command: Sequence[str]) -> PythonPath:
    is_make = os.path.basename(command[0]) == "make"
    paths = [shutil.which(command[0]) or "", *command[1:], *["Makefile"] * is_make]
    texts = [("", os.fsencode(" ".join(command)))]
    seen: set[str] = set()
    found = PythonPath.UNTOUCHED
    while texts or paths:
        if texts:
            folder, text = texts.pop()
            if _READS.search(text):
                return PythonPath.READ
            if b"PYTHONPATH" in text and _REPLACES.search(text) and not _python_in(command[:1]):
                found = PythonPath.REPLACED
            for name in map(os.fsdecode, _SCRIPT_NAME.findall(text)):
                paths += [name, f"{folder or '.'}/{name}"]  # the second for "$(dirname $0)/a.sh"
        elif os.path.isfile(path := paths.pop(0)) and path not in seen and len(seen) < _MAX_SCRIPTS:
            seen.add(path)
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if b"\0" not in (text := file.read(_MAX_SCRIPT_SIZE)):
                    texts.append((os.path.dirname(path), text))
    return found


def _python_in(words: Sequence[str]) -> str | None:
    return next((word for word in words if _PYTHON.fullmatch(os.path.basename(word))), None)


def python_without_us(command: Sequence[str]) -> str | None:
    """The Python that the command is likely to start, if it seems not to have kernelcache."""
    python = shutil.which(_python_in(command) or "python3")
    if python is None or os.path.dirname(python) == os.path.dirname(sys.executable):
        return None
    prefix = glob.escape(os.path.dirname(os.path.dirname(python)))
    places = (f"{prefix}/{lib}/python*/*-packages/kernelcache.pth" for lib in ("lib", "local/lib"))
    return None if any(map(glob.glob, places)) else python


def why_none_was_reached(command: Sequence[str]) -> str:
    """The likely cause, with its remedy."""
    names = [os.path.basename(word) for word in command]
    python = _python_in(command)
    before = names[: command.index(python)] if python else names
    if launcher := next((name for name in before if name in _ELSEWHERE), None):
        return (
            f"{launcher} starts the job elsewhere, or with other variables. "
            f"Put `kernelcache run` after {launcher}, directly before the job."
        )
    if "env" in before and not {"-", "-i", "--ignore-environment"}.isdisjoint(before):
        return "env drops our variables. Put `kernelcache run` after it."
    for word in command[len(before) + 1 :]:
        if not (flags := re.fullmatch(r"-([bBdEIOPqsSuv]+)[cm]?", word)):
            break
        if "S" in flags[1]:
            return "Python's -S skips all start-up files. Call kernelcache.enable() in the job."
        if {"E", "I"} & set(flags[1]):
            return f"With {word}, Python ignores PYTHONPATH. {INSTALL}"
    if use_of_pythonpath(command) is not PythonPath.UNTOUCHED:
        return f"The command sets PYTHONPATH itself. {INSTALL}"
    return (
        "The command started no Python of 3.10 or newer on this host, "
        "or started it without the variables that `kernelcache env` prints."
    )
