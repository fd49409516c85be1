"""Lookups for a library that asks its cache, compiles and stores in separate calls."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from kernelcache._engine import fetch
from kernelcache._engine.artifact import Output
from kernelcache._engine.clock import Clock
from kernelcache._engine.compiles import Compile, key_of
from kernelcache._engine.lookup import Lookup
from kernelcache._host import environment
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import Miss
from kernelcache._model.event import Outcome
from kernelcache._model.redact import shortened

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")
_NO_RESULT = "not stored: the library handed over no result"


class SplitLookup:
    """A block with one event. Hooks inside it call `get`, say what work follows, and call `put`.

    A block in which nothing is found and no work is announced has no event.
    """

    def __init__(self, op: str, dsl: str) -> None:
        self._lookup = _OwnOutcome(op, dsl)
        self._held = contextlib.ExitStack()
        self._phase, self._since = "", 0.0
        self._is_settled = False

    def __enter__(self) -> Self:
        self._lookup.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        lookup = self._lookup
        self._held.close()
        self._begin("")
        if lookup.compiled and not self._is_settled and not lookup.uncacheable:
            lookup.cannot_store(_NO_RESULT, quiet=True)
        if lookup.outcome is None and (error is None or isinstance(error, Miss)):
            lookup.put_off()
        lookup.__exit__(kind, error, traceback)

    @property
    def reason(self) -> str:
        """Why `get` missed."""
        return self._lookup.reason or self._lookup.uncacheable

    def get(self, compile: Compile[_T], *, lock: bool = False) -> _T:
        """Raises Miss. With `lock`, others then wait until `put` or the end of the block."""
        lookup = self._lookup
        key = key_of(lookup, compile)
        if key is None:
            raise Miss(lookup.uncacheable)
        try:
            if lock:
                result = fetch.find_or_lock(self._held, lookup, key, compile.load)
            else:
                result = fetch.find(lookup, key, compile.load)
        except Miss as miss:
            self._describe(compile)
            fetch.explain(lookup, key, str(miss))
            raise Miss(lookup.reason) from None
        self._held.close()
        self._is_settled = True
        self._begin("load")
        return result

    def compiling(self, why: str = "", *, kept: bool = False) -> None:
        """The library compiles from here on. Raises CompileForbidden.

        `why` replaces the reason, as where there was no `get` or its result was of no use.
        `kept` says that the result goes into another lookup's entry.
        """
        lookup = self._lookup
        if not lookup.compiled:
            lookup.reason = why or lookup.reason
            if lookup.key is None and not lookup.uncacheable and not kept:
                lookup.uncacheable = lookup.reason
            lookup.check_policy()
            self._work("compile")
            self._is_settled = kept

    def tuning(self) -> None:
        """The library benchmarks from here on, which `no_compile` allows."""
        self._work("")

    def tracing(self, why: str = "") -> None:
        """The library traces from here on. That is neither a hit nor a compile."""
        lookup = self._lookup
        lookup.outcome, lookup.reason = Outcome.TRACED, why or lookup.reason
        self._begin("trace")

    def found_elsewhere(self, reason: str) -> None:
        """The library's own cache had the result. A `put` may still store it."""
        self._lookup.hit_elsewhere(reason)
        self._begin("load")

    def put(self, compile: Compile[_T], cost_ms: float = 0.0) -> _T:
        """Stores what `compile.build` leaves. This may come after the block has ended.

        `cost_ms` is what a hit saves, which is by default the time of the block.
        """
        lookup = self._lookup
        key = lookup.key or (None if lookup.uncacheable else key_of(lookup, compile))
        out, inputs = Output(is_wanted=key is not None and lookup.store is not None), Inputs()
        result = compile.build(out, inputs)
        if key is not None:
            lookup.clock.read()
            cost_ms = cost_ms or max(lookup.clock.own - lookup.ms["wait"], 0)
            fetch.keep(lookup, key, out, inputs, cost_ms)
        self._is_settled = True
        self._held.close()
        return result

    def _describe(self, compile: Compile[Any]) -> None:
        redact = environment.redactor().text
        with contextlib.suppress(Exception):  # a poorer reason is no cause to fail
            described = compile.describe().items()
            self._lookup.notes = {name: shortened(redact(text)) for name, text in described}

    def _work(self, phase: str) -> None:
        self._is_settled = False
        self._lookup.did_compile()
        self._begin(phase)

    def _begin(self, phase: str) -> None:
        """Ends the present phase. What has been booked meanwhile is not counted again."""
        ms = self._lookup.ms
        if self._phase:
            ms[self._phase] += max(self._lookup.clock.read() - sum(ms.values()) - self._since, 0)
        self._phase, self._since = phase, self._lookup.clock.read() - sum(ms.values())


class _OwnOutcome(Lookup):
    """The lookups in it are other compiles, so it does not repeat their outcomes."""

    def __init__(self, op: str, dsl: str) -> None:
        super().__init__(op, dsl)
        self.op, self._listener = op, None

    def __enter__(self) -> Self:
        self._tokens, self._is_silent = (self.clock.start(),), False
        return self

    def _saved_ms(self, wall_ms: float) -> float:
        return self.found_ms - self.clock.own


class _Due:
    """A miss whose `put` has not come. If it never does, the event says so."""

    def __init__(self, compile: Compile[Any], split: SplitLookup) -> None:
        self._split, self._reported = split, Clock.reported
        self._elapsed = split._lookup.elapsed_ms()
        self._finalizer = weakref.finalize(compile, self._end)

    def resume(self) -> SplitLookup:
        self._finalizer.detach()
        lookup = self._split._lookup
        gap = lookup.elapsed_ms() - self._elapsed - (Clock.reported - self._reported)
        lookup.ms["compile"] = max(gap, 0)
        lookup.clock.alone += lookup.ms["compile"]
        lookup.clock.own += 0 if lookup.clock.is_nested else lookup.ms["compile"]
        return self._split

    def _end(self) -> None:
        self._split._lookup.restart(self._elapsed)  # when the library gave up is not known
        with self._split:
            pass


_due: weakref.WeakKeyDictionary[Compile[Any], _Due] = weakref.WeakKeyDictionary()


def get(compile: Compile[_T]) -> _T:
    """For calls that no block can span. Raises Miss, and then `put` is due. Takes no lock."""
    with SplitLookup(compile.op, compile.dsl) as split:
        with contextlib.suppress(Miss):
            return split.get(compile)
        split._lookup.check_policy()
    split._lookup.did_compile()
    _due[compile] = _Due(compile, split)
    raise Miss(split.reason)


def put(compile: Compile[Any]) -> None:
    """Stores what `compile.build` hands over. The time since its `get` counts as the compile."""
    due = _due.pop(compile, None)
    with due.resume() if due else SplitLookup(compile.op, compile.dsl) as split:
        split._lookup.did_compile()
        split.put(compile)
