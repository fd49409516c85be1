"""How our own objects appear in a scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kernelcache._inputs.python.scan import Scan
    from kernelcache._model.codec import Codec


class StandIn:
    """Says what an object of ours depends on, so that a scan does not enter our caches."""

    __slots__ = ()
    # The attributes that its description goes by.
    COUNTED: tuple[str, ...] = ()

    def describe_to(self, scan: Scan, name: str) -> object:
        """Returns what to describe in its place."""
        raise NotImplementedError


class Text(StandIn):
    """A description that is ready."""

    __slots__ = ("text",)
    COUNTED: tuple[str, ...] = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def text_for(self, scan: Scan) -> str:
        return self.text


class Recipe(StandIn):
    """What the user said about a cached function."""

    __slots__ = ("callers", "codec", "forget", "function", "shortcut", "sources")
    COUNTED = ("codec", "function", "shortcut", "sources")

    def __init__(
        self, function: Any, sources: Sequence[str], shortcut: bool, codec: Codec | None
    ) -> None:
        self.function = function
        self.sources = tuple(sources)
        self.shortcut = shortcut
        self.codec = codec
        # The running calls that may call this one, from any thread, and how to tell its memory.
        self.callers: list[object] = []
        self.forget: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.function, self.sources, self.shortcut, self.codec)

    def describe_to(self, scan: Scan, name: str) -> object:
        scan.sources(name, self.sources)
        if not name.startswith("root 0#"):
            scan.recipes.append(self)
            if not self.shortcut:
                scan.give_up(f"it calls {name.partition('#')[0]}, which has shortcut=False")
        return self.function, self.codec


def outline(value: Any, depth: int = 4) -> str:
    """A quick and rough description, which is the same in every process."""
    if type(value) in (str, int, float, bool):
        return repr(value) if type(value) is not int else hex(value)
    if isinstance(value, Text):
        return value.text
    if type(value) in (tuple, list) and depth and len(value) < 1000:
        return f"({','.join(outline(item, depth - 1) for item in value)})"
    return str(
        (
            value if type(value) is FunctionType or isinstance(value, type) else type(value)
        ).__qualname__
    )
