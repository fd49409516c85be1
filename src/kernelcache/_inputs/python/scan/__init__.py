"""What one scan has found so far: named inputs, and the code that still waits to be read.

    file pkg/mod.py         the file, without comments
    code pkg.mod.helper     a function or a class
    constant pkg.mod.N      the value that a name is bound to

Values refer to functions, classes and modules by label, and those wait in a queue that `walk`
empties. So cycles need no care, and a difference between two scans has a name.
"""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelcache._inputs import files
from kernelcache._inputs.files import digests, listed, roots
from kernelcache._inputs.python import Recipe, bytecode
from kernelcache._inputs.python.guards import Guards
from kernelcache._model import MISSING
from kernelcache._model.encoding import encode, module_name
from kernelcache._model.key import digest

# A GEMM reaches 20,000 values. Past this limit it is a data set, and tracing is cheaper.
MAX_VALUES = 500_000
# Longer descriptions become digests.
_MAX_TEXT = 100

_ATOMS = {type(None), bool, float, complex, bytes, range, type(Ellipsis), type(NotImplemented)}
# The attributes that a DSL, or we, keep on a function.
_BOOKKEEPING = (
    *("_dsl_", "_decorator_location", "_preprocessed", "_original_code", "__pyir_", "_pyir_"),
    *("set_name_prefix", "_kernelcache", "__signature__"),
)


def is_bookkeeping(attribute: str) -> bool:
    """Whether a function's attribute is a DSL's or ours."""
    return attribute.startswith(_BOOKKEEPING)


class Undescribable(Exception):
    """The text continues the name of the binding: ".field, a socket, ..."."""


class Waiting(NamedTuple):
    """A function, a class or a module's dict that has a label, and has not been read yet."""

    thing: Any
    label: str
    with_submodules: bool = True


class Definition(NamedTuple):
    """A function's code, with the globals and the closure in which it finds its names."""

    parsed: bytecode.Parsed
    namespace: dict[str, Any]
    cells: dict[str, Any]


