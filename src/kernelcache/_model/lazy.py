"""`functools.cached_property` as it is from Python 3.12 on.

The older one holds a lock, on which a forked child can wait for ever.
"""

from __future__ import annotations

from collections.abc import Callable


class _Lazy:
    def __init__(self, compute: Callable[[object], object]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _owner: object = None) -> object:
        if instance is None:
            return self
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


TYPE_CHECKING = False
if TYPE_CHECKING:
    from functools import cached_property as lazy
else:
    lazy = _Lazy

__all__ = ["lazy"]
