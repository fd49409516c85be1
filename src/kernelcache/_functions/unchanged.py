"""A shortcut for a call in a program that knows nothing of us.

Such a call has no function that was written to be cached, only what it was given. And the
program may rely on whatever the trace does besides, so we check that it did nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernelcache._engine.artifact import Output
from kernelcache._engine.lookup import Lookup
from kernelcache._functions.shortcut import Call
from kernelcache._host import environment
from kernelcache._inputs.arguments import Arguments
from kernelcache._inputs.python.recipe import Recipe, StandIn, outline
from kernelcache._model.codec import Codec
from kernelcache._model.errors import Uncacheable
from kernelcache._model.key import ARGUMENT, arguments_in

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan


class Given(StandIn):
    """Code, and arguments that are scanned since they need not have an encoding."""

    __slots__ = ("arguments", "code")
    COUNTED = __slots__

    def __init__(self, code: object, arguments: Mapping[str, object]) -> None:
        self.code = code
        self.arguments = arguments

    def describe_to(self, scan: Scan, name: str) -> object:
        scan.notes_writes = True
        for argument, value in scan.guards.mapping(self.arguments):
            scan.bind(argument, value, ARGUMENT.strip())
        return self.code


class UnchangedCall(Call):
    is_foreign = True

    def __init__(
        self,
        lookup: Lookup,
        family: str,
        given: Given,
        run: Callable[[], Any],
        codec: Codec | None = None,
    ) -> None:
        self._given = given
        super().__init__(lookup, family, Recipe(given, (), True, codec), None, Arguments({}), run)
        redact, arguments = environment.redactor().constant, self.found.arguments
        lookup.text = lambda: arguments_in({name: redact(v) for name, v in arguments.items()})

    def subject(self) -> str:
        return f"{self.family} {outline(tuple(self._given.arguments.values()))}"

    def pack(self, result: Any, out: Output) -> None:
        if not self.lookup.untracked and (changed := self.scanned.changed()):
            raise Uncacheable(f"the trace changes {changed}")
        super().pack(result, out)