class Scan:
    """`uncacheable` says why the inputs are incomplete. `walk.begin` makes one.

    Without `by_file`, loaded code counts by its bytecode alone, so the rest of its file may change.
    With `by_field`, each field of an object is an input of its own, so that a counter stands alone.
    With `tensors_by_type`, a tensor's contents do not count.
    `replace` is given each object, and returns it or what to describe in its place.
    """

    def __init__(
        self,
        describe_object: Callable[[Scan, Any, str], str],
        follow_imports: Callable[[Scan, bytecode.Parsed, dict[str, Any]], None],
        *,
        by_file: bool = True,
        by_field: bool = False,
        tensors_by_type: bool = False,
        replace: Callable[[Any], object] | None = None,
    ) -> None:
        self.describe_object, self.follow_imports = describe_object, follow_imports
        self.by_file, self.by_field, self.tensors_by_type = by_file, by_field, tensors_by_type
        self.replace = replace
        self.inputs: dict[str, str] = {}
        self.uncacheable: str | None = None
        self.queue: deque[Waiting] = deque()
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.packages: set[str] = set()
        self.modules: set[str] = set()
        self.codes: list[CodeType] = []
        self.definitions: list[Definition] = []
        # The objects that lie inside others, by id. Code can use them without naming them.
        self.held: dict[int, object] = {}
        self.undescribed: list[Any] = []
        self.memos: list[tuple[str, Any]] = []
        self.guards = Guards()
        # Apart from the rest, since these alone must also hold after the call.
        self.file_guards = Guards()
        # An edit does not change loaded code, so it matters only to a call that runs.
        self.loaded_file_guards = Guards()
        # Modules that count by their files, though they may be imported by now: each with its
        # path, or with None if it was not followed.
        self.unimported: dict[str, str | None] = {}
        self.unimported_code: dict[str, bytecode.Parsed] = {}
        # The modules of functions that a DSL rewrites before it runs them.
        self.dsl_modules: set[str] = set()
        # Whether it can hand work to threads that are already running.
        self.has_pool = self.has_queue = False
        self.lists_sources = False
        self.recipes: list[Recipe] = []
        # The lists that are only appended to, each with its name and its length.
        self.logs: list[tuple[str, list[Any], int]] = []
        # Whether the caller must know of names that are only written to.
        self.notes_writes = False
        # Whether it reached a weak reference, whose object it keeps alive while it is kept.
        self.is_weak = False
        # For each file: its state, its digest, and whether it holds loaded code.
        self.files: dict[str, tuple[files.Signature | None, str, bool]] = {}
        # The folders whose place was left out of a path.
        self.folders: set[str] = set()
        # The bindings and fields that hold such a path. To find them, it counts those paths, and
        # keeps the ids of the objects that hold one.
        self.path_names: set[str] = set()
        # The names that hold, or lead to, a set whose order is random.
        self.set_names: set[str] = set()
        self.has_arrays = False
        self._paths = 0
        self._with_paths: set[int] = set()
        # The functions of torch, NumPy and JAX whose answers are among the inputs.
        self.settings: set[str] = set()
        # Those of them whose arithmetic it uses, so that their modes are among the inputs.
        self.modes: set[str] = set()
        # Their modules and objects, of which code may read any setting that it names.
        self.setting_holders: list[tuple[str, Any]] = []
        # The dicts of the modules of which code may read any name.
        self.whole_modules: list[dict[str, Any]] = []
        # The standard modules that are handed around as values.
        self.standard_modules: list[ModuleType] = []
        # States that count if code uses one of some names: those names, a label and a reader.
        self.if_named: list[tuple[tuple[str, ...], str, Callable[[], object]]] = []
        # For each of `reflection`'s aspects, how many labelled things it has looked at.
        self.reflected: dict[int, int] = {}
        self.steps_in_vain = 0
        # The name of the binding that is being described, and how many objects it has led to.
        self.binding, self._count = "", 0
        # A value that code gets by its name, and whether a type is described that nothing calls.
        self._named: object = None
        self.is_in_annotation = False
        self._budget = MAX_VALUES
        self._seen: dict[int, tuple[str, object]] = {}
        self._labels: dict[int, tuple[str, object]] = {}
        self._taken: dict[str, int] = {}
        self._done: set[object] = set()
        self._roots: list[str] = []
        self._projects: dict[tuple[str, ...], dict[str, str]] = {}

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

    # Code, which is read later

    def function(self, function: FunctionType) -> str:
        module = module_name(function.__globals__.get("__name__"))
        return self._wait(function, f"{module}.{function.__qualname__}")

    def cls(self, cls: type) -> str:
        return self._wait(cls, f"{module_name(str(cls.__module__))}.{cls.__qualname__}")

    def _wait(self, thing: object, name: str) -> str:
        label, is_new = self.label(thing, name)
        if is_new:
            self.queue.append(Waiting(thing, label))
        return label

    def module(self, module: ModuleType, *, submodules: bool = True) -> str:
        """A module that is handed around as a value, so that any of its names may be read."""
        namespace = vars(module)
        label = self.namespace(namespace)
        if self.first_time(id(module)):
            self.queue.append(Waiting(namespace, label, submodules))
            if self.guards.attribute(module, "__class__") is not ModuleType:
                self.bind(f"{label}.__class__", type(module))
        return label

    def namespace(self, namespace: dict[str, Any]) -> str:
        label, is_new = self.label(namespace, module_name(namespace.get("__name__")))
        if is_new:
            self.modules.add(name := str(self.guards.item(namespace, "__name__")))
            if name.endswith("main__"):  # a script goes by its file's name
                self.guards.once(module_name, name)
            self._note_root(namespace)
        return label

    def note_own_name(self, namespace: dict[str, Any], attribute: str) -> None:
        """A result may come to hold a module's `__file__`, and a logger may have its `__name__`."""
        if attribute == "__file__" and isinstance(path := namespace.get(attribute), str):
            self.folders.add(os.path.dirname(os.path.abspath(path)))
        elif attribute == "__name__":
            self.strings.add(module_name(namespace.get(attribute)))

    def _note_root(self, namespace: dict[str, Any]) -> None:
        """Paths below a reached module's package count from there, since a checkout may move."""
        path = self.guards.item(namespace, "__file__")
        if isinstance(path, str) and os.path.isabs(path):
            depth = str(namespace.get("__name__")).count(".") + path.endswith("__init__.py")
            root = path.rsplit("/", max(depth, 1))[0]
            if root and root not in self._roots:
                self._roots.append(root)

    def cell(self, cell: CellType) -> Any:
        try:
            return self.guards.attribute(cell, "cell_contents")
        except ValueError:  # not yet assigned
            self.guards.probe(lambda: cell == CellType())
            return MISSING

    # Files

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
                self.inputs[f"file {self.label(path, file_label(path, module))[0]}"] = found
        return self.files[path][0]

    def sources(self, name: str, paths: Iterable[str]) -> None:
        """The files and folders that a user listed in `sources=`."""
        for index, path in enumerate(paths):
            self.lists_sources = True
            found = self.file_guards.ask(listed.contents, path)
            # Not by its path, which may move.
            base, _ = self.label((name, index), os.path.basename(path))
            for relative, content in found.items():
                self.inputs[f"file {base}{relative}"] = content

    # Values, as text that is the same in every process where the value is

    def bind(
        self, name: str, value: object, kind: str = "constant", *, is_named: bool = False
    ) -> None:
        """Records that `name` has this value. `is_named` says that code gets it by that name."""
        self._named, paths = value if is_named else None, self._paths
        try:
            self.note(f"{kind} {name}", self.at(name, value))
            self._name_paths(name, paths)
        except Undescribable as error:
            is_first = not self.uncacheable
            self.give_up(f"it reaches {name}{error}")
            if is_first and self.by_file:  # now for the rest of it
                self.bind(name, value, kind, is_named=is_named)
        except RecursionError:
            self.give_up(f"it reaches {name}, which is nested too deeply")

    def _name_paths(self, name: str, before: int) -> None:
        if self._paths > before:
            self._paths = before
            self.path_names.add(name)

    def objects(self) -> list[object]:
        """All that has been described."""
        return [value for _, value in self._seen.values()]

    def at(self, name: str, value: object) -> str:
        outer = self.binding, self._count
        self.binding, self._count = name, 0
        try:
            return self.describe(value)
        finally:
            self.binding, self._count = outer

    def describe(self, value: Any) -> str:
        self._budget -= 1
        if self._budget < 0:
            raise Undescribable(f", which holds more than {MAX_VALUES} values")
        kind = type(value)
        if kind is str:
            return self.text(value)
        if kind is int:
            return str(value) if value.bit_length() < 256 else digest(hex(value))
        if kind in _ATOMS:
            if value != value:  # a NaN's text leaves out its sign and its payload
                return str(encode(value))
            return _short(self.guards.once(repr, value) if kind is range else repr(value))
        if value is MISSING:
            return "undefined"
        if kind is tuple:  # whether two equal tuples are one object is an accident
            return _short(f"({self.join(value)})")
        if value is not self._named and not self.is_in_annotation:
            self.held[id(value)] = value
        self._named = None
        seen = self._seen.get(id(value))
        if seen is not None:
            self._paths += id(value) in self._with_paths
            return seen[0]
        # Where it was first seen stands for its identity: `mode is FAST` depends on that.
        self._count += 1
        place = f"{self.binding}#{self._count}"
        self._seen[id(value)] = (place, value)
        paths = self._paths
        try:
            text = _short(self.describe_object(self, value, place))
        except Undescribable:
            # There is no key by now, but a result in memory must follow edits of what lies beside.
            if self.uncacheable and self.by_file:
                self.undescribed.append(value)
                return place
            del self._seen[id(value)]
            raise
        if self._paths > paths:
            self._with_paths.add(id(value))
        # One list under two names is not the same as two equal lists.
        again = text if kind.__hash__ is not None else f"{text} #{digest(place)[:8]}"
        self._seen[id(value)] = (again, value)
        return text

    def text(self, text: str) -> str:
        self.strings.add(text)
        if "/" in text and (found := roots.PATH_IN_ARGUMENT.fullmatch(text)):
            known = {str(index): folder for index, folder in enumerate(self._roots)}
            if not roots.holding(found[2], known):
                known = self._project(tuple(sorted({m.partition(".")[0] for m in self.modules})))
            for name in roots.holding(found[2], known)[:1]:
                self.folders.add(known[name])
                self._paths += "-packages" not in known[name]
            text = found[1] + roots.portable(found[2], known)
        return _short(repr(text))

    def _project(self, tops: tuple[str, ...]) -> dict[str, str]:
        if tops not in self._projects:
            self._projects[tops] = self.guards.once(roots.of_project, tops)
            self.guards.mapping(self._projects[tops])
        return self._projects[tops]

    def join(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.describe, values))

    def pairs(self, pairs: Iterable[tuple[Any, Any]], step: str = "[{!r}]") -> str:
        described = []
        for key, value in pairs:
            if self.by_field:
                described.append(self.describe(key))
                name = self.binding + step.format(key if type(key) is str else described[-1])
                self.bind(self.label(object(), name)[0], value)
                continue
            paths = self._paths
            try:
                described.append(f"{self.describe(key)}: {self.describe(value)}")
                if self._paths > paths and step == ".{}":
                    self._name_paths(str(key), paths)
            except Undescribable as error:
                shown = step.format(key) if type(key) in (str, int) else "[...]"
                raise Undescribable(f"{shown}{error}") from None
        return ", ".join(described)

    def extras(self, value: object, usual: Collection[str] = ()) -> str:
        """The attributes that a program has added to a wrapper or a library's object."""
        added = [
            (name, item)
            for name, item in self.guards.fields(value)
            if not (name in usual or name.startswith("__") or is_bookkeeping(name))
        ]
        return f"({self.pairs(added, '.{}')})" if added else ""


def _short(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else digest(text)


def file_label(path: str, module: str | None) -> str:
    """The end of the path, from the top-level package on."""
    depth = module_name(module).count(".") + 1 + path.endswith("__init__.py")
    return "/".join(path.split("/")[-depth:])
