"""Reads a JIT function's source, which is what Triton compiles, for the names that it uses."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any, NamedTuple

from kernelcache.adapter import digest

# A name, and the attributes read from it.
Chain = tuple[str, ...]

_STRING = (
    r"""(\"{3}(?:\\.|[^\\])*?\"{3}|'{3}(?:\\.|[^\\])*?'{3}"""
    r"""|"(?:\\.|[^\\"\n])*"|'(?:\\.|[^\\'\n])*')"""
)
# A comment with a quote in it is told apart: it may be the rest of a nested f-string.
_STRING_OR_COMMENT = re.compile(
    _STRING + r"""|[ \t]*#[^\n"']*$|([ \t]*#[^\n]*)""", re.DOTALL | re.MULTILINE
)

_F_STRING = re.compile(r"""\b(?:[ft]r?|r[ft])["']""", re.IGNORECASE)
_STRING_OR_EMPTY_LINE = re.compile(rf"{_STRING}|(#[^\n]*)|\n[ \t]*(?=\n)", re.DOTALL)


class Names(NamedTuple):
    digest: str  # of the source without comments and empty lines
    digest_with_lines: str
    in_body: tuple[Chain, ...]
    in_defaults: tuple[Chain, ...]


@functools.lru_cache(maxsize=1024)
def read(source: str) -> Names:
    function: Any = ast.parse(source).body[0]
    given = function.args
    parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs]
    local = {parameter.arg for parameter in parameters}
    annotations = _chains([parameter.annotation for parameter in parameters])
    body = {chain for chain in _chains(function.body) if chain[0] not in local}
    text = source
    if "#" in text:
        text = _STRING_OR_COMMENT.sub(r"\1\2" if _F_STRING.search(text) else r"\1", text)
    return Names(
        digest(_STRING_OR_EMPTY_LINE.sub(r"\1\2", text)),
        digest(text),
        tuple(sorted(body | annotations)),
        tuple(sorted(_chains([*given.defaults, *given.kw_defaults]))),
    )


def _chains(nodes: list[Any]) -> set[Chain]:
    found: set[Chain] = set()
    pending = list(nodes)
    while pending:
        node, attributes = _base(pending.pop())
        if type(node) is ast.Name:
            if attributes or type(node.ctx) is ast.Load:
                found.add((node.id, *attributes))
        elif type(node) is ast.AugAssign and type(node.target) is ast.Name:
            found.add((node.target.id,))
            pending.append(node.value)
        elif type(node) is list:
            pending += node
        elif isinstance(node, ast.AST) and type(node) is not ast.Constant:
            pending += [getattr(node, field, None) for field in node._fields]
    return found


def _base(node: Any) -> tuple[Any, Chain]:
    """Takes `.a` and `getattr(..., "a")` off an expression."""
    attributes: Chain = ()
    while True:
        if type(node) is ast.Attribute:
            node, attributes = node.value, (node.attr, *attributes)
        elif (
            type(node) is ast.Call
            and getattr(node.func, "id", None) in ("getattr", "hasattr")
            and len(node.args) > 1
            and type(name := getattr(node.args[1], "value", None)) is str
            and all(type(argument) is ast.Constant for argument in node.args[1:])
        ):
            node, attributes = node.args[0], (name, *attributes)
        else:
            return node, attributes
