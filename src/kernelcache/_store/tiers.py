"""The store as a lookup sees it: verified entries, and no failure worse than one warning."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from kernelcache._host import environment
from kernelcache._host.environment import RUN_USES
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import Settings
from kernelcache._model.entry import Entry, Header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._model.reason import Cause, Outcome
from kernelcache._store.local.directory import HASHES, Directory, default_path
from kernelcache._store.local.lock import Got

if TYPE_CHECKING:
    from kernelcache._model.blob import Data


class Found(NamedTuple):
    entry: Entry
    outcome: Outcome
    in_layer: bool = False
    # The key's own entry, if that led to this one.
    link: Entry | None = None


class Refused(BadEntry):
    """A tier has an entry that must not be used, and has warned. The text is a miss's reason."""

    def __init__(self, text: str, cause: Cause = Cause.UNREADABLE) -> None:
        super().__init__(text)
        self.cause = cause


class Store:
    """The cache folder alone. `shared.SharedStore` adds the other tiers."""

    def __init__(self, directory: Directory, settings: Settings) -> None:
        self.directory = directory
        self._limits = (settings.max_size, settings.max_files)

    def get(self, address: Address) -> Found | None:
        """Raises BadEntry for damage."""
        try:
            data = self.directory.get(address)
        except OSError as error:
            self.warn(
                f"cannot read from {self.directory.path} ({cause(error)}). Kernels are compiled "
                "instead. Repair the folder, or set KERNELCACHE_DIR to another."
            )
            return None
        return None if data is None else Found(Entry(data, address), Outcome.DISK_HIT)

    def put(self, address: Address, data: Data) -> bool:
        if RUN_USES in environment.snapshot():
            self.note_use(Entry(data, address))
        try:
            self.directory.put(address, data)
        except OSError as error:
            self._cannot_write(error)
            return False
        except BadEntry as error:  # the file that a large entry is read from has failed
            self.warn(f"an entry was not stored in {self.directory.path}: {error}.")
            return False
        self.account(len(data), 1)
        return True

    def note_use(self, entry: Entry) -> None:
        """A lookup may read several entries before it uses one."""
        if paths := environment.snapshot().get(RUN_USES):
            from kernelcache._store.local import uses

            uses.keep(paths, entry, lambda other: (found := self.get(other)) and found.entry)

    def read_memo(self, name: str) -> bytes:
        with contextlib.suppress(OSError, BadEntry):
            return self.directory.read(f"{HASHES}/{name}") or b""
        return b""

    def write_memo(self, name: str, data: bytes) -> None:
        """Losing it gets no warning: a job that only hits needs no writable folder."""
        with contextlib.suppress(OSError):
            self.directory.write(f"{HASHES}/{name}", data)
            self.account(len(data), 1)

    def family(self, family: str) -> Iterator[str]:
        """The names of a family's newest entries. A tier is listed only when it is needed."""
        from kernelcache._store.local import neighbours

        yield from neighbours.newest(self.directory, self.directory.family(family))

    def remove(self, address: Address) -> None:
        if paths := environment.snapshot().get(RUN_USES):
            from kernelcache._store.local import uses

            uses.forget(paths, address)
        try:
            self.directory.remove(address)
        except OSError as error:
            self._cannot_write(error)

    def neighbours(self, address: Address, *, ask_remote: bool) -> Iterator[Header]:
        """Similar entries in the other tiers, to explain a miss."""
        return iter(())

    def trouble(self) -> str:
        """Why a tier that might have had an entry could not be asked."""
        return ""

    def remote_failure(self) -> str:
        """Why the remote cannot be read or written now."""
        return ""

    def account(self, size: int, files: int) -> None:
        from kernelcache._store.local import listing, trim

        with contextlib.suppress(OSError, BadEntry):
            trim.account(self.directory, listing.Usage(size, files), *self._limits)

    @contextlib.contextmanager
    def lock(self, address: Address, timeout: float | None) -> Iterator[Got]:
        """Excludes other processes and threads. A timeout of None never waits."""
        lock, got = None, Got.NOTHING
        try:
            try:
                # The first bytes of the file are for the trimmer.
                lock = self.directory.lock(1024 + int(address.digest[-15:], 16))
            except OSError as error:
                self._cannot_write(error)
            try:
                got = lock.acquire(timeout) if lock else got
            except OSError as error:
                self.warn(
                    f"cannot lock in {self.directory.path} ({cause(error)}). The cache still "
                    "works, but processes that race may each compile a kernel."
                )
            yield got
        finally:
            if lock:
                lock.release()

    def _cannot_write(self, error: OSError) -> None:
        self.warn(
            f"cannot write to {self.directory.path} ({cause(error)}). Kernels found there still "
            "load; new ones are kept in memory only. Set KERNELCACHE_DIR to a writable folder "
            "to keep them."
        )

    def warn(self, message: str) -> None:
        warn_once(("folder", self.directory.path), message)


def directory_of(settings: Settings) -> Directory:
    return Directory(settings.dir or default_path())
