"""Starts a command as `env` would, though we are a Python process."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

# Python ignores these before any of our code runs, and an ignored signal stays so across exec.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# What these programs ignore, their children do too. Others may reset it, as Python does.
_FAITHFUL = {"sh", "ash", "dash", "bash", "ksh", "zsh", "systemd"}


def inherited() -> dict[str, str]:
    """The variables as we got them, before Python or a sitecustomize added any."""
    try:
        items = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in (item.partition("=") for item in items) if name}


def restore_signals() -> None:
    """Python ignores SIGPIPE at start-up, which hides how we were started. Ask the parent."""
    ignored = 0
    with contextlib.suppress(OSError):
        parent = Path(f"/proc/{os.getppid()}")
        status = (parent / "status").read_bytes()
        if (parent / "exe").readlink().name in _FAITHFUL:
            ignored = int(status.partition(b"SigIgn:")[2].split()[0], 16)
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
