"""The memory tier: the results that this process has loaded."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

from kernelcache._engine.lookup import Lookup
from kernelcache._functions import tracers
from kernelcache._functions.memory_table import Kept
from kernelcache._host import target
from kernelcache._model.event import Outcome
from kernelcache._store.local.lock import Got, thread_lock

_T = TypeVar("_T")


def through(
    lookup: Lookup,
    table: MutableMapping[Any, Any],
    identity: object,
    compute: Callable[[], _T],
    *,
    state: Callable[[], object] = lambda: True,
    check: bool = True,
    held: tuple[tuple[Any, ...], object] = ((), None),
) -> _T:
    """`compute()`, once for all threads. With `check`, again if its state or an input changed."""
    recompiling = lookup.settings if lookup.settings.recompile else None

    def remembered() -> Kept | None:
        kept: Kept | None = table.get(identity)
        if kept is None or (recompiling and kept.recompiled != recompiling):
            return None
        if check and (kept.state is None or kept.state != state() or kept.manifest.changes()):
            return None
        lookup.dsl, lookup.entry = kept.dsl, kept.entry
        if check:
            lookup.manifest.include(kept.manifest)
        return kept

    if kept := remembered():
        return kept.result  # type: ignore[no-any-return]
    timeout = lookup.settings.lock_timeout if tracers.may_wait() else None
    with thread_lock((id(table), identity), timeout) as got:
        lookup.note_wait(got)
        if kept := remembered():
            if got is Got.AFTER_WAITING:
                lookup.ms["wait"] = lookup.elapsed_ms()
                lookup.reached(Outcome.WAITED)
            return kept.result  # type: ignore[no-any-return]
        generation, result = target.generation, compute()
        if generation == target.generation:
            known = (lookup.dsl, lookup.entry, state(), lookup.manifest, recompiling)
            table[identity] = Kept(result, held, *known)
        return result
