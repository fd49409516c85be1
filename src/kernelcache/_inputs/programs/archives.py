"""Libraries that only name other files: thin archives and linker scripts."""

from __future__ import annotations

import contextlib
import os
import re

from kernelcache._inputs.kinds import FILE
from kernelcache._inputs.manifest import Manifest

_THIN = b"!<thin>\n"
# How an archive, an ELF file, LLVM bitcode and a fat binary start.
_BINARY = (b"!<arch>\n", _THIN, b"\x7fELF", b"BC\xc0\xde", b"\x50\xed\x55\xba")
_HEADER_SIZE, _SIZE = 60, slice(48, 58)
# A linker script is a few lines long.
_MAX_SCRIPT = 1 << 16


def add_members(manifest: Manifest, path: str) -> None:
    """If the file is a thin archive, adds the objects that it lists."""
    if _start(path, len(_THIN)) != _THIN:
        return
    with open(path, "rb") as file:
        file.seek(len(_THIN))
        # It holds the content of two members only: the index, and then the list of names.
        while (header := file.read(_HEADER_SIZE)).startswith((b"/ ", b"/SYM64/", b"// ")):
            size = int(header[_SIZE])
            content = file.read(size + size % 2)
            for name in content.split(b"/\n")[:-1] if header.startswith(b"//") else ():
                member = os.path.join(os.path.dirname(path), os.fsdecode(name))
                if (FILE, member) not in manifest.inputs and manifest.add(FILE, member):
                    add_members(manifest, member)


def is_linker_script(path: str) -> bool:
    """Whether the file is text that makes the linker read others."""
    start = _start(path, _MAX_SCRIPT)
    return not start.startswith(_BINARY) and bool(
        re.search(rb"\b(?:(?:INPUT|GROUP|STARTUP|SEARCH_DIR)\s*\(|INCLUDE\s)", start)
    )


def _start(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size)
    return b""
