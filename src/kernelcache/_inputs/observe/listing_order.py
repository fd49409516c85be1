"""Tells whether the order of a folder's listing can reach a result.

That order differs between hosts, so it is an input unless the line that lists also sorts or counts.
"""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from kernelcache._inputs import syntax

_LIST = ("listdir", "scandir", "iterdir", "glob", "iglob", "rglob", "walk", "copytree")
_IGNORE_ORDER = ("sorted", "set", "frozenset", "len", "any", "all", "min", "max", "bool")
_KEEP_ORDER = ("list", "tuple", "map", "filter")


def may_matter(frame: FrameType | None) -> bool:
    """`frame` is listing a folder now."""
    calls = syntax.calls_on(frame.f_code.co_filename, frame.f_lineno) if frame else []
    listings = [call for call in calls if syntax.word_of(call.func) in _LIST]
    if any(syntax.word_of(call.func) == "walk" for call in listings):
        return True  # sorting its items leaves the lists inside them as they are
    return not (listings and all(map(_loses_order, listings)))


def _loses_order(node: Any) -> bool:
    outer = node.parent
    if isinstance(node, ast.SetComp) or syntax.word_of(getattr(node, "func", None)) == "copytree":
        return True
    if isinstance(outer, ast.comprehension):
        return _loses_order(vars(outer)["parent"])
    if isinstance(outer, ast.Call) and node in outer.args:
        word = syntax.word_of(outer.func)
        if word in _KEEP_ORDER:
            return _loses_order(outer)
        # Names that a key takes for equal keep their order.
        return word in _IGNORE_ORDER and all(one.arg != "key" for one in outer.keywords)
    if isinstance(outer, ast.Compare):
        return all(isinstance(op, ast.In | ast.NotIn) for op in outer.ops)
    return isinstance(outer, ast.If | ast.While | ast.Assert | ast.UnaryOp)
