"""The memory tier: the results that this process has loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kernelcache._engine import dsls
from kernelcache._engine.frame import Frame
from kernelcache._host import debuggers, target
from kernelcache._model import Kept
from kernelcache._model.key import Key
from kernelcache._model.reason import Outcome
from kernelcache._store.local.lock import Got, thread_lock

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")
# Seconds. Only a longer wait is worth a scan for the program's own locks.
_BRIEF_WAIT = 1.0


class Hit(Generic[_T]):
    """A result that was found. It may itself be None."""

    def __init__(self, value: _T) -> None:
        self.value = value


class Slot:
    """The place of one result in a table. After a miss, other threads wait until the block ends.

    With `check`, a result is used only while `state()` and its inputs are unchanged. A state of
    None means that this cannot be told. `held` keeps alive what `identity` names by id.
    """

    def __init__(
        self,
        frame: Frame,
        table: MutableMapping[Any, Any],
        identity: object,
        state: Callable[[], object],
        *,
        check: bool = True,
        held: tuple[tuple[Any, ...], object] = ((), None),
    ) -> None:
        self._frame, self._table, self._identity = frame, table, identity
        self._state, self._check, self._held = state, check, held
        self._recompiling = frame.settings if frame.settings.recompile else None
        self._lock, self._generation = contextlib.ExitStack(), target.generation
        self._is_debugged, self._interruptions = debuggers.attached(), debuggers.interruptions

    @classmethod
    def of(cls, frame: Frame, table: MutableMapping[Any, Any], key: Key) -> Slot:
        """For a key's result. One that could not be stored may be stale, and is not used again."""
        identity = (key.address, key.places, frame.settings.dir)
        return cls(frame, table, identity, lambda: not frame.why_not_stored() or None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def recall(self, is_awaited: Callable[[], bool] = bool) -> Hit[Any] | None:
        """`is_awaited` tells whether the thread that builds may need a lock that this one holds."""
        if (found := self._look()) is not None:
            return found
        frame = self._frame
        timeout = frame.settings.lock_timeout if dsls.may_wait() else None
        name, brief = (id(self._table), self._identity), timeout and min(timeout, _BRIEF_WAIT)
        got = self._lock.enter_context(thread_lock(name, brief))
        if got is Got.TIMED_OUT and timeout and timeout > _BRIEF_WAIT:
            rest = None if is_awaited() else timeout - _BRIEF_WAIT
            got = self._lock.enter_context(thread_lock(name, rest))
            got = Got.AFTER_WAITING if got is Got.AT_ONCE else got
        if got is Got.TIMED_OUT:
            frame.timed_out()
        found, self._generation = self._look(), target.generation
        if found is not None and got is Got.AFTER_WAITING:
            frame.account.ms["wait"] = frame.elapsed_ms()
            frame.account.reached(Outcome.WAITED)
        return found

    def remember(self, value: _T) -> _T:
        """Unless the target changed meanwhile, since it may then be for either."""
        frame = self._frame
        if self._generation == target.generation:
            known = (frame.dsl, frame.account.entry, self._state(), frame.inputs, self._recompiling)
            kept = Kept(value, self._held, *known)
            kept.is_debugged = self._is_debugged or self._interruptions != debuggers.interruptions
            self._table[self._identity] = kept
        return value

    def _look(self) -> Hit[Any] | None:
        kept: Kept | None = self._table.get(self._identity)
        if kept is None or (self._recompiling and kept.recompiled != self._recompiling):
            return None
        # A debugger must see the code run, and may have changed its variables.
        if kept.is_debugged != self._is_debugged and self._frame.settings.on_compile != "error":
            return None
        if self._check:
            if kept.state is None or kept.state != self._state() or kept.manifest.changes():
                return None
            self._frame.include(kept.manifest)
        self._frame.dsl, self._frame.account.entry = kept.dsl, kept.entry
        return Hit(kept.result)
