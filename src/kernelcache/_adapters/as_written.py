"""Compares a module or a class with its source, for the parts of torch that have no copies.

This finds the monkeypatches that neither outside code nor a wrong name gives away: a constant with
another value, and a function or class in the place of another of the same name. A first hit waits
for it, so it reads the text and does not parse it.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from types import BuiltinFunctionType, FunctionType
from typing import Any

from kernelcache.adapter import Tables

_CONSTANTS = {bool, int, float, str, tuple}
_METHODS = (staticmethod, classmethod)
_STAND_INS = {functools.partial, functools.partialmethod, BuiltinFunctionType}
# A statement that is not indented: a definition, an import, or an assignment.
_STATEMENT = re.compile(
    r"\n(?=\w)(?:(?:def|class) (\w+)|from (\S+) import (\([^)]*|.*)|(\w+)(?:: .*?)? = (.*))"
)
# MLIR indents its generated classes by two spaces.
_FIELD = re.compile(r"\n  (?:  )?(\w+)(?:: .*?)? = (.*)")
_WORD = re.compile(r"[\w*]+")
_END_OF_CLASS = re.compile(r"\n(?:class |def |@)")


def differences(owner: Any) -> dict[str, Any]:
    """The values in a module or a class that the source contradicts, by name."""
    is_class, names = isinstance(owner, type), vars(owner).copy()
    found = _in_class(owner) if is_class else _in_module(names)
    for name, value in names.items():
        if is_stand_in(value):
            text = body_of(owner) if is_class else text_of(str(names.get("__name__")))
            indent = "    " * is_class
            plain = rf"\n(?!{indent}@(?!\w+method\n)).*\n{indent}def {re.escape(name)}\("
            is_defined = (
                f"def {name}(" in text and re.search(plain, text) and f"{name} = " not in text
            )
            found |= {name: value} if is_defined or any(map(Tables.is_mock, _layers(value))) else {}
    return found


def is_stand_in(value: Any) -> bool:
    """Whether it is one of the standard library's ways to replace a function with no new code."""
    inner = value.__func__ if type(value) in _METHODS else value
    return type(inner) in _STAND_INS or Tables.is_mock(inner)


def _in_module(names: dict[str, Any]) -> dict[str, Any]:
    module = str(names.get("__name__"))
    suspects: list[str] = []
    # By the id of its value, the first name that is defined with it.
    first: dict[int, str] = {}
    twins: list[str] = []
    for defined, origin, listed, assigned, expression in _STATEMENT.findall(text_of(module)):
        if origin:
            suspects += _not_as_in(_names_in(origin, module), _WORD.findall(listed), names)
        elif defined and _is_from_elsewhere(names.get(defined), defined, module):
            suspects.append(defined)
        elif defined and callable(value := names.get(defined)):
            if (other := first.setdefault(id(value), defined)) != defined:
                twins += [defined, other]
        elif assigned and _has_other_value(assigned, names.get(assigned), expression, names):
            suspects.append(assigned)
    found = [name for name in suspects if not _is_explained(module, name, names[name])]
    # A decorator's result may stand in the place of an imported function.
    found = [name for name in found if name not in first.values()]
    found += [] if any(f"\n{name} = " in text_of(module) for name in twins) else twins
    return {name: names[name] for name in found}


def _in_class(cls: type) -> dict[str, Any]:
    module, found = str(cls.__module__), {}
    for name, value in list(vars(cls).items()):
        if type(value) in _CONSTANTS and _is_setting(name):
            given = [text for one, text in _FIELD.findall(body_of(cls)) if one == name]
            is_swap = len(given) == 1 and _has_other_value(name, value, given[0], _names_in(module))
        elif type(function := _layers(value)[-1]) is FunctionType and function.__name__ == name:
            # A method may wrap another class's, and take its name.
            is_named = function.__qualname__ == f"{cls.__qualname__}.{name}"
            homes = _homes(value)[: None if is_named else -1]
            is_generated = "__name__" not in function.__globals__ and "exec(" in text_of(module)
            is_own = module in homes or "<" in function.__qualname__ or is_generated
            is_swap = not is_own and f"\n    def {name}(" in body_of(cls)
        else:
            continue
        # The compiler's own state, such as a counter.
        own = rf"\b(?:cls|{cls.__name__})\.{re.escape(name)} [-+|]?= " if is_swap else ""
        if is_swap and not re.search(own, text_of(module)):
            found[name] = value
    return found


def _is_setting(name: str) -> bool:
    """A private name in lower case is state, which any module of the compiler may set."""
    return name[:1] != "_" or name.isupper()


def _has_other_value(name: str, value: Any, expression: str, names: Mapping[str, Any]) -> bool:
    """Only an expression of literals, operators and other constants can tell."""
    if type(value) not in _CONSTANTS or not _is_setting(name) or expression == repr(value):
        return False
    with contextlib.suppress(Exception):
        code = compile(expression, "<constant>", "eval")
        used = {one: names[one] for one in code.co_names}
        if all(type(one) in _CONSTANTS for one in used.values()):
            written = eval(code, {"__builtins__": {}, **used})
            # Native code fills some empty tuples with its objects, as when CUDA starts.
            is_filled = written == () and " at 0x" in repr(value) and not any(map(callable, value))
            return written is not None and repr(written) != repr(value) and not is_filled
    return False


