"""Whether code uses a file's status in any other way than by the names of its fields."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from kernelcache._inputs import syntax

ASKS = ("stat", "lstat", "fstat")


def may_be_whole(frame: FrameType | None) -> bool:
    """`frame` is asking about a file now."""
    calls = syntax.calls_on(frame.f_code.co_filename, frame.f_lineno) if frame else []
    return not all(_is_by_name(call) for call in calls if syntax.word_of(call.func) in ASKS)


def _is_by_name(call: Any) -> bool:
    outer = call.parent
    if not isinstance(outer, ast.Assign):
        return isinstance(outer, ast.Attribute | ast.Expr)
    scope = next((one for one in syntax.above(call) if isinstance(one, syntax.Function)), None)
    target = outer.targets[0]
    if scope is None or outer.targets[1:] or not isinstance(target, ast.Name):
        return False
    nodes = [*ast.walk(scope)]
    if any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
        return False
    names = (node for node in nodes if isinstance(node, ast.Name) and node.id == target.id)
    reads: list[Any] = [name for name in names if isinstance(name.ctx, ast.Load)]
    return all(isinstance(name.parent, ast.Attribute) for name in reads)
