"""Compares a compiler's functions with their source, where no copy was made at their import."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import functools
import gc
import inspect
import marshal
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from itertools import compress, islice, repeat
from operator import attrgetter, is_not
from types import CellType, CodeType, FunctionType, GenericAlias, MethodType, ModuleType
from typing import Any

from kernelcache._adapters import as_written, outside_sources
from kernelcache.adapter import Tables, copies, digest, is_library, remembered

# Besides classes and the compiler's own objects, these may hold one of its functions.
_HOLDERS = (
    *(staticmethod, classmethod, property, MethodType, CellType, dict, list, tuple),
    *(functools.partial, functools.cached_property, type(functools.cache(id))),
)
# Enough for a decorated method of a class in a table. It ends the search in a graph of objects.
_DEPTH = 9
_AS_WRITTEN, _DIFFERS, _UNKNOWN = "=", "!", "?"
_ASSIGNED = ("=", " =", "'", '"')
_NONE = re.compile(r"= ?None *(?:,|$)")
_END_OF_PARAMETERS = re.compile(r"\)(?: *:| ->)")


def functions_behind(package: str, modules: Iterable[ModuleType], known: list[Any]) -> list[Any]:
    """Those that are not `known`. It passes through wrappers, classes and tables."""
    found: list[Any] = []
    seen = {id(sys.modules), id(vars(builtins)), *map(id, known)}
    values = gc.get_referents(*map(vars, modules))
    for _ in range(_DEPTH):
        values = list(filter(gc.is_tracked, values))
        new = dict(zip(map(id, values), values, strict=True))
        for number in seen.intersection(new):
            del new[number]
        seen.update(new)
        values, kinds = list(new.values()), list(map(type, new.values()))
        found += (functions := list(compress(values, map({FunctionType}.__contains__, kinds))))
        metas = {kind for kind in set(kinds) if issubclass(kind, type)}
        holders = {kind for kind in set(kinds) - metas if _is_holder(kind, package)}
        classes = compress(values, map(metas.__contains__, kinds))
        own = (
            vars(cls)
            for cls in classes
            if _is_in(package, cls) and not copies.is_unused(cls.__name__)
        )
        values = gc.get_referents(
            *gc.get_referents(*own),  # the dicts behind the read-only views
            *gc.get_referents(*filter(None, map(attrgetter("__closure__"), functions))),
            *compress(values, map(holders.__contains__, kinds)),
        )
    return found


def _is_in(package: str, cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] == package


def _is_holder(kind: type, package: str) -> bool:
    is_own = _is_in(package, kind) and not issubclass(kind, ModuleType)
    return is_own or issubclass(kind, _HOLDERS)


def differences(package: str, functions: list[FunctionType]) -> Iterator[FunctionType]:
    """Reading the source takes seconds, so a memo keeps the answer for equal functions."""
    verdicts = remembered(_outline(functions), lambda: "".join(map(_verdict, functions)))
    for found in re.finditer(f"[{_DIFFERS}{_UNKNOWN}]", verdicts):
        one = functions[found.start()]
        words = "defaults__", one.__qualname__.partition(".")[0]
        if found[0] == _DIFFERS or all(outside_sources.may_name("", word) for word in words):
            yield one
    for one in filter(attrgetter("__closure__"), functions):
        if _wraps_another(package, one):
            yield one


def closures(package: str, functions: list[FunctionType]) -> str:
    """No source tells what a closure held. So all count, if outside code may have assigned one."""
    if not any(outside_sources.may_name(package, f"cell_contents{end}") for end in _ASSIGNED):
        return ""
    held = (_in_closures([one]) for one in functions if one.__closure__)
    return digest([Tables.text(one, 1) for one in held])[:32]


def _outline(functions: list[FunctionType]) -> str:
    """All that `_verdict` reads. The loops are in C."""

    def column(field: str, owners: list[Any]) -> list[Any]:
        return list(map(attrgetter(field), owners))

    codes = column("__code__", functions)
    parts = [column(field, codes) for field in ("co_consts", "co_names", "co_firstlineno")]
    parts += [sorted(set(column("co_filename", codes))), column("co_code", codes)]
    for field in ("__defaults__", "__kwdefaults__"):
        given = list(filter(None, held := column(field, functions)))
        values = gc.get_referents(*given)
        is_set = list(map(is_not, values, repeat(None)))
        parts += [[bytes(map(bool, held)), bytes(is_set)], list(map(len, given))]
        parts.append(list(map(Tables.text, compress(values, is_set))))
    return f"functions {digest(marshal.dumps(parts, 2))}"


def _wraps_another(package: str, function: FunctionType) -> bool:
    """Whether a decorator's result holds another function in place of the one that it wraps."""
    wrapped = getattr(function, "__wrapped__", None)
    if type(wrapped) is not FunctionType or not _home(wrapped).startswith(package):
        return False
    held = _in_closures([function])
    if FunctionType not in map(type, held):
        return False
    for _ in range(_DEPTH):  # several decorators may lie between the two
        if any(one is wrapped for one in held):
            return False
        held = _in_closures([one for one in held if _home_is_library(one)])
    return True


