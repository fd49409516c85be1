"""A call's arguments, by name and encoded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from kernelcache._inputs.files import roots
from kernelcache._model import pattern
from kernelcache._model.encoding import Encoder, show
from kernelcache._model.errors import Unencodable
from kernelcache._model.key import ARGUMENT, to_json

_ADDRESS = pattern(r" at 0x[0-9a-f]{8,}")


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
        self.instances = encoder.instances
        self.roots, self.beyond_value = encoder.roots, ", ".join(encoder.beyond_value)
        self.parts = {ARGUMENT + name: to_json(value) for name, value in self.encoded.items()}
        self._shown: dict[str, str] | None = None

    def strings(self) -> list[str]:
        found: list[str] = []
        _with_strings(list(self.encoded.values()), lambda text: found.append(text) or text)  # type: ignore[func-returns-value]
        return found

    def portable(self, module: str) -> tuple[dict[str, str], dict[str, str]]:
        """The parts with each path counted from a root, and those paths with their roots."""
        if not any("/" in text for text in self.parts.values()):
            return self.parts, {}
        project, paths = roots.of_project([module]), {}

        def change(text: str) -> str:
            found = roots.PATH_IN_ARGUMENT.fullmatch(text)
            if not (found and (names := roots.holding(found[2], project))):
                return text
            paths[found[2]] = names[0]
            return found[1] + roots.portable(found[2], project)

        named = self.encoded.items()
        return {ARGUMENT + name: to_json(_with_strings(v, change)) for name, v in named}, paths

    def identity(self) -> tuple[object, ...]:
        """Equal for equal arguments, while `roots` is kept alive."""
        return (tuple(self.parts.items()), self.beyond_value, *map(id, self.roots))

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


def _with_strings(encoded: Any, change: Callable[[str], str]) -> Any:
    if isinstance(encoded, list):
        return [_with_strings(item, change) for item in encoded]
    return change(encoded) if isinstance(encoded, str) else encoded
