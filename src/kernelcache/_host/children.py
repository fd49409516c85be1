"""Takes `enable` and the settings into the children of multiprocessing.

A forked child has them anyway. One that starts by spawn or forkserver gets only a pickle of its
Process, which holds a copy of its parent's `_config`. We put an object there.
"""

from __future__ import annotations

import sys

from kernelcache._host import adapters, imports

# The child may be another Python, with no kernelcache, and must start all the same.
_IN_CHILD = """
__import__("importlib.util").util.find_spec("kernelcache")
and __import__("kernelcache._engine.inheritance", fromlist="*").inherit(variables, enabled)
""".replace("\n", " ")

_is_arranged = False


class Heritage:
    def __reduce__(self) -> tuple[object, ...]:
        # Until that is imported, the variables that a child gets anyway say all.
        config = sys.modules.get("kernelcache._host.settings.config")
        variables = config.as_variables() if config else {}
        return eval, (_IN_CHILD, {"variables": variables, "enabled": adapters.enabled})


def arrange() -> None:
    """For a process whose variables no longer say all."""
    global _is_arranged
    if not _is_arranged:
        _is_arranged = True
        imports.when_imported("multiprocessing.process", lambda _: _plant())


def _plant() -> None:
    process = sys.modules["multiprocessing.process"].current_process()
    getattr(process, "_config", {})["kernelcache"] = Heritage()
