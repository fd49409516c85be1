"""Tells whether a result may depend on an argument being the very object that it equals.

A key has an argument's value, so `config is DEFAULT` could be true now and false on a hit. Python
promises nothing about the identity of equal strings, numbers and tuples, so those are left out.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from kernelcache._inputs import syntax
from kernelcache._inputs.python import internals
from kernelcache._inputs.python.scan import Scan
from kernelcache._model import MISSING
from kernelcache._model.encoding import encode
from kernelcache._model.errors import Unencodable


def may_matter(scan: Scan, instances: Sequence[Any]) -> str:
    """The name of the type of such an argument, or ""."""
    # The key tells which mutable arguments are one object, but not which frozen ones.
    frozen = [one for one in instances if type(one).__hash__ is not None]
    kinds = set(map(type, instances))
    for operands in _compared(scan) if instances else ():
        known = [one for one in operands if one is not MISSING]
        others = [one for one in known or scan.objects() if type(one) in kinds]
        texts = list(map(_text, instances)) if others or not known else []
        twins = [one for one in others if _text(one) in texts]
        twins += [] if known else [one for one in frozen if texts.count(_text(one)) > 1]
        if twins:
            return type(twins[0]).__name__
    return ""


def _text(value: object) -> str:
    with contextlib.suppress(Unencodable):
        return repr(encode(value))
    return ""


def _compared(scan: Scan) -> Iterator[list[Any]]:
    """The operands of each `is` in the project's code. MISSING stands for a variable."""
    for parsed, namespace, _ in scan.definitions:
        try:
            nodes = list(syntax.nodes_in(parsed.code)) if internals.is_projects(namespace) else []
        except LookupError:  # there is no source
            continue
        own = {*parsed.code.co_varnames, *parsed.code.co_cellvars, *parsed.code.co_freevars}
        names = {name: namespace[name] for name in parsed.names - own if name in namespace}
        for node in nodes:
            if any(isinstance(op, ast.Is | ast.IsNot) for op in getattr(node, "ops", ())):
                yield [_value(operand, names) for operand in (node.left, *node.comparators)]


def _value(node: Any, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _value(node.value, names)
        return owner if owner is MISSING else inspect.getattr_static(owner, node.attr, MISSING)
    if isinstance(node, ast.Call) and syntax.word_of(node.func) == "type":
        return type
    return (
        node.value
        if isinstance(node, ast.Constant)
        else names.get(syntax.word_of(node) or "", MISSING)
    )
