"""A file that lives in anonymous memory, which no mount option or clean-up can touch."""

from __future__ import annotations

import errno
import itertools
import os

_CLOSE_ON_EXEC = 1
_serial = itertools.count(1)


def memory_file(data: bytes = b"") -> int:
    """Its descriptor. Raises OSError."""
    descriptor, written = _create(), 0
    try:
        while written < len(data):
            written += os.write(descriptor, data[written:])
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _create() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("kernelcache", _CLOSE_ON_EXEC)
    # conda's Pythons are built for a C library older than this call.
    import ctypes

    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    descriptor: int = create(b"kernelcache", _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        code = ctypes.get_errno() if create else errno.ENOSYS
        raise OSError(code, f"memfd_create: {os.strerror(code)}")
    return descriptor


def path_for_loader(descriptor: int) -> str:
    """Loaders know a library by its path, and descriptors are reused. So no path comes twice."""
    spelling = format(next(_serial), "b").replace("1", "./").replace("0", "/")
    # A debugger would take "self" for its own process.
    return f"/proc/{os.readlink('/proc/self')}/fd/{spelling}{descriptor}"
