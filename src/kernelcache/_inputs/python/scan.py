"""Scans from a function to everything that it can reach, and lists it as named inputs.

    file pkg/mod.py         the file, without comments
    code pkg.mod.helper     a function or a class
    constant pkg.mod.N      the value that a name is bound to

Values refer to functions, classes and modules by label, and those wait in a queue. So cycles
need no care, and a difference between two scans has a name.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from kernelcache._host import releases
from kernelcache._inputs import files
from kernelcache._inputs.files import digests, listed
from kernelcache._inputs.python import bytecode, chains, internals
from kernelcache._inputs.python.guards import Guards
from kernelcache._inputs.python.library_objects import Undescribable
from kernelcache._inputs.python.ownership import class_dict, is_bookkeeping
from kernelcache._inputs.python.recipe import Recipe
from kernelcache._inputs.python.reflection import UNFOLLOWABLE, Reflection
from kernelcache._inputs.python.settings import Settings
from kernelcache._inputs.python.values import Values
from kernelcache._model.encoding import module_name
from kernelcache._model.fast_path import MISSING
from kernelcache._model.key import digest

# Code that uses these can read any of its module's names.
_READ_GLOBALS = ("globals", "eval", "exec")
_POOLS = ("ThreadPoolExecutor", "ThreadPool", "Pool", "submit", "run_in_executor", "to_thread")
# What Python keeps in a class for itself, or fills in later.
_CLASS_INTERNALS = {
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__"),
    *("__slotnames__", "__abstractmethods__", "_abc_impl", "__annotations__", "__doc__"),
    *("__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("_value2member_map_", "_unhashable_values_", "_unhashable_values_map_", "_hashable_values_"),
}


class Scan:
    """`uncacheable` says why the inputs are incomplete. `follow_import` handles local imports.

    Without `by_file`, loaded code counts by its bytecode alone, so the rest of its file may change.
    With `by_field`, each field of an object is an input of its own, so that a counter stands alone.
    With `tensors_by_type`, a tensor's contents do not count.
    """

    def __init__(
        self,
        follow_import: Callable[[Scan, bytecode.Parsed, dict[str, Any]], None],
        *,
        by_file: bool = True,
        by_field: bool = False,
        tensors_by_type: bool = False,
    ) -> None:
        self.by_file, self.by_field, self.tensors_by_type = by_file, by_field, tensors_by_type
        self.inputs: dict[str, str] = {}
        self.uncacheable = None if releases.may_run("scan") else "this Python is not a tested one"
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.packages: set[str] = set()
        self.modules: set[str] = set()
        self.codes: list[CodeType] = []
        self.memos: list[tuple[str, Any]] = []
        self.guards = Guards()
        # Apart from the rest, since these alone must also hold after the call.
        self.file_guards = Guards()
        # An edit does not change loaded code, so it matters only to a call that runs.
        self.loaded_file_guards = Guards()
        # Modules that count by their files, though they may be imported by now: each with its
        # path, or with None if it was not followed.
        self.unimported: dict[str, str | None] = {}
        # The modules of functions that a DSL rewrites before it runs them.
        self.dsl_modules: set[str] = set()
        # Whether it can hand work to threads that are already running.
        self.has_pool = self.has_queue = False
        self.settings = Settings()
        self.lists_sources = False
        self.recipes: list[Recipe] = []
        # Whether the caller must know of names that are only written to.
        self.notes_writes = False
        # Whether it reached a weak reference, whose object it keeps alive while it is kept.
        self.is_weak = False
        self.values = Values(self)
        self.reflection = Reflection()
        self._follow_import = follow_import
        self._queue: deque[Callable[[], None]] = deque()
        self._labels: dict[int, tuple[str, object]] = {}
        self._patience = 1000
        self._taken: dict[str, int] = {}
        self._done: set[object] = set()
        # For each file: its state, its digest, and whether it holds loaded code.
        self.files: dict[str, tuple[files.Signature | None, str, bool]] = {}

    def run(self) -> None:
        while self._queue or self.reflection.add_to(self):
            # After a problem we go on only to learn which DSLs it uses.
            self._patience -= self.uncacheable is not None
            if self._patience < 0:
                return
            if self._queue:
                self._queue.popleft()()
        self.settings.add_to(self)
        # A pool in a module that counts by its file is seen by its name only.
        self.has_pool |= not self.names.isdisjoint(_POOLS)

    def close(self) -> None:
        """Breaks its cycles, so that what it holds is freed with it."""
        self._queue.clear()
        del self.values.scan

    def digest(self) -> str:
        return digest("\n".join(map("\0".join, sorted(self.inputs.items()))))

    def give_up(self, problem: str) -> None:
        self.uncacheable = self.uncacheable or problem

    def first_time(self, *what: object) -> bool:
        count = len(self._done)
        self._done.add(what)
        return len(self._done) > count

    def label(self, thing: object, name: str) -> tuple[str, bool]:
        """A name that no other thing in this scan has, and whether it is new."""
        known = self._labels.get(id(thing))
        if known is not None:
            return known[0], False
        count = self._taken[name] = self._taken.get(name, 0) + 1
        label = name if count == 1 else f"{name}#{count}"
        self._labels[id(thing)] = (label, thing)
        return label, True

    def labelled(self) -> list[tuple[str, object]]:
        return list(self._labels.values())

    def reaches(self, thing: object) -> bool:
        """Of a function or a class."""
        return id(thing) in self._labels

    def may_run(self, frame: FrameType, evaluated: list[CodeType]) -> bool:
        """Whether the frame's code is the scanned function's doing."""
        code = frame.f_code
        outer = (one for one in (*self.codes, *evaluated) if one.co_filename == code.co_filename)
        is_found = any(code is inner for one in outer for inner in bytecode.nested(one))
        module = frame.f_globals.get("__name__")
        return is_found or module in self.unimported or module in self.dsl_modules

    def note(self, name: str, text: str) -> None:
        """Adds an input. Two may have one name, as a method and its place in its class do."""
        earlier = self.inputs.get(name)
        self.inputs[name] = text if earlier is None else digest(f"{earlier}\0{text}")

    def bind(self, name: str, value: object, kind: str = "constant") -> None:
        """Records that `name` has this value."""
        try:
            self.note(f"{kind} {name}", self.values.at(name, value))
        except Undescribable as error:
            self.give_up(f"it reaches {name}{error}")
        except RecursionError:
            self.give_up(f"it reaches {name}, which is nested too deeply")

    def function(self, function: FunctionType) -> str:
        module = module_name(function.__globals__.get("__name__"))
        label, is_new = self.label(function, f"{module}.{function.__qualname__}")
        if is_new:
            self._queue.append(lambda: self._function(function, label))
        return label

    def cls(self, cls: type) -> str:
        label, is_new = self.label(cls, f"{module_name(str(cls.__module__))}.{cls.__qualname__}")
        if is_new:
            self._queue.append(lambda: self._class(cls, label))
        return label

    def module(self, module: ModuleType, *, submodules: bool = True) -> str:
        """A module that is handed around as a value, so that any of its names may be read."""
        namespace = vars(module)
        label = self.namespace(namespace)
        if self.first_time(id(module)):
            self._queue.append(lambda: self.whole(namespace, submodules=submodules))
            if self.guards.attribute(module, "__class__") is not ModuleType:
                self.bind(f"{label}.__class__", type(module))
        return label

    def namespace(self, namespace: dict[str, Any]) -> str:
        label, is_new = self.label(namespace, module_name(namespace.get("__name__")))
        if is_new:
            self.modules.add(name := str(self.guards.item(namespace, "__name__")))
            if name.endswith("main__"):  # a script goes by its file's name
                self.guards.once(module_name, name)
            self.values.note_root(namespace)
        return label

    def whole(self, namespace: dict[str, Any], *, submodules: bool = True) -> None:
        if not self.first_time(id(namespace)):
            return
        prefix = f"{namespace.get('__name__')}."
        for name, value in self.guards.namespace(namespace):
            is_submodule = (
                isinstance(value, ModuleType) and vars(value).get("__name__") == prefix + name
            )
            if name not in ("__doc__", "__annotations__") and (submodules or not is_submodule):
                chains.from_globals(self, namespace, (name,))

    def _function(self, function: FunctionType, label: str) -> None:
        guards, namespace = self.guards, function.__globals__
        attributes = dict(guards.namespace(function.__dict__))
        # CuTe DSL swaps in rewritten code when it first traces a function.
        code = attributes.get("_original_code") or guards.attribute(function, "__code__")
        parsed = bytecode.parse(code)
        name = guards.attribute(function, "__name__")
        self.note(f"code {label}", digest(f"{parsed.digest} {self.namespace(namespace)} {name}"))
        self.codes.append(code)
        self.names |= parsed.names
        self.strings |= parsed.strings
        if self.by_file:
            self._source(parsed, namespace, was_read="_original_code" in attributes)
        for name in ("__defaults__", "__kwdefaults__"):
            if guards.attribute(function, name):
                self.bind(f"{label}.{name}", getattr(function, name))
        for name, value in attributes.items():
            if not is_bookkeeping(name):
                self.bind(f"{label}.{name}", value)
        if "_decorator_location" in attributes:  # a DSL reads its annotations
            self.dsl_modules.add(str(namespace.get("__name__")))
            self.annotations(label, self.annotations_of(function), namespace)
        for chain in (*parsed.globals, *(parsed.stored if self.notes_writes else ())):
            chains.from_globals(self, namespace, chain)
        is_reflective = any(
            (name,) in parsed.globals and name not in namespace for name in _READ_GLOBALS
        )
        if is_reflective:
            self.whole(namespace)
        if function.__closure__:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
                used = [chain for chain in parsed.free if chain[0] == name and not is_reflective]
                value = self.cell(cell)
                for chain in used or [(name,)]:
                    chains.from_value(self, cell, f"{label}.{name}", value, chain[1:])
        if not parsed.names.isdisjoint(UNFOLLOWABLE):
            self.give_up(f"{label} {UNFOLLOWABLE[min(parsed.names & UNFOLLOWABLE.keys())]}")
        if parsed.unreadable:
            self.give_up(f"{label} has bytecode that we cannot read ({parsed.unreadable})")
        if parsed.imports:
            self._follow_import(self, parsed, namespace)

    def cell(self, cell: CellType) -> Any:
        try:
            return self.guards.attribute(cell, "cell_contents")
        except ValueError:  # not yet assigned
            self.guards.probe(lambda: cell == CellType())
            return MISSING

    def _source(
        self, parsed: bytecode.Parsed, namespace: dict[str, Any], *, was_read: bool
    ) -> None:
        path = parsed.code.co_filename
        if path == "<dynamic-code>" and isinstance(script := namespace.get("__file__"), str):
            # cloudpickle has replaced the file's name. The sender's key counts that file.
            self.file(script, namespace.get("__name__"), is_loaded=True)
            return
        state = self.file(path, namespace.get("__name__"), is_loaded=True)
        if state is not None and not bytecode.still_matches(parsed, state, was_read):
            self.give_up(
                f"{_file_label(path, namespace.get('__name__'))} changed after it was imported"
            )

    def file(
        self, path: str, module: str | None, *, is_loaded: bool = False
    ) -> files.Signature | None:
        """Counts a module's file. Code from a notebook cell or `python -c` has none."""
        if path.startswith("<"):
            return None
        if path not in self.files:
            guards = self.loaded_file_guards if is_loaded else self.file_guards
            state = guards.probe(functools.partial(files.signature, path))
            found = digests.of_module(path) if state else ""
            self.files[path] = (state, found, is_loaded)
            if state is not None:
                self.inputs[f"file {self.label(path, _file_label(path, module))[0]}"] = found
        return self.files[path][0]

    def annotations_of(self, function: FunctionType) -> Any:
        with contextlib.suppress(NameError):
            return self.guards.attribute(function, "__annotations__")
        return self.guards.once(_annotations_of, function)

    def annotations(
        self, label: str, annotations: dict[str, Any], namespace: dict[str, Any]
    ) -> None:
        if annotations:
            self.bind(f"{label}.__annotations__", annotations, "code")
        for annotation in annotations.values():
            text = getattr(annotation, "__forward_arg__", annotation)
            for chain in bytecode.chains_in(text) if isinstance(text, str) else ():
                chains.from_globals(self, namespace, chain)

    def _class(self, cls: type, label: str) -> None:
        members = self.guards.namespace(class_dict(cls))
        self.bind(
            label,
            (
                type(cls),
                self.guards.attribute(cls, "__name__"),
                self.guards.attribute(cls, "__bases__"),
                tuple(name for name, _ in members if name not in _CLASS_INTERNALS),
            ),
            "code",
        )
        for name, value in members:
            if name not in _CLASS_INTERNALS:
                self.bind(f"{label}.{name}", value, "code" if callable(value) else "constant")
        if isinstance(cls, abc.ABCMeta) and (others := self.guards.ask(internals.registered, cls)):
            self.bind(f"{label}.register", others, "code")
        annotations = dict(members).get("__annotations__")
        if sys.version_info >= (3, 14):
            annotations = self.guards.once(_annotations_of, cls)
        if isinstance(annotations, dict):
            self.guards.mapping(annotations)
            module = self.guards.once(internals.loaded, cls.__module__)
            self.annotations(label, annotations, getattr(module, "__dict__", {}))

    def sources(self, name: str, paths: Iterable[str]) -> None:
        """The files and folders that a user listed in `sources=`."""
        for index, path in enumerate(paths):
            self.lists_sources = True
            found = self.file_guards.ask(listed.contents, path)
            # Not by its path, which may move.
            base, _ = self.label((name, index), os.path.basename(path))
            for relative, content in found.items():
                self.inputs[f"file {base}{relative}"] = content


def _annotations_of(owner: Any) -> Any:
    """From Python 3.14 on they are evaluated when asked for, and may name what is not imported."""
    if sys.version_info < (3, 14):
        return vars(owner).get("__annotations__")
    annotationlib = __import__("annotationlib")

    with contextlib.suppress(Exception):
        return annotationlib.get_annotations(owner)
    return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)


def _file_label(path: str, module: str | None) -> str:
    """The end of the path, from the top-level package on."""
    depth = module_name(module).count(".") + 1 + path.endswith("__init__.py")
    return "/".join(path.split("/")[-depth:])