def _in_closures(functions: list[FunctionType]) -> list[Any]:
    cells = (cell for one in functions for cell in one.__closure__ or ())
    return [*{id(one): one for one in gc.get_referents(*cells)}.values()]


def _home_is_library(value: Any) -> bool:
    return type(value) is FunctionType and is_library(_home(value))


def _home(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__"))


def _verdict(function: FunctionType) -> str:
    code, names = copies.code_of(function), function.__globals__
    positional = code.co_varnames[: code.co_argcount]
    given = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    given |= function.__kwdefaults__ or {}
    if code.co_filename.startswith("<") and code.co_name.startswith("__"):
        return _as_in_fields(function, given)
    is_wrapper = code.co_flags & inspect.CO_NESTED or hasattr(function, "__wrapped__")
    is_renamed = code.co_name != function.__qualname__.rpartition(".")[2] and not is_wrapper
    codes, defined = _codes_in(_home(function), str(names.get("__file__")))
    if is_renamed or code not in codes:
        # The compiler has generated a function that its source does not define.
        is_defined = defined >= set(function.__qualname__.split(".")) - {"<locals>"}
        return _DIFFERS if is_defined else _UNKNOWN
    if not given:
        return _AS_WRITTEN
    # Parsing every `def` would take half a second, and most have one line with only None in it.
    line, is_whole, _ = _after_def(_home(function), code, 1).partition(")")
    is_plain = is_whole and "(" not in line and line.count("=") == len(_NONE.findall(line))
    if is_plain and line.count("=") == len(given) and {*map(type, given.values())} == {type(None)}:
        return _AS_WRITTEN
    if (written := _written_defaults(_home(function), code)) is None:
        return _UNKNOWN
    if len(written) != len(given):
        return _DIFFERS
    # A private name has its class's before it.
    nodes = (written.get(name) or written.get(name[name.find("__") :]) for name in given)
    found = {_compared(*pair, function) for pair in zip(nodes, given.values(), strict=True)}
    return min(found, key=(_DIFFERS + _UNKNOWN + _AS_WRITTEN).index)


def _compared(node: ast.expr | None, value: object, function: FunctionType) -> str:
    if node is None or isinstance(node, ast.Constant):
        return _AS_WRITTEN if node and Tables.text(node.value) == Tables.text(value) else _DIFFERS
    names, parts = function.__globals__, list(ast.walk(node))
    with contextlib.suppress(Exception):  # a name may have been a local one
        called = (eval(ast.unparse(one.func), names) for one in parts if isinstance(one, ast.Call))
        if all(isinstance(one, type | GenericAlias) for one in called):
            if Tables.text(eval(ast.unparse(node), names)) == Tables.text(value):
                return _AS_WRITTEN
            words = "|".join(one.id for one in parts if isinstance(one, ast.Name))
            loop = rf"\nfor .*\b({words})\b.* in "
            is_nested = "<locals>" in function.__qualname__
            is_variable = is_nested or re.search(loop, as_written.text_of(_home(function)))
            return _UNKNOWN if words and is_variable else _DIFFERS
    return _UNKNOWN


def _as_in_fields(function: FunctionType, given: dict[str, Any]) -> str:
    """For a method that `dataclasses` has generated."""
    cls = function.__globals__.get(function.__qualname__.partition(".")[0])
    fields = getattr(cls, "__dataclass_fields__", {})
    if not given.keys() <= fields.keys():
        return _UNKNOWN
    marker = vars(dataclasses)["_HAS_DEFAULT_FACTORY"]
    is_same = all(one is fields[name].default or one is marker for name, one in given.items())
    return _AS_WRITTEN if is_same else _DIFFERS


def _written_defaults(module: str, code: CodeType) -> dict[str, ast.expr] | None:
    """Parses only the line or lines of the `def`. None if it finds none, as for a lambda."""
    text = _after_def(module, code, 200)
    for end in islice(_END_OF_PARAMETERS.finditer(text), 20):
        with contextlib.suppress(SyntaxError):
            node: Any = ast.parse(f"def f({text[: end.start()]}): pass").body[0]
            given = node.args
            pairs = zip(
                reversed(given.posonlyargs + given.args), given.defaults[::-1], strict=False
            )
            more = zip(given.kwonlyargs, given.kw_defaults, strict=True)
            return {one.arg: value for one, value in (*pairs, *more) if value}
    return None


def _after_def(module: str, code: CodeType, count: int) -> str:
    lines = _lines_of(module)[code.co_firstlineno : code.co_firstlineno + count]
    return "\n".join(lines).partition(f"def {code.co_name}(")[2]


@functools.lru_cache(maxsize=8)
def _lines_of(module: str) -> list[str]:
    """By their numbers."""
    return as_written.text_of(module).split("\n")


@functools.cache
def _codes_in(module: str, path: str) -> tuple[set[CodeType], set[str]]:
    """All code in the module's file, and its names."""
    with contextlib.suppress(Exception):  # a build may come without its source
        if code := SourceFileLoader(module, path).get_code(module):
            codes = [code]
            for one in codes:  # grows on the way
                codes += [inner for inner in one.co_consts if type(inner) is CodeType]
            return set(codes), {one.co_name for one in codes}
    return set(), set()
