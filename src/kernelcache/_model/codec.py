"""How a result of the user's own type is stored."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Codec(Protocol):
    """Turns a result into bytes and back. Its code and attributes are part of the key."""

    def encode(self, result: Any, /) -> bytes:
        """If this raises, the result is returned without being stored."""

    def decode(self, data: bytes, /) -> Any:
        """Gets the verified bytes of an earlier `encode`. If this raises, the call compiles."""
