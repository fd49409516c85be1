"""The entry format. The same bytes go to every tier.

    entry     = magic version header_size header payload* checksum signature_size signature
    magic     = "kernelcache" NUL
    version   = u16, 1                 (numbers are big-endian)
    header    = JSON object, UTF-8     (header_size = u32)
    payload   = raw or zlib bytes, in the order of the header's "payloads" table
    checksum  = SHA-256 of everything before it
    signature = signature_size (u16) bytes, empty in an unsigned entry; see _store/signing.py

A row of the table is [name, size, stored size, deflated]. `Header` has the header's other fields.

"address" is "<family>-<key>", of 16 and 64 hex digits. The key's first 12 depend on the arguments
alone. "kind" is "result", "shortcut", "manifest", or "sources" for what is no result, such as the
inputs behind a shortcut's digest, or a CuTe kernel's "ir" and "ptx". In "meta", "entry" is the
address that a shortcut or manifest leads to, "executable" lists the payloads that are programs,
and "shared" has each kernel's dynamic shared memory. "packages" has "skip" and "extra".
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address, Key, to_json

if TYPE_CHECKING:
    from kernelcache._model.blob import Data

MAGIC = b"kernelcache\0"
VERSION = 1
# A GEMM's entry is under 1 MiB and its header under 4 KiB. A bundle has 32 bits for a size.
MAX_ENTRY_SIZE = (1 << 32) - 1
MAX_HEADER_SIZE = 1 << 20
# A larger entry is a `Blob`: it stays in its file, and is read piece by piece.
MAX_IN_MEMORY = 8 << 20
# Deflating needs memory for the result, so what goes beyond this in one entry is stored raw.
_MAX_DEFLATED = 64 << 20
_INFLATED_AT_ONCE = 4 << 20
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


# Header fields that earlier releases did not write, as they count if absent.
_OPTIONAL: dict[str, Any] = {"packages": {}, "made_at": 0.0}


class Header(NamedTuple):
    """What an entry says about itself.

    `parts` is the key in readable form. `notes` are further inputs that help to explain a miss.
    `meta` belongs to the codec. `cost_ms` is what a hit saves, and `made_at` is when that work
    ended. `packages` says which files a part stands for, if those are only some of a package's.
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
    packages: dict[str, Any] = {}  # noqa: RUF012
    made_at: float = 0.0

    @property
    def points_to(self) -> Address | None:
        """The entry that a shortcut or a manifest leads to."""
        is_link = self.kind in (SHORTCUT, MANIFEST)
        return Address.parse(str(self.meta.get("entry"))) if is_link else None

    @property
    def inputs(self) -> dict[str, str]:
        return {**self.notes, **self.parts}

    def as_dict(self) -> dict[str, Any]:
        fields = {**self._asdict(), "address": self.address.name}
        return {name: value for name, value in fields.items() if value or name not in _OPTIONAL}


class Entry:
    """A verified entry. Payloads are inflated when asked for.

    Reading from a large one raises BadEntry if its file has changed since it was verified.
    """

    __slots__ = ("_end", "_table", "_trailer", "data", "header")

    def __init__(self, data: Data, expected: Address | None = None) -> None:
        check_size(len(data))
        start = data[: header_end(data)]
        self.header, rows = parse_header(start)
        self._table: dict[str, tuple[int, int, int, bool]] = {}
        end = header_end(start)
        for name, size, stored, deflated in rows:
            self._table[name] = (end, stored, size, deflated)
            end += stored
        self._end = end
        trailer = self._trailer = data[end : end + _TRAILER_SIZE + 0xFFFF]
        if len(data) != end + _TRAILER_SIZE + int.from_bytes(trailer[32:_TRAILER_SIZE], "big"):
            raise BadEntry("its length is wrong")
        if isinstance(data, bytes):
            self.data: Data = data
            checksum = hashlib.sha256(memoryview(data)[:end]).digest()
        else:
            from kernelcache._model import blob

            body, checksum = blob.hashed(blob.part(data, 0, end))
            self.data = blob.joined([body, trailer])
            self.data.file = data.file
        if checksum != trailer[:32] or self.data[: len(start)] != start:
            raise BadEntry("its checksum is wrong")
        if expected is not None and self.header.address != expected:
            raise BadEntry("it was stored for another key")

    def __contains__(self, name: str) -> bool:
        return name in self._table

    @property
    def checksum(self) -> bytes:
        return self._trailer[:32]

    @property
    def signature(self) -> bytes:
        return self._trailer[_TRAILER_SIZE:]

    def with_signature(self, signature: bytes) -> Data:
        trailer = self.checksum + len(signature).to_bytes(2, "big") + signature
        if len(self.data) <= MAX_IN_MEMORY:
            return self.data[: self._end] + trailer
        from kernelcache._model import blob

        return blob.joined([blob.part(self.data, 0, self._end), trailer])

    def sizes(self) -> dict[str, int]:
        return {name: row[2] for name, row in self._table.items()}

    def payload(self, name: str) -> bytes:
        return self.view(name)[:]

    def view(self, name: str) -> Data:
        """A payload, which is left in the entry's file if it is large and raw."""
        if name not in self._table:
            raise BadEntry(f"it has no payload {name!r}")
        start, stored, size, deflated = self._table[name]
        if deflated:
            return b"".join(self._inflated(name))
        if stored != size:
            raise BadEntry(f"payload {name!r} has the wrong size")
        return _part(self.data, start, start + stored)

    def check_payloads(self) -> None:
        """Raises BadEntry if `payload` would, and holds none of them in memory."""
        for name, (_, _, _, deflated) in self._table.items():
            for _ in self._inflated(name) if deflated else [self.view(name)]:
                pass

    def _inflated(self, name: str) -> Iterator[bytes]:
        start, stored, left, _ = self._table[name]
        inflater = zlib.decompressobj()
        try:
            for chunk in chunks(_part(self.data, start, start + stored)):
                while not inflater.eof and (piece := inflater.decompress(chunk, _INFLATED_AT_ONCE)):
                    chunk, left = inflater.unconsumed_tail, left - len(piece)
                    if left < 0:
                        raise BadEntry(f"payload {name!r} has the wrong size")
                    yield piece
        except zlib.error as error:
            raise BadEntry(f"payload {name!r} does not inflate") from error
        if left:
            raise BadEntry(f"payload {name!r} has the wrong size")


