"""Monkeypatches: what a program has changed in a compiler's modules and classes.

A compiler counts by its files, which do not show these. So its namespaces are compared with the
copies of what its import left in them. An unpatched compiler adds nothing to a key.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from kernelcache._adapters import constants, in_place, instances
from kernelcache.adapter import (
    Inputs,
    Tables,
    copies,
    copies_of,
    digest,
    functions,
    is_library,
    require_copies,
)

_ABSENT = object()
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class UsersCode:
    """Code that a compiler calls. It counts by what it reaches, and by what it reads when it runs.

    What it changes by running, such as a counter, does not count. We look before and after each
    run, and from then on take the later value for the earlier one.
    """

    def __init__(self, label: str, root: Any, *, is_registered: bool = False) -> None:
        self.label, self.root, self.is_registered = label, root, is_registered
        # (input, value that a run left) -> the value before any run. None stands for absent.
        self._earlier: dict[tuple[str, str | None], str | None] = {}

    def _scan(self) -> tuple[Any, dict[str, str]]:
        """The scan, and its inputs as they were before this code changed them."""
        from kernelcache.adapter import PythonInputs

        with _lock:
            found = PythonInputs({self.label: self.root}, by_file=False, by_field=True)
            names = {*found.inputs, *(name for name, value in self._earlier if value is None)}
            now = {name: found.inputs.get(name) for name in names}
            first = {name: self._earlier.get((name, value), value) for name, value in now.items()}
        return found, {name: value for name, value in first.items() if value is not None}

    def add(self, inputs: Inputs) -> str:
        """For `key`. Returns a digest of what it added. Raises Uncacheable."""
        found, first = self._scan()
        state = digest([first, _name_of(functions.unhooked(self.root))])[:32]
        inputs.values(parts := found.parts(of_host=False) | {self.label: state})
        return digest(parts)

    @contextlib.contextmanager
    def running(self, inputs: Inputs, *, with_compilers: bool = False) -> Iterator[None]:
        """Around whatever may call it. `inputs` gets what it reads, or has read before."""
        before, first = self._scan()
        try:
            with inputs.observe(self.root, memo=self, with_compilers=with_compilers):
                yield
        finally:
            after = self._scan()[0].inputs
            with _lock:
                for name in {*before.inputs, *after}:
                    if before.inputs.get(name) != after.get(name):
                        self._earlier[name, after.get(name)] = first.get(name)


class Patches:
    """Those of a compiler's packages. `is_compiler` says which dotted names a compile may use."""

    def __init__(self, packages: Sequence[str], is_compiler: Callable[[str], object]) -> None:
        self._packages, self._is_compiler = packages, is_compiler
        # The modules and classes that count, and for each package how many we have looked at.
        self._spaces: list[copies.Copy] = []
        self._counts = dict.fromkeys(packages, 0)
        # The live dicts, and all their values at the last look. Comparing is one pass in C.
        self._live: list[dict[str, Any]] = []
        self._values: list[Any] = []
        self._found: dict[str, UsersCode] = {}
        self._tables = [Tables.of(package) for package in packages]
        self._changed: dict[int, Any] = {}
        # The tables that its `register` functions fill, and the outside code in them.
        self._registries: dict[str, Any] = {}
        self._registered: dict[str, UsersCode] = {}
        self._redefined: dict[str, UsersCode] = {}

    def found(self) -> list[UsersCode]:
        with _lock:
            for package in self._packages:
                self._add_namespaces(package)
            values = gc.get_referents(*self._live)
            changed = {key: one for tables in self._tables for key, one in tables.changed().items()}
            if changed.keys() != self._changed.keys() or not copies.are_equal(values, self._values):
                self._values, self._changed = values, changed
                self._look()
            return [*self._found.values(), *self._in_registries(), *self._in_place()]

    def _in_place(self) -> list[UsersCode]:
        found: dict[str, tuple[Any, ...]] = {}
        for package in self._packages:
            objects = [copy.owner for copy in copies_of(package).objects if self._is_used(copy)]
            methods = {name: (one,) for name, one in instances.replaced_methods(package, objects)}
            for name, parts in (in_place.changed(package, self._is_compiler) | methods).items():
                if not name.startswith(package) or self._is_compiler(name):
                    found[f"definition of {name}"] = parts
            for name, text in instances.changed_fields(package).items():
                if self._is_compiler(name):
                    found[f"field {name}"] = (sys.intern(text),)
        earlier, self._redefined = self._redefined, {}
        for label, parts in found.items():
            is_same = label in earlier and in_place.are_same(earlier[label].root, parts)
            self._redefined[label] = earlier[label] if is_same else UsersCode(label, parts)
        return list(self._redefined.values())

    def _is_used(self, copy: copies.Copy) -> object:
        return self._is_compiler(copy.place.rpartition(".")[0])

    def _in_registries(self) -> list[UsersCode]:
        earlier, self._registered = self._registered, {}
        for place, table in self._registries.items():
            for text, code in Tables.outside_code(table, self._is_own):
                label = f"entry {len(self._registered) + 1} ({digest(text)[:8]}) in {place}"
                is_same = label in earlier and earlier[label].root is code
                new = UsersCode(label, code, is_registered=True)
                self._registered[label] = earlier[label] if is_same else new
        return list(self._registered.values())

    def _is_own(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages or is_library(module)

    def add(self, inputs: Inputs) -> None:
        """For `key`. Raises Uncacheable if a patch cannot be described."""
        self.require_copies()
        for patch in self.found():
            patch.add(inputs)

    def require_copies(self) -> None:
        for package in self._packages:
            require_copies(package)

    @contextlib.contextmanager
    def running(self, inputs: Inputs) -> Iterator[None]:
        """For `build`: around the compile."""
        with contextlib.ExitStack() as stack:
            for patch in self.found():
                stack.enter_context(patch.running(inputs))
            yield

    def _add_namespaces(self, package: str) -> None:
        new = copies_of(package).namespaces[self._counts[package] :]
        self._counts[package] += len(new)
        for copy in new:
            if self._is_compiler(copy.module) and self._is_compiler(copy.label):
                self._spaces.append(copy)
                self._live.append(copy.live)
                places = ((f"{copy.label}.{name}", table) for name, table in _registries(copy))
                self._registries |= {at: one for at, one in places if self._is_compiler(at)}

    def _look(self) -> None:
        earlier, self._found = self._found, {}
        found = [(copy, rebound(copy)) for copy in copies.changed(self._spaces)]
        found += constants.changed_tables(self._spaces, self._changed.values())
        named = {f"{copy.label}.{n}": one for copy, each in found for n, one in each.items()}
        for name in sorted(filter(self._is_compiler, named)):
            known = earlier.get(label := f"monkeypatch of {name}")
            is_same = known is not None and known.root is named[name]
            self._found[label] = earlier[label] if is_same else UsersCode(label, named[name])


def _registries(copy: copies.Copy) -> Iterator[tuple[str, Any]]:
    """The tables here that a function here names, if its own name starts with "register"."""
    for word in [word for word in [*copy.live] if str(word).startswith("register")]:
        function = functions.unhooked(copy.live[word])
        is_own = isinstance(copy.owner, type) or getattr(function, "__globals__", 0) is copy.live
        codes = [function.__code__] if is_own and type(function) is FunctionType else []
        for code in codes:
            codes += [one for one in code.co_consts if type(one) is CodeType]
            held = ((name, copy.live.get(name)) for name in code.co_names)
            yield from (one for one in held if isinstance(one[1], dict | list | set))


def rebound(copy: copies.Copy) -> dict[str, Any]:
    """By name, what a program has put into a module or a class."""
    now, found = copy.live.copy(), {}
    changed = [name for name in now if now[name] is not copy.first.get(name, _ABSENT)]
    for name in [*changed, *(copy.first.keys() - now.keys())]:
        value, old = functions.unhooked(now.get(name, _ABSENT)), _replaced(copy, name)
        if value is not old and _counts(copy, name, value, old):
            found[name] = "deleted" if value is _ABSENT else value
    return found


def _replaced(copy: copies.Copy, name: str) -> Any:
    """What the compiler would find under this name if it were unpatched."""
    outer = copy.owner.__mro__[1:] if isinstance(copy.owner, type) else [builtins]
    found = (one[name] for one in (copy.first, *map(vars, outer)) if name in one)
    return functions.unhooked(next(found, _ABSENT))


def _counts(copy: copies.Copy, name: str, value: Any, old: Any) -> bool:
    is_code = callable(value) or isinstance(value, property)
    if old is _ABSENT and not (isinstance(copy.owner, type) and is_code):
        return False  # only a method can be found by a name that the compiler did not have
    if name.startswith("__") and not is_code:
        return False
    if value is sys.modules.get(f"{copy.place}.{name}"):
        return False  # importing a submodule binds its name
    is_ours = home_of(value).partition(".")[0] == "kernelcache"
    return not is_ours and not constants.is_reassigned(copy, name)


def home_of(value: Any) -> str:
    """The module whose code runs when it is called. A wrapper's `__module__` is not its own."""
    kind = type(value)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind is MethodType or kind is functools.partial:
        return home_of(value.__func__ if kind is MethodType else value.func)
    if kind is functools._lru_cache_wrapper:
        return home_of(value.__wrapped__)
    return str((value if isinstance(value, type) else kind).__module__)


def _name_of(value: Any) -> str:
    """Tells one of the compiler's own functions from another, which a scan does not enter."""
    if type(value) is not FunctionType or not is_library(home_of(value)):
        return ""
    from kernelcache.adapter import outlines

    return outlines.text_of(value)
