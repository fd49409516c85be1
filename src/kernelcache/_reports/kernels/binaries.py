"""Finds the GPU code in any file: a cubin, a fatbin, a host library, or a library's own format."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from kernelcache._model.blob import Data
from kernelcache._reports.kernels import cubins, tools

_FATBIN = b"\x50\xed\x55\xba\x01\x00"
_FATBIN_HEADER = struct.Struct("<6xHQ")
# A member's kind, the sizes of its header and of its data, and its size if it is compressed.
_MEMBER = struct.Struct("<H2xIQI")
_PTX, _ELF = 1, 2
_PTX_START = re.compile(rb"(?:\s|//[^\n]*\n){0,200}\.version \d")


def _fatbins(data: Data) -> Iterator[tuple[int, int]]:
    """The start and end of each."""
    at = 0
    while 0 <= (at := data.find(_FATBIN, at)) <= len(data) - _FATBIN_HEADER.size:
        header, size = _FATBIN_HEADER.unpack(data[at : at + _FATBIN_HEADER.size])
        if header == _FATBIN_HEADER.size and at + header + size <= len(data):
            yield at, at + header + size
            at += size
        at += 1


def _members(fatbin: bytes, wanted: int) -> list[bytes]:
    """Raises Absent."""
    at, found = _FATBIN_HEADER.size, []
    while at + _MEMBER.size <= len(fatbin):
        kind, header, size, compressed = _MEMBER.unpack_from(fatbin, at)
        if kind == wanted and compressed:
            option = "-xelf" if kind == _ELF else "-xptx"
            _, made = tools.run("cuobjdump", option, "all", "a.fatbin", given={"a.fatbin": fatbin})
            return list(made.values())
        if kind == wanted:
            found.append(fatbin[at + header : at + header + size])
        at += max(header, _MEMBER.size) + size
    return found


def _bare_cubins(data: Data, at: int, end: int) -> Iterator[bytes]:
    while (at := data.find(cubins.MAGIC, at, end)) >= 0:
        if length := cubins.length_at(data, at):
            yield data[at : at + length]
        at += length or 1


def cubins_in(data: Data) -> Iterator[bytes]:
    """Raises Absent."""
    at = 0
    for start, end in _fatbins(data):
        yield from _bare_cubins(data, at, start)
        for member in _members(data[start:end], _ELF):
            yield from _bare_cubins(member, 0, len(member))
        at = end
    yield from _bare_cubins(data, at, len(data))


def ptx_in(data: Data) -> Iterator[bytes]:
    """Raises Absent."""
    found = [data[:]] if _PTX_START.match(data[: 1 << 16]) else []
    for start, end in _fatbins(data):
        found += _members(data[start:end], _PTX)
    return (text.rstrip(b"\0") for text in found)
