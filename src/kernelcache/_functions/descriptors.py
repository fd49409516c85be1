"""A cached call in a process that has no free file descriptor.

Any step of a lookup may then fail, down to the import of our own modules.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The loader of native modules passes on only this text, and no error number.
_TOO_MANY = "Too many open files"
_WHY = "the process has too many open files (see `ulimit -n`)"


def ran_out(error: BaseException) -> bool:
    return isinstance(error, (OSError, ImportError)) and _TOO_MANY in str(error)


def without_cache(op: str | None, function: object, run: Callable[[], Any]) -> Any:
    """Also if it was the function that ran out: our lock may have taken the last descriptor."""
    if "kernelcache._functions.function" not in sys.modules:
        _say_once()
        return run()
    from kernelcache._engine.compile import Policy
    from kernelcache._engine.frame import Frame
    from kernelcache._functions.shortcut import name_of
    from kernelcache._host import modes
    from kernelcache._host.settings import config

    op = op or name_of(function)
    with Frame(op, "", Policy(settings=config.settings()._replace(disable=True))) as frame:
        frame.refuse(_WHY)
        with frame.compiling():
            return modes.for_caller(modes.real(run()))


@functools.cache
def _say_once() -> None:
    print(f"kernelcache: results are not cached, since {_WHY}.", file=sys.stderr)
