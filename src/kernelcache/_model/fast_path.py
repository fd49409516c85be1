"""What a memory hit needs.

Defining a cached function must be quick. So this module, and the others that `jit_cache` imports,
do without `typing`, which takes longer to import than all of them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MISSING: Any = object()
# True where a memory hit needs more than the fast path gives it.
careful: ContextVar[bool] = ContextVar("careful", default=False)
# Called when the fast path's answers may no longer hold in any thread.
on_change: list[Callable[[], None]] = []


class CodeWatch:
    """Once there is an audit hook, reading a function's `__code__` calls it, which takes 0.2 µs.

    So from then on the hook reports assignments, and the fast path leaves out those reads.
    """

    ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")

    def __init__(self) -> None:
        self.is_on = False
        # The ids of the functions that a memory hit depends on.
        self.functions: set[int] = set()

    def turn_on(self) -> None:
        self.is_on = True
        self._tell()

    def assigned(self, owner: object, *_: object) -> None:
        if id(owner) in self.functions:
            self._tell()

    def _tell(self) -> None:
        for forget in on_change:
            forget()


code_watch = CodeWatch()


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
        # Gives the quick test that the project has rebound nothing, if the call reaches its code.
        self.check_for_edits: Callable[[], Any] | None = None