def _is_from_elsewhere(value: Any, name: str, module: str) -> bool:
    """For a name that the module defines."""
    if type(inner := _layers(value)[-1]) is FunctionType:
        return inner.__globals__.get("__name__") != module and inner.__qualname__ == name
    if not issubclass(type(value), type) or value.__module__ == module:
        return False
    # A class may give a public module as its own.
    return _start_of_class(name, text_of(str(value.__module__))) >= 0


def _not_as_in(
    origin: Mapping[str, Any], listed: list[str], names: Mapping[str, Any]
) -> Iterator[str]:
    package = _top(str(origin.get("__name__")))
    if listed[:1] == ["*"]:
        listed = origin.get("__all__") or [name for name in list(origin) if name[:1] != "_"]
    for name in listed:
        if (value := names.get(name)) is not (theirs := origin.get(name, value)):
            is_constant = type(value) in _CONSTANTS and name.isupper()
            is_code = callable(value) and "kernelcache" not in map(_top, _homes(value)[-1:])
            # Outside code in the origin is a patch of that module, and not of this one.
            is_code = is_code and all(_top(home) == package for home in _homes(theirs)[:1])
            if (is_constant or is_code) and not _are_same(value, theirs):
                yield name


def _is_explained(module: str, name: str, value: Any) -> bool:
    """Whether another statement may have bound the name, as in a branch or in a function."""
    text, word = text_of(module), re.escape(name)
    is_constant = type(value) in _CONSTANTS
    assignments = re.findall(rf"\n *(?:\w+, )*{word}(?:, \w+)*(?:: .*)? [-+|]?= ", text)
    others = rf"\bas {word}\b|\b{word} as\b|\bglobal .*\b{word}\b|\bfor .*\b{word}\b.* in "
    if len(assignments) > is_constant or re.search(others, text):
        return True
    homes = [] if is_constant else _homes(value)
    # One module of the compiler may put its function into another.
    is_given = any(f".{name} = " in text_of(home) for home in homes if _top(home) == _top(module))
    if is_given or module in homes:
        return True
    imports = re.findall(r"from (\S+) import (\([^)]*|.*)", text)
    origins = [
        _names_in(one, module) for one, names in imports if {name, "*"} & set(_WORD.findall(names))
    ]
    return any(_are_same(value, one[name]) for one in origins if name in one)


def _are_same(one: Any, other: Any) -> bool:
    if type(one) in _CONSTANTS:
        return type(other) is type(one) and repr(one) == repr(other)
    return _layers(one)[-1] is _layers(other)[-1]


def _top(module: str) -> str:
    return module.partition(".")[0]


def _homes(value: Any) -> list[str]:
    """The module of each layer's code. A wrapper's `__module__` is only a copy."""
    return [
        str(one.__globals__.get("__name__") if type(one) is FunctionType else one.__module__)
        for one in _layers(value)
        if type(one) not in _METHODS and hasattr(one, "__module__")
    ]


def _layers(value: Any) -> list[Any]:
    """The value, and then each function that it wraps."""
    found = [value]
    while len(found) < 16:
        is_wrapper = type(value) is FunctionType or type(value) in _METHODS
        if not is_wrapper or (value := getattr(value, "__wrapped__", None)) is None:
            break
        found.append(value)
    return found


def _names_in(module: str, importer: str = "") -> dict[str, Any]:
    """Empty if it is not imported. Its name may be relative to `importer`."""
    with contextlib.suppress(ImportError, KeyError, TypeError, AttributeError):
        package = _names_in(importer).get("__package__") if module[0] == "." else None
        return vars(sys.modules[resolve_name(module, package)])
    return {}


@functools.lru_cache(maxsize=1)
def body_of(cls: type) -> str:
    text = text_of(str(cls.__module__))
    start = _start_of_class(cls.__qualname__, text)
    end = _END_OF_CLASS.search(text, start + 1)
    return text[start : end.start() if end else None] if start >= 0 else ""


def _start_of_class(name: str, text: str) -> int:
    return _starts_of_classes(text).get(name, -1)


@functools.lru_cache(maxsize=8)
def _starts_of_classes(text: str) -> dict[str, int]:
    return {one[1]: one.start() for one in reversed([*re.finditer(r"\nclass (\w+)[(:]", text)])}


@functools.lru_cache(maxsize=8)
def text_of(module: str) -> str:
    """Empty if there is none, since a build may come without its source."""
    if (path := str(_names_in(module).get("__file__"))).endswith(".py"):
        with contextlib.suppress(OSError, UnicodeError), open(path, "rb", buffering=0) as file:
            return f"\n{file.readall().decode()}\n"
    return ""


@functools.cache
def imports(module: str, package: str) -> bool:
    statement = rf"^ *(import|from) {re.escape(package)}\b"
    return package != "__main__" and re.search(statement, text_of(module), re.MULTILINE) is not None


@functools.cache
def is_only_defined(module: str, name: str) -> bool:
    """Whether the source gives that name by `def` or `import`, and never to another function."""
    text = text_of(module)
    if f"{name} =" in text or f"as {name}" in text or f"{name}:" in text:
        return False
    if f"def {name}(" in text:
        return True
    # Where it is imported from, it may be an alias already.
    listed = re.findall(r"\nfrom (\S+) import (\([^)]*|.*)", text)
    origin = next((one for one, names in listed if name in re.split(r"\W+", names)), None)
    source = origin and resolve_name(origin, sys.modules[module].__package__)
    return bool(source) and source != module and is_only_defined(source, name)
