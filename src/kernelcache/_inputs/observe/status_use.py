"""Which fields of a file's status code uses. Only those count, since times differ between hosts."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from kernelcache._inputs import syntax
from kernelcache._inputs.observe.observations import ScannedCode

ANY = "any field"
_ASKS = ("stat", "lstat", "fstat")


def of_items(scan: ScannedCode | None) -> set[str]:
    """For the items of `os.scandir`, whose methods we cannot replace."""
    if scan is None or not scan.strings.isdisjoint(("stat", "inode")):
        return {ANY}
    used = map(_in_code, filter(_names_stat, scan.codes))
    return set(["st_ino"] if "inode" in scan.names else ()).union(*used)


def _names_stat(code: CodeType) -> bool:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return "stat" in code.co_names or any(map(_names_stat, inner))


def of_asker(frame: FrameType | None) -> set[str]:
    """For code that is asking now. It may have the function under another name."""
    calls = syntax.calls_on(frame.f_code.co_filename, frame.f_lineno) if frame else []
    is_named = any(syntax.word_of(call.func) in _ASKS for call in calls)
    return _in_code(frame.f_code) if frame and is_named else {ANY}


def _in_code(code: CodeType) -> set[str]:
    """ANY, unless its syntax shows each status being read by the names of its fields."""
    nodes = syntax.nodes_around(code)
    asks = [node for node in nodes if syntax.word_of(node) in _ASKS]
    # The word may be the module, as in `stat.S_ISDIR`, or a variable that holds the status.
    asks = [node for node in asks if not isinstance(node.parent, ast.Attribute)]
    asks = [node for node in asks if isinstance(node.ctx, ast.Load)]
    return {field for node in asks for field in _read(node)} if asks else {ANY}


def _read(function: Any) -> Iterator[str]:
    uses = _uses(function.parent) if syntax.is_called(function) else [function]
    for outer in (use.parent for use in uses):
        if isinstance(outer, ast.Attribute) and outer.attr.startswith("st_"):
            yield outer.attr.removesuffix("_ns")
        elif not isinstance(outer, ast.Expr):
            yield ANY


def _uses(call: Any) -> list[Any]:
    """The call itself, or the reads of the one local variable that holds its result."""
    scope = next((one for one in syntax.above(call) if isinstance(one, syntax.Function)), None)
    targets = call.parent.targets if isinstance(call.parent, ast.Assign) else ()
    if scope is None or len(targets) != 1 or not isinstance(targets[0], ast.Name):
        return [call]
    nodes = [*ast.walk(scope)]
    is_shared = any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes)
    if is_shared or any(syntax.word_of(node) in ("locals", "vars", "eval") for node in nodes):
        return [call]
    names = (node for node in nodes if isinstance(node, ast.Name) and node.id == targets[0].id)
    return [name for name in names if isinstance(name.ctx, ast.Load)]
