"""A process that imports a compiler with nothing of the program's in it, and outlines it."""

from __future__ import annotations

import json
import os
import sys
from importlib import metadata
from importlib.util import spec_from_file_location
from typing import Any

from kernelcache._host import copies, functions, imports
from kernelcache._host.outlines import Outliner, has_identity, is_namespace, joined


class _AsInParent:
    """Finds each package where the job found it, as for one that is installed as editable."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


def _hide_plugins(packages: tuple[str, ...]) -> None:
    listed: Any = vars(metadata.Distribution)["entry_points"].fget

    def own(project: object) -> Any:
        return metadata.EntryPoints(
            one for one in listed(project) if one.value.startswith(packages)
        )

    metadata.Distribution.entry_points = property(own)  # type: ignore[assignment, method-assign]


def _note_variables(packages: tuple[str, ...], read: set[str]) -> None:
    kind = type(os.environ)
    usual = kind.__getitem__

    def noting(variables: Any, name: str) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        is_direct = frame.f_globals.get("__name__", "").startswith(packages)
        if is_direct and sys._getframe(1).f_code.co_name != "__iter__":
            read.add(os.fsdecode(name))
        return usual(variables, name)

    kind.__getitem__ = noting  # type: ignore[method-assign]


def main(job: dict[str, Any]) -> None:
    """Writes the outlines to the standard output, as JSON. `job` is from `reference`."""
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.prefix, sys.exec_prefix = job["prefixes"]
    packages, read = tuple(job["packages"]), set[str]()
    _hide_plugins(tuple(f"{one}." for one in packages))
    _note_variables(tuple(job["patchable"]), read)
    sys.meta_path.insert(0, _AsInParent(job["files"]))
    imports.copy_modules(job["patchable"])
    outliner, numbers = Outliner({}), dict[int, int]()
    # The outlines, and their indices by the owner's id and by each of its places.
    found, done, owners = list[Any](), dict[int, int](), dict[str, int]()
    problems: dict[str, str] = {}
    for name in job["modules"]:
        if name in sys.modules:
            continue
        try:
            __import__(name)
        except Exception as error:
            problems[name] = f"{type(error).__name__}: {error}"
        for each in map(copies.of, packages):
            for copy in (*each.namespaces, *each.objects, *each.registries):
                if id(copy.owner) not in done:
                    done[id(copy.owner)] = len(found)
                    found.append(_outline(copy, outliner, numbers))
    sums: dict[str, list[int]] = {}
    for package, modules in copies.by_package(copies.imported(copies.seen)).items():
        for place, owner in copies.Copies().owners_in(modules).items():
            if id(owner) in done:
                owners[place] = done[id(owner)]
        del functions.Functions.of(package).functions[:]
        for name, total in outliner.of_functions(functions.behind(package, modules.values())):
            sums.setdefault(name, []).append(total)
    result = {
        "owners": owners,
        "outlines": found,
        "functions": sums,
        "state": outliner.state,
        "variables": sorted(read),
        "plugins": sorted(copies.plugins),
        "problems": problems,
    }
    json.dump(result, output, separators=(",", ":"))
    output.close()
    os._exit(0)  # the compiler's exit handlers have nothing to do


def _outline(copy: copies.Copy, outliner: Outliner, numbers: dict[int, int]) -> list[Any]:
    """Its own text, the text of each name, and a number for each value that has an identity."""
    texts = outliner.of_names(copy.first, with_tables=is_namespace(copy.owner))
    held = ((name, copy.first[name]) for name in texts if name in copy.first)
    identities = {n: numbers.setdefault(id(v), len(numbers)) for n, v in held if has_identity(v)}
    return [outliner.text(copy.owner), joined(texts), identities]
