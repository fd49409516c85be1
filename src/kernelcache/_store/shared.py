"""The store when anything is shared: read-only layers, a remote, or keys.

A process with none of these never imports this module.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kernelcache._host.settings.config import Settings
from kernelcache._model.blob import Data
from kernelcache._model.entry import Entry, Header, parse_header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import ARGUMENTS_LENGTH, Address
from kernelcache._model.reason import Cause, Outcome
from kernelcache._store import layers, signing
from kernelcache._store.local.directory import Directory
from kernelcache._store.local.lock import Got
from kernelcache._store.local.neighbours import MAX_DATED, MAX_READ
from kernelcache._store.tiers import Found, Refused, Store

if TYPE_CHECKING:
    from kernelcache._store.remote.client import Remote

# Bounds what one explanation reads from a layer.
_MAX_NEIGHBOURS = 8
# An entry's checksum and signature lie within this many bytes of its end.
_TAIL = 256


class SharedStore(Store):
    def __init__(self, directory: Directory, settings: Settings) -> None:
        super().__init__(directory, settings)
        self._settings = settings
        self._keys = signing.Keys(settings)
        self._remote: Remote | None = None
        if settings.remote is not None:
            from kernelcache._store.remote.client import remote_of

            self._remote = remote_of(settings._replace(dir=directory.path))

    @property
    def _layers(self) -> Iterator[layers.Layer]:
        return layers.usable(self._settings)

    def get(self, address: Address) -> Found | None:
        """The first tier with a sound and trusted entry serves. Others' faults explain a miss."""
        fault = None
        for tier in self._tiers():
            try:
                found = tier(address)
            except BadEntry as error:
                fault = fault or error
                continue
            if found is not None:
                if fault and not isinstance(fault, Refused):
                    self.warn(
                        f"an entry in {self.directory.path} is damaged ({fault}). "
                        "Using another copy."
                    )
                    if found.outcome is Outcome.DISK_HIT:  # the remote's copy has replaced it
                        super().remove(address)
                return found
        if fault:
            raise fault
        return None

    def _tiers(self) -> Iterator[Callable[[Address], Found | None]]:
        yield self._from_folder
        for layer in self._layers:
            yield functools.partial(self._from_layer, layer)
        yield self._from_remote

    def _from_folder(self, address: Address) -> Found | None:
        found = super().get(address)
        if found is None:
            return None
        self._admit(found.entry, self.directory.path, self.warn, is_local=True)
        if self._remote and self._remote.has_brought(address):
            return Found(found.entry, Outcome.REMOTE_HIT)
        return found

    def _from_layer(self, layer: layers.Layer, address: Address) -> Found | None:
        warn = functools.partial(layers.warn, layer.name)
        try:
            data = layer.get(address)
            if data is None:
                return None
            entry = Entry(data, address)
        except (BadEntry, OSError) as error:
            fault = (
                f"cannot be read ({cause(error)})"
                if isinstance(error, OSError)
                else f"is damaged ({error})"
            )
            layers.note_damage(layer)
            warn(f"an entry in {layer.name} {fault}. It is not used.")
            raise Refused(f"the entry in {layer.name} {fault}") from None
        self._admit(entry, layer.name, warn)
        return Found(entry, Outcome.DISK_HIT, in_layer=True)

    def _from_remote(self, address: Address) -> Found | None:
        remote = self._remote
        data = remote.get(address) if remote else None
        if remote is None or data is None:
            return None
        entry = Entry(data, address)
        self._admit(entry, remote.name, remote.warn)
        return Found(entry, Outcome.REMOTE_HIT)

    def _admit(
        self, entry: Entry, place: str, warn: Callable[[str], None], *, is_local: bool = False
    ) -> None:
        objection = self._keys.objection(entry, is_local=is_local)
        if objection:
            warn(f"an entry in {place} {objection}. It is not used (KERNELCACHE_TRUSTED_KEYS).")
            raise Refused(f"the entry in {place} {objection}", Cause.UNTRUSTED)

    def put(self, address: Address, data: Data) -> bool:
        """For what was compiled here, and so may be signed."""
        if self._keys.signer:
            data = self._keys.signer.sign(Entry(data, address))
        if not self._remote or self._settings.remote_mode != "readwrite":
            return super().put(address, data)
        # If the copy here was of no use, the remote's is no better.
        replace = self._settings.recompile or self.directory.has(address)
        is_stored = super().put(address, data)
        self._remote.put(address, self._as_file(address, data), replace=replace)
        return is_stored

    def _as_file(self, address: Address, data: Data) -> Data:
        """The helper takes a large entry as an open file, such as the folder's own copy."""
        with contextlib.suppress(OSError, BadEntry):
            kept = None if isinstance(data, bytes) else self.directory.get(address)
            if kept and kept[-_TAIL:] == data[-_TAIL:]:
                return kept
        return data

    def remove(self, address: Address) -> None:
        super().remove(address)
        if self._remote and self._settings.remote_mode == "readwrite":
            self._remote.remove(address)  # or the next lookup would bring it back

    @contextlib.contextmanager
    def lock(self, address: Address, timeout: float | None) -> Iterator[Got]:
        """Whoever gets this host's lock speaks for the host, and asks for the fleet's lease."""
        started = time.monotonic()
        with super().lock(address, timeout) as got:
            is_done = got is Got.AFTER_WAITING and self._is_here(address)
            if self._remote is None or is_done or self._settings.recompile:
                yield got
                return
            if timeout is not None:
                timeout = max(timeout - (time.monotonic() - started), 0)
            with self._remote.lease(address, timeout) as waited:
                yield waited if waited and got is not Got.TIMED_OUT else got

    def _is_here(self, address: Address) -> bool:
        try:
            return self._from_folder(address) is not None
        except BadEntry:
            return False

    def family(self, family: str) -> Iterator[str]:
        yield from super().family(family)
        for layer in self._layers:
            yield from layer.family(family)[:MAX_DATED]
        if self._remote:
            yield from self._remote.family(family)[:MAX_READ]

    def neighbours(self, address: Address, *, ask_remote: bool) -> Iterator[Header]:
        for data in self._similar(address, ask_remote):
            with contextlib.suppress(BadEntry):
                if not (self._keys.are_required and self._keys.objection(Entry(data))):
                    yield parse_header(data)[0]

    def _similar(self, address: Address, ask_remote: bool) -> Iterator[Data]:
        alike = f"{address.family}-{address.digest[:ARGUMENTS_LENGTH]}"
        for layer in self._layers:
            names = sorted(layer.family(address.family))
            for name in ([n for n in names if n.startswith(alike)] or names)[:_MAX_NEIGHBOURS]:
                other = Address.parse(name)
                with contextlib.suppress(BadEntry, OSError):
                    if other is not None and other != address:
                        data = layer.get(other) or b""
                        # Hashing a large entry would take longer than a reason is worth.
                        yield Entry(data, other).data if isinstance(data, bytes) else data
        if self._remote and ask_remote:
            yield from self._remote.similar(address)

    def trouble(self) -> str:
        return self._remote.trouble if self._remote else ""

    def remote_failure(self) -> str:
        return self._remote.failure if self._remote else ""
