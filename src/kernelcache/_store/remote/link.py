"""A backend with time limits, and a pause after each failure.

A paused remote is tried again in the background, and used again only once that has worked.
So a dead one costs one time limit, however long the job runs. If a request for one entry fails
while the remote answers others, only that entry goes without.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from kernelcache._host.settings.config import Settings
from kernelcache._model.blob import Data
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store.local import spool
from kernelcache._store.local.directory import default_path
from kernelcache._store.network.failures import Late, Unavailable, described
from kernelcache._store.network.watch import Watch, in_background, unseen_time, watched
from kernelcache._store.remote.backend import Backend, Listed, NoListing

_T = TypeVar("_T")

FIRST_PAUSE, LONGEST_PAUSE = 5.0, 300.0
# Each silent entry costs the job a time limit, so after this many the remote itself is blamed.
MAX_SILENT_ENTRIES = 3
# No job waits for an upload, so a server that answers other requests gets this long for one.
PATIENCE_FOR_UPLOADS = 30.0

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


class EntryFailed(Unavailable):
    """The remote works, but not for this entry."""


class Link:
    """Raises Unavailable, and BadEntry for one that is too large."""

    def __init__(self, settings: Settings) -> None:
        assert settings.remote is not None
        self._url, self._folder = settings.remote.text, settings.dir or default_path()
        self.name = str(settings.remote)
        self.timeout = settings.remote_timeout
        self.writes = settings.remote_mode == "readwrite"
        self.backend = _open_backend(self._url, settings)
        self.warning = ""
        self._paused: dict[str, str] = {}
        self._pauses: dict[str, tuple[float, float]] = {}  # the last one's start and length
        self._silent_entries = 0
        self._guard = threading.Lock()

    def warn(self, message: str) -> None:
        """The job hears the first."""
        self.warning = self.warning or message

    def limit_for_upload(self, size: int) -> float:
        return self.timeout + unseen_time(size)

    def get(self, address: Address) -> Data | None:
        """A request, for `once` or `transfer` to make."""
        chunks = self.backend.read(address)
        return None if chunks is None else spool.collect(watched(chunks), self._folder)

    def once(self, request: Callable[[], _T], limit: float | None = None) -> _T:
        """One request, paused or not. It fails after `limit` seconds of silence."""
        return self._result(Watch(request), limit or self.timeout)

    def _result(self, watch: Watch[_T], limit: float) -> _T:
        try:
            return watch.result(limit)
        except (Late, BadEntry, NoListing):
            raise
        except BaseException as error:
            if error is not watch.error:  # Ctrl-C
                raise
            raise Unavailable(described(error, self._url)) from None

    def call(self, use: str, request: Callable[[], _T]) -> _T:
        """A request whose failure pauses the remote."""
        self._require(use)
        try:
            return self.once(request)
        except Unavailable as error:
            self._fail(use, error)
            raise

    def transfer(
        self,
        use: str,
        request: Callable[[], _T],
        limit: float | None = None,
        is_moving: Callable[[], object] = object,
    ) -> _T:
        """A request for one entry. If it fails, a probe tells whether the remote is to blame.

        `is_moving` is called now and then while a slow transfer goes on.
        """
        self._require(use)
        watch, probe, limit = Watch(request), None, limit or self.timeout
        # The probe starts early, so that a dead remote does not cost a second time limit.
        while not watch.done.wait(self.timeout / 4) and watch.silent_for < limit:
            if watch.has_moved:
                is_moving()
            if probe is None and watch.silent_for >= self.timeout / 2:
                probe = Watch(lambda: self._probe(use))
            if use == WRITE and _has_worked(probe):
                limit = max(limit, PATIENCE_FOR_UPLOADS)
        try:
            return self._result(watch, limit)
        except Unavailable as error:
            if isinstance(error, Late):
                self._silent_entries += 1
            else:
                probe = Watch(lambda: self._probe(use))
                probe.done.wait(self.timeout)
            if _has_worked(probe) and self._silent_entries < MAX_SILENT_ENTRIES:
                raise EntryFailed(str(error)) from None
            self._silent_entries = 0
            self._fail(use, error)
            raise

    def _require(self, use: str) -> None:
        if not self.allows(use):
            raise Unavailable(self._paused.get(use, "it is paused"))

    def _fail(self, use: str, error: Unavailable) -> None:
        self.warn(f"cannot {use} the remote {self.name} ({error}). {_ADVICE[use]}")
        for paused in _ADVICE if isinstance(error, Late) else [use]:
            self._pause(paused, str(error))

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
        self.once(lambda: self._probe(use), self.timeout * (1 if use == READ else 2))

    def _probe(self, use: str) -> None:
        backend, name = self.backend, f"probe-{os.urandom(8).hex()}"
        if use == READ:
            self.get(_NOWHERE)
            return
        if use == LEASE:
            backend.claim(name, "", None)
        else:
            backend.renew(name, "")
        backend.release(name)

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


def _has_worked(probe: Watch[None] | None) -> bool:
    return probe is not None and probe.done.is_set() and probe.error is None


def _open_backend(url: str, settings: Settings) -> Backend:
    """Makes no request. Raises Unavailable."""
    scheme = url.partition("://")[0]
    writes, checks_signatures = settings.remote_mode == "readwrite", bool(settings.trusted_keys)
    try:
        if scheme == "file":
            from kernelcache._store.remote.backends.mount import Mount

            return Mount(url, writes=writes, checks_signatures=checks_signatures)
        if scheme.startswith("http"):
            from kernelcache._store.remote.backends.webdav import WebDav

            token = settings.http_token.text if settings.http_token else None
            return WebDav(url, token, checks_signatures=checks_signatures)
        if scheme.startswith("redis"):
            from kernelcache._store.remote.backends.redis_server import RedisServer

            return RedisServer(url, writes=writes)
        from kernelcache._store.remote.backends.objects import ObjectStore

        return ObjectStore(url)
    except ImportError:
        library = "redis" if scheme.startswith("redis") else "obstore"
        raise Unavailable(f"{scheme}:// needs a library: pip install {library}") from None
    except Exception as error:
        raise Unavailable(described(error, url)) from None
