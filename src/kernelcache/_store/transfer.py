"""Entries on their way out of the cache folder, and into it. Nothing here signs one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from kernelcache._host.settings.config import Settings
from kernelcache._model.blob import Data
from kernelcache._model.entry import SHORTCUT, Entry, Header, sources_address, stages_address
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._store import bundle, signing
from kernelcache._store.layers import Layer
from kernelcache._store.tiers import Store, directory_of


def with_companions(chosen: Iterable[Address], headers: Mapping[Address, Header]) -> list[Address]:
    """Adds what shortcuts and manifests lead to, those that lead to entries, and source lists."""
    found = set(chosen)
    links = {address: header.points_to for address, header in headers.items() if header.points_to}
    for _ in range(2):  # a manifest may lead to a shortcut, and that to an entry
        found |= {target for address, target in links.items() if address in found}
        found |= {address for address, target in links.items() if target in found}
    # A shortcut is of no use once its entry was evicted. A manifest still leads to others.
    found -= {a for a, to in links.items() if to not in headers and headers[a].kind == SHORTCUT}
    for header in [headers[address] for address in found & headers.keys()]:
        found.add(sources_address(header.inputs.get("sources", "")))
        found.add(stages_address(header.address))
    return sorted(found & headers.keys())


class Transfer:
    """`problems` has why each entry was left out. Outgoing entries may lie in `layers` too."""

    def __init__(self, now: Settings, layers: Sequence[Layer] = ()) -> None:
        self.layers = layers
        self.directory = directory_of(now)
        self.problems: dict[Address, str] = {}
        self._store = Store(self.directory, now)
        self._keys = signing.Keys(now)
        self._max_size = now.max_size

    def _checked(self, address: Address, data: Data, *, is_local: bool) -> Entry:
        try:
            entry = Entry(data, address)
        except BadEntry as error:
            raise BadEntry(f"it is damaged: {error}") from None
        if objection := self._keys.objection(entry, is_local=is_local):
            raise BadEntry(f"it {objection}")
        return entry

    def _local(self, address: Address) -> Entry | None:
        data = self.directory.get(address, touch=False)
        return None if data is None else self._checked(address, data, is_local=True)

    def _in_layer(self, layer: Layer, address: Address) -> Entry | None:
        data = layer.get(address)
        return None if data is None else self._checked(address, data, is_local=False)

    def outgoing(self, address: Address) -> Entry | None:
        """The first copy that a job would use."""
        problem = ""
        for layer in (None, *self.layers):
            try:
                if (
                    entry := self._local(address)
                    if layer is None
                    else self._in_layer(layer, address)
                ):
                    return entry
            except BadEntry as error:
                problem = problem or str(error)
            except OSError as error:
                problem = problem or f"it cannot be read ({cause(error)})"
        if problem:
            self.problems[address] = problem
        return None

    def here(self, address: Address) -> Entry | None:
        """The cache folder's own copy, if a job would use it."""
        with contextlib.suppress(BadEntry, OSError):
            return self._local(address)
        return None

    def merge(self, address: Address, read: Callable[[], Data | None], size: int) -> bool:
        """Whether an entry from elsewhere was added. Raises OSError."""
        try:
            if size > self._max_size:
                raise BadEntry("it is larger than KERNELCACHE_MAX_SIZE")
            data = read()
            if data is None:
                raise BadEntry("it has gone")
            entry = self._checked(address, data, is_local=False)
        except BadEntry as error:
            self.problems[address] = str(error)
            return False
        here = self.here(address)
        # What is here stays, unless it is an unsigned copy and the new one may serve more jobs.
        if here and not (signing.is_unsigned_copy(here) and signing.is_signed(entry)):
            return False
        try:
            self.directory.put(address, signing.as_copy(entry))
        except BadEntry as error:
            self.problems[address] = str(error)
            return False
        self._store.account(len(data), 1)
        return True

    def pack(self, path: str, addresses: Iterable[Address]) -> int:
        """`addresses` ascend. Returns how many went in. Raises BadBundle or OSError."""
        entries = filter(None, map(self.outgoing, addresses))
        return bundle.write(path, ((e.header.address, signing.as_original(e)) for e in entries))
