"""Finds a compiler's classes whose `__bases__` a program has set, and objects whose `__class__`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from operator import attrgetter, is_not
from types import ModuleType
from typing import Any

from kernelcache.adapter import copies_of


def changed(package: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each one's name, and the classes that it has now."""
    copy = copies_of(package)
    is_new = map(is_not, map(attrgetter("__bases__"), copy.classes), copy.bases)
    for cls in compress(copy.classes, is_new):
        yield f"{cls.__module__}.{cls.__qualname__}.__bases__", cls.__bases__
    is_new = map(is_not, map(type, copy.owners), copy.kinds)
    for owner, old in compress(zip(copy.owners, copy.kinds, strict=False), is_new):
        if type(owner) is not ModuleType:  # as a lazy module becomes when it has run
            home = owner.__name__ if issubclass(old, ModuleType) else old.__module__
            yield f"{home}.{old.__qualname__}.__class__", (type(owner),)
