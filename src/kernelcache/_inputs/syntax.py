"""The syntax trees of loaded code, for the few questions that bytecode makes hard."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from kernelcache._inputs import files

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def nodes_in(code: CodeType) -> Iterator[Any]:
    """Those of its body, each with its `parent`. Raises LookupError if it has no source."""
    for tree in _of_path(code.co_filename)[
        0 if code.co_name == "<module>" else code.co_firstlineno
    ]:
        for statement in tree.body if isinstance(tree.body, list) else [tree.body]:
            yield from ast.walk(statement)


def nodes_of_functions(path: str) -> Iterator[Any]:
    """Those of all the functions in a file."""
    for line, trees in (files.computed(path, _of_file) or {}).items():
        yield from (node for tree in trees if line for node in ast.walk(tree))


def calls_on(path: str, line: int) -> list[ast.Call]:
    """Those that the line is part of."""
    nodes = (node for tree in _of_path(path).get(0, ()) for node in ast.walk(tree))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return [call for call in calls if call.lineno <= line <= (call.end_lineno or 0)]


def nodes_around(code: CodeType) -> list[Any]:
    """Those of the functions that hold the code, or else all of its file."""
    trees, line = _of_path(code.co_filename), code.co_firstlineno
    earlier = (tree for first in sorted(trees) if 0 < first <= line for tree in trees[first])
    around = [tree for tree in earlier if line <= tree.end_lineno and code.co_name != "<module>"]
    return [node for tree in around or trees.get(0, []) for node in ast.walk(tree)]


def word_of(node: Any) -> str | None:
    """The last word of a name or an attribute."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def above(node: Any) -> Iterator[Any]:
    while node := getattr(node, "parent", None):
        yield node


def is_called(node: Any) -> bool:
    return getattr(node.parent, "func", None) is node


def _of_path(path: str) -> dict[int, list[Any]]:
    return files.computed(path, _of_file) or _of_text("".join(linecache.getlines(path)))


def _of_file(path: str) -> dict[int, list[Any]]:
    with open(path, "rb") as file:
        return _of_text(file.read())


@functools.lru_cache(maxsize=8)
def _of_text(source: str | bytes) -> dict[int, list[Any]]:
    """The functions by their first lines, and the module at 0."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    found: dict[int, list[Any]] = {0: [module]} if source else {}
    for node in ast.walk(module):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr_context | ast.operator | ast.cmpop):  # shared objects
                vars(child)["parent"] = node
        if isinstance(node, Function):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            found.setdefault(first.lineno, []).append(node)
    return found