def chunks(data: Data) -> Iterable[bytes]:
    return [data] if isinstance(data, bytes) else data.chunks()


def _part(data: Data, start: int, end: int) -> Data:
    if end - start <= MAX_IN_MEMORY:
        return data[start:end]
    from kernelcache._model import blob

    return blob.part(data, start, end)


def check_size(size: int) -> None:
    if size > MAX_ENTRY_SIZE:
        raise BadEntry("it is larger than the limit of 4 GiB for an entry")


def pack(header: Header, payloads: Mapping[str, Data], deflate: Collection[str] = ()) -> Data:
    """The bytes of an entry. Name in `deflate` the payloads that a hit seldom reads."""
    check_size(sum(map(len, payloads.values())) + 2 * MAX_HEADER_SIZE)
    stored, table, room = [], [], _MAX_DEFLATED
    for name, data in payloads.items():
        is_deflated = name in deflate and len(data) <= room
        room -= len(data) * is_deflated
        stored.append(zlib.compress(data[:], 1) if is_deflated else data)
        table.append([name, len(data), len(stored[-1]), is_deflated])
    text = to_json({**header.as_dict(), "payloads": table}).encode()
    if len(text) > MAX_HEADER_SIZE:
        raise BadEntry(f"its header is larger than the limit of {MAX_HEADER_SIZE >> 20} MiB")
    parts = [_PREFIX.pack(MAGIC, VERSION, len(text)), text, *stored]
    if sum(map(len, parts)) <= MAX_IN_MEMORY:
        body = b"".join(one[:] for one in parts)
        return body + hashlib.sha256(body).digest() + b"\0\0"
    from kernelcache._model import blob

    checksum = hashlib.sha256()
    for chunk in blob.joined(parts).chunks():
        checksum.update(chunk)
    return blob.joined([*parts, checksum.digest() + b"\0\0"])


def header_end(data: Data) -> int:
    """How many bytes `parse_header` needs, given the first `PREFIX_SIZE`."""
    if len(data) < PREFIX_SIZE:
        raise BadEntry("it is cut short" if data else "it is empty")
    magic, version, size = _PREFIX.unpack(data[:PREFIX_SIZE])
    if magic != MAGIC:
        raise BadEntry("it is not an entry")
    if version != VERSION:
        raise BadEntry(f"it has format version {version}, and this release reads {VERSION}")
    if size > MAX_HEADER_SIZE:
        raise BadEntry(f"its header is larger than {MAX_HEADER_SIZE} bytes")
    return PREFIX_SIZE + int(size)


_FIELDS = {
    "kind": str,
    "made_at": (int, float),
    "op": str,
    "dsl": str,
    "codec": str,
    "cost_ms": (int, float),
    "parts": dict,
    "notes": dict,
    "meta": dict,
    "packages": dict,
}


def parse_header(data: Data) -> tuple[Header, list[tuple[str, int, int, bool]]]:
    """The header and payload table, well-formed but not yet verified by the checksum."""
    try:
        raw = _OPTIONAL | json.loads(data[PREFIX_SIZE : header_end(data)].decode())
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
    for name in ("cost_ms", "made_at"):
        if not 0 <= fields[name] < _MAX_COST_MS:
            fields[name] = 0.0
    return Header(address, **fields), rows
