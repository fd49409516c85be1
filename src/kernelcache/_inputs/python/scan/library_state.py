"""Counts the tables, constants and settings that a pure library's own code reads.

They count by value, since nothing tells whether the program has changed one before we came. But
a library that a cached function imports is absent from a warm process. So what is reached only
through such a library counts once it has changed since that import.
"""

from __future__ import annotations

import fnmatch
import functools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any

from kernelcache._inputs.python import in_libraries
from kernelcache._inputs.python.known import state
from kernelcache._inputs.python.scan import Scan
from kernelcache._model.key import digest

# By place: its text after the first call that imported a library.
_as_imported: dict[str, str] = {}


@functools.cache
def _matcher(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


def _dotted(place: str) -> str:
    return place.replace(":", ".").replace("=", ".")


@functools.cache
def is_no_input(name: str) -> bool:
    return bool(_matcher(_NO_INPUT).match(name))


def is_registry(place: str) -> bool:
    return bool(_matcher(state.REGISTRIES).match(_dotted(place)))


_NO_INPUT = " ".join(state.NO_INPUT.values())


def _is_data(name: str, value: Any) -> bool:
    """Code counts with the monkeypatches. Python keeps names such as `_member_map_` for itself."""
    kind = type(value)
    is_module = issubclass(kind, ModuleType) or kind.__name__ == "lazy_import"
    has_object = kind is MethodType and not isinstance(value.__self__, type)  # as `reprlib.repr`
    is_code = is_module or ((callable(value) or hasattr(kind, "__get__")) and not has_object)
    return not (is_code or name[0] == name[-1] == "_" or name == "_abc_impl")


def places_in(places: Iterable[str]) -> Iterator[str]:
    """Each "module=name" or "module:Class=name" there that is an input."""
    named = [one for one in places if one[-2:] != ".*"]
    for owner, module, _, items in in_libraries.members(named):
        for name, value in items if module else ():
            is_input = _is_data(name, value) or in_libraries.definition_of(value)
            place = f"{owner}={name}"
            if is_input and (not is_no_input(_dotted(place)) or _is_added(owner, module, name)):
                yield place


@functools.cache
def _is_added(owner: str, module: ModuleType, name: str) -> bool:
    """Whether a class has this name from the program. No list could have reviewed that."""
    source = in_libraries.source_of(module) if ":" in owner else ""
    return bool(source) and not re.search(rf"\b{re.escape(name)}\b *[:=(]", source)


def add(scan: Scan, places: Collection[str], early: Iterable[str]) -> None:
    """`places` are what the call can use, and `early` what it can without such a library."""
    found, always = sorted(set(places_in(places))), set(places_in(early))
    registries = list(filter(is_registry, found))
    imported = sorted(place for place in places if place[0] == "+")
    others = " ".join(place for place in (*imported, *found) if place not in registries)
    # A module that counts by its file adds its entries only once a miss has imported it.
    homes = " ".join(sorted({"builtins", *scan.modules, *(f"-{name}" for name in scan.unimported)}))
    for asked in filter(all, [(others,), (" ".join(registries), homes)]):
        texts, outside = scan.guards.ask(in_libraries.state_at, *asked)
        for place, text in texts:
            if place in always or (place not in registries and text != _as_imported.get(place)):
                shown = text if len(text) < 60 and text.isascii() else digest(text)
                scan.note(f"constant {_dotted(place)}", shown)
        for place, code in outside:
            scan.bind(_dotted(place), code, "code")


def note_all(modules: Collection[str]) -> None:
    """Takes their state as it is now for the one that an import leaves."""
    places = []
    for module in modules:
        names = getattr(sys.modules.get(module), "__dict__", {}).copy()
        classes = _classes_in(names, module)
        classes += [inner for cls in classes for inner in _classes_in(vars(cls), module)]
        places += [f"{module}:{cls.__qualname__}" for cls in classes]
        places.append(f"{module}={','.join(names)}")
    new = (place for place in places_in(places) if place not in _as_imported)
    _as_imported.update(in_libraries.state_at(" ".join(new))[0])


def _classes_in(names: Mapping[str, Any], module: str) -> list[type]:
    return [
        one for one in names.values() if issubclass(type(one), type) and one.__module__ == module
    ]
