"""Import statements inside functions.

A module that is not imported yet counts by its file and by those that it would import. So a
hit imports nothing, and we never run a module before the program does. Once a miss has
imported it, it goes on counting that way for as long as it stays as the import left it.
Otherwise the later calls of a cold process would have other keys than in a warm one.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache._host import environment, imports
from kernelcache._inputs import files
from kernelcache._inputs.files import packages
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.bytecode import uses
from kernelcache._inputs.python.guards import Guards
from kernelcache._inputs.python.internals import loaded, memo_items
from kernelcache._inputs.python.scan import Scan, chains, settings, walk
from kernelcache._inputs.python.scan.definitions import UNFOLLOWABLE
from kernelcache._model import MISSING

if TYPE_CHECKING:
    from kernelcache._inputs.observe.observations import Observation

# Each costs a millisecond or so in every warm process.
MAX_UNIMPORTED = 100

# Every process has these, so monkeypatches in them count alike in a cold and a warm one.
_ALWAYS_LOADED = ("builtins", "os", "sys")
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


class _Import(NamedTuple):
    """One that we saw run: a digest of its files before, and of its modules' values after."""

    name: str
    modules: frozenset[str]
    before: str
    after: str
    memos: tuple[Any, ...]
    # The scan that `after` is the digest of.
    values: Scan


_pristine: dict[str, _Import] = {}
# The state of an import's memos after it, or after the last call that counted it by its files.
_filled: dict[_Import, str | None] = {}
# What a module did on import that its source does not tell.
_impure: dict[str, str] = {}
_inside = threading.local()


class Follower:
    """Follows the imports of one scan. `assumed` are modules already known to be pristine."""

    def __init__(self, assumed: frozenset[str] = frozenset()) -> None:
        self._assumed = assumed
        self._verdicts: dict[_Import, bool] = {}

    def __call__(self, scan: Scan, parsed: bytecode.Parsed, namespace: dict[str, Any]) -> None:
        package = scan.guards.item(namespace, "__package__")
        for statement in parsed.imports:
            name = bytecode.absolute(statement, package)
            if name in _ALWAYS_LOADED:
                for chain in uses.of_imports(parsed.code).get(statement, [()]):
                    if chain:
                        chains.from_module(scan, scan.guards.once(loaded, name), chain)
                    else:
                        scan.at(name, scan.guards.once(loaded, name))
            elif (
                name
                and name.partition(".")[0] in settings.PACKAGES
                and _is_opaque(scan, name, statement)
            ):
                # One that is not imported yet has its default settings.
                start = name if statement.names else name.partition(".")[0]
                if (module := scan.guards.item(sys.modules, start)) not in (MISSING, None):
                    for chain in filter(None, uses.of_imports(parsed.code).get(statement, ())):
                        settings.add_chain(scan, start, module, chain)
            elif name is not None and not _is_opaque(scan, name, statement):
                self._statement(scan, name, statement.names)
                start = name if statement.names else name.partition(".")[0]
                for chain in uses.of_imports(parsed.code).get(statement, [()]):
                    _use(scan, start, chain)

    def _statement(self, scan: Scan, name: str, members: tuple[str, ...]) -> None:
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            self.module(scan, above := ".".join(parts[:end]))
            if internals.is_lazy(loaded(above)):
                return
        for member in members:
            inner = f"{name}.{member}"
            held = getattr(_loaded(scan, name), "__dict__", None)
            is_value = type(held) is dict and scan.guards.item(held, member) is not MISSING
            if _is_loaded(scan, inner) or (
                not is_value and scan.guards.once(internals.exists, inner)
            ):
                self.module(scan, inner)

    def module(self, scan: Scan, name: str) -> None:
        if name in scan.unimported or (
            _is_loaded(scan, name) and not self._is_pristine(scan, name)
        ):
            return
        if name not in self._assumed:
            scan.guards.item(sys.modules, name)
        # Unless we can follow it, the inputs hold only for a call that does not import it.
        scan.unimported[name] = None
        scan.inputs[f"code import {name}"] = "not followed"
        if len(scan.unimported) > MAX_UNIMPORTED:
            return
        if scan.first_time("sys.path"):
            scan.guards.ask(internals.search_path)
        spec = imports.find_dotted(name)
        if spec is None:
            scan.guards.ask(internals.exists, name)
            return
        state = scan.file(spec.origin, name) if spec.origin else None
        parsed = _parse(name, spec.origin, state) if state else None
        scan.guards.once(internals.files_of, name)
        if parsed is None and spec.origin and not (state and spec.origin.endswith(".so")):
            return
        if parsed and _is_unfollowable(parsed):
            return
        scan.unimported[name] = spec.origin or ""
        scan.modules.add(name)
        imports.around_import(name, record)
        # An edit within one second can leave stale bytecode, and that is what would run.
        scan.inputs[f"code import {name}"] = parsed.digest if parsed else "by file"
        if parsed:
            scan.unimported_code[name] = parsed
            self._unimported(scan, parsed, spec.parent or "")

    def _unimported(self, scan: Scan, parsed: bytecode.Parsed, package: str) -> None:
        """What the module does with a name is not known, so each counts whole."""
        scan.names |= parsed.names
        scan.strings |= parsed.strings
        known = vars(_loaded(scan, "builtins"))
        for used in sorted({chain[0] for chain in parsed.globals if chain[0][0] != "_"}):
            if chains.may_be_monkeypatch(scan.guards.item(known, used)):
                chains.from_module(scan, builtins, (used,))
        for statement in parsed.imports:
            name = bytecode.absolute(statement, package)
            if name is not None and _is_opaque(scan, name, statement):
                settings.add_import(scan, name)
            elif name is not None:
                self._statement(scan, name, statement.names)
                for member in statement.names or ("*",):
                    _use(scan, name, () if member == "*" else (member,))
                # `import a.b` yields `a`, and so all else that is in there.
                while not statement.names and (name := name.rpartition(".")[0]):
                    module = _loaded(scan, name)
                    held = (
                        scan.guards.once(internals.names_in, module)
                        if isinstance(module, ModuleType)
                        else ()
                    )
                    for member in sorted(parsed.names.intersection(held)):
                        _use(scan, name, (member,))

    def _is_pristine(self, scan: Scan, name: str) -> bool:
        seen = _pristine.get(name)
        if name in self._assumed or seen is None:
            return name in self._assumed
        if seen not in self._verdicts:
            assumed = self._assumed | seen.modules
            scans = (
                _by_file(seen.name, assumed),
                _by_value(seen.modules, assumed),
                _by_memos(seen, assumed),
            )
            states = (seen.before, seen.after, _filled[seen] or "")
            self._verdicts[seen] = tuple(map(_state, scans)) == states
            for other in scans:
                scan.guards.include(other.guards)
                scan.is_weak |= other.is_weak
            scan.guards.probe(environment.snapshot)
        return self._verdicts[seen]


