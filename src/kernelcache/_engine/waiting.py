"""Who waits for whose compile.

A worker with other compiles to do passes over one whose lock is held. So ranks that want the same
candidates divide them, with no knowledge of each other.

The workers of `run --ahead` get only idle cores, so the job cannot rely on them. Each leaves a
note beside its lock of how long the compile took last time, and the job waits no longer than that.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from kernelcache._engine import progress
from kernelcache._engine.frame import Frame
from kernelcache._host import environment
from kernelcache._host.settings.config import setting
from kernelcache._model.errors import Busy
from kernelcache._model.key import Address, Key
from kernelcache._store.local.lock import Got
from kernelcache._store.tiers import Store

# In the folder that `run --ahead` names. Its workers stand still while anyone is connected.
_PAUSE_SOCKET = "pause"
# Stopping them takes a millisecond, unless their owner is itself stuck.
_PAUSE_TIMEOUT = 1.0

passes_over_busy: ContextVar[bool] = ContextVar("passes_over_busy", default=False)
# Set in a worker of `run --ahead`: how many seconds the job may wait for its present compile.
ahead_seconds: ContextVar[float | None] = ContextVar("ahead_seconds", default=None)


def is_ahead() -> bool:
    """Whether this is a worker of `run --ahead`, and so on the job's own host."""
    return ahead_seconds.get() is not None


@contextlib.contextmanager
def pause_socket(folder: str) -> Iterator[str]:
    """By way of a descriptor, since a socket's address holds only 107 bytes."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{_PAUSE_SOCKET}"
    finally:
        os.close(descriptor)


def take_lock(held: contextlib.ExitStack, frame: Frame, key: Key, may_wait: bool) -> bool:
    """Puts the key's lock into `held`. Returns whether someone else had it first."""
    held.enter_context(progress.shown(f"waiting for {frame.op}"))
    if frame.store is None:
        return False
    timeout = frame.settings.lock_timeout if may_wait else None
    with frame.timing("wait"):
        # One timeout for the whole call, however many locks a stopped process holds.
        timeout = 0 if frame.account.timed_out else timeout
        got = held.enter_context(lock(frame.store, key.address, timeout))
    if got is Got.TIMED_OUT:
        frame.timed_out()
    return got is Got.AFTER_WAITING


@contextlib.contextmanager
def lock(store: Store, address: Address, timeout: float | None) -> Iterator[Got]:
    """`Store.lock`, by the rules above. Raises Busy."""
    folder, may_pass = environment.snapshot().get(environment.AHEAD), passes_over_busy.get()
    note = f"{folder}/{address.digest}" if folder else ""
    # A compile that has begun is finished, so those inside it wait.
    with setting(passes_over_busy, False) if may_pass else contextlib.nullcontext(), _noted(note):
        if timeout and (may_pass or note):
            with store.lock(address, 0) as got:
                if got is not Got.TIMED_OUT:
                    yield got
                    return
            if may_pass:
                raise Busy
        allowed = _allowed(note) if timeout and note else None
        with store.lock(address, timeout if allowed is None else min(allowed, timeout or 0)) as got:
            yield Got.NOTHING if allowed is not None and got is Got.TIMED_OUT else got


@contextlib.contextmanager
def _noted(path: str) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if path and (seconds := ahead_seconds.get()) is not None:
            with contextlib.suppress(OSError):
                os.symlink(str(seconds), path)  # it appears with its text, or not at all
                cleanup.callback(_remove, path)
        yield


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def _allowed(path: str) -> float | None:
    try:
        return float(os.readlink(path))
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def ahead_paused() -> Iterator[None]:
    """The workers of `run --ahead` go on when the block ends, or this process does."""
    with contextlib.ExitStack() as cleanup:
        if folder := environment.snapshot().get(environment.AHEAD):
            import socket

            with contextlib.suppress(OSError):  # they have finished
                connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(_PAUSE_TIMEOUT)
                with pause_socket(folder) as address:
                    connection.connect(address)
                connection.recv(1)
        yield
