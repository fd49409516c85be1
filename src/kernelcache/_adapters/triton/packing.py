"""Reads a kernel's files, which an entry holds as one zlib stream."""

from __future__ import annotations

import itertools
import os
import zlib
from typing import Any

PAYLOAD = "files"
_MAX_SIZE = 1 << 30
# The first release compressed with this preset dictionary, which a bit in zlib's header shows.
_OLD_DICTIONARY, _NEEDS_DICTIONARY = "first_release.zdict", 0x20


def unpacked(packed: bytes, table: Any) -> dict[str, bytes]:
    """`table` has each file's name and size. Raises ValueError."""
    try:
        names, sizes = zip(*table, strict=True)
        # At most one byte more than it should have, whatever the data claims.
        data = _reader(packed).decompress(packed, min(max(sum(sizes), 0), _MAX_SIZE) + 1)
        if len(data) == sum(sizes) and sum(str.endswith(name, ".json") for name in names):
            ends = itertools.accumulate(sizes)
            return {
                n: data[end - size : end] for n, size, end in zip(names, sizes, ends, strict=True)
            }
    except (TypeError, ValueError, IndexError, zlib.error):
        pass
    raise ValueError("it does not hold a kernel's files")


def _reader(packed: bytes) -> Any:
    if not packed[1] & _NEEDS_DICTIONARY:
        return zlib.decompressobj()
    with open(os.path.join(os.path.dirname(__file__), _OLD_DICTIONARY), "rb") as file:
        return zlib.decompressobj(zdict=file.read())
