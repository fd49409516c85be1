"""Monkeypatches of the standard library, whose functions every compiler calls.

Each imported module counts, with its classes, unless a list here says why not.
"""

from __future__ import annotations

import builtins
import os
import re
import sys
import threading
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from kernelcache.adapter import (
    Tables,
    collector_paused,
    copies,
    dict_versions,
    digest,
    functions,
    is_library,
)

# Programs and libraries often patch these, and no kernel depends on them.
_NO_PART = {
    "they write, debug or test": """logging warnings py_warnings traceback faulthandler pdb bdb cmd
        code codeop doctest unittest profile cProfile pstats trace tracemalloc pydoc""",
    "they talk to a user": """argparse optparse getpass readline curses termios tty sitebuiltins
        tkinter turtle""",
    "they talk to a network or a database": """socket socketserver ssl select selectors asyncio http
        urllib email xmlrpc ftplib smtplib wsgiref webbrowser sqlite3""",
    "they say when code runs": """threading thread multiprocessing concurrent queue sched signal
        time datetime timeit atexit gc sys interpreters interpqueues interpchannels""",
    "modules count by their files": """importlib frozen_importlib frozen_importlib_external imp
        pkgutil zipimport runpy site""",
    "a build counts by its commands": "distutils",
}
_SKIPPED = {name for names in _NO_PART.values() for name in names.split()}
# Debuggers and coverage tools patch these to follow a job's children.
_FOLLOWED = re.compile(r"(os|posix)\.(fork|exec|spawn|posix_spawn).*|_posixsubprocess\..*")
# Shells and tools add names of their own to `builtins`. `print` and `input` are left out too.
_BUILTINS = """abs all any ascii bin bool bytearray bytes callable chr classmethod compile complex
    delattr dict dir divmod enumerate eval exec filter float format frozenset getattr globals
    hasattr hash hex id int isinstance issubclass iter len list locals map max memoryview min next
    object oct open ord pow property range repr reversed round set setattr slice sorted
    staticmethod str sum super tuple type vars zip"""
# All their public functions are native, and have their own names.
_NATIVE = ("operator", "math", "cmath", "itertools", "struct", "builtins")
# Their patches pass on what they are given, or only make up for an older Python.
_HARMLESS = ("sentry_sdk.", "typing_extensions", "tvm.script.parser.", "namedtuple_")
_IMMUTABLE_TYPE = 1 << 8
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


def patches(prefix: str = "") -> dict[str, tuple[Any, ...]]:
    """Those whose dotted names start so, each with the code that it counts by."""
    with _lock:
        return {name: one for name, one in _search.found().items() if name.startswith(prefix)}


class _Search:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        # The dicts of modules and classes by their dotted names, and the ids of the former.
        self._spaces: dict[str, dict[str, Any]] = {}
        self._modules: set[int] = set()
        self._versions = dict_versions.Versions([sys.modules])
        # By the same names: the values at the last look, and the patches among them.
        self._values: dict[str, list[Any]] = {}
        self._patches: dict[str, list[tuple[str, tuple[Any, ...]]]] = {}
        self._found: dict[str, tuple[Any, ...]] = {}

    def found(self) -> dict[str, tuple[Any, ...]]:
        """It looks again only where a name has been bound anew."""
        if self._versions.unchanged(self._versions.read()):
            return self._found
        with collector_paused():
            self._add_modules()
            versions = self._versions.read()
            for place, names in [*self._spaces.items()]:
                if not copies.are_equal(values := [*names.values()], self._values.get(place, [])):
                    self._patches[place] = [*self._look(place, names)]
                    self._values[place] = values
        self._found = dict(sorted(chain.from_iterable(self._patches.values()), key=itemgetter(0)))
        self._versions.accept(versions)
        return self._found

    def _add_modules(self) -> None:
        count, new = len(self._spaces), {*sys.modules} - self._seen
        self._seen |= new
        for name in filter(_may_count, new):
            module = sys.modules.get(name)
            if type(module) is not ModuleType or module.__name__ != name:
                continue
            if getattr(module.__spec__, "_initializing", False):  # more classes are to come
                self._seen.remove(name)
            self._spaces[name] = names = vars(module)
            self._modules.add(id(names))
            for one in [one for one in [*names.values()] if issubclass(type(one), type)]:
                if not one.__flags__ & _IMMUTABLE_TYPE and one.__module__ == name:
                    self._spaces[f"{name}.{one.__qualname__}"] = copies.fields_of(one)
        if count != len(self._spaces):
            self._versions = dict_versions.Versions([sys.modules, *self._spaces.values()])

    def _look(self, place: str, names: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, ...]]]:
        modules = self._modules
        is_module, is_generated = id(names) in modules, "__dataclass_fields__" in names
        for name, value in [*names.items()] if place != "builtins" else _built_in():
            kind = type(value)
            if kind is FunctionType:  # the common case first, since a first hit waits for this
                is_usual = id(value.__globals__) in modules
                if is_usual and functions.has_other_code(value) and not is_generated:
                    yield f"{place}.{name}", (_text_of(value),)
                is_usual = is_usual and not value.__closure__
                if is_usual and (value.__name__ == name or not is_module):
                    continue
            elif not (callable(value) or kind is property or kind is classmethod):
                continue
            is_own_class = issubclass(kind, type) and value.__module__ == place
            if is_module and (name[:2] == "__" or (is_own_class and value.__name__ == name)):
                continue
            value = functions.unhooked(value.fget if kind is property else value)
            is_public = is_module and name[0] != "_"
            parts = (value,) if is_public and _is_swap(place, name, value) else ()
            parts = parts or _outside_code(place, value)
            if parts and not _FOLLOWED.fullmatch(f"{place}.{name}"):
                yield f"{place}.{name}", parts


_search = _Search()


def _may_count(module: str) -> bool:
    top = module.partition(".")[0]
    return top in sys.stdlib_module_names and top.lstrip("_") not in _SKIPPED and is_library(top)


def _built_in() -> list[tuple[str, Any]]:
    return [(name, getattr(builtins, name, None)) for name in _BUILTINS.split()]


def _is_swap(module: str, name: str, value: Any) -> bool:
    """Whether it is another function of the standard library than the one that belongs there."""
    kind = type(value)
    if module in _NATIVE and kind is not FunctionType:
        if kind not in (BuiltinFunctionType, type) or value.__name__ != name:
            return True
        # It may be from `_operator` or `math.integer`.
        return name != "open" and str(value.__module__).lstrip("_").partition(".")[0] != module
    if kind not in (FunctionType, BuiltinFunctionType) or value.__name__ == name:
        return False
    home = str(value.__globals__.get("__name__") if kind is FunctionType else value.__module__)
    if home.partition(".")[0] not in sys.stdlib_module_names or "<" in value.__qualname__:
        return False
    from kernelcache._adapters import as_written

    return as_written.is_only_defined(module, name)


def _outside_code(place: str, value: Any) -> tuple[Any, ...]:
    if type(value) in (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType):
        return ()
    found: list[Any] = [code for _, code in Tables.outside_code([value], _is_harmless)]
    if found and (place in _NATIVE or not all(map(_is_installed, found))):
        return (value,)
    # A tracer's wrapper reaches all of its client, so it counts by its own bytecode.
    return tuple(map(_text_of, found))


def _text_of(function: FunctionType) -> str:
    return sys.intern(digest(functions.code_text(function.__code__))[:32])


def _is_harmless(module: str) -> bool:
    return module.startswith(_HARMLESS) or is_library(module)


def _is_installed(code: object) -> bool:
    return type(code) is FunctionType and "-packages/" in code.__code__.co_filename
