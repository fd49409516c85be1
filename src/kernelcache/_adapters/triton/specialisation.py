"""All that one Triton compile is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# The index of a parameter, followed by indices into it if it is a tuple.
Path = tuple[int, ...]


class Specialisation(NamedTuple):
    """Live objects. A `source_class` of the first four, with the other two, compiles alike."""

    function: Any  # a JITFunction
    signature: Mapping[str, Any]  # parameter -> "*fp16", "i32", "constexpr", or a tuple of them
    constexprs: Mapping[Path, Any]
    attributes: Mapping[Path, Any]  # such as [["tt.divisibility", 16]]
    options: Mapping[str, Any]
    target: Any  # a GPUTarget
    source_class: Any  # ASTSource, or Gluon's

    @classmethod
    def of(cls, source: Any, target: Any, options: Mapping[str, Any] | None) -> Specialisation:
        given = source.fn, source.signature, source.constants, source.attrs
        return cls(*given, options or {}, target, type(source))

    def parameters(self) -> Iterator[tuple[str, Path, Any]]:
        """The name, path and type of each parameter, with tuples taken apart."""
        for index, name in enumerate(self.function.arg_names):
            yield from _leaves(name, (index,), self.signature.get(name, "constexpr"), self)


def _leaves(
    name: str, path: Path, kind: Any, given: Specialisation
) -> Iterator[tuple[str, Path, Any]]:
    if not isinstance(kind, tuple) or not kind or path in given.constexprs:
        yield name, path, kind
        return
    fields = getattr(kind, "_fields", None)
    for index, item in enumerate(kind):
        step = f".{fields[index]}" if fields else f"[{index}]"
        yield from _leaves(name + step, (*path, index), item, given)
