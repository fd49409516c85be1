"""Reads what each kernel of a cubin uses.

cuobjdump does not tell spills from local arrays, and a process for each entry would make
`ls --resources` slow. The tests hold these figures against those of `ptxas -v`.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelcache._model.blob import Data

MAGIC = b"\x7fELF\x02\x01"
_MACHINE_CUDA = 190
# The ABI's version, the machine, the tables' offsets, the flags, and the tables' shapes.
_HEADER = struct.Struct("<8xB9xH12xQQI2xHHHHH")
_SECTION = struct.Struct("<I20xQQ24x")
_SYMBOL = struct.Struct("<IxB18x")
_IS_KERNEL = 0x10
# Attributes in the .nv.info sections, by cuobjdump's names without "EIATTR_".
_FRAME_SIZE, _MIN_STACK_SIZE, _REGCOUNT, _ANNOTATIONS = 0x11, 0x12, 0x2F, 0x55
_HAS_LENGTH, _SPILL_OR_REFILL, _UNBOUNDED = 4, 1, 0xFFFFFFFF
# The low nine bits of STL and LDL, and the bytes that each value of their size field moves.
_STORE, _LOAD, _WIDTHS = 0x187, 0x183, (1, 1, 2, 2, 4, 8, 16, 16)
# Since sm_90 a kernel's shared section starts with the driver's share, which ptxas leaves out.
_RESERVED_SHARED = 1024


class Resources(NamedTuple):
    """Its fields are those of `--json`. All but `registers` are in bytes."""

    kernel: str
    arch: str
    registers: int
    spills: int
    spill_loads: int
    stack: int
    # For each block, with the dynamic part. That is None if only the launch knows it.
    shared: int
    dynamic_shared: int | None = None

    def launched_with(self, dynamic: object) -> Resources:
        if type(dynamic) is not int:
            return self
        return self._replace(shared=self.shared + dynamic, dynamic_shared=dynamic)


FIGURES = ("registers", "spills", "stack", "shared")


def spelled(figure: str, value: int) -> str:
    return str(value) if figure == "registers" else f"{value} B"


def cells(kernel: Resources) -> list[str]:
    return [spelled(figure, getattr(kernel, figure)) for figure in FIGURES]


def in_words(kernel: Resources) -> str:
    return ", ".join(map(" ".join, zip(FIGURES, cells(kernel), strict=True)))


def severity(kernel: Resources) -> tuple[int, ...]:
    return kernel.spills, kernel.registers, kernel.stack, kernel.shared


def largest(kernels: Iterable[Resources]) -> Resources:
    return max(kernels, key=severity)


def length_at(data: Data, start: int) -> int:
    """Of the cubin that starts there, or 0 if none does."""
    if start + _HEADER.size > len(data):
        return 0
    _, machine, programs, sections, _, *shapes, _ = _HEADER.unpack(
        data[start : start + _HEADER.size]
    )
    length: int = max(programs + shapes[0] * shapes[1], sections + shapes[2] * shapes[3])
    return length if machine == _MACHINE_CUDA and start + length <= len(data) else 0


def arch_of(cubin: bytes) -> int:
    abi, _, _, _, flags, *_ = _HEADER.unpack_from(cubin)
    return int(flags >> 8 if abi >= 8 else flags) & 0xFF


def kernels_in(cubin: bytes) -> list[Resources]:
    """Raises ValueError."""
    try:
        return sorted(_kernels(cubin))
    except (struct.error, LookupError) as error:
        raise ValueError("a cubin in it does not parse") from error


def _kernels(cubin: bytes) -> Iterator[Resources]:
    _, _, _, table, _, _, _, step, count, of_names = _HEADER.unpack_from(cubin)
    rows = [_SECTION.unpack_from(cubin, table + index * step) for index in range(count)]
    places = {_text(cubin, rows[of_names][1] + name): (start, size) for name, start, size in rows}

    def section(name: str) -> bytes:
        start, size = places.get(name, (0, 0))
        return cubin[start : start + size]

    figures = {}
    for attribute, value in _attributes(section(".nv.info")):
        if attribute in (_FRAME_SIZE, _MIN_STACK_SIZE, _REGCOUNT):
            symbol, figure = struct.unpack("<II", value)
            figures[attribute, symbol] = 0 if figure == _UNBOUNDED else figure
    arch = arch_of(cubin)
    for symbol, (name_at, other) in enumerate(_SYMBOL.iter_unpack(section(".symtab"))):
        if other & _IS_KERNEL and (_REGCOUNT, symbol) in figures:
            name = _text(cubin, places[".strtab"][0] + name_at)
            stack = max(figures.get((one, symbol), 0) for one in (_FRAME_SIZE, _MIN_STACK_SIZE))
            spills = _spills(section(f".nv.info.{name}"), section(f".text.{name}"))
            shared = places.get(f".nv.shared.{name}", (0, 0))[1]
            shared -= _RESERVED_SHARED if arch >= 90 and shared >= _RESERVED_SHARED else 0
            yield Resources(name, f"sm_{arch}", figures[_REGCOUNT, symbol], *spills, stack, shared)


def _text(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode(errors="replace")


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        length *= form == _HAS_LENGTH
        yield attribute, info[at + 4 : at + 4 + length]
        at += 4 + length


def _spills(info: bytes, code: bytes) -> tuple[int, int]:
    """ptxas marks the instructions that spill and refill. Its own figures are their sizes."""
    moved = {_STORE: 0, _LOAD: 0}
    for attribute, value in _attributes(info):
        marks = value[: len(value) & ~7] if attribute == _ANNOTATIONS else b""
        for kind, offset in struct.iter_unpack("<II", marks):
            instruction = int.from_bytes(code[offset : offset + 16], "little")
            if kind == _SPILL_OR_REFILL and instruction & 0x1FF in moved:
                moved[instruction & 0x1FF] += _WIDTHS[instruction >> 73 & 7]
    return moved[_STORE], moved[_LOAD]
