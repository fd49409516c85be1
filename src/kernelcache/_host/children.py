"""Takes `enable` and the settings into the children of multiprocessing.

A forked child has them anyway. One that starts by spawn or forkserver gets only the environment
and a pickle of its Process, which holds a copy of its parent's `_config`. We put an object there.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache._host import imports

# The child may be another Python, with no kernelcache, and must start all the same.
_IN_CHILD = f"""
getattr(__import__("importlib.util").util.find_spec("kernelcache"), "origin", None)
and __import__("{__name__}", fromlist="*").receive(calls)
""".replace("\n", " ")

_passed_on: dict[Callable[[Any], None], Callable[[], object]] = {}


class _CallsInChild:
    def __reduce__(self) -> tuple[object, ...]:
        # By name, so that unpickling imports nothing of ours before it has looked for us.
        calls = [(apply.__module__, apply.__name__, read()) for apply, read in _passed_on.items()]
        return eval, (_IN_CHILD, {"calls": calls})


def pass_on(read: Callable[[], object], apply: Callable[[Any], None]) -> None:
    """When a child starts, `read` is called here, and `apply` with its value in the child."""
    is_first = not _passed_on
    _passed_on[apply] = read
    if is_first:
        imports.when_imported("multiprocessing.process", _add_to_process)


def _add_to_process(process: ModuleType) -> None:
    getattr(process.current_process(), "_config", {})["kernelcache"] = _CallsInChild()


def receive(calls: list[tuple[str, str, object]]) -> _CallsInChild:
    """In the child, after its import of the main module. The result is for its own children."""
    for module, name, value in calls:
        getattr(importlib.import_module(module), name)(value)
    return _CallsInChild()
