"""Reads a JIT function's source, which is what Triton compiles, for the names that it uses."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any, NamedTuple

from kernelcache.adapter import code_digest

# A name, and the attributes read from it.
Chain = tuple[str, ...]
_ATTRIBUTE = re.compile(r"""[."']\s*(\w+)""")


class Names(NamedTuple):
    digest: str  # of the source without comments and empty lines
    digest_with_lines: str
    in_body: tuple[Chain, ...]
    in_defaults: tuple[Chain, ...]
    words: frozenset[str]  # every name that it may read as an attribute


@functools.lru_cache(maxsize=1024)
def read(source: str) -> Names:
    function: Any = ast.parse(source).body[0]
    given = function.args
    parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs]
    local = {parameter.arg for parameter in parameters}
    annotations = _chains([parameter.annotation for parameter in parameters])
    body = {chain for chain in _chains(function.body) if chain[0] not in local}
    return Names(
        code_digest(source),
        code_digest(source, with_lines=True),
        tuple(sorted(body | annotations)),
        tuple(sorted(_chains([*given.defaults, *given.kw_defaults]))),
        frozenset(_ATTRIBUTE.findall(source)),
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
