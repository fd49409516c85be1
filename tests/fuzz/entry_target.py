"""An entry: its parser, the commands that show it, a hit on it, and a miss that it explains.

An input is a header, a line break and the payloads. It is sealed with the right sizes and checksum.
"""

import contextlib
import hashlib
import json
import struct

from commands import ENTRIES, empty_cache, run

import kernelcache
from kernelcache._engine import reasons
from kernelcache._host.settings.config import settings
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store.local.directory import Directory
from kernelcache._store.opening import open_store

_sound = {}


@kernelcache.jit_cache
def build(n):
    return b"kernel %d" % n


def seeds():
    cache = empty_cache()
    build(1)
    for path in sorted(cache.glob("entries-v1/*/*")):
        entry = entries.Entry(path.read_bytes())
        _sound[entry.header.kind] = entry
    stored = [entries.Entry(path.read_bytes()) for path in ENTRIES]
    for entry in [*_sound.values(), *stored]:
        payloads = {name: entry.payload(name) for name in entry.sizes()}
        # Also with nothing deflated, so that a mutation can reach the JSON in a payload.
        for data in (entry.data, entries.pack(entry.header, payloads)):
            end = entries.header_end(data)
            body = data[end : -34 - len(entries.Entry(data).signature)]
            yield data[entries.PREFIX_SIZE : end] + b"\n" + body


def sealed(data):
    header, _, body = data.partition(b"\n")
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        fields = json.loads(header)
        *others, last = fields["payloads"]
        stored = len(body) - sum(row[2] for row in others)
        last[1:3] = last[1] if last[3] else stored, stored
        header = json.dumps(fields, separators=(",", ":")).encode()
    start = entries.MAGIC + struct.pack(">HI", 1, len(header)) + header + body
    return start + hashlib.sha256(start).digest() + b"\0\0"


def _parse(data):
    with contextlib.suppress(BadEntry):
        entry = entries.Entry(data)
        for name, size in entry.sizes().items():
            assert len(entry.payload(name)) == size


def check(data):
    _parse(entries.MAGIC + data)
    body = data.partition(b"\n")[2]
    _parse(data := sealed(data))
    try:
        address = entries.parse_header(data)[0].address
    except BadEntry:
        return
    directory, result = Directory(str(empty_cache())), _sound[entries.RESULT].header
    directory.put(result.address, _sound[entries.RESULT].data)
    sources = _sound[entries.SOURCES].header  # any payload is also tried as a list of sources
    directory.put(sources.address, entries.pack(sources, {"list": body}))
    directory.put(address, data)
    for command in (["ls", "-a"], ["show", address.name], ["verify"]):
        run(*command)
        run(*command, "--json")
    run("diff", result.address.name, address.name)
    run("bundle", f"{directory.path}/bundle", "--target=sm_90")
    for family in {address.family, result.address.family}:
        missing, facts = Address(family, "0" * 64), result.parts | {"sources": "edited"}
        assert reasons.why_missing(open_store(settings()), missing, facts, {"file a.py": "1"})
    build.cache_clear()
    with kernelcache.capture() as events:
        assert build(2) == b"kernel 2"
        assert type(build(1)) is bytes
    json.dumps([event.as_dict() for event in events], allow_nan=False)
