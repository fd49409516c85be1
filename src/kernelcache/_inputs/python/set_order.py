"""Tells whether the order of a set of strings can reach a result.

That order is random, and so no input, unless PYTHONHASHSEED is set. Any use of a set in the
project's code that is not listed here makes that variable an input. Under one seed the order
still depends on how a set was filled, which no input tells for a set from before the call.
"""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Any

from kernelcache._inputs import syntax
from kernelcache._inputs.python import internals
from kernelcache._inputs.python.scan import Scan
from kernelcache._inputs.syntax import word_of

_MAKE = ("set", "frozenset")
_IGNORE_ORDER = (*_MAKE, "sorted", "len", "any", "all", "min", "max", "bool", "isinstance", "type")
_TEST_OR_CHANGE = ("add", "discard", "remove", "update", "isdisjoint", "issubset", "issuperset")
_COMBINE = ("union", "intersection", "difference", "symmetric_difference", "copy")
_TESTS = (ast.Compare, ast.If, ast.While, ast.Assert, ast.UnaryOp, ast.Expr)


def may_matter(scan: Scan, parameters: Collection[str], *, only_earlier: bool = False) -> bool:
    """`parameters` are those that hold a set. `only_earlier` leaves out the sets that it makes."""
    if only_earlier and not (parameters or scan.set_names):
        return False
    codes = [one.parsed.code for one in scan.definitions if internals.is_projects(one.namespace)]
    codes += [one.code for n, one in scan.unimported_code.items() if internals.may_be_projects(n)]
    try:
        nodes = [node for code in codes for node in syntax.nodes_in(code)]
    except LookupError:  # there is no source
        return bool(parameters or scan.set_names) or not scan.names.isdisjoint(_MAKE)
    names, size = {*parameters, *scan.set_names}, -1
    while size < (size := len(names)):
        sets = (n for n in nodes if _is_named(n, names) or (not only_earlier and _makes_a_set(n)))
        if not all(_ignores_order(node, names) for node in sets):
            return True
    return False


def _is_named(node: Any, names: set[str]) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load) and word_of(node) in names


def _makes_a_set(node: Any) -> bool:
    if isinstance(node, ast.BinOp):  # as in `a.keys() & b`
        return any(word_of(getattr(one, "func", 0)) == "keys" for one in (node.left, node.right))
    if isinstance(node, ast.Call):
        return word_of(node.func) in _MAKE
    return isinstance(node, ast.Set | ast.SetComp)


def _ignores_order(node: Any, names: set[str]) -> bool:
    """`names` gets those that it is stored under."""
    outer = node.parent
    if isinstance(outer, ast.Attribute) and outer.attr in _COMBINE:
        return _ignores_order(vars(outer)["parent"], names)
    if isinstance(outer, ast.BinOp | ast.BoolOp | ast.IfExp) and not _is_format(outer):
        return _ignores_order(outer, names)
    if isinstance(outer, ast.Assign | ast.AnnAssign):
        words = list(map(word_of, getattr(outer, "targets", None) or [vars(outer)["target"]]))
        names.update(filter(None, words))
        return all(words)
    if isinstance(outer, ast.Call):
        return word_of(outer.func) in (*_IGNORE_ORDER, *_TEST_OR_CHANGE) and not outer.keywords
    if isinstance(outer, ast.AugAssign):
        return not isinstance(outer.op, ast.Add)
    return isinstance(outer, _TESTS) or getattr(outer, "attr", "") in _TEST_OR_CHANGE


def _is_format(node: Any) -> bool:
    return isinstance(getattr(node, "op", None), ast.Mod)
