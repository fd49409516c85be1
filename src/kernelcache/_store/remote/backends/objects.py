"""S3, Google Cloud Storage and Azure.

<path>/entries-v1/<family>/<key>
<path>/leases-v1/<family>-<key>
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, PreconditionError

from kernelcache._model.blob import Data
from kernelcache._model.entry import check_size
from kernelcache._model.key import Address
from kernelcache._store.local.directory import ENTRIES
from kernelcache._store.network import clouds
from kernelcache._store.remote.backend import LEASES, HeldLease, Listed, each, get_each

_MAX_LEASE_SIZE = 1024


def _path(address: Address) -> str:
    return f"{ENTRIES}/{address.family}/{address.digest}"


class ObjectStore:
    def __init__(self, url: str) -> None:
        self._store = clouds.open_bucket(url)

    def read(self, address: Address) -> Iterator[bytes] | None:
        try:
            response = obstore.get(self._store, _path(address))
        except FileNotFoundError as error:
            if re.search("NoSuchBucket|ContainerNotFound", str(error)):
                raise  # or a typing error in the URL would look like an empty remote
            return None
        check_size(response.meta["size"])
        return clouds.chunks_of(response)

    def get_many(self, addresses: list[Address]) -> list[bytes | None]:
        return get_each(self, addresses)

    def get_starts(self, wanted: list[tuple[Address, int]]) -> list[bytes]:
        def start(one: tuple[Address, int]) -> bytes:
            address, size = one
            with contextlib.suppress(FileNotFoundError):
                if size:  # an empty range is an error
                    return bytes(obstore.get_range(self._store, _path(address), start=0, end=size))
            return b""

        return each(start, wanted)

    def has(self, address: Address) -> bool:
        try:
            obstore.head(self._store, _path(address))
        except FileNotFoundError:
            return False
        return True

    def put(self, address: Address, data: Data) -> None:
        clouds.put(self._store, _path(address), data)

    def remove(self, address: Address) -> None:
        self._delete(_path(address))

    def pages(self, family: str | None = None) -> Iterator[list[Listed]]:
        prefix = f"{ENTRIES}/{family}" if family else ENTRIES
        for page in obstore.list(self._store, prefix, chunk_size=1000):
            named = ((Address.parse("-".join(o["path"].split("/")[1:])), o) for o in page)
            yield [Listed(a, o["size"], o["last_modified"].timestamp()) for a, o in named if a]

    def lease(self, name: str) -> HeldLease | None:
        try:
            response = obstore.get(self._store, f"{LEASES}/{name}")
        except FileNotFoundError:
            return None
        meta = response.meta
        text = os.fsdecode(bytes(response.bytes())) if meta["size"] < _MAX_LEASE_SIZE else ""
        version = f"{meta['e_tag'] or ''} {meta['version'] or ''}"
        return HeldLease(text, meta["last_modified"].timestamp(), version)

    def claim(self, name: str, text: str, expired: HeldLease | None) -> bool:
        mode: Any = "create"
        if expired is not None:  # S3 and Azure compare the first, Google the second
            e_tag, _, version = (expired.version or "").rpartition(" ")
            # obstore raises on None, whatever its types say, and most buckets have no versions.
            mode = {k: v for k, v in {"e_tag": e_tag, "version": version}.items() if v}
        try:
            obstore.put(self._store, f"{LEASES}/{name}", text.encode(), mode=mode)
        except (AlreadyExistsError, PreconditionError):
            return False
        except FileNotFoundError:
            if expired is None:  # there is no such bucket
                raise
            return False
        return True

    def renew(self, name: str, text: str) -> None:
        obstore.put(self._store, f"{LEASES}/{name}", text.encode())

    def release(self, name: str) -> None:
        self._delete(f"{LEASES}/{name}")

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            obstore.delete(self._store, path)
