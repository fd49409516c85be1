"""The scan: finds the code and the values that a Python function can reach, without running it.

This module has what callers give to a scan. Defining a cached function imports it, so it is light.
A hit adds `kept`, `memo`, `guards` and their questions: `internals`, `in_effect` and
`in_libraries`. Only a miss needs the other modules.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kernelcache._model.codec import Codec

# A class's dotted name -> the attributes that describe its instances, and the package they need.
WRAPPERS: dict[str, tuple[tuple[str, ...], str]] = {}


def scan_as(cls: type | str, *attributes: str, package: str = "") -> None:
    """Makes a scan count an instance of a library's class by these attributes, and by no others.

    Use it for a wrapper around the user's code, whose other fields are caches and counters. `cls`
    may be a dotted name. It covers subclasses in the same top-level package. That package counts
    by its files, unless `package` names another.
    """
    name = cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"
    if not all(isinstance(each, str) and each.isidentifier() for each in attributes):
        raise TypeError(f"scan_as() takes a class and then names of attributes; got {attributes}")
    WRAPPERS[name] = attributes, package or name.partition(".")[0]


class Text:
    """Stands for a value of which only this description counts. A `detail` is scanned too."""

    __slots__ = ("detail", "text")

    def __init__(self, text: str, detail: object = None) -> None:
        self.text, self.detail = text, detail


class Packages:
    """The opaque packages that arguments came from. A new dtype then needs no new scan."""

    __slots__ = ("names",)

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names


class Given:
    """Code, and arguments that are scanned since they need not have an encoding."""

    __slots__ = ("arguments", "code")

    def __init__(self, code: object, arguments: Mapping[str, object]) -> None:
        self.code, self.arguments = code, arguments


class Recipe:
    """What the user said about a cached function."""

    __slots__ = ("callers", "codec", "forget", "function", "shortcut", "sources")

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
