"""Computes a compiler's tables and constants again from its source, to compare them with its own.

Only statements that can have no effect are run, and on copies. A value that the compiler changes
as it runs is its state, and no monkeypatch.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import enum
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from kernelcache._adapters import as_written, outside_sources
from kernelcache.adapter import Tables

_TABLES = {*Tables.KINDS, tuple, frozenset}
_SCALARS = {bool, int, float, str}
_FUNCTIONS = """
    abs all any bool chr dict enumerate float frozenset getattr hasattr int isinstance len list max
    min ord range reversed round set sorted str sum tuple type zip
""".split()  # noqa: SIM905
# Of strings, tables and `textwrap`, and CuTe DSL's `Arch.filter`.
_METHODS = """
    copy dedent endswith filter format fromkeys get items join keys lower lstrip maketrans replace
    rstrip split startswith strip union upper values
""".split()  # noqa: SIM905
_IN_PLACE = "append|add|update|extend|insert|setdefault|pop|popitem|remove|discard|clear"
_CHANGE = re.compile(rf"(\[.*\])? *[-+|]=|\[.*\] *= |(\[.*\])?\.({_IN_PLACE})\(")
_CHANGE_OR_ASSIGNMENT = re.compile(rf"{_CHANGE.pattern}|(: [^=\n]*)? = ")
# By a statement's indentation: where the next one starts.
_END = {" " * n: re.compile(rf"\n {{0,{n}}}[^\s#)\]}}]|\Z") for n in (0, 4)}
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.For, ast.If)
_ASSIGNMENT = r"\n{}(\w+)(?:: .*?)? = (.*)".format
_MAX_TRIES = 50


def differences(owner: Any) -> dict[str, Any]:
    """The values in a module or a class that may not be what its source computes, by name."""
    names, module = vars(owner), module_of(owner)
    found = (name for name, text in expected(owner).items() if _differs(owner, name, text))
    return {name: names[name] for name in found if is_constant(module, name)}


def _differs(owner: Any, name: str, text: str | None) -> bool:
    if text is None:
        return outside_sources.may_differ(owner, module_of(owner), name)
    return Tables.text(vars(owner)[name]) != text


def module_of(owner: Any) -> str:
    return str(owner.__module__ if isinstance(owner, type) else owner.__name__)


def expected(owner: Any) -> dict[str, str | None]:
    """By name, `Tables.text` of each value, or None where the source cannot tell it."""
    names, module, is_class = vars(owner), module_of(owner), isinstance(owner, type)
    if not any(_is_wanted(name, value) for name, value in list(names.items())):
        return {}
    text = as_written.body_of(owner) if is_class else as_written.text_of(module)
    found: dict[str, str | None] = {}
    indent = "    " * is_class
    for match in re.finditer(_ASSIGNMENT(indent), text):
        name, value = match[1], names.get(match[1])
        if not _is_wanted(name, value) or match[2] in ("{}", "[]", "set()", "()", "None"):
            continue
        if type(value) in _SCALARS and not re.search(r"[(.[]", match[2].strip("\"'")):
            continue  # `as_written` compares it
        try:
            scope = {**vars(sys.modules[module]), **(names if is_class else {})}
            del scope[name]
            for statement in _statements(text, name, match.start() + 1, indent):
                _check(statement, name, scope, module)
                exec(compile(ast.Module([statement], []), "<table>", "exec"), scope)
            if scope[name] or type(value) in _SCALARS:
                found[name] = Tables.text(scope[name])
        except Exception:
            found.setdefault(name, None)
    return found


def _is_wanted(name: object, value: object) -> bool:
    if type(name) is not str or name[:1] == name[-1:] == "_":
        return False
    return type(value) in _TABLES or (type(value) in _SCALARS and name.isupper())


def _statements(text: str, name: str, first: int, indent: str) -> Iterator[ast.stmt]:
    """The one that assigns the name, and those that then change it."""
    changes = (at for at, end in _mentions(text, name) if _CHANGE_OR_ASSIGNMENT.match(text, end))
    for start in sorted({first, *(_start_of_statement(text, at, indent) for at in changes)}):
        for _, end in zip(range(_MAX_TRIES), _END[indent].finditer(text, start), strict=False):
            with contextlib.suppress(SyntaxError):  # it ends inside a string
                tree: Any = ast.parse("if 1:\n" * bool(indent) + text[start : end.start()])
                break
        else:
            raise ValueError
        read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {name}
        if any(_last_uses(text, indent).get(one, 0) >= end.start() for one in read):
            raise ValueError  # the name meant something else then
        yield tree.body[0].body[0] if indent else tree.body[0]


@functools.lru_cache(maxsize=1)
def _last_uses(text: str, indent: str) -> dict[str, int]:
    """For each name, where the last statement starts that may bind or change it."""
    starts = re.finditer(rf"\n{indent}(?=\w)(?:def )?(\w+)", text)
    return {found[1]: found.start() for found in starts}


def _mentions(text: str, name: str) -> Iterator[tuple[int, int]]:
    at = -1
    while (at := text.find(name, at + 1)) >= 0:
        if not f"_{text[at - 1]}".isidentifier():
            yield at, at + len(name)


def _start_of_statement(text: str, at: int, indent: str) -> int:
    while at > 0:
        at = text.rfind("\n", 0, at)
        if re.match(rf"{indent}[^\s#)\]}}]", text[at + 1 : at + 2 + len(indent)]):
            break
    return at + 1


def _check(statement: ast.stmt, name: str, scope: dict[str, Any], module: str) -> None:
    """Raises ValueError unless it can change nothing but the new table of that name."""
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt):
            is_safe = isinstance(node, _SIMPLE)
            if isinstance(node, ast.AugAssign):
                is_safe = ast.unparse(node.target).partition("[")[0] == name
            elif isinstance(node, ast.AnnAssign):
                node.annotation = ast.copy_location(ast.Constant(None), node)
                node.simple = 0
            elif isinstance(node, ast.Assign):  # a second name for a table would share it
                is_safe = not isinstance(node.value, ast.Name | ast.Attribute) or name in scope
        elif isinstance(node, ast.Name):  # the module may have taken a built-in's name since
            is_safe = not (node.id in scope and node.id in vars(builtins))
            if node.id != name and type(scope.get(node.id)) in Tables.KINDS:
                is_safe &= is_constant(module, node.id)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            is_safe = isinstance(node.ctx, ast.Load) or getattr(node.value, "id", "") == name
        else:
            is_safe = not isinstance(node, ast.Call) or _is_pure(node.func, name, scope)
        if not is_safe:
            raise ValueError


def _is_pure(function: ast.expr, name: str, scope: dict[str, Any]) -> bool:
    if isinstance(function, ast.Attribute):
        is_own = getattr(function.value, "id", "") == name
        is_known = function.attr in _METHODS or function.attr.startswith("is_")
        return is_known or (is_own and function.attr in _IN_PLACE.split("|"))
    word = getattr(function, "id", "")
    if not isinstance(cls := scope.get(word), type):
        return word in _FUNCTIONS
    is_record = dataclasses.is_dataclass(cls) and not hasattr(cls, "__post_init__")
    return is_record or issubclass(cls, tuple | enum.Enum)


@functools.cache
def is_constant(module: str, name: str) -> bool:
    """Whether the module assigns it, and no function or other module of the compiler changes it."""
    assignment = rf"\n *{re.escape(name)}(:.*)? = (?!\{{\}}|\[\]|set\(\))"
    return bool(re.search(assignment, as_written.text_of(module))) and not _is_state(module, name)


def _is_state(module: str, name: str) -> bool:
    for other, text in _sources(module.partition(".")[0], len(sys.modules)).items():
        for at, end in _mentions(text, name):
            if _CHANGE.match(text, end) or (text[at - 1] == "." and text.startswith(" = ", end)):
                start = _start_of_statement(text, at, "")
                in_class = text[at - 5 : at] == "\n    " and text.startswith("class ", start)
                is_later = text.startswith(("def ", "class ", "async "), start) and not in_class
                if other != module or is_later:
                    return True
        if other == module and re.search(rf"global .*\b{re.escape(name)}\b", text):
            return True
    return False


@functools.lru_cache(maxsize=1)
def _sources(package: str, _module_count: int) -> dict[str, str]:
    modules = (name for name in list(sys.modules) if name.partition(".")[0] == package)
    return {name: as_written.text_of(name) for name in modules if not name.endswith("_gen")}
