"""Who made an entry. This fills the entry's signature field, which holds one of

    nothing                          unsigned; in the cache folder, it was compiled here
    0x00                             unsigned, and copied into the cache folder from elsewhere
    0x01 public_key[32] ed25519[64]  signed

The signed message is `_CONTEXT`, the entry's address and its checksum. So a signature holds
for that content under that key only.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from kernelcache._host.messages import warn_once
from kernelcache._host.settings import PUBLIC_KEY, SECRET_KEY, Secret, Settings
from kernelcache._model.blob import Data
from kernelcache._model.entry import Entry
from kernelcache._model.errors import cause

_COPIED, _ED25519 = b"\x00", b"\x01"
_CONTEXT = b"kernelcache entry 1\0"
_KEY_SIZE, _SIGNATURE_SIZE = 32, 64
_MAX_KEY_FILE = 1 << 20


class KeyProblem(Exception):
    """A key cannot be used. The text says why, and never holds the key."""


def _ed25519() -> ModuleType:
    try:
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise KeyProblem("signatures need a library: pip install cryptography") from None
    return ed25519


def generate() -> tuple[str, str]:
    """A new secret key, and its public key."""
    key = _ed25519().Ed25519PrivateKey.generate()
    public = key.public_key().public_bytes_raw()
    return SECRET_KEY + key.private_bytes_raw().hex(), PUBLIC_KEY + public.hex()


def _keys_in(source: str, prefix: str, variable: str) -> list[bytes]:
    """`source` is a key, or a file with one on each line."""
    if os.path.isabs(source):
        try:
            with open(source, encoding="utf-8-sig") as file:
                source = file.read(_MAX_KEY_FILE)
        except UnicodeDecodeError:
            raise KeyProblem(f"the file in {variable} is not UTF-8 text") from None
        except OSError as error:
            raise KeyProblem(f"cannot read the file in {variable} ({cause(error)})") from None
    found = re.findall(rf"^\s*{prefix}([0-9a-f]{{64}})\b", source, re.MULTILINE)
    if not found:
        raise KeyProblem(f"the file in {variable} has no line that starts with {prefix}")
    return list(map(bytes.fromhex, found))


def _message(entry: Entry) -> bytes:
    return _CONTEXT + entry.header.address.name.encode() + entry.checksum


def is_signed(entry: Entry) -> bool:
    return entry.signature[:1] == _ED25519 and len(entry.signature) == (
        1 + _KEY_SIZE + _SIGNATURE_SIZE
    )


def is_unsigned_copy(entry: Entry) -> bool:
    return entry.signature == _COPIED


def as_copy(entry: Entry) -> Data:
    """The bytes to keep of an entry from elsewhere. Keys that are set later must still know."""
    return entry.data if entry.signature else entry.with_signature(_COPIED)


def as_original(entry: Entry) -> Data:
    """The bytes to pass on."""
    return entry.with_signature(b"") if is_unsigned_copy(entry) else entry.data


class Signer:
    def __init__(self, source: Secret) -> None:
        """Raises KeyProblem."""
        secret = _keys_in(source.text, SECRET_KEY, "KERNELCACHE_SIGNING_KEY")[0]
        self._key = _ed25519().Ed25519PrivateKey.from_private_bytes(secret)
        self.public: bytes = self._key.public_key().public_bytes_raw()

    def sign(self, entry: Entry) -> Data:
        return entry.with_signature(_ED25519 + self.public + self._key.sign(_message(entry)))


def verifiers(sources: Iterable[str]) -> dict[bytes, Any]:
    """Raises KeyProblem."""
    load = _ed25519().Ed25519PublicKey.from_public_bytes
    variable = "KERNELCACHE_TRUSTED_KEYS"
    return {
        key: load(key)
        for source in filter(None, sources)
        for key in _keys_in(source, PUBLIC_KEY, variable)
    }


@functools.lru_cache(maxsize=4)
def _signer(source: Secret) -> Signer | None:
    try:
        return Signer(source)
    except KeyProblem as problem:
        warn_once("keys", f"new entries are not signed: {problem}.")
        return None


@functools.lru_cache(maxsize=4)
def _trusted(sources: tuple[str, ...]) -> dict[bytes, Any]:
    try:
        return verifiers(sources)
    except KeyProblem as problem:
        warn_once("keys", f"no entry from elsewhere is used: {problem}.")
        return {}


class Keys:
    """The keys in force. They are read when first needed, and a broken one trusts nobody."""

    def __init__(self, settings: Settings) -> None:
        self._signing_key, self._sources = settings.signing_key, settings.trusted_keys
        self.are_required = bool(self._sources)

    @property
    def signer(self) -> Signer | None:
        return _signer(self._signing_key) if self._signing_key else None

    def objection(self, entry: Entry, *, is_local: bool = False) -> str | None:
        """Why the entry must not be used, if so. `is_local`: it lies in the cache folder."""
        if not self.are_required or (is_local and not entry.signature):
            return None
        if not is_signed(entry):
            return "is not signed"
        public, signature = entry.signature[1 : 1 + _KEY_SIZE], entry.signature[1 + _KEY_SIZE :]
        key = _trusted(self._sources).get(public)
        if key is None and is_local and self.signer and self.signer.public == public:
            key = _ed25519().Ed25519PublicKey.from_public_bytes(public)
        if key is None:
            return f"is signed by a key that is not trusted, {PUBLIC_KEY}{public.hex()[:8]}..."
        from cryptography.exceptions import InvalidSignature

        try:
            key.verify(signature, _message(entry))
        except InvalidSignature:
            return "has a signature that does not fit it"
        return None