def unexpected(scan: Scan) -> str | None:
    """After a call: an import that was not as the scan expected."""
    for name, origin in scan.unimported.items():
        module = sys.modules.get(name)
        if module is not None and origin != (getattr(module, "__dict__", {}).get("__file__") or ""):
            return f"it imports {name}, which cannot be followed until then; import it beforehand"
        if module is not None and name in _impure:
            return f"{name} {_impure[name]} when it is imported; import it beforehand"
    return None


def hidden(scan: Scan, seen: Observation) -> str | None:
    """After a call: code that it reached by a name in a pickle or in a string."""
    for module, name in seen.unpickled:
        found: object = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if not (packages.opaque(module) or scan.unimported.get(module) or scan.reaches(found)):
            return f"unpickles {module}.{name}"
    for parsed in map(bytecode.Parsed, seen.evaluated):
        if _is_unfollowable(parsed) or not all(
            packages.opaque(each.module) for each in parsed.imports
        ):
            return "evaluates a string that imports"
    return None


def memos_of(scan: Scan) -> list[Any]:
    """The memos in the modules that count by their files."""
    return [
        memo for name in scan.unimported.keys() & _pristine.keys() for memo in _pristine[name].memos
    ]


def as_imported(scan: Scan) -> list[Scan]:
    """Of the modules that count by their files: the scans of their values after their import."""
    names = sorted(scan.unimported.keys() & _pristine.keys())
    return [seen.values for seen in dict.fromkeys(_pristine[name] for name in names)]


def guards_of_imported(scan: Scan) -> Guards:
    """For the project's modules that count by their files, and have been imported by now."""
    modules = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in scan.unimported}
    names = frozenset(name for name in modules if internals.is_projects(modules[name]))
    return _by_value(names, names).guards if names else Guards()


def settle(scan: Scan) -> None:
    """After a call with no untracked: what it put into those modules' memos follows from them."""
    # All together, since the memos of one may lead to another that is not settled yet.
    names = frozenset(scan.unimported.keys() & _pristine.keys())
    for seen in {_pristine[name] for name in names}:
        _filled[seen] = _state(_by_memos(seen, names))


