"""Copies for the modules of a compiler that were imported before we could see that.

A child process imports the same modules, with nothing of the program's in it. Whatever differs from
its outline gets a stand-in in the copy, and so looks like any other monkeypatch. Each host keeps
the outline as a memo.
"""

from __future__ import annotations

import marshal
import os
import sys
import threading
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from kernelcache._host import adapters, copies, environment, functions, imports
from kernelcache._host.collector import collector_paused
from kernelcache._host.memory_file import memory_file
from kernelcache._host.tables import Tables
from kernelcache._inputs import files
from kernelcache._inputs.files.digests import remembered
from kernelcache._model.errors import Uncacheable, cause
from kernelcache._model.key import digest

_PROGRAM = """\
import marshal, sys
job = marshal.loads(sys.stdin.buffer.read())
sys.path[:] = job["path"]
from kernelcache._host.second_import import main
main(job)"""
_TIMEOUT = 300
# Our modules that shape an outline.
_WRITERS = ("copies", "functions", "outlines", "second_import")
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))
# By package: how many modules there were when it last had all its copies, and why it lacks some.
_module_counts: dict[str, int] = {}
_doubts: dict[str, str] = {}


def copies_of(package: str) -> copies.Copies:
    """With a copy of each of its imported modules. A key also needs `require_copies`."""
    if _module_counts.get(package) != (count := len(sys.modules)):
        with _lock, collector_paused():
            if _complete(package):
                _module_counts[package] = count
    return copies.of(package)


def require_copies(package: str) -> None:
    """Raises Uncacheable if the package may have monkeypatches that its copies do not show."""
    copies_of(package)
    if package in _doubts:
        raise Uncacheable(_doubts[package])


def _complete(package: str) -> bool:
    """False while some of its modules are still being imported."""
    lists = [one.patchable for one in adapters.table().values()]
    patchable = [name for each in lists if package in map(_top, each) for name in each]
    imports.copy_modules(patchable)
    names = copies.modules_of(*patchable)
    new = copies.imported(name for name in names if name not in copies.of(_top(name)).modules)
    late = {name: one for name, one in new.items() if not imports.is_unfinished(name)}
    reference: dict[str, Any] = {"owners": {}, "functions": {}, "state": {}}
    try:
        if any(map(copies.has_file, late.values())):
            reference = _reference(patchable, late)
    except Exception as error:
        why = f"{package} was imported before the cache started, and a second import to compare"
        _doubts.update(dict.fromkeys(map(_top, patchable), f"{why} failed ({cause(error)})"))
    for top, modules in copies.by_package(late).items():
        _Comparison(top, reference).adopt(modules)
    return len(late) == len(new)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _reference(patchable: list[str], late: dict[str, ModuleType]) -> dict[str, Any]:
    import json

    paths = sorted(str(copies.fields_of(one).get("__file__")) for one in late.values())
    ours = [f"{os.path.dirname(copies.__file__)}/{name}.py" for name in _WRITERS]
    # Installing a package that the compiler uses if it is there changes its folder.
    folders = [one for one in map(str, sys.path) if one.endswith("-packages")]
    states = [
        *map(files.signature, paths + ours),
        *map(os.path.getmtime, filter(os.path.isdir, folders)),
    ]
    host = sys.version, sys.flags.optimize, len(os.sched_getaffinity(0))
    question = f"outline {host} {paths} {states}"
    variables = environment.snapshot()

    def ask() -> str:
        found = _import_elsewhere(patchable, late)
        found["variables"] = _values(found["variables"], variables)
        return json.dumps(found, separators=(",", ":"))

    found: dict[str, Any] = json.loads(remembered(question, ask))
    if (now := _values(found["variables"], variables)) != found["variables"]:
        found = json.loads(remembered(f"{question} {now}", ask))
    return found


def _values(names: Iterable[str], variables: Any) -> dict[str, str]:
    """Of those that the compiler reads as it is imported. A memo is no place for their text."""
    return {name: digest(repr(variables.get(name)))[:16] for name in names}


def _import_elsewhere(patchable: list[str], late: dict[str, ModuleType]) -> dict[str, Any]:
    packages = [*dict.fromkeys(map(_top, patchable))]
    held = copies.imported(list(sys.modules))
    own = [name for name in held if _top(name) in packages and copies.has_file(held[name])]
    while own[-1] not in late:  # what came after those can have had no effect on them
        own.pop()
    paths = {name: str(copies.fields_of(one).get("__file__")) for name, one in held.items()}
    job = {
        "path": [*(one for one in sys.path if type(one) is str), __file__.rsplit("/", 3)[0]],
        "prefixes": (sys.prefix, sys.exec_prefix),
        "files": {name: path for name, path in paths.items() if path.endswith("/__init__.py")},
        "patchable": patchable,
        "packages": packages,
        # The first package may have to prepare for the others.
        "modules": [*(one for one in packages[:1] if one in held), *own],
    }
    found = _run(job)
    if found["plugins"]:
        raise ImportError(f"{found['plugins'][0]} runs inside it")
    if missing := [name for name in own if name in late and name not in found["owners"]]:
        raise ImportError(f"{missing[0]}: {found['problems'].get(missing[0], 'not found')}")
    return found


