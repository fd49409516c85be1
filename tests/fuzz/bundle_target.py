"""A bundle: its parser, `ls`, `verify`, `import`, and its use as a read-only layer.

An input is a bundle. It is read as it is, and again with all its checksums made right.
"""

import contextlib
import hashlib
import struct

from commands import ENTRIES, FIXTURES, empty_cache, run

from kernelcache._engine import reasons
from kernelcache._host.settings.config import settings
from kernelcache._model.entry import Entry
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store import bundle, layers
from kernelcache._store.local.directory import Directory
from kernelcache._store.shared import SharedStore

_START, _ROW = struct.Struct(">19sHQQ32s"), struct.Struct(">40sQI")
_MAX_ROWS = 8


def seeds():
    path = empty_cache() / "seed"
    stored = [Entry(file.read_bytes()) for file in ENTRIES]
    bundle.write(path, sorted((e.header.address, e.data) for e in stored))
    return [path.read_bytes(), (FIXTURES / "bundle-v1").read_bytes()]


def sealed(data):
    data = bytearray(data.ljust(_START.size))
    count = _START.unpack_from(data)[2] % (_MAX_ROWS + 1)
    count = min(count, (len(data) - _START.size) // _ROW.size)
    start = len(data) - count * _ROW.size
    for _, offset, size in _ROW.iter_unpack(bytes(data[start:])):
        if _START.size + 34 <= offset + size <= start and size >= 34:
            end = offset + size - 34
            if data[end + 32 : end + 34] == b"\0\0":  # a signed one keeps its checksum
                data[end : end + 32] = hashlib.sha256(data[offset:end]).digest()
    _START.pack_into(data, 0, bundle.MAGIC, 1, count, start, hashlib.sha256(data[start:]).digest())
    return data


def check(data):
    cache = empty_cache()
    path = cache / "input"
    path.write_bytes(data)
    with contextlib.suppress(bundle.BadBundle):
        bundle.Bundle(str(path))
    path.write_bytes(sealed(data))
    opened = bundle.Bundle(str(path))
    layers._bundles.clear()  # inputs follow each other within a tick of the file's clock
    store = SharedStore(Directory(str(cache)), settings()._replace(read_only=(str(path),)))
    for address in opened:
        with contextlib.suppress(BadEntry):
            found = store.get(address)
            assert found is None or found.entry.header.address == address
        assert reasons.why_missing(store, Address(address.family, "0" * 64), {"a": "b"}, {})
    run("ls", "-a", path, "--json")
    run("ls", "-a", path)
    run("verify", path)
    imported = run("import", path, "--json")["imported"]
    files = list(cache.glob("entries-v1/*/*"))
    assert len(files) <= imported
    for file in files:
        Entry(file.read_bytes(), Address.parse(file.name))
