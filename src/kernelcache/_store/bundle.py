"""The bundle format: many entries in one file, read in place.

    bundle   = magic version count index_start checksum entry* row*
    magic    = "kernelcache bundle" NUL
    version  = u16, 1                  (numbers are big-endian)
    count    = u64, the number of rows, which begin at the offset index_start (u64)
    checksum = SHA-256 of the rows
    row      = family[8] digest[32] offset(u64) size(u32), in ascending order

It holds no names or times: a row cannot spell a path, and the same entries give the same file.
Entries carry their own checksums, so opening a bundle reads only the rows.
"""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator

from kernelcache._model import blob
from kernelcache._model import entry as entries
from kernelcache._model.blob import Data
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address

MAGIC = b"kernelcache bundle\0"
VERSION = 1
# Twenty times what a cache folder holds by default. It bounds what opening one reads.
MAX_ENTRIES = 4_000_000

_START = struct.Struct(f">{len(MAGIC)}sHQQ32s")
START_SIZE = _START.size
_ROW = struct.Struct(">8s32sQI")
_NAME_SIZE = 40


class BadBundle(Exception):
    """The file as a whole cannot be read. The text says why."""


def why_not(error: BadBundle | OSError) -> str:
    return cause(error) if isinstance(error, OSError) else str(error)


def _parse_start(start: bytes) -> tuple[int, int, bytes]:
    """The number of rows, where they begin, and their checksum."""
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise BadBundle("it is not a bundle")
    if len(start) < _START.size:
        raise BadBundle("it is cut short" if start else "it is empty")
    _, version, count, index_start, checksum = _START.unpack_from(start)
    if version != VERSION:
        advice = "; upgrade kernelcache" if version > VERSION else ""
        raise BadBundle(
            f"it has format version {version}, and this release reads {VERSION}{advice}"
        )
    if count > MAX_ENTRIES:
        raise BadBundle(f"it claims {count} entries, and the limit is {MAX_ENTRIES}")
    return count, index_start, checksum


def stated_size(start: bytes) -> int:
    """The length of the bundle that begins with these START_SIZE bytes. Raises BadBundle."""
    count, index_start, _ = _parse_start(start)
    return index_start + count * _ROW.size


class Bundle:
    """Raises BadBundle or OSError. Threads and forked children may share one."""

    def __init__(self, path: str, name: str | None = None) -> None:
        """`name` is what messages call it, if that is not its path."""
        self.path, self.name = path, name or path
        self._file = blob.OpenFile(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        self.status = os.fstat(self._file.descriptor)
        if not stat.S_ISREG(self.status.st_mode):
            raise BadBundle("it is not a regular file")
        count, self._index_start, checksum = _parse_start(self._file.read(0, _START.size))
        if excess := self.status.st_size - self._index_start - count * _ROW.size:
            raise BadBundle("it is cut short" if excess < 0 else "its length is wrong")
        self._rows = self._file.read(self._index_start, count * _ROW.size)
        if hashlib.sha256(self._rows).digest() != checksum:
            raise BadBundle("its index is damaged")

    def whole(self) -> blob.Blob:
        return blob.Blob(self.status.st_size, self._file.read)

    def __len__(self) -> int:
        return len(self._rows) // _ROW.size

    def __iter__(self) -> Iterator[Address]:
        return map(self._address, range(len(self)))

    def family(self, family: str) -> list[str]:
        """The names of one family's entries."""
        prefix = bytes.fromhex(family)
        rows = range(self._first(prefix), self._first(prefix + b"\xff" * _NAME_SIZE))
        return [self._address(row).name for row in rows]

    def size(self, address: Address) -> int:
        return (self._place(address) or (0, 0))[1]

    def get(self, address: Address) -> Data | None:
        """Not yet verified. Raises BadEntry or OSError."""
        place = self._place(address)
        if place is None:
            return None
        offset, size = place
        if not _START.size <= offset <= self._index_start - size:
            raise BadEntry("its place in the bundle is wrong")
        if size > entries.MAX_IN_MEMORY:
            return blob.part(self.whole(), offset, offset + size)
        return self._file.read(offset, size)

    def _place(self, address: Address) -> tuple[int, int] | None:
        row = self._first(bytes.fromhex(address.family + address.digest))
        if row == len(self) or self._address(row) != address:
            return None
        _, _, offset, size = _ROW.unpack_from(self._rows, row * _ROW.size)
        return offset, size

    def _first(self, name: bytes) -> int:
        starts = range(0, len(self._rows), _ROW.size)
        return bisect.bisect_left(starts, name, key=lambda at: self._rows[at : at + _NAME_SIZE])

    def _address(self, row: int) -> Address:
        family, digest, _, _ = _ROW.unpack_from(self._rows, row * _ROW.size)
        return Address(family.hex(), digest.hex())


def write(path: str, contents: Iterable[tuple[Address, Data]]) -> int:
    """`contents` ascend by address. The file appears whole or not at all. Returns their count."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadBundle("it is not a regular file")
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as existing:
        if not MAGIC.startswith(existing.read(len(MAGIC))):
            raise BadBundle("it exists and is no bundle; name another file")
    temporary = os.path.join(os.path.dirname(path), f".kernelcache-bundle-{os.urandom(8).hex()}")
    rows = []
    try:
        with open(temporary, "xb") as file:
            file.seek(_START.size)
            for address, data in contents:
                rows.append(_ROW.pack(*map(bytes.fromhex, address), file.tell(), len(data)))
                try:
                    file.writelines(entries.chunks(data))
                except BadEntry as error:
                    raise BadBundle(f"the entry {address.digest} failed: {error}") from None
            if len(rows) > MAX_ENTRIES:
                raise BadBundle(f"a bundle holds {MAX_ENTRIES} entries at most")
            index, index_start = b"".join(rows), file.tell()
            file.write(index)
            file.seek(0)
            checksum = hashlib.sha256(index).digest()
            file.write(_START.pack(MAGIC, VERSION, len(rows), index_start, checksum))
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    return len(rows)
