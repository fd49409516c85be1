"""Begins a scan, and reads the code in its queue until there is no more."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from kernelcache._host import releases
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.scan import Scan, chains, definitions, reflection, settings, values

_POOLS = ("ThreadPoolExecutor", "ThreadPool", "Pool", "submit", "run_in_executor", "to_thread")
# After a problem, the walk goes on for this many steps, to learn which DSLs the code uses. Then it
# reads only the project's code, whose edits a result in memory must follow.
_PATIENCE = 1000


def begin(
    follow_imports: Callable[[Scan, bytecode.Parsed, dict[str, Any]], None], **options: Any
) -> Scan:
    """The options are those of Scan. Bind its roots, and then `finish` it."""
    scan = Scan(values.describe, follow_imports, **options)
    if not releases.may_run("scan"):
        scan.give_up("this Python is not a tested one")
    return scan


def finish(scan: Scan) -> Scan:
    """It may be called again once more roots are bound."""
    while scan.queue or reflection.add_new(scan) or settings.add_callbacks(scan):
        scan.steps_in_vain += scan.uncacheable is not None
        if (is_in_vain := scan.steps_in_vain > _PATIENCE) and not scan.by_file:
            return scan
        if scan.queue:
            thing, label, with_submodules = scan.queue.popleft()
            if is_in_vain and not internals.belongs_to_project(thing):
                continue
            if type(thing) is FunctionType:
                definitions.add_function(scan, thing, label)
            elif isinstance(thing, type):
                definitions.add_class(scan, thing, label)
            else:
                chains.from_all(scan, thing, submodules=with_submodules)
    settings.add_named(scan)
    if scan.by_file:
        reflection.add_lines(scan)
    # A pool in a module that counts by its file is seen by its name only.
    scan.has_pool |= not scan.names.isdisjoint(_POOLS)
    return scan