def _run(job: dict[str, Any]) -> dict[str, Any]:
    import json
    import subprocess

    variables = {n: v for n, v in environment.snapshot().items() if "KERNELCACHE_" not in n}
    variables.pop("PYTHONINSPECT", None)
    # Without `site`, no .pth file can patch the compiler.
    command = [environment.python(), "-S", *["-O"] * sys.flags.optimize, "-c", _PROGRAM]
    # With pipes, we would also wait for any process that the compiler starts.
    with open(memory_file(), "rb") as output, open(memory_file(), "rb") as errors:
        streams: Any = {"input": marshal.dumps(job), "stdout": output, "stderr": errors}
        done = subprocess.run(command, **streams, env=variables, timeout=_TIMEOUT, check=False)
        output.seek(0)
        errors.seek(0)
        if text := output.read():
            return json.loads(text)  # type: ignore[no-any-return]
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise ImportError(last or f"it ended with status {done.returncode}")


class _Comparison:
    """Of one package's modules with the reference."""

    def __init__(self, package: str, reference: dict[str, Any]) -> None:
        from kernelcache._host import outlines

        self._package, self._reference = package, reference
        self._outliner = outlines.Outliner(reference["state"])
        # Each value that has an identity: its number in the reference, its dict and its name.
        self._numbered: list[tuple[int, dict[Any, Any], str]] = []
        # The tables that are no caches, each in a dict of its own, and the places of changed ones.
        self._tables: list[dict[str, Any]] = []
        self._changed: list[tuple[int, dict[Any, Any], str]] = []

    def adopt(self, modules: dict[str, ModuleType]) -> None:
        own, outlined = copies.of(self._package), self._reference["owners"]
        owners = own.owners_in(modules)
        new: dict[int, copies.Copy] = {}
        for place, owner in owners.items():
            if id(owner) in new or place not in outlined:
                continue
            text, texts, numbers = self._reference["outlines"][outlined[place]]
            if text == self._outliner.text(owner):
                live = copies.fields_of(owner)
                first = self._as_imported(owner, live.copy(), texts, numbers)
                new[id(owner)] = copies.Copy(place, owner, live, first)
        self._find_second_names()
        # The rest were made after the import, so the names that hold them have changed.
        others = {id(owners[place]) for place in owners.keys() & outlined} - new.keys()
        for place, owner in owners.items():
            if id(owner) not in new:
                live = copies.fields_of(owner)
                new[id(owner)] = copies.Copy(place, owner, live, live.copy())
        own.add(new.values())
        for index in (at for at, cls in enumerate(own.classes) if id(cls) in others):
            own.bases[index] = ()  # it may be the class of the import, with other bases
        own.modules.update(modules)
        self._add_functions(modules)

    def _as_imported(
        self, owner: Any, first: dict[Any, Any], joined: str, numbers: dict[str, int]
    ) -> dict[Any, Any]:
        from kernelcache._host import outlines

        is_namespace = outlines.is_namespace(owner)
        now = self._outliner.of_names(first, with_tables=is_namespace)
        texts = now if outlines.joined(now) == joined else outlines.split(joined)
        if now != texts:
            keys = {key if type(key) is str else self._outliner.text(key): key for key in first}
            for name in now.keys() - texts.keys():
                del first[keys[name]]
            for name, text in texts.items():
                if text == now.get(name):
                    continue
                if text[0] != outlines.TABLE or now.get(name, " ")[0] != outlines.TABLE:
                    first[keys.get(name, name)] = _stand_in(text)
                elif text != outlines.TABLE:  # one that starts empty is a cache
                    self._changed.append((numbers[name], first, name))
        for name, number in numbers.items():
            if name in first:
                self._numbered.append((number, first, name))
                if texts[name][0] == outlines.TABLE and texts[name] != outlines.TABLE:
                    self._tables.append({name: first[name]})
        return first

    def _find_second_names(self) -> None:
        """Objects may have equal texts, but two of the reference's cannot have become one."""
        numbers: dict[int, set[int]] = {}
        ids: dict[int, set[int]] = {}
        for number, first, name in self._numbered:
            numbers.setdefault(id(first[name]), set()).add(number)
            ids.setdefault(number, set()).add(id(first[name]))
        tables = Tables.of(self._package)
        tables.watch(self._tables)
        for number, first, name in self._changed:
            if len(ids[number]) > 1:  # other modules still have the table that was here
                first[name] = {}
            else:
                tables.mark(name, first[name])
        for _, first, name in self._numbered:
            if len(numbers.get(id(first[name]), ())) > 1:
                first[name] = _stand_in(self._outliner.text(first[name]))

    def _add_functions(self, modules: dict[str, ModuleType]) -> None:
        own = functions.Functions.of(self._package)
        new = own.add(modules, functions.behind(self._package, modules.values()))
        sums = self._outliner.of_functions(new)
        held, usual = set(sums), self._reference["functions"]
        for function, (name, total) in zip(new, sums, strict=True):
            # One more closure of the same name is none of the reference's, unless one is gone.
            others = usual.get(name, ())
            if total not in others and any((name, one) not in held for one in others):
                own.changed_earlier.add(function)


def _stand_in(text: str) -> object:
    """A new value of the kind that this text describes."""
    from kernelcache._host.outlines import CODE, CONSTANT, TABLE

    if text == f"{CONSTANT}None":
        return None
    return {CODE: lambda: None, CONSTANT: float("nan"), TABLE: {}}.get(text[0], object())
