"""Tells whether the order of a set of strings can reach a result.

That order is random, and so no input, unless PYTHONHASHSEED is set. Any use of a set in the
project's code that is not listed here makes that variable an input.
"""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Any

from kernelcache._inputs.python import internals, syntax
from kernelcache._inputs.python.scan import Scan

_MAKE = ("set", "frozenset")
_IGNORE_ORDER = (*_MAKE, "sorted", "len", "any", "all", "min", "max", "bool", "isinstance", "type")
_TEST_OR_CHANGE = ("add", "discard", "remove", "update", "isdisjoint", "issubset", "issuperset")
_COMBINE = ("union", "intersection", "difference", "symmetric_difference", "copy")
_TESTS = (ast.Compare, ast.If, ast.While, ast.Assert, ast.UnaryOp, ast.Expr)


def may_matter(scan: Scan, parameters: Collection[str]) -> bool:
    """`parameters` are those that hold a set."""
    codes = [one.parsed.code for one in scan.definitions if internals.is_projects(one.namespace)]
    codes += [one.code for n, one in scan.unimported_code.items() if internals.may_be_projects(n)]
    try:
        nodes = [node for code in codes for node in syntax.nodes_in(code)]
    except LookupError:  # there is no source
        return bool(parameters or scan.set_names) or not scan.names.isdisjoint(_MAKE)
    names, size = {*parameters, *scan.set_names}, -1
    while size < (size := len(names)):
        if not all(_ignores_order(node, names) for node in nodes if _is_set(node, names)):
            return True
    return False


def _word(node: Any) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _is_set(node: Any, names: set[str]) -> bool:
    if isinstance(node, ast.BinOp):  # as in `a.keys() & b`
        return any(_word(getattr(one, "func", 0)) == "keys" for one in (node.left, node.right))
    if isinstance(node, ast.Call):
        return _word(node.func) in _MAKE
    is_read = isinstance(getattr(node, "ctx", None), ast.Load) and _word(node) in names
    return is_read or isinstance(node, ast.Set | ast.SetComp)


def _ignores_order(node: Any, names: set[str]) -> bool:
    """`names` gets those that it is stored under."""
    outer = node.parent
    if isinstance(outer, ast.Attribute) and outer.attr in _COMBINE:
        return _ignores_order(vars(outer)["parent"], names)
    if isinstance(outer, ast.BinOp | ast.BoolOp | ast.IfExp) and not _is_format(outer):
        return _ignores_order(outer, names)
    if isinstance(outer, ast.Assign | ast.AnnAssign):
        words = list(map(_word, getattr(outer, "targets", None) or [vars(outer)["target"]]))
        names.update(filter(None, words))
        return all(words)
    if isinstance(outer, ast.Call):
        return _word(outer.func) in (*_IGNORE_ORDER, *_TEST_OR_CHANGE) and not outer.keywords
    if isinstance(outer, ast.AugAssign):
        return not isinstance(outer.op, ast.Add)
    return isinstance(outer, _TESTS) or getattr(outer, "attr", "") in _TEST_OR_CHANGE


def _is_format(node: Any) -> bool:
    return isinstance(getattr(node, "op", None), ast.Mod)
