"""Monkeypatches: what a program has changed in a compiler's modules and classes.

A compiler counts by its files, which do not show these. So its namespaces are compared with the
copies that were made right after its import. Where there is no copy, as after a late `enable()`,
a patch is outside code, a function or a constant that the module's source does not account for.
An unpatched compiler adds nothing to a key.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import itertools
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from kernelcache._adapters import as_computed, as_written, in_place, instances
from kernelcache.adapter import Inputs, Tables, copies, digest, is_library

_NATIVE_FUNCTIONS = ("builtin_function_or_method", "instancemethod", "nb_func", "nb_method")
_ABSENT = object()
_Memoised = type(functools.cache(id))
_lock = threading.RLock()


class UsersCode:
    """Code that a compiler calls. It counts by what it reaches, and by what it reads when it runs.

    What it changes by running, such as a counter, does not count. We look before and after each
    run, and from then on take the later value for the earlier one.
    """

    def __init__(self, label: str, root: Any) -> None:
        self.label, self.root = label, root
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

    def add(self, inputs: Inputs) -> None:
        """For `key`. Raises Uncacheable."""
        found, first = self._scan()
        inputs.values(found.parts(of_host=False))
        inputs.value(self.label, digest([first, _name_of(_inner(self.root))])[:32])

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
        self._module_count = 0
        self._spaces: dict[str, _Namespace] = {}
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
        # By id, the instances of its classes that its modules hold.
        self._objects: dict[int, Any] = {}

    def found(self) -> list[UsersCode]:
        with _lock:
            if len(sys.modules) != self._module_count:
                self._add_namespaces()
            values = gc.get_referents(*self._live)
            changed = {key: one for tables in self._tables for key, one in tables.changed().items()}
            if changed.keys() != self._changed.keys() or not _are_equal(values, self._values):
                self._values, self._changed = values, changed
                self._look()
            return [*self._found.values(), *self._in_registries(), *self._in_place()]

    def _in_place(self) -> list[UsersCode]:
        earlier, self._redefined = self._redefined, {}
        for package in self._packages:
            methods = instances.replaced_methods(package, self._objects.values())
            changed = in_place.changed(package, self._is_compiler)
            for name, parts in (changed | {name: (one,) for name, one in methods}).items():
                if not name.startswith(package) or self._is_compiler(name):
                    is_same = name in earlier and in_place.are_same(earlier[name].root, parts)
                    new = UsersCode(f"definition of {name}", parts)
                    self._redefined[name] = earlier[name] if is_same else new
        return list(self._redefined.values())

    def _in_registries(self) -> list[UsersCode]:
        earlier, self._registered = self._registered, {}
        for place, table in self._registries.items():
            for text, code in Tables.outside_code(table, self._is_own):
                label = f"entry {len(self._registered) + 1} ({digest(text)[:8]}) in {place}"
                is_same = label in earlier and earlier[label].root is code
                self._registered[label] = earlier[label] if is_same else UsersCode(label, code)
        return list(self._registered.values())

    def _is_own(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages or is_library(module)

    def add(self, inputs: Inputs) -> None:
        """For `key`. Raises Uncacheable if a patch cannot be described."""
        for patch in self.found():
            patch.add(inputs)

    @contextlib.contextmanager
    def running(self, inputs: Inputs) -> Iterator[None]:
        """For `build`: around the compile."""
        with contextlib.ExitStack() as stack:
            for patch in self.found():
                stack.enter_context(patch.running(inputs))
            yield

    def _add_namespaces(self) -> None:
        self._module_count = len(sys.modules)
        new = {
            label: _Namespace(self._packages, *found)
            for package in self._packages
            for label, found in copies.namespaces(package, self._is_compiler, self._spaces).items()
        }
        self._spaces |= new
        self._tables[0].watch(space.first for space in new.values() if not space.is_shipped)
        for label, space in new.items():
            places = ((f"{label}.{name}", table) for name, table in space.registries())
            self._registries |= {place: one for place, one in places if self._is_compiler(place)}
        for package, space in itertools.product(self._packages, new.values()):
            self._objects |= {
                id(one): one for one in instances.held_by(package, space.live).values()
            }
        self._live += [space.live for space in new.values()]
        if any(space.suspects for space in new.values()):
            # A module may have imported a name from one that has it by right.
            others = [space.vouched_for for space in self._spaces.values()]
            others += [
                getattr(module, "__dict__", {})
                for label, module in list(sys.modules.items())
                if label.partition(".")[0] in self._packages and label not in self._spaces
            ]
            for space in new.values():
                for name, value in list(space.suspects.items()):
                    if any(_inner(one[name]) is value for one in others if name in one):
                        del space.suspects[name]

    def _look(self) -> None:
        earlier, self._found = self._found, {}
        for owner, space in self._spaces.items():
            for name, value in (space.tables_among(self._changed) | space.patches()).items():
                if self._is_compiler(f"{owner}.{name}"):
                    known = earlier.get(label := f"monkeypatch of {owner}.{name}")
                    is_same = known is not None and known.root is value
                    self._found[label] = earlier[label] if is_same else UsersCode(label, value)


class _Namespace:
    """A module or a class. `shipped` is the copy of its dict from its import, if there is one."""

    def __init__(self, packages: Sequence[str], owner: Any, shipped: dict[str, Any] | None) -> None:
        self._packages, self._owner, self._is_class = packages, owner, isinstance(owner, type)
        # A class shows only a read-only view of its dict.
        self.live = gc.get_referents(vars(owner))[0] if self._is_class else vars(owner)
        self.first = self.live.copy() if shipped is None else shipped
        # What in `first` looks like a patch, and what is known to be none.
        self.suspects: dict[str, Any] = {}
        self.vouched_for: dict[str, Any] = shipped or {}
        # What in `first` the source contradicts.
        self.is_shipped, self.swaps = shipped is not None, {}
        if shipped is None:
            self.swaps = as_computed.differences(owner) | as_written.differences(owner)
        counts = Counter(map(id, self.first.values() if shipped is None else ()))
        for name, value in self.first.items() if shipped is None else ():
            pattern = self._explanation(name, inner := _inner(value))
            if pattern := pattern or _alias(name, inner, is_repeated=counts[id(value)] > 1):
                is_explained = re.search(pattern, self._source(), re.MULTILINE)
                (self.vouched_for if is_explained else self.suspects)[name] = inner

    def _source(self) -> str:
        return as_written.text_of(as_computed.module_of(self._owner))

    def _explanation(self, name: str, value: Any) -> str | None:
        """For a value that looks like a patch: the statement that would show that it is none."""
        kind = type(value)
        is_python = issubclass(kind, (type, MethodType, functools.partial, _Memoised))
        if not (kind is FunctionType or is_python or type(kind.__call__) is FunctionType):
            return None
        top = _home_of(value).partition(".")[0]
        if top not in self._packages:
            is_known = is_library(top) or top == "None" or name.startswith("__")
            return None if is_known else rf"^\s*(?:from|import) {re.escape(top)}\b"
        prefix = f"{self._owner.__qualname__}." if self._is_class else ""
        if kind is not FunctionType or "<" in prefix + value.__qualname__:
            return None
        # A private method's name starts with its class's.
        is_own_name = name.strip("_") == value.__name__.strip("_") or "__" in name.strip("_")
        if is_own_name and value.__qualname__.startswith(prefix):
            return None
        left, right = re.escape(name), re.escape(value.__name__)
        by_its_name = r"|\bsetattr\(" * is_own_name
        return rf"\b{left}\b[^\n(]*=.*\b{right}\b|\b{right} as {left}\b{by_its_name}"

    def defines(self, name: str) -> bool:
        """Whether the source is known to give that name another value."""
        text = as_written.body_of(self._owner) if self._is_class else self._source()
        return name in self.swaps or f"\n{'    ' * self._is_class}def {name}(" in text

    def registries(self) -> Iterator[tuple[str, Any]]:
        """The tables here that a function here names, if its own name starts with "register"."""
        for word in [word for word in self.first if word.startswith("register")]:
            function = _inner(self.first[word])
            is_own = self._is_class or getattr(function, "__globals__", None) is self.live
            codes = [function.__code__] if is_own and type(function) is FunctionType else []
            for code in codes:
                codes += [one for one in code.co_consts if type(one) is CodeType]
                held = ((name, self.live.get(name)) for name in code.co_names)
                yield from (one for one in held if isinstance(one[1], dict | list | set))

    def tables_among(self, changed: dict[int, Any]) -> dict[str, Any]:
        """Those that it defines, unless the compiler itself changes them."""
        held = {name: one for name, one in changed.values() if self.live.get(name) is one}
        module = as_computed.module_of(self._owner)
        return {name: one for name, one in held.items() if as_computed.is_constant(module, name)}

    def patches(self) -> dict[str, Any]:
        now = self.live.copy()
        early = self.suspects | {name: _inner(one) for name, one in self.swaps.items()}
        found = {name: one for name, one in early.items() if _inner(now.get(name)) is one}
        if not _are_equal(now, self.first):
            changed = [name for name in now if now[name] is not self.first.get(name, _ABSENT)]
            for name in [*changed, *(self.first.keys() - now.keys())]:
                value, old = _inner(now.get(name, _ABSENT)), self._replaced(name)
                if value is not old and self._counts(name, value, old):
                    found[name] = "deleted" if value is _ABSENT else value
        return found

    def _replaced(self, name: str) -> Any:
        """What the compiler would find under this name if it were unpatched."""
        outer = self._owner.__mro__[1:] if self._is_class else [builtins]
        found = (one[name] for one in (self.first, *map(vars, outer)) if name in one)
        return _inner(next(found, _ABSENT))

    def _counts(self, name: str, value: Any, old: Any) -> bool:
        is_code = callable(value) or isinstance(value, property)
        if old is _ABSENT and not (self._is_class and is_code):
            return False  # only a method can be found by a name that the compiler did not have
        if name.startswith("__") and not is_code:
            return False
        if _home_of(value).partition(".")[0] == "kernelcache":
            return False
        # The compiler's own state, such as a counter, or a function that it loads late.
        word = re.escape(re.sub(rf"^_{re.escape(self._owner.__name__)}(?=__)", "", name))
        own = rf"\b(?:cls|{self._owner.__name__})\.{word}\s*[-+|]?=[^=]"
        return not re.search(own if self._is_class else rf"\bglobal .*\b{word}\b", self._source())


def _alias(name: str, value: Any, *, is_repeated: bool) -> str | None:
    """`_explanation` for a closure or a native object, which its name or a second gives away."""
    kind = type(value)
    if kind is FunctionType and is_repeated and "<" in value.__qualname__:
        return rf"\b{re.escape(name)}\b[^\n(]*= |\bas {re.escape(name)}\b"
    if name.endswith("_") or kind is FunctionType or issubclass(kind, type | ModuleType):
        return None
    if kind.__name__ in _NATIVE_FUNCTIONS:
        is_alias = value.__name__ not in (name, "")
    else:
        is_alias = is_repeated and kind.__module__ != "builtins"
    return rf"\b{re.escape(name)}\b" if is_alias else None


def _inner(value: Any) -> Any:
    """The function behind our own hooks, and behind `staticmethod` and the like."""
    while True:
        kind = type(value)
        if kind is staticmethod or kind is classmethod:
            value = value.__func__
        elif kind is FunctionType and "_kernelcache_hook" in value.__dict__:
            # `functools.wraps` copies that mark to the user's wrapper of one of our hooks.
            if value.__dict__.get("__wrapped__") is not (hooked := value._kernelcache_hook):
                return value
            is_of_class = type(hooked) is MethodType and isinstance(hooked.__self__, type)
            value = hooked.__func__ if is_of_class else hooked
        else:
            return value


def _home_of(value: Any) -> str:
    """The module whose code runs when it is called. A wrapper's `__module__` is not its own."""
    kind = type(value)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind is MethodType or kind is functools.partial:
        return _home_of(value.__func__ if kind is MethodType else value.func)
    if kind is _Memoised:
        return _home_of(value.__wrapped__)
    return str((value if isinstance(value, type) else kind).__module__)


def _name_of(value: Any) -> str:
    """Tells one of the compiler's own functions from another, which a scan does not enter."""
    if type(value) is not FunctionType or not is_library(home := _home_of(value)):
        return ""
    return f"{home}.{value.__qualname__}:{value.__code__.co_firstlineno}"


def _are_equal(live: Any, seen: Any) -> bool:
    try:
        return bool(live == seen)
    except Exception:  # from the `__eq__` of a value that has been replaced
        return False


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)
