"""`depends_on`, for what a compile reads where we cannot see it."""

from __future__ import annotations

import os


def depends_on(path: str | os.PathLike[str]) -> None:
    """Makes a file, a folder or a pattern an input of the compile that is running, if any.

    It also says that the programs which the compile starts read nothing else that matters.
    """
    from kernelcache._inputs.observe import observer

    observer.declare(os.path.expanduser(os.fsdecode(path)))
