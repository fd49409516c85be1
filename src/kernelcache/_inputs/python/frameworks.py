"""Finds outside code in the parts of torch and JAX that arithmetic reaches by native code.

No name in a scanned function leads there, so these parts are searched whole.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from kernelcache._host import copies
from kernelcache._host.tables import Tables
from kernelcache._inputs.files import packages
from kernelcache._inputs.python import in_libraries, internals
from kernelcache._model.key import digest

# These have the tables of what each of JAX's primitives does.
_RULES = "jax._src.interpreters"


def outside_code(parts: str) -> tuple[tuple[str, object], ...]:
    """In these packages, by its place. An installed function is given by its bytecode."""
    found = [*in_libraries.patches_in(" ".join(f"{part}.*" for part in parts.split()))[0]]
    for place, table in _rules() if parts.startswith("jax") else ():
        for entry, code in Tables.outside_code(table, packages.opaque):
            is_projects = internals.may_be_projects(home := str(getattr(code, "__module__", "")))
            body = digest(code.__code__.co_code) if type(code) is FunctionType else ""
            found.append((f"{place}[{entry}]", code if is_projects else f"{home} {body}"))
    # The rest are the classes of the packages that they need.
    return tuple((place, code) for place, code in found if type(code) is not str or code[-1] != " ")


def _rules() -> list[tuple[str, Any]]:
    tables = [
        (f"{label}.{name}", value)
        for label, owner in copies.namespaces(_RULES).items()
        for name, value in [*vars(owner).items()]
        if isinstance(value, dict) and name[-1] != "_"
    ]
    primitives = getattr(sys.modules.get(f"{_RULES}.mlir"), "_lowerings", ())
    return [*tables, ("JAX's primitives", [*primitives])]
