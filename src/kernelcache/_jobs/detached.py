"""A process beside the job that is no child of it, and holds none of its streams."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping

from kernelcache._host.settings.config import PREFIX, adopt


def start(work: Callable[[], None], environment: Mapping[str, str]) -> None:
    """`work` runs with the settings in the job's `environment`. Raises OSError."""
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # we were started with SIGCHLD ignored
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError):
                    if os.get_inheritable(descriptor):
                        os.dup2(nothing, descriptor)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            adopt({name: value for name, value in environment.items() if name.startswith(PREFIX)})
            work()
    finally:
        os._exit(0)
