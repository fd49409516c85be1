"""One lookup: it collects what happens on the way, and ends in one event."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, Protocol

from kernelcache._engine.clock import Clock
from kernelcache._engine.sinks import dispatch
from kernelcache._host import environment
from kernelcache._host.messages import warn_once
from kernelcache._host.settings import config
from kernelcache._host.settings.config import Settings
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.errors import Busy, CompileForbidden, cause
from kernelcache._model.event import CompileEvent, Outcome
from kernelcache._model.explain import ABSENT
from kernelcache._model.fast_path import Totals
from kernelcache._model.key import ARGUMENT, Key, arguments_in
from kernelcache._model.lazy import lazy
from kernelcache._model.redact import shortened
from kernelcache._model.spent import TUNING
from kernelcache._store.local.lock import Got
from kernelcache._store.opening import open_store
from kernelcache._store.tiers import Store

if TYPE_CHECKING:
    from typing_extensions import Self

    from kernelcache._engine.sinks.recorder import Request
    from kernelcache._tuning.failures import Trial

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_MAX_TEXT = 2000
# When one call makes several compiles, its event tells of the costliest outcome.
COST = {outcome: cost for cost, outcome in enumerate(Outcome)}

_current: ContextVar[Lookup | None] = ContextVar("lookup", default=None)
current = _current.get
# The instrumented call that the next lookup belongs to: one that becomes a single event, or a
# launch that only lends its name.
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
launch: ContextVar[Any] = ContextVar("launch", default=None)
# The candidate of a tuning that is being compiled or timed.
trial: ContextVar[Trial | None] = ContextVar("trial", default=None)
_totals: dict[str, Totals] = {}


class Listener(Protocol):
    op: str

    def absorb(self, lookup: Lookup, outcome: Outcome, reason: str) -> None: ...


class Lookup:
    """Use it as a context manager around the whole call.

    `text` gives the event's readable key, which is by default the arguments in the key.
    `request` says how to ask for this again, for a recording. A lookup that is `apart` has its
    own event even in an instrumented call, and may compile where kernels may not.
    """

    def __init__(
        self,
        op: str,
        dsl: str,
        text: Callable[[], str] | None = None,
        totals: Totals | None = None,
        *,
        request: Request | None = None,
        settings: Settings | None = None,
        apart: bool = False,
    ) -> None:
        self._started, self.clock = time.perf_counter(), Clock()
        self.totals = totals or _totals.setdefault(op, Totals())
        self.settings = settings or config.settings()
        self._listener = None if apart else listener.get()
        self.op = self._listener.op if self._listener else op
        self.dsl, self.text, self._request = dsl, text or self._arguments, request
        self._is_apart, self._is_silent = apart, False
        self.parent = parent = current()
        self._trial = None if apart else trial.get()
        self.is_candidate: bool = self._trial is not None or (
            parent is not None and (parent.is_candidate or parent.op.startswith(TUNING))
        )
        self.key: Key | None = None
        self.outcome: Outcome | None = None
        self.compiled = self.is_compiling = self.timed_out = self.in_layer = False
        # Whether its error is stored like a result, so that a recording is to ask for it too.
        self.has_known_failure = False
        self.reason = self.entry = ""
        self.ms = {"trace": 0.0, "compile": 0.0, "wait": 0.0, "load": 0.0}
        # What the entries that it found had cost to compile.
        self.found_ms = 0.0
        # Readable inputs of the call, which entries keep to explain later misses, and the long
        # list behind notes["sources"].
        self.notes: Mapping[str, str] = {}
        self.sources: Mapping[str, str] = {}
        # What its result depends on beyond a scan. A cached caller depends on that too.
        self.manifest = Manifest()
        # Why no shortcut may be written, and why nothing at all may be stored.
        self.untracked, self.uncacheable = self.manifest.untracked, ""

    @lazy
    def store(self) -> Store | None:
        return open_store(self.settings)

    @property
    def why_no_store(self) -> str:
        is_off = self.settings.disable
        return "the disk cache is off" if is_off else "the cache folder is not trusted"

    @property
    def is_heard(self) -> bool:
        """Whether a sink wants even memory hits."""
        return dispatch.wants_memory_hits(self.settings)

    def _arguments(self) -> str:
        return arguments_in({**self.notes, **(self.key.readable() if self.key else {})})

    def forgo_shortcut(self, why: str) -> None:
        self.untracked.append(why)

    def cannot_store(self, why: str, *, quiet: bool = False) -> None:
        """The result is returned all the same."""
        self.uncacheable = why if quiet else f"not stored: {why}"
        if self.compiled:
            self.reached(Outcome.UNCACHEABLE)
        if not quiet:
            text = f"the result of {self.op} is kept in memory only: {why}."
            warn_once(("unstorable", self.op), text)

    def hit_elsewhere(self, reason: str) -> None:
        """The library's own cache answered."""
        self.reached(Outcome.DISK_HIT)
        self.reason, self.ms["compile"] = reason, 0.0

    def put_off(self) -> None:
        """This block ends with no event, since the call is made again or goes on later."""
        self._is_silent = True

    def note_wait(self, got: Got) -> None:
        if got is Got.TIMED_OUT and not self.timed_out:
            self.timed_out = True
            warn_once(
                "lock timeout",
                f"gave up waiting for another compile of {self.op} after "
                f"{self.settings.lock_timeout:g} s (KERNELCACHE_LOCK_TIMEOUT). Compiling it here.",
            )

    def note_arguments(self, shown: Mapping[str, str]) -> None:
        """For a key that has no arguments in it, so that a reason can still name one."""
        redact = environment.redactor().text
        self.notes = {ARGUMENT + name: shortened(redact(text)) for name, text in shown.items()}

    def elapsed_ms(self) -> float:
        return (time.perf_counter() - self._started) * 1e3

    def restart(self, elapsed_ms: float) -> None:
        """As if it had begun that long ago."""
        self._started = time.perf_counter() - elapsed_ms / 1e3

    def reached(self, outcome: Outcome) -> None:
        if self.outcome is None or COST[outcome] > COST[self.outcome]:
            self.outcome = outcome

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Time that an inner block or an inner lookup books is not counted twice."""
        started, booked = self.clock.read(), sum(self.ms.values())
        try:
            yield
        finally:
            inner = sum(self.ms.values()) - booked
            self.ms[phase] += max(self.clock.read() - started - inner, 0)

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
        if self.settings.on_compile != "allow" and not self._is_apart:
            reason = _printable(self._full_reason())
            if self.settings.on_compile == "error":
                raise CompileForbidden(self.op, reason)
            warn_once(object(), f"{self.op} is compiling: {reason}")

    def did_compile(self) -> None:
        self.compiled = True
        self.reached(Outcome.LOCK_TIMEOUT if self.timed_out else Outcome.COMPILED)
        if self.uncacheable:
            self.reached(Outcome.UNCACHEABLE)

    def __enter__(self) -> Self:
        self._tokens: tuple[Token[Any], ...] = (
            _current.set(self),
            listener.set(None),
            launch.set(None),
            self.clock.start(),
        )
        self._is_silent = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for token in self._tokens:
            token.var.reset(token)
        self.clock.stop()
        if self._is_silent or isinstance(error, Busy):
            self.clock.hand_back()
        else:
            self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        outcome, reason = self.outcome or Outcome.MEMORY_HIT, self._full_reason()
        if isinstance(error, CompileForbidden):
            outcome, reason = Outcome.ERROR, f"the compile was forbidden: {error.reason}"
        elif error is not None:
            why = f"{self.reason}; " if ABSENT in self.reason else ""
            outcome, reason = Outcome.ERROR, why + cause(error)
        elif self.compiled:
            self.totals.misses += 1
        elif outcome is not Outcome.TRACED:
            self.totals.hits += 1
        if self.outcome is not Outcome.TRACED:
            self._pass_on(outcome, error)
        is_memory_hit = outcome is Outcome.MEMORY_HIT
        if is_memory_hit or self._listener is not None:
            self.clock.hand_back()
        if self._listener is not None:
            self._listener.absorb(self, outcome, reason)
        elif not is_memory_hit or self.is_heard:
            store = None if is_memory_hit else self.store
            dispatch.emit(self._event(outcome, reason), self.settings, store)

    def _pass_on(self, outcome: Outcome, error: BaseException | None) -> None:
        """To the compile around this one, and to a recording."""
        report(self.manifest)
        if self.parent is not None and error is None:
            self.parent.reached(outcome)
            self.parent.compiled |= self.compiled
            self.parent.in_layer |= self.in_layer
            self.parent.found_ms += self.found_ms
        if self._trial is not None:  # a tuned function's first kernel stands for it
            self._trial.entry = self._trial.entry or self.entry
        is_wanted = self.has_known_failure or isinstance(error, CompileForbidden | None)
        if outcome is not Outcome.MEMORY_HIT and is_wanted:
            cost_ms = self.found_ms or self.elapsed_ms()
            is_nested = self.parent is not None
            dispatch.record(self.op, self._request, cost_ms, is_nested, self.has_known_failure)

    def _full_reason(self) -> str:
        said = [self.reason, self.uncacheable]
        if self.untracked and not self.uncacheable:
            said.append(f"no shortcut: {self.untracked[0]}")
        return "; ".join(dict.fromkeys(filter(None, said)))

    def _saved_ms(self, wall_ms: float) -> float:
        """Less what the events of the lookups in it have said that they saved."""
        return self.found_ms - wall_ms + self.ms["trace"] - self.clock.inner_saved

    def _event(self, outcome: Outcome, reason: str) -> CompileEvent:
        wall_ms, ms = self.elapsed_ms(), self.ms
        variables = environment.snapshot()
        rank = next((variables[name] for name in _RANK_VARIABLES if name in variables), "")
        compiled = self.compiled and outcome is not Outcome.ERROR
        saved_ms = 0.0 if compiled or outcome is Outcome.TRACED else max(self._saved_ms(wall_ms), 0)
        self.clock.report(saved_ms)
        store = self.store if compiled or outcome is Outcome.ERROR else None
        return CompileEvent(
            op=self.op,
            dsl=self.dsl,
            outcome=outcome.value,
            compiled=compiled,
            wall_ms=round(wall_ms, 3),
            key=_printable(self.text()),
            hits=self.totals.hits,
            misses=self.totals.misses,
            reason=_printable(reason),
            entry=self.entry,
            trace_ms=round(ms["trace"], 3),
            compile_ms=round(ms["compile"], 3),
            wait_ms=round(ms["wait"], 3),
            load_ms=round(ms["load"], 3),
            saved_ms=round(float(saved_ms), 3),
            time=round(time.time(), 6),
            host=os.uname().nodename,
            pid=os.getpid(),
            rank=int(rank) if rank.isdecimal() and len(rank) < 10 else None,
            own_ms=0.0 if self.clock.is_in_worker else round(min(self.clock.own, wall_ms), 3),
            job=self.settings.job or "",
            in_layer=self.in_layer and outcome is Outcome.DISK_HIT,
            candidate=self.is_candidate and compiled,
            remote_failure=store.remote_failure() if store else "",
        )


def report(manifest: Manifest) -> None:
    """Makes these inputs count for any compile around this one."""
    # Nothing is observed before that module has run, which another thread may be doing now.
    if tell := getattr(sys.modules.get("kernelcache._inputs.observe.observer"), "report", None):
        tell(manifest)


def _printable(text: str) -> str:
    text, most = environment.redactor().text(text), _MAX_TEXT - 200
    return text if len(text) <= _MAX_TEXT else text[:most] + shortened(text[most:])


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Adapters leave the compiles in this block alone, since the caller counts and keeps them."""
    with Lookup("", "") as inner:
        inner.put_off()
        inner.is_compiling, inner.uncacheable = True, "its caller keeps the result"
        yield
