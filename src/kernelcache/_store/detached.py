"""Starts one of our modules beside the job, to do its networking."""

from __future__ import annotations

import contextlib
import sys

from kernelcache._host import environment
from kernelcache._host.settings.config import PREFIX

# Starting takes a fraction of a second, but many times that when all ranks of a host do it at once.
START_TIMEOUT = 30.0

# It forks at once, so that it is no child of the job's, whose `os.wait()` would wait for it.
_PROGRAM = """\
import sys; sys.path[:] = sys.argv[2:]; import os
if os.fork(): os._exit(0)
from {} import main; main()"""
# What the helper fetches is not yet used, so `run --bundle` is not to pack it.
_NOT_PASSED = ("PYTHONPATH", "PYTHONINSPECT", environment.RUN_USES)


def start(module: str, name: str, stdin: int, stderr: int | None = None) -> None:
    """`name` is for `ps`. Our variables are not passed on. Raises OSError."""
    import subprocess

    variables = {
        name: value
        for name, value in environment.snapshot().items()
        if not name.startswith(PREFIX) and name not in _NOT_PASSED
    }
    home = __file__.rsplit("/", 3)[0]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    # If it is slow to fork, it will not answer in time either.
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [environment.python(), "-S", "-c", _PROGRAM.format(module), name, *path, home],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if stderr is None else stderr,
            env=variables,
            start_new_session=True,  # a signal for the job must not cut a transfer short
            timeout=START_TIMEOUT,
        )
