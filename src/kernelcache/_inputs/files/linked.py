"""The content of a library that a build links."""

from __future__ import annotations

import contextlib
import os
import struct

from kernelcache._inputs import files
from kernelcache._inputs.files import digests
from kernelcache._model.key import digest

# Hashing torch's libraries whole would cost a new host seconds.
_LARGE = 8 << 20
_SHARED_64 = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ12xH2x")  # where the sections are listed, and how many
_SECTION = struct.Struct("<4xIQ8xQQ24x")  # type, flags, offset, size
_LOADED = 2
_DYNAMIC, _NOTE = 6, 7
# Strings, symbols, and their three version tables.
_SYMBOLS = (3, 11, 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF)
_BUILD_ID = b"\3\0\0\0GNU\0"


def content(path: str) -> str:
    """Of a large shared library, only what the linker reads: none of its code is copied."""
    state = files.signature(path)
    if state and state.size > _LARGE:
        with contextlib.suppress(OSError, ValueError, struct.error):
            return files.computed(path, _interface) or ""
    return digests.of_file(path)[:32] if state else ""


def _interface(path: str) -> str:
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        start, count = _HEADER.unpack(header)
        if not header.startswith(_SHARED_64) or header[16] != 3 or not count:
            raise ValueError("it is no shared library with a list of sections")
        listing = os.pread(file.fileno(), count * _SECTION.size, start)

        def sections(*kinds: int) -> bytes:
            return b"".join(
                os.pread(file.fileno(), size, offset)
                for kind, flags, offset, size in _SECTION.iter_unpack(listing)
                if kind in kinds and flags & _LOADED
            )

        # The build's id is the linker's own digest of the content, symbols included.
        notes = sections(_DYNAMIC, _NOTE)
        return digest(listing + notes + (b"" if _BUILD_ID in notes else sections(*_SYMBOLS)))[:32]
