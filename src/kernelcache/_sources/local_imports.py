"""Import statements inside functions.

A module that is not imported yet counts by its file and by those that it would import. So a
hit imports nothing, and a branch that never runs has no side effects. Once a miss has
imported the module, it goes on counting that way for as long as it stays as the import left
it. Otherwise the later calls of a cold process would have other keys than in a warm one.

A module that may read files, or that brings many others, is imported and walked instead.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from kernelcache._runtime import environment, imports
from kernelcache._sources import bytecode, environment_reads, files, packages
from kernelcache._sources.walk import Walk

# Each costs a millisecond or so in every warm process.
MAX_UNIMPORTED = 40
# What such code leaves in a module does not follow from its source.
_READS_OUTSIDE = {
    *("open", "read_text", "read_bytes", "loadtxt", "fromfile", "genfromtxt", "read_csv"),
    *("subprocess", "popen", "listdir", "glob", "scandir", "iterdir", "configparser", "ctypes"),
    *("import_module", "__import__", "spec_from_file_location", "modules", "random", "getpid"),
}

# For each module that we saw imported: a digest of its files before, and of its values after.
_pristine: dict[str, tuple[str, str]] = {}
_failed: set[str] = set()


class NeedsImport(Exception):
    """The walk must start again once this module is imported."""

    def __init__(self, module: str) -> None:
        self.module = module

    def resolve(self) -> None:
        try:
            importlib.import_module(self.module)
        except Exception:  # the call will meet the same error, if it gets that far
            _failed.add(self.module)
        if self.module not in sys.modules:
            _failed.add(self.module)


class _NotByFile(Exception):
    pass


class Follower:
    """Follows the imports of one walk. `assumed` are modules already known to be pristine."""

    def __init__(self, assumed: frozenset[str] = frozenset()) -> None:
        self._assumed = assumed
        self._verdicts: dict[str, bool] = {}

    def __call__(self, walk: Walk, scan: bytecode.Scan, namespace: dict[str, Any]) -> None:
        package = namespace.get("__package__") or ""
        for statement in scan.imports:
            name = _absolute(statement, package)
            if name is None or _is_opaque(walk, name, statement):
                continue
            try:
                self._statement(walk, name, statement.names, whole=False)
            except _NotByFile:
                wanted = [name, *(f"{name}.{member}" for member in statement.names)]
                absent = [
                    m for m in wanted if m not in sys.modules and m not in _failed and _spec(m)
                ]
                if absent:
                    raise NeedsImport(absent[0]) from None
                walk.facts[f"code import {name}"] = "fails"
                self._verdicts.update(dict.fromkeys(wanted, False))
                walk.unimported -= set(wanted)
            start = name if statement.names else name.partition(".")[0]
            for chain in bytecode.import_uses(scan.code).get(statement, [()]):
                self._use(walk, start, chain)

    def _use(self, walk: Walk, name: str, chain: bytecode.Chain) -> None:
        while chain and (f"{name}.{chain[0]}" in walk.unimported or name in walk.unimported):
            name, chain = f"{name}.{chain[0]}", chain[1:]
            if name not in walk.unimported and name not in sys.modules:
                return
        module = sys.modules.get(name)
        if isinstance(module, ModuleType) and name not in walk.unimported:
            if chain:
                walk.chain(vars(module), chain)
            else:
                walk.module(module)

    def _statement(self, walk: Walk, name: str, members: tuple[str, ...], *, whole: bool) -> None:
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            self._module(walk, ".".join(parts[:end]))
        for member in members:
            inner = f"{name}.{member}"
            is_value = (
                member in getattr(sys.modules.get(name), "__dict__", ())
                and inner not in sys.modules
            )
            if not is_value and (inner in sys.modules or _spec(inner)):
                self._module(walk, inner)
        if whole:  # what an unimported module does with a name is not known
            chains: list[bytecode.Chain] = [(member,) for member in members if member != "*"]
            for chain in chains or [()]:
                self._use(walk, name, chain)

    def _module(self, walk: Walk, name: str) -> None:
        if name in walk.unimported or (name in sys.modules and not self._is_pristine(walk, name)):
            return
        if name in _failed or len(walk.unimported) >= MAX_UNIMPORTED:
            raise _NotByFile
        walk.unimported.add(name)
        walk.modules.add(name)
        if name not in self._assumed:
            walk.guards.item(sys.modules, name)
        spec = _spec(name)
        walk.facts[f"code import {name}"] = "by file" if spec else "missing"
        if spec is None:
            return
        imports.around_import(name, _record)
        if spec.origin is None:  # a namespace package
            return
        state = walk.file(spec.origin, name)
        if spec.origin.endswith(".so") and state:
            return
        scan = _scan(name, spec.origin, state) if state else None
        if scan is None or not scan.names.isdisjoint(_READS_OUTSIDE):
            raise _NotByFile
        # An edit within one second can leave stale bytecode, and that is what would run.
        walk.facts[f"code import {name}"] = scan.digest
        walk.names |= scan.names
        walk.strings |= scan.strings
        for statement in scan.imports:
            inner = _absolute(statement, spec.parent or "")
            if inner is not None and not _is_opaque(walk, inner, statement):
                self._statement(walk, inner, statement.names, whole=True)

    def _is_pristine(self, walk: Walk, name: str) -> bool:
        if name in self._assumed:
            return True
        if name not in self._verdicts:
            self._verdicts[name] = False
            if name in _pristine:
                with contextlib.suppress(_NotByFile, NeedsImport):
                    assumed = self._assumed | {name}
                    walks = _by_file(name, assumed), _by_value(sys.modules[name], assumed)
                    self._verdicts[name] = tuple(map(_state, walks)) == _pristine[name]
                    for other in walks:
                        walk.guards.include(other.guards)
                    walk.guards.probe(environment.snapshot)
        return self._verdicts[name]


def _by_file(name: str, assumed: frozenset[str]) -> Walk:
    follower = Follower(assumed)
    walk = Walk(follower)
    follower._module(walk, name)
    walk.run()
    return walk


def _by_value(module: ModuleType, assumed: frozenset[str]) -> Walk:
    walk = Walk(Follower(assumed))
    walk.module(module, submodules=False)
    walk.run()
    return walk


def _state(walk: Walk) -> str:
    if walk.problem:
        raise _NotByFile
    variables = environment.snapshot()
    return walk.digest() + repr(
        [(name, variables[name]) for name in sorted(walk.strings - {"_"} & variables.keys())]
    )


def _record(module: ModuleType, execute: Callable[[], None]) -> None:
    name, before = module.__name__, None
    is_reload = _pristine.pop(name, None) is not None or bool(vars(module).keys() - _FRESH)
    assumed = frozenset(_importing | {name})
    with contextlib.suppress(Exception):
        files_walk = _by_file(name, assumed)
        before = _state(files_walk)
    if before is None or is_reload:
        execute()
        return
    _importing.add(name)
    try:
        with environment_reads.watch(files_walk.modules) as read:
            execute()
    finally:
        _importing.discard(name)
    with contextlib.suppress(Exception):
        if read <= files_walk.strings:
            _pristine[name] = (before, _state(_by_value(module, assumed)))


_importing: set[str] = set()
_FRESH = {
    "__name__",
    "__doc__",
    "__package__",
    "__loader__",
    "__spec__",
    "__path__",
    "__file__",
    "__cached__",
}


def _absolute(statement: bytecode.Import, package: str) -> str | None:
    if not statement.level:
        return statement.module
    parts = package.split(".") if package else []
    if statement.level > len(parts):
        return None
    return ".".join(filter(None, [*parts[: len(parts) - statement.level + 1], statement.module]))


def _is_opaque(walk: Walk, name: str, statement: bytecode.Import) -> bool:
    package = packages.opaque(name)
    if package is None or not all(
        packages.opaque(f"{name}.{member}") for member in statement.names
    ):
        return False
    walk.packages.add(package)
    return True


def _spec(name: str) -> ModuleSpec | None:
    parent = name.rpartition(".")[0]
    if not parent:
        return imports.find_spec(name)
    if parent in sys.modules:
        path = getattr(sys.modules[parent], "__dict__", {}).get("__path__")
    else:
        above = _spec(parent)
        path = above.submodule_search_locations if above else None
    try:
        return imports.find_spec(name, path) if path else None
    except KeyError:  # a namespace package's path asks for its unimported parent
        raise _NotByFile from None


@functools.lru_cache(maxsize=512)
def _scan(name: str, path: str, _state: files.Signature) -> bytecode.Scan | None:
    try:
        code = SourceFileLoader(name, path).get_code(name)
    except Exception:
        return None
    return bytecode.Scan(code) if code else None
