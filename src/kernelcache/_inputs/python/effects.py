"""Finds a change that a call has made to the project's state, such as a counter that names kernels.

A hit would skip the change, and later code would then compute another result. Three changes are
harmless: to what is never read, setting a value on first use, and adding to a table of results.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from kernelcache._inputs import syntax
from kernelcache._inputs.python import edits, internals
from kernelcache._inputs.python.bindings import ASKED, holds
from kernelcache._inputs.python.guards import FIELD, ITEM, MEMBERS, NAMES, ONCE, VIEWS, Read
from kernelcache._inputs.python.scan import Scan, is_bookkeeping
from kernelcache._model import MISSING

_ADD = ("append", "extend", "add", "update", "write", "clear")
# What has changed: a plain dict that has only gained items, numbers, or anything else.
_TABLE, _NUMBER, _DATA = "table", "number", "data"


def of_call(scan: Scan) -> str | None:
    """After a call: a name in the project that it has changed, and that code reads."""
    changes = set(_changes(scan, list(edits.of_project([*scan.guards.reads()]))))
    changes.update((word, _DATA) for word, log, size in scan.logs if len(log) != size)
    for word, sort in sorted(changes):
        if is_bookkeeping(word) or word.startswith("__"):
            continue
        if _is_read(scan, word, sort) or (sort != _NUMBER and _is_read_later(scan, word, sort)):
            return word
    return None


def _changes(scan: Scan, reads: list[Read]) -> Iterator[tuple[str, str]]:
    keys = {id(owner): values for how, owner, _, values in reads if how == NAMES}
    named = [(name, *values) for how, _, name, values in reads if how in (ITEM, FIELD)]
    for how, owner, _, values in reads:
        named += zip(keys.get(id(owner), ()), values, strict=False) if how == MEMBERS else ()
    words = {id(value): name for name, value in named if type(name) is str and name in scan.names}
    for function in (each for _, each in scan.labelled() if type(each) is FunctionType):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            words[id(cell)] = name
    words |= {id(v): name for each in scan.definitions for name, v in each.cells.items()}
    for read in reads:
        how, owner, name, values = read
        if how in (NAMES, ONCE) or holds(read):
            continue
        if how == MEMBERS:
            before = zip(keys.get(id(owner), ()), values, strict=False)
            changed = [(key, old) for key, old in before if owner.get(key, MISSING) is not old]
            if id(owner) in words:
                is_table = all(old is None for _, old in changed)
                yield words[id(owner)], _TABLE if is_table else _sort_of(old for _, old in changed)
            else:  # an object's attributes
                yield from ((str(key), _sort_of([old])) for key, old in changed if old is not None)
        elif how in VIEWS or how in ASKED:
            yield words.get(id(owner), "a container"), _DATA
        elif not any(old is None or old is MISSING for old in values):
            word = words.get(id(owner), "a closure") if name == "cell_contents" else name
            yield word, _sort_of(values)


def _sort_of(values: Iterable[object]) -> str:
    return _NUMBER if all(type(value) in (int, float) for value in values) else _DATA


def _is_read(scan: Scan, word: str, sort: str) -> bool:
    if not word.isidentifier():
        return True
    for parsed, _, cells in scan.definitions:
        try:
            nodes = syntax.nodes_in(parsed.code) if word in {*parsed.names, *cells} else ()
            if any(_reads(node, word, sort) for node in nodes):
                return True
        except LookupError:  # with no source, only the scan can tell that it is a counter or a log
            if any(name.endswith(f".{word}") for name in scan.inputs):
                return True
    return False


def _is_read_later(scan: Scan, word: str, sort: str) -> bool:
    """By another function in the same files, as a registry is. Not only to count the calls."""
    namespaces = (each for _, each in scan.labelled() if type(each) is dict)
    for namespace in filter(internals.is_projects, namespaces):
        for node in syntax.nodes_of_functions(str(namespace.get("__file__"))):
            is_global = word in namespace or isinstance(node, ast.Attribute)
            if is_global and _reads(node, word, _DATA) and not _reports(node):
                function = next(f for f in syntax.above(node) if isinstance(f, syntax.Function))
                # A table of results is one only for the functions that also fill it.
                if sort != _TABLE or not (_looks_up(node) and _fills(function, word)):
                    return True
    return False


def _is_load(node: Any, word: str) -> bool:
    is_named = word in (getattr(node, "id", None), getattr(node, "attr", None))
    return is_named and isinstance(node.ctx, ast.Load)


def _reads(node: Any, word: str, sort: str) -> bool:
    return _is_load(node, word) and not (_only_writes(node) or (sort == _TABLE and _looks_up(node)))


def _fills(function: Any, word: str) -> bool:
    uses = (node for node in ast.walk(function) if _is_load(node, word))
    return any(
        _only_writes(n) or getattr(vars(n)["parent"], "attr", "") == "setdefault" for n in uses
    )


def _reports(node: Any) -> bool:
    return any(
        isinstance(each, ast.Assert)
        or getattr(getattr(each, "func", 0), "id", "") in ("len", "print")
        for each in syntax.above(node)
    )


def _only_writes(node: Any) -> bool:
    outer = node.parent
    if isinstance(outer, ast.Subscript):
        return node is outer.value and isinstance(outer.ctx, ast.Store)
    return getattr(outer, "attr", "") in _ADD and syntax.is_called(outer)


def _looks_up(node: Any) -> bool:
    """Not with a default, which is how a table of counters is read."""
    outer = node.parent
    if isinstance(outer, ast.Compare):
        return node is not outer.left and isinstance(outer.ops[0], ast.In | ast.NotIn)
    if isinstance(outer, ast.Attribute) and syntax.is_called(outer):
        count = len(vars(outer)["parent"].args)
        return outer.attr == "setdefault" or (outer.attr == "get" and count == 1)
    return isinstance(outer, ast.Subscript) and node is outer.value
