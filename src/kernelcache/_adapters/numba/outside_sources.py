"""The source of the program and its packages, for what they did to a compiler before we looked.

Some changes to a compiler leave nothing to compare. But the code that makes one has to name it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import os
import sys

from kernelcache.adapter import is_library

# They know no compiler, and reading them would take a first hit 15 ms.
_WITH_TORCH = {"sympy", "mpmath", "networkx"}


def may_name(module: str, word: str) -> bool:
    """Whether code from outside the libraries that we know may use this name of that module."""
    return _is_at_prompt() or any(word.encode() in text for text in _texts(module, _how_many()))


def _is_at_prompt() -> bool:
    """Python's prompt keeps no source."""
    script = getattr(sys.modules.get("__main__"), "__file__", "<")
    return script[:1] == "<" and "-c" not in sys.orig_argv and "IPython" not in sys.modules


def _how_many() -> tuple[int, int]:
    """It changes with each import, and with each cell of a notebook."""
    return len(sys.modules), len(linecache.cache) * ("IPython" in sys.modules)


@functools.lru_cache(maxsize=64)
def _texts(module: str, _count: tuple[int, int]) -> list[bytes]:
    """Those that mention its package."""
    # IPython keeps its cells there, with no time.
    cells = ["".join(one[2]) for one in [*linecache.cache.values()] if len(one) > 2 and not one[1]]
    package = module.partition(".")[0].encode()
    texts = [" ".join([*sys.orig_argv, *cells]).encode(errors="replace")]
    # Modules are listed as their imports end, so an installed one that changed it comes after it.
    names = list(sys.modules)
    later = set(itertools.dropwhile(module.__ne__, names))
    files = _outside_files(len(names))
    for name, path in files.items():
        if "-packages/" not in path or name in later:
            texts.append(_source(path, package))
    return list(filter(None, texts))


@functools.lru_cache(maxsize=1)
def _outside_files(_module_count: int) -> dict[str, str]:
    modules = sys.modules.copy()
    tops = {name.partition(".")[0] for name in modules} - _WITH_TORCH
    tops = set(itertools.filterfalse(is_library, tops))
    outside = (name for name in modules if name.partition(".")[0] in tops)
    paths = {n: vars(modules[n]).get("__file__") for n in outside if type(modules[n]) is type(sys)}
    return {name: path for name, path in paths.items() if type(path) is str and _is_source(path)}


@functools.cache
def _is_source(path: str) -> bool:
    """A module may have been loaded through a descriptor, whose number is now a pipe's."""
    is_by_number = path.startswith(("/proc/", "/dev/fd/", "/dev/stdin"))
    return not is_by_number and not path.endswith(".so") and os.path.isfile(path)


@functools.cache
def _source(path: str, package: bytes) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return text if package in (text := file.readall()) else b""
    return b""
