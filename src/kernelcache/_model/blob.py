"""Bytes that are too many to hold in memory. A small entry never needs this module."""

from __future__ import annotations

import bisect
import hashlib
import io
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from kernelcache._model.errors import BadEntry, cause

CHUNK = 1 << 20


class OpenFile:
    """Takes a descriptor over, and closes it when nothing refers to this object any more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def read(self, offset: int, size: int) -> bytes:
        """Less only at the end of the file. A mapping would raise SIGBUS if the file shrank."""
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (
            more := os.pread(self.descriptor, size - len(data), offset + len(data))
        ):
            data += more
        return data


class Blob:
    """Has the `len`, slices and `find` of bytes, but reads only what is asked for.

    `read` takes an offset and a size. `file`, if there is one, holds exactly these bytes.
    Reading raises BadEntry if the source has failed or shrunk.
    """

    def __init__(
        self, size: int, read: Callable[[int, int], bytes], file: OpenFile | None = None
    ) -> None:
        self._size, self._read, self.file = size, read, file

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, wanted: slice) -> bytes:
        start, end, _ = wanted.indices(self._size)
        if end - start <= CHUNK:
            return b"".join(self.chunks(start, end))
        # Joining a list of the chunks would need twice the memory.
        whole = io.BytesIO(bytes(end - start))
        whole.writelines(self.chunks(start, end))
        return whole.getvalue()

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self._size if end is None else end
        for at in range(start, end, CHUNK):
            size = min(CHUNK, end - at)
            try:
                chunk = self._read(at, size)
            except OSError as error:
                raise BadEntry(f"it cannot be read ({cause(error)})") from None
            if len(chunk) != size:
                raise BadEntry("it is cut short")
            yield chunk

    def find(self, wanted: bytes, start: int = 0, end: int | None = None) -> int:
        tail = b""
        for chunk in self.chunks(start, end):
            if (at := (tail + chunk).find(wanted)) >= 0:
                return start - len(tail) + at
            start, tail = start + len(chunk), chunk[-len(wanted) :]
        return -1


Data: TypeAlias = bytes | Blob


def of_file(file: OpenFile) -> Blob:
    return Blob(os.fstat(file.descriptor).st_size, file.read, file)


def part(data: Data, start: int, end: int) -> Blob:
    return Blob(end - start, lambda at, size: data[start + at : start + at + size])


def joined(parts: Sequence[Data]) -> Blob:
    ends = list(itertools.accumulate(map(len, parts)))

    def read(at: int, size: int) -> bytes:
        pieces = []
        while size:
            index = bisect.bisect_right(ends, at)
            within = at - ends[index] + len(parts[index])
            pieces.append(parts[index][within : within + size])
            at, size = at + len(pieces[-1]), size - len(pieces[-1])
        return b"".join(pieces)

    return Blob(ends[-1] if ends else 0, read)


def hashed(data: Data) -> tuple[Blob, bytes]:
    """The SHA-256 of the data, and a blob that gives the bytes that were hashed or raises.

    The file may be overwritten after it has passed its checksum and its signature. So the state of
    the hash is kept at every chunk, and a chunk that is read again must lead to the next state.
    """
    source = part(data, 0, len(data))
    states = [hashlib.sha256()]
    for chunk in source.chunks():
        states.append(states[-1].copy())
        states[-1].update(chunk)
    latest = (-1, b"")

    def checked(index: int) -> bytes:
        nonlocal latest
        known, chunk = latest
        if known != index:
            chunk, state = source[index * CHUNK : (index + 1) * CHUNK], states[index].copy()
            state.update(chunk)
            if state.digest() != states[index + 1].digest():
                raise BadEntry("it changed while it was read")
            latest = (index, chunk)
        return chunk

    def read(at: int, size: int) -> bytes:
        indices = range(at // CHUNK, (at + size - 1) // CHUNK + 1)
        return b"".join(checked(i)[max(at - i * CHUNK, 0) : at + size - i * CHUNK] for i in indices)

    return Blob(len(source), read), states[-1].digest()
