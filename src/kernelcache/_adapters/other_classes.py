"""Finds a compiler's classes whose `__bases__` a program has set, and objects whose `__class__`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from itertools import chain, compress
from operator import attrgetter, is_not
from types import ModuleType
from typing import Any

from kernelcache.adapter import copies_of, is_library


def changed(package: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each one's name, and the classes that it has now."""
    copy = copies_of(package)
    is_new = map(is_not, map(attrgetter("__bases__"), copy.classes), copy.bases)
    for cls in (*compress(copy.classes, is_new), *_with_own_base(package, len(copy.classes))):
        yield f"{cls.__module__}.{cls.__qualname__}.__bases__", cls.__bases__
    is_new = map(is_not, map(type, copy.owners), copy.kinds)
    for owner, old in compress(zip(copy.owners, copy.kinds, strict=False), is_new):
        if type(owner) is not ModuleType:  # as a lazy module becomes when it has run
            home = owner.__name__ if issubclass(old, ModuleType) else old.__module__
            yield f"{home}.{old.__qualname__}.__class__", (type(owner),)


@functools.lru_cache(maxsize=16)
def _with_own_base(package: str, count: int) -> list[type]:
    """After a late start, the copy may already have the program's class."""
    copy = copies_of(package)
    homes = set(map(str, map(attrgetter("__module__"), chain.from_iterable(copy.bases[:count]))))
    own = {home for home in homes if home.partition(".")[0] != package and _is_programs(home)}
    classes = copy.classes[:count] if own else ()
    return [cls for cls in classes if any(base.__module__ in own for base in cls.__bases__)]


def _is_programs(module: str) -> bool:
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    return module in sys.modules and not is_library(module) and "-packages/" not in path
