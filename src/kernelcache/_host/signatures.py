"""Compares what an adapter hooks in a vendor's build with the releases that were tested.

Such a build, as in NVIDIA's containers, is a snapshot from between two releases. So each function
may have the parameters of any tested release. `tests/versions` writes signatures.json, as
adapter -> "module:function" -> parameters -> releases.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from kernelcache._host import imports

PATH = os.path.join(os.path.dirname(__file__), "signatures.json")

# (adapter, package) -> the differences found so far
_differences: dict[tuple[str, str], list[str]] = {}


@functools.cache
def recorded() -> dict[str, dict[str, dict[str, list[str]]]]:
    with open(PATH, encoding="utf-8") as file:
        return dict(json.load(file))


def parameters_of(function: Any) -> str | None:
    """Such as "(src, target=..., *, force)". None if Python cannot tell."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def find(place: str) -> Any:
    """The function at "module:function", or None."""
    module, _, path = place.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def places(adapter: str, package: str, release: str) -> list[str]:
    """What the adapter hooks in that release."""
    return [
        place
        for place, seen in recorded().get(adapter, {}).items()
        if place.replace(":", ".").startswith(f"{package}.")
        and any(release in releases for releases in seen.values())
    ]


def compare(adapter: str, package: str, release: str, later: Callable[[str], None]) -> str:
    """What differs in the modules that are imported, or "". `later` hears of the others."""
    if (adapter, package) not in _differences:
        found = _differences[adapter, package] = []
        is_later = False

        def look(place: str, _: object) -> None:
            # A name that is missing makes the adapter's own check fail.
            now = parameters_of(find(place))
            if now is not None and now not in recorded()[adapter][place]:
                name = place.replace(":", ".")
                found.append(f"differs from the tested releases in the parameters of {name}")
                if is_later:
                    later(found[0])

        for place in places(adapter, package, release):
            imports.when_imported(place.partition(":")[0], functools.partial(look, place))
        is_later = True
    return next(iter(_differences[adapter, package]), "")
