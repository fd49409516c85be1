"""A key: the named parts that identify an entry."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Raise this with each fix of a stale hit, so that bad entries die with the bug.
RULES = "7"

ARGUMENT = "argument "
FAMILY_LENGTH = 16
# A key's digest starts with a digest of its arguments alone. So a folder's listing shows
# which entries were made for the same arguments, and an explanation reads only those.
ARGUMENTS_LENGTH = 12

to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


def digest(data: object) -> str:
    """The SHA-256 of bytes, text or JSON data, in hexadecimal."""
    if not isinstance(data, bytes | bytearray | memoryview):
        data = (data if isinstance(data, str) else to_json(data)).encode("utf-8", "surrogatepass")
    return hashlib.sha256(data).hexdigest()


class Address(NamedTuple):
    """Where an entry lives in any tier."""

    family: str
    digest: str

    @property
    def name(self) -> str:
        return f"{self.family}-{self.digest}"

    def variant(self, manifest: bytes = b"") -> Address:
        """Where a result with that manifest lies. A key's variants are a family of their own."""
        return Address(digest(self.name)[:FAMILY_LENGTH], digest(self.name.encode() + manifest))

    @classmethod
    def parse(cls, name: str) -> Address | None:
        """The address that `name` spells, or None. A parsed address is safe in a path."""
        family, _, rest = name.partition("-")
        if len(family) != FAMILY_LENGTH or len(rest) != 64:
            return None
        return None if (family + rest).strip("0123456789abcdef") else cls(family, rest)


class Key:
    """`family` names the function. `parts` are exact; `shown` replaces some for display.

    `places` are the folders and programs that the compile names. They are not in the address: a
    manifest finds its files below them, wherever they are now.
    """

    __slots__ = ("address", "parts", "places", "shown")

    def __init__(
        self,
        family: str,
        parts: Mapping[str, str],
        shown: Mapping[str, str] | None = None,
        *,
        rules: str = "",
        places: Sequence[str] = (),
    ) -> None:
        self.places = tuple(places)
        self.parts = {**parts, "rules": rules or RULES}
        self.shown = shown or {}
        arguments = {name: value for name, value in parts.items() if name.startswith(ARGUMENT)}
        self.address = Address(
            digest(family)[:FAMILY_LENGTH],
            digest(to_json(arguments))[:ARGUMENTS_LENGTH]
            + digest(to_json([family, self.parts]))[ARGUMENTS_LENGTH:],
        )

    def readable(self) -> dict[str, str]:
        return {**self.parts, **self.shown}


def arguments_in(inputs: Mapping[str, str]) -> str:
    """As in `n=1024, dtype=float16`."""
    named = (item for item in inputs.items() if item[0].startswith(ARGUMENT))
    return ", ".join(f"{name.removeprefix(ARGUMENT)}={value}" for name, value in named)
