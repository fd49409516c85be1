"""Plain data that all other packages share: keys, reasons, entries and events.

This module has the few small things that defining a cached function needs. That must be quick, so
the modules that `jit_cache` imports do without `typing`, which takes longer than all of them.
"""

from __future__ import annotations

from contextvars import ContextVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# What a memory hit needs

MISSING: Any = object()
# True where a memory hit needs more than the fast path gives it.
careful: ContextVar[bool] = ContextVar("careful", default=False)
# Called when the fast path's answers may no longer hold in any thread.
on_change: list[Callable[[], None]] = []


class Totals:
    """The running counts of one function in this process. A miss is a real compile."""

    def __init__(self) -> None:
        self.hits = self.misses = 0


class Kept:
    """`held` has the arguments, and whatever keeps alive the objects whose ids identify the call.

    `state` and `manifest` tell whether it has gone stale. With no state, that cannot be told.
    `recompiled` is the settings under which it was compiled again, if it was.
    """

    def __init__(
        self,
        result: Any,
        held: tuple[tuple[Any, ...], object],
        dsl: str = "",
        entry: str = "",
        state: object = None,
        manifest: Any = None,
        recompiled: object = None,
    ) -> None:
        self.result, self.held, self.dsl, self.entry = result, held, dsl, entry
        self.state, self.manifest, self.recompiled = state, manifest, recompiled
        # Gives the quick test that the program has changed none of its inputs, if it could have.
        self.check_for_edits: Callable[[], Any] | None = None
        # Set if the function may tell equal arguments apart with `is`.
        self.twins: Any = None
        self.is_debugged = False


# Work that is put off until its first use


class _Lazy:
    """`functools.cached_property` as it is from Python 3.12 on.

    The older one holds a lock, on which a forked child can wait for ever.
    """

    def __init__(self, compute: Callable[[object], object]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _owner: object = None) -> object:
        if instance is None:
            return self
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


class _Pattern:
    """`re.compile`. A hit needs few patterns, and all would cost it 20 ms."""

    def __init__(self, text: str, flags: int = 0) -> None:
        self.pattern, self._flags = text, flags

    def __getattr__(self, name: str) -> object:
        import re

        found = vars(self)[name] = getattr(re.compile(self.pattern, self._flags), name)
        return found


if TYPE_CHECKING:
    import functools
    import re

    lazy = functools.cached_property
    pattern = re.compile
else:
    lazy, pattern = _Lazy, _Pattern
