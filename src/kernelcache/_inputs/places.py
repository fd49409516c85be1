"""Where a function lives, said so that another process can import it."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernelcache._host.environment import RECORD_BASE, working_folder
from kernelcache._model.encoding import module_name
from kernelcache._model.errors import Unencodable


def place_of(function: Any, matches: Callable[[Any], bool]) -> dict[str, Any]:
    """`function` names the likely place, and `matches` knows the wanted object there."""
    homes = [
        name for name in (getattr(function, "__module__", None), "__main__") if name in sys.modules
    ]
    for home, name, found in _candidates(homes, getattr(function, "__qualname__", "")):
        try:
            is_wanted = matches(found)
        except Exception:  # an unrelated object of the user's, which cannot be compared
            continue
        if is_wanted:
            return _place(home, name)
    raise Unencodable("no module has it under a name of its own, as with a closure")


def _candidates(homes: list[str], qualname: str) -> Iterator[tuple[str, str, Any]]:
    for home in homes:
        with contextlib.suppress(AttributeError):
            yield home, qualname, functools.reduce(getattr, qualname.split("."), sys.modules[home])
    for home in homes:
        yield from ((home, name, value) for name, value in list(vars(sys.modules[home]).items()))


def _place(home: str, name: str) -> dict[str, Any]:
    module, path = module_name(home), getattr(sys.modules[home], "__file__", None)
    place: dict[str, Any] = {"function": f"{module}:{name}"}
    if path and module != home and os.path.basename(path) == f"{module}.py" and "." in module:
        raise Unencodable(f"{module}.py cannot be imported: rename it without the dot")
    if path:
        root = os.path.abspath(path).rsplit(
            "/", module.count(".") + 1 + path.endswith("__init__.py")
        )[0]
        relative = os.path.relpath(root or "/", os.environ.get(RECORD_BASE) or working_folder())
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(root.split("/"))
        if (
            not is_installed
            and relative != "."
            and (module != home or not relative.startswith(".."))
        ):
            place["folder"] = relative
    if module != home or module == "__main__":
        place["script"] = True
    return place


def check_portable(encoded: Any) -> None:
    """Raises Unencodable for encoded values that would mean nothing in another checkout."""
    if isinstance(encoded, str) and re.match(r"/[\w.-]+/", encoded):
        raise Unencodable("an argument holds an absolute path")
    if isinstance(encoded, list) and len(encoded) > 1:
        if encoded[0] == "keyed":
            raise Unencodable("an argument is known only by its own key")
        if isinstance(encoded[1], str) and re.fullmatch(
            r"[\w.]+:.*<(locals|lambda)>.*", encoded[1]
        ):
            raise Unencodable(f"an argument is {encoded[1]}, which cannot be imported")
    for item in (
        encoded.values()
        if isinstance(encoded, dict)
        else encoded
        if isinstance(encoded, list)
        else ()
    ):
        check_portable(item)


def find(place: Mapping[str, Any]) -> Any:
    """Imports the module, which runs its code. Raises Unencodable if that would run a program."""
    module, _, name = place["function"].partition(":")
    folder = os.path.abspath(place.get("folder", "."))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if place.get("script") and module not in sys.modules and not _is_guarded(module):
        raise Unencodable(
            'its script must be a .py file with an `if __name__ == "__main__":` guard, '
            "or importing it would run the job"
        )
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _is_guarded(module: str) -> bool:
    from importlib.util import find_spec

    spec = find_spec(module) if module != "__main__" else None
    if spec is None or not spec.origin:
        return False
    with open(spec.origin, "rb") as file:
        statements = ast.parse(file.read()).body
    tests = [
        ast.unparse(statement.test) for statement in statements if isinstance(statement, ast.If)
    ]
    return any("__name__" in test and "'__main__'" in test for test in tests)
