"""Starts a command as `env` would, though we are a Python process."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

# Python ignores these before any of our code runs, and an ignored signal stays so across exec.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# What these programs ignore, their children do too. Others may reset it, as Python does.
_FAITHFUL = {"sh", "ash", "dash", "bash", "ksh", "zsh", "systemd"}
# In a shell, a makefile or Python.
_READS_PYTHONPATH = re.compile(
    rb"""(\$[{(]?#?|-v +|printenv +|ifn?def +)PYTHONPATH\b|PYTHONPATH *[?+]=|["']PYTHONPATH["']"""
)
_SCRIPT_NAME = re.compile(rb"[\w./-]*\.(?:sh|bash|env|mk)\b")
# A launcher is short, and calls few others.
_MAX_SCRIPT_SIZE, _MAX_SCRIPTS = 1 << 18, 64


def inherited() -> dict[str, str]:
    """The variables as we got them, before Python or a sitecustomize added any."""
    try:
        items = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in (item.partition("=") for item in items) if name}


def reads_pythonpath(command: Sequence[str]) -> bool:
    """Whether the command, or a script that it names, looks at PYTHONPATH."""
    is_make = os.path.basename(command[0]) == "make"
    paths = [shutil.which(command[0]) or "", *command[1:], *["Makefile"] * is_make]
    texts = [("", os.fsencode(" ".join(command)))]
    seen: set[str] = set()
    while texts or paths:
        if texts:
            folder, text = texts.pop()
            if _READS_PYTHONPATH.search(text):
                return True
            for name in map(os.fsdecode, _SCRIPT_NAME.findall(text)):
                paths += [name, f"{folder or '.'}/{name}"]  # the second for "$(dirname $0)/a.sh"
        elif os.path.isfile(path := paths.pop(0)) and path not in seen and len(seen) < _MAX_SCRIPTS:
            seen.add(path)
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if b"\0" not in (text := file.read(_MAX_SCRIPT_SIZE)):
                    texts.append((os.path.dirname(path), text))
    return False


def restore_signals() -> None:
    """Only our parent can still tell whether we were started with these ignored."""
    ignored = 0
    with contextlib.suppress(OSError):
        parent = Path(f"/proc/{os.getppid()}")
        status = (parent / "status").read_text(errors="replace")
        if (parent / "exe").readlink().name in _FAITHFUL:
            ignored = int(status.partition("SigIgn:")[2].split()[0], 16)
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_IGN if ignored >> (number - 1) & 1 else signal.SIG_DFL)


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """The C library's execvp, which gives a script with no #! to the shell. Raises OSError."""
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    path = shutil.which(command[0])
    if path is None:
        os.execvpe(command[0], list(command), variables)  # for its error
    try:
        os.execve(path, list(command), variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], variables)
