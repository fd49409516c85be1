"""A backend with deadlines, and a pause after each failure.

A paused remote is tried again in the background, and used again only once that has worked.
So a dead one costs one deadline, however long the job runs.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kernelcache._host.settings import Secret
from kernelcache._host.settings.config import Settings
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store.remote.backend import (
    Backend,
    Listed,
    Unavailable,
    described,
    in_background,
)

_T = TypeVar("_T")

FIRST_PAUSE, LONGEST_PAUSE = 5.0, 300.0
# Bytes a second. Off the job's path, a transfer gets this much longer than a request.
SLOWEST_RATE = 128 << 10

# Each fails by itself: credentials may only read, and a store may lack conditional writes.
READ, WRITE, LEASE = "read from", "write to", "take a lease on"
_ADVICE = {
    READ: "Kernels are compiled instead, until that works. `kernelcache doctor` checks it.",
    WRITE: "New entries stay on this host until that works. If this host may only read, set "
    "KERNELCACHE_REMOTE_MODE=read.",
    LEASE: "Other hosts may compile the same kernels. If this host may only read, set "
    "KERNELCACHE_REMOTE_MODE=read.",
}
_NOWHERE = Address("0" * 16, "0" * 64)


class Late(Unavailable):
    pass


class Link:
    """Raises Unavailable, and BadEntry for one that is too large."""

    def __init__(self, settings: Settings) -> None:
        assert settings.remote is not None
        self._url = settings.remote
        self.name = str(settings.remote)
        self.timeout = settings.remote_timeout
        self.writes = settings.remote_mode == "readwrite"
        self.backend = _open_backend(
            self._url, writes=self.writes, checks_signatures=bool(settings.trusted_keys)
        )
        self.warning = ""
        self._paused: dict[str, str] = {}
        self._pauses: dict[str, tuple[float, float]] = {}  # the last one's start and length
        self._guard = threading.Lock()

    def deadline_for(self, size: int) -> float:
        return self.timeout + size / SLOWEST_RATE

    def once(self, request: Callable[[], _T], deadline: float | None = None) -> _T:
        """One request, paused or not. A thread makes it, for a hung mount has no timeout."""
        done = threading.Event()
        outcome: list[Any] = [None, None]

        def make() -> None:
            try:
                outcome[0] = request()
            except BaseException as error:  # a panic in Rust is no Exception
                outcome[1] = error
            done.set()

        in_background(make)
        if not done.wait(self.timeout if deadline is None else deadline):
            raise Late(f"no answer in {max(deadline or 0, self.timeout):.2g} s")
        if isinstance(outcome[1], BadEntry):
            raise outcome[1]
        if outcome[1] is not None:
            raise Unavailable(described(outcome[1], self._url))
        result: _T = outcome[0]
        return result

    def call(self, use: str, request: Callable[[], _T], deadline: float | None = None) -> _T:
        if not self.allows(use):
            raise Unavailable(self._paused.get(use, "it is paused"))
        try:
            return self.once(request, deadline)
        except Unavailable as error:
            self.warning = self.warning or (
                f"cannot {use} the remote {self.name} ({error}). {_ADVICE[use]}"
            )
            for paused in _ADVICE if isinstance(error, Late) else [use]:
                self._pause(paused, str(error))
            raise

    def listing(self, family: str | None = None) -> Iterator[Listed]:
        pages = self.backend.pages(family)
        while (page := self.once(lambda: next(pages, None))) is not None:
            yield from page

    def allows(self, use: str) -> bool:
        """A host that cannot upload must take no lease, or others would wait for nothing."""
        needs = {READ: [READ], WRITE: [WRITE], LEASE: [READ, WRITE, LEASE]}[use]
        return (use == READ or self.writes) and not any(name in self._paused for name in needs)

    @property
    def trouble(self) -> str:
        why = self._paused.get(READ)
        return f"{self.name} could not be read ({why})" if why else ""

    @property
    def failure(self) -> str:
        """Unlike `trouble`, it covers writes and leases too."""
        paused = self._paused.copy()
        return next((f"cannot {use} {self.name} ({why})" for use, why in paused.items()), "")

    def probe(self, use: str) -> None:
        """A request of this kind that leaves nothing behind."""
        backend, name = self.backend, f"probe-{os.urandom(8).hex()}"
        if use == READ:
            self.once(lambda: backend.get(_NOWHERE))
            return
        self.once(
            lambda: backend.claim(name, "", None) if use == LEASE else backend.renew(name, "")
        )
        self.once(lambda: backend.release(name))

    def _pause(self, use: str, why: str) -> None:
        with self._guard:
            if use in self._paused or (use != READ and not self.writes):
                return
            self._paused[use] = why
        in_background(self._recover, use)

    def _recover(self, use: str) -> None:
        while True:
            started, length = self._pauses.get(use, (-float("inf"), 0))
            is_relapse = time.monotonic() - started < 3 * LONGEST_PAUSE
            length = min(2 * length, LONGEST_PAUSE) if is_relapse else FIRST_PAUSE
            self._pauses[use] = (time.monotonic(), length)
            time.sleep(length * random.uniform(0.8, 1.2))  # a fleet must not come back as one
            try:
                self.probe(use)
            except (Unavailable, BadEntry):
                continue
            del self._paused[use]
            return


def _open_backend(url: Secret, *, writes: bool, checks_signatures: bool) -> Backend:
    """Makes no request. Raises Unavailable."""
    scheme = url.text.partition("://")[0]
    try:
        if scheme == "file":
            from kernelcache._store.remote.mount import Mount

            return Mount(url.text, writes=writes, checks_signatures=checks_signatures)
        if scheme.startswith("redis"):
            from kernelcache._store.remote.redis_server import RedisServer

            return RedisServer(url.text, writes=writes)
        from kernelcache._store.remote.objects import ObjectStore

        return ObjectStore(url.text)
    except ImportError:
        library = "redis" if scheme.startswith("redis") else "obstore"
        raise Unavailable(f"{scheme}:// needs a library: pip install {library}") from None
    except Exception as error:
        raise Unavailable(described(error, url)) from None
