"""One lookup: it collects what happens on the way, and ends in one event."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING

from kernelcache._config import Settings, settings
from kernelcache._core.errors import CompileForbidden
from kernelcache._core.event import CompileEvent, Outcome
from kernelcache._core.key import ARGUMENT
from kernelcache._core.redact import shortened
from kernelcache._core.totals import Totals
from kernelcache._runtime import environment
from kernelcache._runtime.messages import cause, warn_once
from kernelcache._sinks import dispatch
from kernelcache._store.tiers import Store, open_store

if TYPE_CHECKING:
    from kernelcache._sinks.recorder import Request

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_MAX_TEXT = 2000
# When one call makes several compiles, its event tells of the costliest outcome.
_COST = {outcome: cost for cost, outcome in enumerate(Outcome)}

_current: ContextVar[Lookup | None] = ContextVar("lookup", default=None)
current = _current.get
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
_totals: dict[str, Totals] = {}


class Lookup:
    """Use it as a context manager around the whole call. `key` gives the readable key."""

    def __init__(
        self, op: str, dsl: str, key: Callable[[], str], totals: Totals | None = None
    ) -> None:
        self._started = time.perf_counter()
        self.op, self.dsl, self._key = op, dsl, key
        self.totals = totals or _totals.setdefault(op, Totals())
        self.settings: Settings = settings()
        self.parent = current()
        self.outcome: Outcome | None = None
        self.compiled = False
        self.is_compiling = False
        self.reason = ""
        self.entry = ""
        self.ms = {"trace": 0.0, "compile": 0.0, "wait": 0.0, "load": 0.0}
        # What the entries that it found had cost to compile.
        self.found_ms = 0.0
        # Readable facts about the call. Entries keep them, to explain later misses.
        self.notes: Mapping[str, str] = {}
        # The long list behind notes["sources"].
        self.sources: Mapping[str, str] = {}
        # Why no shortcut may be written, and why nothing at all may be stored.
        self.doubts: list[str] = []
        self.uncacheable = ""
        # The programs that it ran and its key lacks. Its entry is good while they stay the same.
        self.programs: dict[str, str] = {}
        self.timed_out = False
        # For a call that is put off, and will be made again.
        self.is_silent = False
        # How to ask for this again, for a recording.
        self.request: Request | None = None
        self._store: list[Store | None] = []
        self._observer = _observer.get()
        if self._observer is not None:  # so that entries and errors bear its name too
            self.op = self._observer.op

    @property
    def store(self) -> Store | None:
        if not self._store:
            self._store.append(open_store(self.settings))
        return self._store[0]

    @property
    def is_heard(self) -> bool:
        """Whether a sink wants even memory hits."""
        return dispatch.wants_memory_hits(self.settings)

    def note_arguments(self, shown: Mapping[str, str]) -> None:
        """For a key that has no arguments in it, so that a reason can still name one."""
        redact = environment.redactor().text
        self.notes = {ARGUMENT + name: shortened(redact(text)) for name, text in shown.items()}

    def elapsed_ms(self) -> float:
        return (time.perf_counter() - self._started) * 1e3

    def reached(self, outcome: Outcome) -> None:
        if self.outcome is None or _COST[outcome] > _COST[self.outcome]:
            self.outcome = outcome

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Time that an inner block books is not counted twice."""
        started, booked = time.perf_counter(), sum(self.ms.values())
        try:
            yield
        finally:
            inner = sum(self.ms.values()) - booked
            self.ms[phase] += max((time.perf_counter() - started) * 1e3 - inner, 0)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Around a real compile, with `reason` set. Raises CompileForbidden before it."""
        self.check_policy()
        earlier, self.is_compiling = self.is_compiling, True
        try:
            with self.timing("compile"):
                yield
        finally:
            self.is_compiling = earlier
        self.did_compile()

    def check_policy(self) -> None:
        if self.settings.on_compile != "allow":
            reason = self._text(self._full_reason())
            if self.settings.on_compile == "error":
                raise CompileForbidden(self.op, reason)
            warn_once(object(), f"{self.op} is compiling: {reason}")

    def did_compile(self) -> None:
        self.compiled = True
        self.reached(Outcome.LOCK_TIMEOUT if self.timed_out else Outcome.COMPILED)
        if self.uncacheable:
            self.reached(Outcome.UNCACHEABLE)

    def __enter__(self) -> Lookup:
        self._tokens = _current.set(self), _observer.set(None)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _current.reset(self._tokens[0])
        _observer.reset(self._tokens[1])
        if not self.is_silent:
            self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        outcome, reason = self.outcome or Outcome.MEMORY_HIT, self._full_reason()
        if isinstance(error, CompileForbidden):
            outcome, reason = Outcome.ERROR, f"the compile was forbidden: {error.reason}"
        elif error is not None:
            outcome, reason = Outcome.ERROR, cause(error)
        elif self.compiled:
            self.totals.misses += 1
        else:
            self.totals.hits += 1
        if self.parent is not None and not isinstance(self, Observer):
            self.parent.doubts += self.doubts
            self.parent.programs |= self.programs
            if error is None:
                self.parent.reached(outcome)
                self.parent.compiled |= self.compiled
                self.parent.found_ms += self.found_ms
        is_memory_hit = outcome is Outcome.MEMORY_HIT
        is_recorded = not is_memory_hit and (error is None or isinstance(error, CompileForbidden))
        if is_recorded and not isinstance(self, Observer):
            dispatch.record(
                self.op, self.request, self.found_ms or self.elapsed_ms(), self.parent is not None
            )
        if self._observer is not None:
            self._observer.absorb(self, outcome, reason)
        elif not is_memory_hit or self.is_heard:
            store = None if is_memory_hit else self.store
            dispatch.emit(self._event(outcome, reason), self.settings, store)

    def _full_reason(self) -> str:
        said = [self.reason, self.uncacheable]
        if self.doubts and not self.uncacheable:
            said.append(f"no shortcut: {self.doubts[0]}")
        return "; ".join(dict.fromkeys(filter(None, said)))

    @staticmethod
    def _text(text: str) -> str:
        text = environment.redactor().text(text)
        return (
            text
            if len(text) <= _MAX_TEXT
            else text[: _MAX_TEXT - 200] + shortened(text[_MAX_TEXT - 200 :])
        )

    def _event(self, outcome: Outcome, reason: str) -> CompileEvent:
        wall_ms, ms = self.elapsed_ms(), self.ms
        variables = environment.snapshot()
        rank = next((variables[name] for name in _RANK_VARIABLES if name in variables), "")
        compiled = self.compiled and outcome is not Outcome.ERROR
        return CompileEvent(
            op=self.op,
            dsl=self.dsl,
            outcome=outcome.value,
            compiled=compiled,
            wall_ms=round(wall_ms, 3),
            key=self._text(self._key()),
            hits=self.totals.hits,
            misses=self.totals.misses,
            reason=self._text(reason),
            entry=self.entry,
            trace_ms=round(ms["trace"], 3),
            compile_ms=round(ms["compile"], 3),
            wait_ms=round(ms["wait"], 3),
            load_ms=round(ms["load"], 3),
            saved_ms=0.0 if compiled else round(max(self.found_ms - wall_ms + ms["trace"], 0.0), 3),
            time=round(time.time(), 6),
            host=os.uname().nodename,
            pid=os.getpid(),
            rank=int(rank) if rank.isdecimal() and len(rank) < 10 else None,
        )


class Observer(Lookup):
    """Around an instrumented call: the lookups in it become one event, under its name.

    It caches nothing. Where `key` gives None, the key of the last lookup is used.
    """

    def __init__(self, op: str, dsl: str, key: Callable[[], str | None], totals: Totals) -> None:
        super().__init__(op, dsl, self._readable_key, totals)
        self._custom_key = key
        self.last: Lookup | None = None

    def _readable_key(self) -> str:
        custom = self._custom_key()
        return custom if custom is not None else self.last._key() if self.last else ""

    def absorb(self, lookup: Lookup, outcome: Outcome, reason: str) -> None:
        self.last = lookup
        if outcome is Outcome.ERROR:
            return  # the call's own end says whether it failed
        if lookup.totals is self.totals:  # counted there, and again when this one ends
            self.totals.misses -= lookup.compiled
            self.totals.hits -= not lookup.compiled
        self.reached(outcome)
        if self.outcome is outcome:
            self.reason, self.entry = reason, lookup.entry
        self.compiled |= lookup.compiled
        self.found_ms += lookup.found_ms
        for phase, ms in lookup.ms.items():
            self.ms[phase] += ms

    def otherwise(
        self, outcome: Outcome, reason: str, counts: tuple[int, int] | None = None
    ) -> None:
        """What happened if no lookup of ours has said so. `counts` are another cache's totals."""
        if self.outcome is None:
            self.outcome, self.reason = outcome, reason
            self.compiled = _COST[outcome] >= _COST[Outcome.COMPILED]
            self.ms["compile"] = self.elapsed_ms() * self.compiled
        if counts is not None:
            self.totals.hits = counts[0] - (not self.compiled)
            self.totals.misses = counts[1] - self.compiled

    def __enter__(self) -> Observer:
        self._tokens = _current.set(self.parent), _observer.set(self)
        return self
