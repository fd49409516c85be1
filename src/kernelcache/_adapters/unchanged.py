"""A shortcut for a call in a program that knows nothing of us.

Such a call has no function that was written to be cached, only what it was given. And the
program may rely on whatever the trace does besides, so we check that it did nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernelcache._arguments import Arguments
from kernelcache._cache import Record
from kernelcache._codec import Codec
from kernelcache._core.key import ARGUMENT
from kernelcache._lookup import Lookup
from kernelcache._runtime import environment
from kernelcache._shortcut import Call
from kernelcache._sources.dependencies import Dependencies
from kernelcache._sources.recipe import Recipe, StandIn

if TYPE_CHECKING:
    from kernelcache._sources.walk import Walk


class Given(StandIn):
    """Code, and arguments that are walked since they need not have an encoding."""

    __slots__ = ("arguments", "code")

    def __init__(self, code: object, arguments: Mapping[str, object]) -> None:
        self.code = code
        self.arguments = arguments

    def describe_to(self, walk: Walk, name: str) -> object:
        walk.notes_writes = True
        for argument, value in self.arguments.items():
            walk.bind(argument, value, ARGUMENT.strip())
        return self.code


class UnchangedCall(Call):
    def __init__(
        self,
        lookup: Lookup,
        family: str,
        given: Given,
        run: Callable[[], Any],
        codec: Codec | None = None,
    ) -> None:
        super().__init__(lookup, family, Recipe(given, (), True, codec), None, Arguments({}), run)

    def text(self) -> str:
        arguments = self._dependencies.arguments if self._dependencies else {}
        redact = environment.redactor().constant
        return ", ".join(
            f"{name.removeprefix(ARGUMENT)}={redact(value)}" for name, value in arguments.items()
        )

    def _record(self, result: Any, found: Dependencies) -> Record | None:
        doubts = self.lookup.doubts
        if not doubts:
            changed = found.changed()
            doubts += [f"the trace changes {changed}"] if changed else []
        return None if doubts else super()._record(result, found)

    def _unstorable(self, why: str, traces: bool) -> None:
        self.lookup.doubts.append(why)  # nothing that the user could act on
