"""Waits for a command, which is to notice as little as possible of the process in between.

The command shares our process group, so a signal for the group or the whole container reaches it
without our help. Only a signal for us alone is passed on. The kernel does not say which kind one
is, so a third process in the group, the witness, tells us whether it got the signal too.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_WATCHED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

# It starts with all signals blocked. For each number that it reads, it answers with the sender of
# that signal. It waits a moment, since Slurm and systemd signal a job's processes one by one.
_WITNESS = """\
import os, _signal
while asked := os.read(0, 1):
    got = _signal.sigtimedwait(asked, 0.1)
    os.write(0, b"%d" % got.si_pid if got else b"-")
"""
_WITNESS_TIMEOUT = 10.0


class _Witness:
    def __init__(self, command: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_WITNESS_TIMEOUT)
        self._process = None
        with theirs, contextlib.suppress(OSError):  # without it, every signal is passed on
            # With the command's words, so that a `pkill -f` which finds the command finds it too.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS, *command],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def got(self, received: signal.struct_siginfo) -> bool:
        try:
            self._socket.send(bytes([received.si_signo]), socket.MSG_NOSIGNAL)
            return self._socket.recv(64) == b"%d" % received.si_pid
        except OSError:
            self._socket.close()
            return False

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def supervise(command: Sequence[str], become: Callable[[], NoReturn]) -> int:
    """Calls `become` in a child. Returns its exit status, or minus the signal that ended it."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    parent, child = os.getpid(), os.fork()
    if child == 0:
        # We cannot pass SIGKILL on, so the kernel does.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        become()
    witness = _Witness(command)
    _close_inherited()
    try:
        return _wait(child, witness)
    finally:
        witness.stop()


def _close_inherited() -> None:
    """When the command closes a pipe, the other end must see that."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor != 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def _wait(child: int, witness: _Witness) -> int:
    asked_to_stop = None
    while True:
        received = signal.sigwaitinfo(_WATCHED)
        number = received.si_signo
        if number != signal.SIGCHLD:
            # A command that has left the group would have been its leader without us, and stayed.
            has_left = os.getpgid(child) != os.getpgrp() == os.getpid()
            if not witness.got(received) or has_left:
                os.kill(child, number)
            if number in (*_STOPS, signal.SIGCONT):
                asked_to_stop = number if number in _STOPS else None
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if asked_to_stop and os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            _take(asked_to_stop)  # the shell waits for us to stop
            asked_to_stop = None  # a waiting SIGCHLD is read before the SIGCONT that woke us


def _take(number: int) -> None:
    with contextlib.suppress(OSError):  # SIGKILL has no other action
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def end_with(status: int) -> NoReturn:
    """Ends this process as the command ended."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        _take(-status)
    # A container's first process outlives its own signal.
    os._exit(128 - status if status < 0 else status)
