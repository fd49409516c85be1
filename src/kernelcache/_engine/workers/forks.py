"""Copies of this process that compile for the pool's threads, free of its interpreter lock.

A fork has the job's modules, constants and monkeypatches as they are, so it needs no imports and
compiles the same bytes. It only computes: locks, entries and events stay with the thread that
asked. If a fork is lost, that thread compiles by itself.

    job ── fork 0 ─┬─ fork 1 ── fork 3     The job pays for one fork. The others are made side by
                   └─ fork 2               side, once there is something to compile.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kernelcache._host.settings.config import settings

Functions = Sequence[Callable[..., Any]]

# A fork may inherit a lock that another thread held, and then never answers. It gets as long as
# any other process's compile, and this long where the user wants no waiting for those.
_MIN_TIMEOUT = 60.0


class Forks:
    """Each can call any of `functions`. Raises OSError where the system has no room for them."""

    def __init__(self, count: int, functions: Functions) -> None:
        self._is_stuck = self._is_interrupted = False
        self._ours, theirs = map(
            list, zip(*(socket.socketpair() for _ in range(count)), strict=True)
        )
        # The first request goes to the first fork, which then makes the others.
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        for connection in self._ours:
            connection.settimeout(min(max(settings().lock_timeout, _MIN_TIMEOUT), 1e6))
            self._idle.put(connection)
        # Until it has handlers of its own, a signal would run the job's in the fork.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python and JAX warn of any fork beside threads
                self._pid = os.fork()
            if self._pid == 0:
                _first_fork(self._ours, theirs, functions)
            with contextlib.suppress(OSError):
                os.setpgid(self._pid, self._pid)  # so that one signal reaches all, and compilers
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for connection in theirs:
                connection.close()

    def call(self, index: int, *args: Any) -> Any:
        """What `functions[index](*args)` returns, or None if it raised or its fork was lost."""
        connection = self._idle.get()
        try:
            _send(connection, (index, args))
            return _receive(connection)
        except Exception as error:
            self._is_stuck |= isinstance(error, TimeoutError)
            _hang_up(connection)
            return None
        finally:
            self._idle.put(connection)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._signal(signal.SIGINT)

    def close(self) -> None:
        """Returns when all have ended."""
        for connection in self._ours:
            _hang_up(connection)
        if self._is_stuck:
            self._signal(signal.SIGKILL)
        try:
            if self._is_interrupted:  # a compiler that was just starting may have missed the signal
                os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
                self._signal(signal.SIGKILL)
            os.waitpid(self._pid, 0)
        except ChildProcessError:  # the job reaps its children by itself
            pass
        except BaseException:
            self._signal(signal.SIGKILL)
            raise

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._pid, number)


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(pickle.dumps(message), socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


def _hang_up(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # another child of the job may hold it open


def _first_fork(
    jobs: list[socket.socket], connections: list[socket.socket], functions: Functions
) -> NoReturn:
    try:
        gc.freeze()  # the job's garbage may own GPU memory, which only the job can free
        os.setpgid(0, 0)
        # The job's streams may hold its output, or be locked by a thread that is not here.
        _kept = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a compile may print to the terminal
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        warnings.filterwarnings("ignore", r".*\bfork\(\)")
        for ours, theirs in zip(jobs, connections, strict=True):
            ours.close()
            theirs.settimeout(None)
        if connections[0].recv(1, socket.MSG_PEEK):
            _serve(connections, functions)
    finally:
        os._exit(0)


def _serve(connections: list[socket.socket], functions: Functions) -> None:
    """Hands half of the connections to a new fork until one is left, and answers on that."""
    children: list[int] = []
    try:
        while len(connections) > 1:
            half, child = len(connections) // 2, os.fork()
            kept = connections[:half] if child else connections[half:]
            for connection in {*connections} - {*kept}:
                connection.close()
            connections, children = kept, [*children, child] if child else []
        while True:  # until the job hangs up
            index, args = _receive(connections[0])
            answer = None
            with contextlib.suppress(Exception):  # the job compiles it again, and meets it too
                answer = functions[index](*args)
            _send(connections[0], answer)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for connection in connections:
            connection.close()
        for child in children:
            os.waitpid(child, 0)
