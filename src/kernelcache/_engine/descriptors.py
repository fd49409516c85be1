"""A cached call in a process that has no free file descriptor.

Any step of a lookup may then fail, down to the import of our own modules.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelcache._base import config, modes
from kernelcache._engine.lookup import Lookup

# The loader of native modules passes on only this text, and no error number.
_TOO_MANY = "Too many open files"


def ran_out(error: BaseException) -> bool:
    return isinstance(error, (OSError, ImportError)) and _TOO_MANY in str(error)


def without_cache(op: str, run: Callable[[], Any]) -> Any:
    """Also if it was the function that ran out: our lock may have taken the last descriptor."""
    with Lookup(op, "", settings=config.settings()._replace(disable=True)) as lookup:
        lookup.cannot_store("the process has too many open files (see `ulimit -n`)")
        with lookup.compiling():
            return modes.for_caller(modes.real(run()))
