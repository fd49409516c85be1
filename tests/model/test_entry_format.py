"""Any damage to an entry is noticed."""

import hashlib
import struct
import zlib

import pytest
from harness import TESTS
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelcache._model import entry as entries
from kernelcache._model.entry import Entry, Header, pack
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Key

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
KEY = Key("family", {"argument n": "1"})
PAYLOADS = {"code": bytes(range(64)), "text": b"ir " * 50}
GOOD = pack(Header(KEY.address, op="op", parts=KEY.parts), PAYLOADS, ["text"])


@seeded
@given(st.dictionaries(st.text(), st.binary(), max_size=3), st.dictionaries(st.text(), st.text()))
def test_what_is_packed_comes_back(payloads, parts):
    entry = Entry(pack(Header(KEY.address, parts=parts), payloads, list(payloads)[:1]), KEY.address)
    assert {name: entry.payload(name) for name in entry.sizes()} == payloads
    assert entry.header.parts == parts


def test_every_flipped_bit_and_every_cut_is_damage():
    for index in range(len(GOOD)):
        with pytest.raises(BadEntry):
            Entry(GOOD[:index])
        for bit in range(8):
            with pytest.raises(BadEntry):
                Entry(GOOD[:index] + bytes([GOOD[index] ^ 1 << bit]) + GOOD[index + 1 :])


@seeded
@given(st.integers(0, len(GOOD)), st.integers(0, 40), st.binary(max_size=40))
def test_any_splice_is_damage(start, removed, inserted):
    changed = GOOD[:start] + inserted + GOOD[start + removed :]
    if changed != GOOD:
        with pytest.raises(BadEntry):
            Entry(changed)


def sealed(header, body=b""):
    data = entries.MAGIC + struct.pack(">HI", 1, len(header)) + header + body
    return data + hashlib.sha256(data).digest() + b"\0\0"


@pytest.mark.parametrize("header", [b"[]", b"null", b"{}", b"[" * 100_000, b"\xff", b"1" * 5000])
def test_a_senseless_header_with_a_right_checksum_is_damage(header):
    with pytest.raises(BadEntry):
        Entry(sealed(header))


def test_a_payload_never_inflates_past_its_stated_size():
    bomb = zlib.compress(bytes(1 << 24))
    empty = pack(Header(KEY.address), {})
    header = empty[entries.PREFIX_SIZE : entries.header_end(empty)]
    table = b'"payloads":[["data",10,%d,true]]' % len(bomb)
    with pytest.raises(BadEntry, match="wrong size"):
        Entry(sealed(header.replace(b'"payloads":[]', table), bomb)).payload("data")


def test_an_entry_under_another_name_is_refused():
    with pytest.raises(BadEntry, match="another key"):
        Entry(GOOD, Key("family", {"argument n": "2"}).address)


def test_headers_have_a_limit():
    with pytest.raises(BadEntry, match="header is larger"):
        pack(Header(KEY.address, parts={"long": "x" * entries.MAX_HEADER_SIZE}), {})
    with pytest.raises(BadEntry, match="header is larger"):
        Entry(entries.MAGIC + struct.pack(">HI", 1, 1 << 31))


def test_version_1_opens_and_its_key_is_found_again(monkeypatch):
    monkeypatch.setattr("kernelcache._model.key.RULES", "1")  # it is no part of the format
    key = Key("family", {"argument n": "1"})
    entry = Entry((TESTS / "fixtures/entry-v1").read_bytes(), key.address)
    assert (entry.header.op, entry.header.parts) == ("op", key.parts)
    assert {name: entry.payload(name) for name in entry.sizes()} == PAYLOADS
