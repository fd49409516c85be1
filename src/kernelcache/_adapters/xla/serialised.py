"""Keeps `jax.experimental.serialize_executable` right after a hit.

A CPU executable that was loaded from bytes leaves its machine code out when it is serialised
again. So we keep those bytes for as long as the executable lives.
"""

from __future__ import annotations

import sys
from typing import Any

from kernelcache.adapter import require, when_imported, wrap

# By the executable's id. It takes no weak reference, so its count of references tells.
_loaded: dict[int, tuple[Any, bytes]] = {}
_next_sweep = 0


def install() -> None:
    when_imported("xla", "jax.experimental.serialize_executable", _hook_pickler)


def _hook_pickler(module: Any) -> None:
    wrap(require(module, "_JaxPjrtPickler"), "persistent_id", _persistent_id)


def _persistent_id(original: Any, pickler: Any, value: Any) -> Any:
    known = _loaded.get(id(value))
    return ("exec", known[1]) if known else original(pickler, value)


def remember(executable: Any, data: bytes) -> None:
    global _next_sweep
    if len(_loaded) >= _next_sweep:
        unused = (object(),)
        for name, known in list(_loaded.items()):
            if sys.getrefcount(known[0]) <= sys.getrefcount(unused[0]):
                _loaded.pop(name, None)
        _next_sweep = 2 * len(_loaded)
    _loaded[id(executable)] = executable, data
