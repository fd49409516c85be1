"""A call's arguments, by name and encoded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from kernelcache._base.encoding import Encoder, show
from kernelcache._base.errors import Unencodable
from kernelcache._base.key import ARGUMENT, to_json

_ADDRESS = re.compile(r" at 0x[0-9a-f]{8,}")


class Arguments:
    """`problem` names an argument that has no encoding."""

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> None:
        encoder = Encoder()
        self.values = values
        self.encoded: dict[str, Any] = {}
        self.problem = ""
        for name, value in values.items():
            try:
                self.encoded[name] = encoder.encode(value)
            except Unencodable as error:
                if defaults and name in defaults and defaults[name] is value:
                    self.encoded[name] = ["default"]  # the scan sees it
                    continue
                self.encoded[name] = ["object", type(value).__name__]
                self.problem = self.problem or f"argument {name} cannot be part of a key: {error}"
                encoder = Encoder()
        self.roots = encoder.roots
        self.parts = {ARGUMENT + name: to_json(value) for name, value in self.encoded.items()}
        self._shown: dict[str, str] | None = None

    def identity(self) -> tuple[object, ...]:
        """Equal for equal arguments, while `roots` is kept alive."""
        return (tuple(self.parts.items()), *map(id, self.roots))

    def shown(self) -> dict[str, str]:
        if self._shown is None:
            self._shown = {ARGUMENT + name: show(value) for name, value in self.encoded.items()}
        return self._shown

    def text(self) -> str:
        pairs = zip(self.encoded, self.shown().values(), strict=True)
        return ", ".join(f"{name}={value}" for name, value in pairs)

    def with_address(self) -> str | None:
        """An argument that holds the `repr` of some object, and so differs in every run."""
        return next((name for name, text in self.parts.items() if _ADDRESS.search(text)), None)
