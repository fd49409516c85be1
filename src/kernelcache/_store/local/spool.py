"""Receives an entry without holding much of it in memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable

from kernelcache._model import blob
from kernelcache._model.blob import Blob, Data
from kernelcache._model.entry import MAX_IN_MEMORY, check_size


def collect(chunks: Iterable[bytes], folder: str) -> Data:
    """Raises OSError, and BadEntry once there are too many bytes for an entry."""
    rest, held, size = iter(chunks), [], 0
    for chunk in rest:
        held.append(chunk)
        size += len(chunk)
        if size > MAX_IN_MEMORY:
            return to_file(itertools.chain(held, rest), folder)
    return b"".join(held)


def to_file(chunks: Iterable[bytes], folder: str) -> Blob:
    """A file with no name. It goes in the cache folder, since the temporary one may be memory."""
    import tempfile

    is_usable = os.path.isdir(folder) and os.access(folder, os.W_OK)
    with tempfile.TemporaryFile(dir=folder if is_usable else None) as file:
        for chunk in chunks:
            check_size(file.tell() + len(chunk))
            file.write(chunk)
        file.flush()
        return blob.of_file(blob.OpenFile(os.dup(file.fileno())))
