"""The memory tier: the results that this process has loaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple, TypeVar

from kernelcache._base import config, target
from kernelcache._base.event import Outcome
from kernelcache._engine import tracers
from kernelcache._engine.lookup import Lookup
from kernelcache._engine.repeats import Repeats
from kernelcache._inputs.manifest import Manifest
from kernelcache._store.lock import Got, thread_lock

_T = TypeVar("_T")


class Kept(NamedTuple):
    result: Any
    # The call's arguments, and whatever keeps alive the objects whose ids are in its identity.
    held: tuple[tuple[Any, ...], object]
    dsl: str = ""
    entry: str = ""
    # These tell whether it has gone stale. With no state, that cannot be told.
    state: object = None
    manifest: Manifest = Manifest()
    # The settings under which it was compiled again, if it was.
    recompiled: object = None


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


class Memory(MutableMapping[tuple[Any, ...], Any]):
    """A function's `.cache`: its results, by the tuple of all its arguments."""

    __hash__ = object.__hash__

    def __init__(self, identify: Callable[[tuple[Any, ...]], object]) -> None:
        self.kept: dict[object, Kept] = {}
        self.repeats = Repeats()
        self._identify = identify
        _all[id(self)] = self

    def __getitem__(self, arguments: tuple[Any, ...]) -> Any:
        kept = self.kept.get(self._identify(arguments))
        if kept is None:
            raise KeyError(arguments)
        return kept.result

    def __setitem__(self, arguments: tuple[Any, ...], result: Any) -> None:
        identity = self._identify(arguments)
        if identity is None:
            raise KeyError(arguments)
        self.kept[identity] = Kept(result, (arguments, None))
        self.repeats.clear()

    def __delitem__(self, arguments: tuple[Any, ...]) -> None:
        if self.kept.pop(self._identify(arguments), None) is None:
            raise KeyError(arguments)
        self.repeats.clear()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter([kept.held[0] for kept in self.kept.values()])

    def __len__(self) -> int:
        return len(self.kept)

    def values(self) -> Any:
        return [kept.result for kept in self.kept.values()]

    def items(self) -> Any:
        return [(kept.held[0], kept.result) for kept in self.kept.values()]

    def clear(self) -> None:
        self.kept.clear()
        self.repeats.clear()

    def __repr__(self) -> str:
        return f"<kernelcache memory of {len(self)} results>"


_all: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def _memories() -> list[Memory]:
    return [memory for reference in _all.valuerefs() if (memory := reference()) is not None]


def clear_all() -> None:
    for memory in _memories():
        memory.clear()


def _forget_repeats() -> None:
    for memory in _memories():
        memory.repeats.clear()


config.on_change.append(_forget_repeats)
