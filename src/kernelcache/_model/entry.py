"""The entry format. The same bytes go to every tier.

    entry     = magic version header_size header payload* checksum signature_size signature
    magic     = "kernelcache" NUL
    version   = u16, 1                 (numbers are big-endian)
    header    = JSON object, UTF-8     (header_size = u32)
    payload   = raw or zlib bytes, in the order of the header's "payloads" table
    checksum  = SHA-256 of everything before it
    signature = signature_size (u16) bytes, empty in an unsigned entry; see _store/signing.py

A row of the table is [name, size, stored size, deflated].
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address, Key, to_json

MAGIC = b"kernelcache\0"
VERSION = 1
# A GEMM's entry is under 1 MiB and its header under 4 KiB.
MAX_ENTRY_SIZE = 1 << 30
MAX_HEADER_SIZE = 1 << 20
# Costs are summed as floats, so one beyond reason (three years) counts as unknown.
_MAX_COST_MS = 1e11

_PREFIX = struct.Struct(f">{len(MAGIC)}sHI")
PREFIX_SIZE = _PREFIX.size
_TRAILER_SIZE = 32 + 2

RESULT = "result"
SHORTCUT = "shortcut"
SOURCES = "sources"
MANIFEST = "manifest"


def sources_address(digest: str) -> Address:
    """Where the long list behind a "sources" part is kept."""
    # The digest names it whatever the rules, and older entries must still find theirs.
    return Key(f"sources {digest}", {}, rules="1").address


def stages_address(entry: Address) -> Address:
    """Where the IR and PTX of an entry are kept, if a hit would have to read past them."""
    return sources_address(f"stages of {entry.name}")


class Header(NamedTuple):
    """What an entry says about itself.

    `parts` is the key in readable form. `notes` are further inputs that help to explain a miss.
    `meta` belongs to the codec. `cost_ms` is what a hit saves.
    """

    address: Address
    kind: str = RESULT
    op: str = ""
    dsl: str = ""
    codec: str = ""
    cost_ms: float = 0.0
    parts: dict[str, str] = {}  # noqa: RUF012
    notes: dict[str, str] = {}  # noqa: RUF012
    meta: dict[str, Any] = {}  # noqa: RUF012

    @property
    def points_to(self) -> Address | None:
        """The entry that a shortcut or a manifest leads to."""
        is_link = self.kind in (SHORTCUT, MANIFEST)
        return Address.parse(str(self.meta.get("entry"))) if is_link else None

    @property
    def inputs(self) -> dict[str, str]:
        return {**self.notes, **self.parts}

    def as_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "address": self.address.name}


class Entry:
    """A verified entry. Payloads are inflated when asked for."""

    __slots__ = ("_end", "_table", "data", "header")

    def __init__(self, data: bytes, expected: Address | None = None) -> None:
        if len(data) > MAX_ENTRY_SIZE:
            raise BadEntry(f"it is larger than {MAX_ENTRY_SIZE} bytes")
        self.header, rows = parse_header(data)
        self.data = data
        self._table: dict[str, tuple[int, int, int, bool]] = {}
        end = header_end(data)
        for name, size, stored, deflated in rows:
            self._table[name] = (end, stored, size, deflated)
            end += stored
        self._end = end
        trailer = data[end : end + _TRAILER_SIZE]
        if len(data) != end + _TRAILER_SIZE + int.from_bytes(trailer[32:], "big"):
            raise BadEntry("its length is wrong")
        if hashlib.sha256(memoryview(data)[:end]).digest() != trailer[:32]:
            raise BadEntry("its checksum is wrong")
        if expected is not None and self.header.address != expected:
            raise BadEntry("it was stored for another key")

    def __contains__(self, name: str) -> bool:
        return name in self._table

    @property
    def checksum(self) -> bytes:
        return self.data[self._end : self._end + 32]

    @property
    def signature(self) -> bytes:
        return self.data[self._end + _TRAILER_SIZE :]

    def with_signature(self, signature: bytes) -> bytes:
        return self.data[: self._end + 32] + len(signature).to_bytes(2, "big") + signature

    def sizes(self) -> dict[str, int]:
        return {name: row[2] for name, row in self._table.items()}

    def payload(self, name: str) -> bytes:
        if name not in self._table:
            raise BadEntry(f"it has no payload {name!r}")
        start, stored, size, deflated = self._table[name]
        data = self.data[start : start + stored]
        if deflated:
            try:
                data = zlib.decompressobj().decompress(data, size + 1)
            except zlib.error as error:
                raise BadEntry(f"payload {name!r} does not inflate") from error
        if len(data) != size:
            raise BadEntry(f"payload {name!r} has the wrong size")
        return data


def pack(header: Header, payloads: Mapping[str, bytes], deflate: Collection[str] = ()) -> bytes:
    """The bytes of an entry. Name in `deflate` the payloads that a hit seldom reads."""
    if sum(map(len, payloads.values())) > MAX_ENTRY_SIZE - 2 * MAX_HEADER_SIZE:
        raise BadEntry(f"it is larger than the limit of {MAX_ENTRY_SIZE >> 30} GiB for an entry")
    stored = {
        name: zlib.compress(data, 1) if name in deflate else data for name, data in payloads.items()
    }
    table = [[name, len(payloads[name]), len(stored[name]), name in deflate] for name in stored]
    text = to_json({**header.as_dict(), "payloads": table}).encode()
    if len(text) > MAX_HEADER_SIZE:
        raise BadEntry(f"its header is larger than the limit of {MAX_HEADER_SIZE >> 20} MiB")
    body = b"".join([_PREFIX.pack(MAGIC, VERSION, len(text)), text, *stored.values()])
    return body + hashlib.sha256(body).digest() + b"\0\0"


def header_end(data: bytes) -> int:
    """How many bytes `parse_header` needs, given the first `PREFIX_SIZE`."""
    if len(data) < PREFIX_SIZE:
        raise BadEntry("it is cut short" if data else "it is empty")
    magic, version, size = _PREFIX.unpack_from(data)
    if magic != MAGIC:
        raise BadEntry("it is not an entry")
    if version != VERSION:
        raise BadEntry(f"it has format version {version}, and this release reads {VERSION}")
    if size > MAX_HEADER_SIZE:
        raise BadEntry(f"its header is larger than {MAX_HEADER_SIZE} bytes")
    return PREFIX_SIZE + int(size)


_FIELDS = {
    "kind": str,
    "op": str,
    "dsl": str,
    "codec": str,
    "cost_ms": (int, float),
    "parts": dict,
    "notes": dict,
    "meta": dict,
}


def parse_header(data: bytes) -> tuple[Header, list[tuple[str, int, int, bool]]]:
    """The header and payload table, well-formed but not yet verified by the checksum."""
    try:
        raw = json.loads(data[PREFIX_SIZE : header_end(data)].decode())
        address = Address.parse(raw["address"])
        fields = {name: raw[name] for name in _FIELDS}
        rows = [(name, size, stored, bool(flag)) for name, size, stored, flag in raw["payloads"]]
        sound = (
            all(isinstance(fields[name], kind) for name, kind in _FIELDS.items())  # type: ignore[arg-type]
            and set(map(type, (*raw["parts"].values(), *raw["notes"].values()))) <= {str}
            and all(
                type(name) is str and type(size) is type(stored) is int and min(size, stored) >= 0
                for name, size, stored, _ in rows
            )
            and sum(row[1] for row in rows) <= MAX_ENTRY_SIZE
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadEntry("its header does not parse") from error
    if address is None or not sound:
        raise BadEntry("its header is malformed")
    if not 0 <= fields["cost_ms"] < _MAX_COST_MS:
        fields["cost_ms"] = 0.0
    return Header(address, **fields), rows