def _is_unfollowable(parsed: bytecode.Parsed) -> bool:
    return bool(parsed.unreadable) or not parsed.names.isdisjoint((*UNFOLLOWABLE, "modules"))


def _loaded(scan: Scan, name: str) -> Any:
    """MISSING unless it is imported. Importing it later is no change in this process."""
    if internals.is_lazy(loaded(name)):
        scan.give_up(f"it imports {name}, a lazy module that has not run yet (use it beforehand)")
        return ModuleType(name)
    if not scan.first_time(name, loaded):
        return loaded(name)
    if name in sys.modules:  # it may be dropped and imported again
        scan.guards.item(sys.modules, name)
    return scan.guards.once(loaded, name)


def _is_loaded(scan: Scan, name: str) -> bool:
    return _loaded(scan, name) is not MISSING


def _use(scan: Scan, name: str, chain: bytecode.Chain) -> None:
    while chain and (f"{name}.{chain[0]}" in scan.unimported or name in scan.unimported):
        name, chain = f"{name}.{chain[0]}", chain[1:]
        if name not in scan.unimported and not _is_loaded(scan, name):
            return
    module = _loaded(scan, name)
    if isinstance(module, ModuleType) and name not in scan.unimported:
        if chain:
            chains.from_module(scan, module, chain)
        else:
            scan.module(module)


def _by_file(name: str, assumed: frozenset[str]) -> Scan:
    follower = Follower(assumed)
    scan = walk.begin(follower)
    follower.module(scan, name)
    return walk.finish(scan)


def _by_value(names: frozenset[str], assumed: frozenset[str]) -> Scan:
    scan = walk.begin(Follower(assumed))
    for name in sorted(names & sys.modules.keys()):
        scan.module(sys.modules[name], submodules=False)
    return walk.finish(scan)


def _by_memos(seen: _Import, assumed: frozenset[str] = frozenset()) -> Scan:
    scan = walk.begin(Follower(assumed | seen.modules))
    scan.bind("memos", list(map(memo_items, seen.memos)))
    return walk.finish(scan)


def _state(scan: Scan) -> str | None:
    variables = environment.snapshot()
    named = sorted(scan.strings - {"_"} & variables.keys())
    return (
        None
        if scan.uncacheable
        else scan.digest() + repr([(name, variables[name]) for name in named])
    )


def record(module: ModuleType, execute: Callable[[], None]) -> None:
    """Around the outermost import, on behalf of all that it brings."""
    name, scan = module.__name__, None
    if vars(module).keys() - _FRESH:  # a reload
        _pristine.pop(name, None)
    elif name not in getattr(_inside, "modules", ()):
        with contextlib.suppress(Exception):  # from a user's object. It then counts by value.
            scan = _by_file(name, frozenset([name]))
    if scan is None:
        execute()
        return
    from kernelcache._inputs.observe import observer
    from kernelcache._inputs.python import calls

    before, absent = _state(scan), {name, *(scan.unimported.keys() - sys.modules.keys())}
    outer, _inside.modules = getattr(_inside, "modules", ()), absent
    try:
        with observer.observe(Manifest(), scan) as seen, calls.watching(scan, seen):
            execute()
    finally:
        _inside.modules = outer
    modules = frozenset(absent & sys.modules.keys())
    read = [f"reads {one.label.partition(' ')[2]}" for one in seen.manifest.inputs.values()]
    if did := next(iter([*read, *seen.manifest.untracked]), hidden(scan, seen)):
        _impure.update(dict.fromkeys(modules, did))
        return
    for each in modules:
        _impure.pop(each, None)
    with contextlib.suppress(Exception):  # likewise
        if (
            before
            and not unexpected(scan)
            and (after := _state(values := _by_value(modules, modules)))
            and not values.is_weak
        ):
            memos = tuple(memo for _, memo in values.memos)
            done = _Import(name, modules, before, after, memos, values)
            _filled[done] = _state(_by_memos(done))
            _pristine.update(dict.fromkeys(modules, done))


def _is_opaque(scan: Scan, name: str, statement: bytecode.Import) -> bool:
    package = packages.opaque(name)
    if package is None or not all(
        packages.opaque(f"{name}.{member}") for member in statement.names
    ):
        return False
    scan.packages.add(package)
    return True


@functools.lru_cache(maxsize=512)
def _parse(name: str, path: str, _state: files.Signature) -> bytecode.Parsed | None:
    try:
        code = SourceFileLoader(name, path).get_code(name) if path.endswith(".py") else None
    except Exception:  # the import will fail too, and say why
        return None
    return bytecode.Parsed(code) if code else None
