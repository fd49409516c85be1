"""A folder on a shared mount. It is laid out like a cache folder, so `gc` and `ls` work on it.

Leases are files, since a network file system's locks may hold on one host only.
"""

from __future__ import annotations

import contextlib
import os
import time
import urllib.parse
from collections.abc import Iterable, Iterator

from kernelcache._model import blob
from kernelcache._model.blob import Data
from kernelcache._model.entry import check_size, chunks
from kernelcache._model.key import Address
from kernelcache._store.local import listing
from kernelcache._store.local.directory import ENTRIES, TOUCH_INTERVAL, Directory, open_afresh
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.network.watch import watched
from kernelcache._store.remote.backend import LEASES, HeldLease, Listed, each, get_each


class Mount:
    def __init__(self, url: str, *, writes: bool, checks_signatures: bool) -> None:
        self._folder = Directory(urllib.parse.unquote(url.removeprefix("file://")))
        self._writes, self._checks_signatures = writes, checks_signatures

    @property
    def _directory(self) -> Directory:
        distrust = None if self._checks_signatures else self._folder.distrust()
        if distrust:
            raise Unavailable(f"{distrust}, so its code could be anyone's")
        return self._folder

    def read(self, address: Address) -> Iterable[bytes] | None:
        path = f"{self._directory.path}/{Directory.relative(address)}"
        try:
            file = blob.OpenFile(open_afresh(path, os.O_RDONLY | os.O_NONBLOCK))
        except (FileNotFoundError, NotADirectoryError):
            return None
        status = os.fstat(file.descriptor)
        check_size(status.st_size)
        if self._writes and time.time() - status.st_mtime > TOUCH_INTERVAL:
            with contextlib.suppress(OSError):  # it may belong to another user
                os.utime(file.descriptor)
        return blob.of_file(file).chunks()

    def get_many(self, addresses: list[Address]) -> list[bytes | None]:
        return get_each(self, addresses)

    def get_starts(self, wanted: list[tuple[Address, int]]) -> list[bytes]:
        folder = self._directory.path

        def start(one: tuple[Address, int]) -> bytes:
            path = f"{folder}/{Directory.relative(one[0])}"
            try:
                with open(open_afresh(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
                    return file.read(one[1])
            except FileNotFoundError:
                return b""

        return each(start, wanted)

    def has(self, address: Address) -> bool:
        return self._directory.has(address)

    def put(self, address: Address, data: Data) -> None:
        with self._directory.replacing(Directory.relative(address)) as file:
            file.writelines(watched(chunks(data)))

    def remove(self, address: Address) -> None:
        self._directory.remove(address)

    def pages(self, family: str | None = None) -> Iterator[list[Listed]]:
        directory = self._directory
        for folder in [f"{ENTRIES}/{family[:2]}"] if family else listing.folders(directory):
            yield [
                Listed(address, file.size, file.used)
                for file in listing.files_in(directory, [folder])
                if file.name.startswith(family or "") and (address := Address.parse(file.name))
            ]

    def lease(self, name: str) -> HeldLease | None:
        try:
            with open(open_afresh(f"{self._directory.path}/{LEASES}/{name}"), "rb") as file:
                return HeldLease(os.fsdecode(file.read(1024)), os.fstat(file.fileno()).st_mtime)
        except FileNotFoundError:
            return None

    def claim(self, name: str, text: str, expired: HeldLease | None) -> bool:
        if expired is not None and self.lease(name) == expired:
            self.release(name)  # two hosts may both get past this, and both compile
        try:
            descriptor = self._directory.open(f"{LEASES}/{name}", os.O_WRONLY | os.O_EXCL)
        except FileExistsError:
            return False
        with open(descriptor, "w") as file:
            file.write(text)
        return True

    def renew(self, name: str, text: str) -> None:
        self._directory.write(f"{LEASES}/{name}", text.encode())

    def release(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._directory.path}/{LEASES}/{name}")
