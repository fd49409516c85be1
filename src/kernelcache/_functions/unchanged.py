"""A shortcut for a call in a program that knows nothing of us.

Such a call has no function that was written to be cached, only what it was given. And the
program may rely on whatever the trace does besides, so we check that it did nothing else.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kernelcache._engine.compile import Artifact, Output
from kernelcache._engine.frame import Frame
from kernelcache._functions.shortcut import Call, family_of, op_of
from kernelcache._host import environment, modes
from kernelcache._inputs.arguments import Arguments
from kernelcache._inputs.inputs import Inputs
from kernelcache._inputs.python import Given, Recipe, outline
from kernelcache._model.errors import Uncacheable
from kernelcache._model.key import arguments_in

if TYPE_CHECKING:
    from kernelcache._model.codec import Codec

_T = TypeVar("_T")


class Tracer(Generic[_T]):
    """One call that traces the user's code and compiles it. A subclass writes `run`."""

    dsl: str
    # What names the call in events and explains its misses: a function, or a callable object.
    function: object
    # All that the trace can reach is found from these two. A reason names the arguments.
    code: object
    arguments: Mapping[str, object]
    # For a result that is neither plain data nor a kernel of a DSL that we cache.
    codec: Codec | None = None
    memory: MutableMapping[Any, Any] | None = None
    # Why this call must be traced in any case.
    no_shortcut = ""
    # Set before `run`: whether all that the call reaches could be described.
    has_key = False
    # `run` clears this if it may have taken the result from the library's own memory.
    always_compiles = True

    def run(self) -> _T:
        raise NotImplementedError

    def key(self, inputs: Inputs) -> None:
        """Adds inputs that no scan finds."""

    def save(self, out: Output) -> None:
        """Stores what the trace did besides, for `restore` to repeat. Raises Uncacheable."""

    def restore(self, artifact: Artifact) -> None:
        """On a hit, once the result is loaded."""


def shortcut(tracer: Tracer[_T]) -> _T:
    """The tracer's result. If nothing that it reaches has changed, `run` is not called."""
    family = family_of(tracer.function)
    with Frame(op_of(family), tracer.dsl) as frame:
        call = _UnchangedCall(frame, f"{tracer.dsl} {family}", tracer)
        result = call.result() if tracer.memory is None else call.through(tracer.memory)
    return modes.for_caller(result)  # type: ignore[no-any-return]


class _UnchangedCall(Call):
    def __init__(self, frame: Frame, family: str, tracer: Tracer[Any]) -> None:
        self._tracer = tracer
        recipe = Recipe(Given(tracer.code, tracer.arguments), (), True, tracer.codec)
        super().__init__(frame, family, recipe, None, Arguments({}), self._run, is_foreign=True)
        self.no_shortcut = tracer.no_shortcut
        redact, arguments = environment.redactor().constant, self.found.arguments
        frame.describe_key = lambda: arguments_in(
            {name: redact(v) for name, v in arguments.items()}
        )

    def _run(self) -> Any:
        self._tracer.has_key = self.shortcut_key() is not None
        return self._tracer.run()

    def subject(self) -> str:
        return f"{self.family} {outline(tuple(self._tracer.arguments.values()))}"

    def key(self, inputs: Inputs) -> None:
        super().key(inputs)
        self._tracer.key(inputs)

    def always_compiles(self) -> bool:
        return self._tracer.always_compiles

    def pack(self, result: Any, out: Output) -> None:
        if not self.frame.why_no_shortcut():
            # First, since the adapter can name an attribute where a scan names only its object.
            self._tracer.save(out)
            if changed := self.scanned.changed():
                raise Uncacheable(f"the trace changes {changed}")
        super().pack(result, out)

    def load(self, artifact: Artifact) -> Any:
        result = super().load(artifact)
        self._tracer.restore(artifact)
        return result
