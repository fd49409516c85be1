"""Monkeypatches in the few lines of a library that run between our key and its compiler.

The key holds a command or a program's text, so it shows any patch above. One that wraps
`subprocess.run`, or the library's helper that calls it, could still add a flag.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from kernelcache._adapters import as_written, in_place, standard
from kernelcache._adapters.patches import UsersCode, home_of
from kernelcache.adapter import Inputs, copies, digest, functions, is_library

_known: dict[str, UsersCode] = {}


class PatchesBelow:
    """The outside code that these functions of `package` reach by name, within their modules."""

    def __init__(self, package: str, *roots: Any) -> None:
        self._package, self._roots = package, roots
        self._found: list[UsersCode] = []

    def add(self, inputs: Inputs) -> str:
        """For `key`. Returns a digest, or "" if nothing is patched. Raises Uncacheable."""
        self._found = [_users_code(*one) for one in sorted(self._search().items())]
        states = [patch.add(inputs) for patch in self._found]
        return digest(states) if states else ""

    @contextlib.contextmanager
    def running(self, inputs: Inputs) -> Iterator[None]:
        """For `build`: around the compile."""
        with contextlib.ExitStack() as stack:
            for patch in self._found:
                stack.enter_context(patch.running(inputs))
            yield

    def _search(self) -> dict[str, tuple[Any, ...]]:
        found: dict[str, tuple[Any, ...]] = {}
        queue = [("", f"{self._package}'s build", one) for one in self._roots]
        modules, seen = set[str](), set[int]()
        for module, name, value in queue:
            value = functions.unhooked(value)
            if id(value) in seen or name.startswith("subprocess."):
                continue
            seen.add(id(value))
            home = home_of(value)
            if value is sys.modules.get("subprocess"):
                found |= standard.patches("subprocess.")
            elif callable(value) and not self._is_own(home, module):
                found[name] = (*found.get(name, ()), value)
            elif type(value) is FunctionType and (not module or home in modules):
                modules.add(home)
                queue += [(home, *one) for one in self._named_by(value, home)]
        return found

    def _is_own(self, home: str, importer: str) -> bool:
        top = home.partition(".")[0]
        if is_library(home) or top == self._package or top.startswith("_cython_"):
            return True
        return bool(importer) and as_written.imports(importer, top)

    def _named_by(self, function: FunctionType, module: str) -> Iterator[tuple[str, Any]]:
        """Its globals, and by the same words what those and its module's classes hold."""
        names = function.__globals__
        classes = [one for one in [*names.values()] if type(one) is type and home_of(one) == module]
        owners: list[tuple[str, Any]] = [(module, names)]
        owners += [(f"{module}.{one.__name__}", one) for one in classes]
        for place, owner in owners:
            fields = copies.fields_of(owner)
            for word in filter(fields.__contains__, _words(function.__code__)):
                yield f"{place}.{word}", (value := fields[word])
                is_module, top = type(value) is ModuleType, home_of(value).partition(".")[0]
                is_object = top in (self._package, "ctypes") and type(value).__dictoffset__
                if (is_module or is_object) and all(value is not one for _, one in owners):
                    owners.append((value.__name__ if is_module else f"{place}.{word}", value))


@functools.cache
def _words(code: CodeType) -> tuple[str, ...]:
    inner = (one for one in code.co_consts if type(one) is CodeType)
    return tuple(sorted({*code.co_names, *(word for one in inner for word in _words(one))}))


def _users_code(name: str, parts: tuple[Any, ...]) -> UsersCode:
    """The same object for the same patch, since that remembers what its own runs have changed."""
    if name not in _known or not in_place.are_same(_known[name].root, parts):
        _known[name] = UsersCode(f"monkeypatch of {name}", parts)
    return _known[name]
