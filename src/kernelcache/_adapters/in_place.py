"""Finds a compiler's functions whose defaults or code a program has replaced.

Such a function stays where it was, so no namespace shows the change. Comparing all of them with
their source is slow, so it is done only if outside code assigns these attributes at all.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

from kernelcache._adapters import as_written
from kernelcache.adapter import Tables, digest, namespaces

# Where a wrapper keeps its function.
_HOLDERS = ("__wrapped__", "__func__", "fget", "fn")
_PLAIN = (ast.Constant, ast.Name, ast.Attribute, ast.Tuple, ast.UnaryOp, ast.unaryop, ast.Load)


def changed(package: str, is_compiler: Callable[[str], object]) -> dict[str, str]:
    """By name, a text for each function that is not as its source defines it."""
    return _search(package, is_compiler, len(sys.modules)).changed()


class _Search:
    def __init__(self, package: str, is_compiler: Callable[[str], object], _modules: int) -> None:
        self._functions = list(_functions(package, is_compiler))
        self._last: tuple[list[Any], dict[str, str]] = [], {}

    def changed(self) -> dict[str, str]:
        """It looks closely only if some function holds other objects than last time."""
        keywords = filter(None, map(operator.attrgetter("__kwdefaults__"), self._functions))
        held = gc.get_referents(*self._functions, *keywords)
        earlier, found = self._last
        if len(held) != len(earlier) or not all(map(operator.is_, held, earlier)):
            self._last = held, (found := _differences(self._functions))
        return found


_search = functools.lru_cache(maxsize=8)(_Search)


def _differences(functions: list[FunctionType]) -> dict[str, str]:
    found: dict[str, str] = {}
    for function in functions:
        # CuTe DSL swaps in rewritten code when it first traces a function.
        code = vars(function).get("_original_code", function.__code__)
        defaults = _defaults(function, code)
        if not _is_as_written(function, code, tuple(defaults.items())):
            name = f"{function.__globals__['__name__']}.{function.__qualname__}"
            body = [(one.co_code, one.co_names, Tables.text(one.co_consts)) for one in _all(code)]
            found[name] = digest(f"{found.get(name)} {defaults} {body}")[:32]
    return found


def _functions(package: str, is_compiler: Callable[[str], object]) -> Iterator[FunctionType]:
    owners = sorted(namespaces(package, is_compiler).items())
    pending = [value for _, (owner, _) in owners for value in [*vars(owner).values()]]
    seen = set()
    for value in pending:  # grows on the way
        is_holder = callable(value) or isinstance(value, classmethod | property)
        if not is_holder or isinstance(value, type) or id(value) in seen:
            continue
        seen.add(id(value))
        home = str(value.__globals__.get("__name__")) if type(value) is FunctionType else ""
        if f"{home}.".startswith(f"{package}.") and is_compiler(home):
            yield from () if "_kernelcache_hook" in vars(value) else [value]
        for name in _HOLDERS:
            with contextlib.suppress(AttributeError, TypeError):
                pending.append(object.__getattribute__(value, name))


def _defaults(function: FunctionType, code: CodeType) -> dict[str, str]:
    names, values = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    given = dict(zip(reversed(names), reversed(values), strict=False))
    return {
        name: Tables.text(one) for name, one in (given | (function.__kwdefaults__ or {})).items()
    }


@functools.cache
def _is_as_written(function: Any, code: CodeType, defaults: tuple[tuple[str, str], ...]) -> bool:
    names = function.__globals__
    if code.co_filename.startswith("<") and function.__name__.startswith("__"):
        return True  # a dataclass's
    is_wrapper = code.co_flags & inspect.CO_NESTED
    is_renamed = code.co_name != function.__qualname__.rpartition(".")[2] and not is_wrapper
    if is_renamed or code not in _codes_in(names["__name__"], str(names.get("__file__"))):
        return False
    written = _written_defaults(names["__name__"], code) if defaults else {}
    for name, text in defaults:
        if name in written and all(isinstance(one, _PLAIN) for one in ast.walk(written[name])):
            with contextlib.suppress(NameError, AttributeError):  # it is not a global
                if Tables.text(eval(ast.unparse(written[name]), names)) != text:
                    return False
    return True


def _written_defaults(module: str, code: CodeType) -> dict[str, ast.expr]:
    """Parses only the line or lines of the `def`."""
    lines = _lines_of(module)[code.co_firstlineno : code.co_firstlineno + 200]
    _, is_found, text = "\n".join(lines).partition(f"def {code.co_name}(")
    for end in itertools.islice(re.finditer(r"\)(?: *:| ->)", text), 20) if is_found else ():
        with contextlib.suppress(SyntaxError):
            node: Any = ast.parse(f"def f({text[: end.start()]}): pass").body[0]
            given = node.args
            pairs = zip(
                reversed(given.posonlyargs + given.args), given.defaults[::-1], strict=False
            )
            more = zip(given.kwonlyargs, given.kw_defaults, strict=True)
            return {one.arg: value for one, value in (*pairs, *more) if value}
    return {}


@functools.lru_cache(maxsize=8)
def _lines_of(module: str) -> list[str]:
    """By their numbers."""
    return as_written.text_of(module).split("\n")


@functools.cache
def _codes_in(module: str, path: str) -> set[CodeType]:
    with contextlib.suppress(Exception):  # a build may come without its source
        if code := SourceFileLoader(module, path).get_code(module):
            return set(_all(code))
    return set()


def _all(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        yield from _all(value) if type(value) is CodeType else ()
