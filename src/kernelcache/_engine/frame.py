"""A frame: one block of work, with what it read and why its result may not be stored.

Leaving it hands its inputs to the compile around it, and emits its one event. The engine has one
context variable, which holds the innermost block. Other blocks than frames only say something
about the frames inside them, such as "these are a candidate's".
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from kernelcache._engine import sinks
from kernelcache._engine.account import Account, Clock, Explanation, process_start, saved
from kernelcache._engine.compile import USUAL, Policy
from kernelcache._host import environment
from kernelcache._host.imports import timer
from kernelcache._host.messages import warn_once
from kernelcache._host.settings import config
from kernelcache._inputs import manifest as manifests
from kernelcache._model import Totals, lazy
from kernelcache._model.errors import Busy, CompileForbidden, cause
from kernelcache._model.key import ARGUMENT, Key, arguments_in
from kernelcache._model.reason import TUNING, Cause, Outcome, Reason
from kernelcache._model.redact import shortened
from kernelcache._store.opening import open_store
from kernelcache._store.tiers import Store

if TYPE_CHECKING:
    from typing_extensions import Self

    from kernelcache._engine.sinks.recorder import Request

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_MAX_TEXT, _MAX_CHANGED = 2000, 4

innermost: ContextVar[Block | None] = ContextVar("block", default=None)
_totals: dict[str, Totals] = {}


class Block:
    __slots__ = ("_token", "outer")
    outer: Block | None
    # Whether the frames inside it are parts of its own compile.
    is_parent = False

    def __enter__(self) -> Self:
        self.outer = innermost.get()
        self._token = innermost.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        innermost.reset(self._token)


_B = TypeVar("_B", bound=Block)


def _nearest(kind: type[_B], *, within_parent: bool = False) -> _B | None:
    block = innermost.get()
    while block is not None and not isinstance(block, kind):
        block = None if within_parent and block.is_parent else block.outer
    return block


class Trial:
    """What became of one candidate of a tuning. `is_own` says that its error would come again."""

    def __init__(self) -> None:
        self.entry, self.is_own = "", True
        self.error: Exception | None = None

    def fail(self, error: Exception, *, is_own: bool) -> None:
        if error is not self.error:
            self.error, self.is_own = error, is_own

    def running(self) -> Block:
        """The compiles in this block are the candidate's."""
        return Trying(self)


class Trying(Block):
    def __init__(self, trial: Trial | None) -> None:
        self.trial = trial


class InWorker(Block):
    """A job of a process pool. The frame that waits for it reports the time."""


class Launch(Block):
    """An instrumented launch, which lends its name to the compiles of its kernel."""

    __slots__ = ("args", "instrument", "kwargs")

    def __init__(self, instrument: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.outer = innermost.get()
        self.instrument, self.args, self.kwargs = instrument, args, kwargs


def current_trial() -> Trial | None:
    """The autotuner's candidate that is being compiled here, if any."""
    block = _nearest(Trying)
    return block.trial if block else None


def enclosing() -> Frame | None:
    """The frame of the compile or cached function that is running in this thread or task."""
    block = innermost.get()
    while block is not None and not block.is_parent:
        block = block.outer
    return block if isinstance(block, Frame) else None


class Frame(Block):
    """Use it as a context manager around the whole call.

    `text` gives the event's readable key, which is by default the arguments in the key.
    `request` says how a worker can ask for this again, for a recording. `function` is the user's
    kernel, by which an instrumented launch knows its own compiles.
    """

    def __init__(
        self,
        op: str,
        dsl: str,
        policy: Policy = USUAL,
        *,
        text: Callable[[], str] | None = None,
        request: Request | None = None,
        function: object = None,
        totals: Totals | None = None,
    ) -> None:
        self.started, self.clock, self.account = time.perf_counter(), Clock(), Account()
        self.parent, self.is_parent = enclosing(), policy.report
        # What its result depends on beyond a scan. A cached caller depends on that too.
        self.inputs = manifests.Manifest()
        self.refusals: list[Reason] = []
        self.settings = policy.settings or config.settings()
        self.op = self.own_op = op
        self.dsl, self.describe_key = dsl, text
        self.key: Key | None = None
        # Readable inputs of the call, which entries keep to explain later misses, and the long
        # list behind notes["sources"].
        self.notes: Mapping[str, str] = {}
        self.sources: Mapping[str, str] = {}
        self.is_compiling = self._is_put_off = False
        self._policy, self._request = policy, request
        self._trial = None if policy.helper else current_trial()
        self.is_candidate: bool = self._trial is not None or bool(
            self.parent and (self.parent.is_candidate or self.parent.op.startswith(TUNING))
        )
        self._launch: Launch | None = None
        launch = None if function is None else _nearest(Launch, within_parent=True)
        if launch is not None and launch.instrument.owns(function):
            totals = self._name_after(launch)
        self.totals: Totals = totals or _totals.setdefault(op, Totals())
        self._listener = None if policy.helper else _nearest(Listener, within_parent=True)
        if self._listener is not None:
            self.op = self._listener.op

    def _name_after(self, launch: Launch) -> Totals:
        instrument, self._launch = launch.instrument, launch
        self.op, self.dsl = instrument.op, instrument.dsl
        return instrument.count_hits()  # type: ignore[no-any-return]

    def text(self) -> str:
        """The event's readable key."""
        launch = self._launch
        if launch and (own := launch.instrument.key(launch.args, launch.kwargs)) is not None:
            return own  # type: ignore[no-any-return]
        if self.describe_key is not None:
            return self.describe_key()
        return arguments_in({**self.notes, **(self.key.readable() if self.key else {})})

    @lazy
    def store(self) -> Store | None:
        return open_store(self.settings)

    @property
    def why_no_store(self) -> Reason | None:
        if self.store is not None:
            return None
        if self.settings.disable:
            return Reason(Cause.CACHE_OFF, "the disk cache is off")
        return Reason(Cause.UNTRUSTED, "the cache folder is not trusted")

    def note_arguments(self, shown: Mapping[str, str]) -> None:
        """For a key that has no arguments in it, so that a reason can still name one."""
        redact = environment.redactor().text
        self.notes = {ARGUMENT + name: shortened(redact(text)) for name, text in shown.items()}

    def include(self, read: manifests.Manifest, unknown: Iterable[str] = ()) -> None:
        """Adds inputs. One that cannot be checked forbids a shortcut, here and further out."""
        self.inputs.include(read)
        for why in (*read.untracked, *unknown):
            self.refuse(Reason(Cause.NO_SHORTCUT, why))

    def refuse(self, why: str | Reason, *, quiet: bool = False) -> None:
        """The one way to say "do not store". The result is returned all the same.

        The user is warned once, unless it is `quiet`, or the cause is NO_SHORTCUT.
        """
        if isinstance(why, str):
            why = Reason(Cause.UNCACHEABLE if quiet else Cause.NOT_STORED, why)
        if why.cause is Cause.NO_SHORTCUT:
            self.refusals += [why] if why not in self.refusals else []
            self.inputs.untracked += [why.detail] if why.detail not in self.inputs.untracked else []
            return
        self.refusals.append(why)
        if self.account.compiled:
            self.account.reached(Outcome.UNCACHEABLE)
        if not quiet:
            text = f"the result of {self.op} is kept in memory only: {why.detail}."
            warn_once(("unstorable", self.op), text)

    def why_not_stored(self, since: int = 0) -> Reason | None:
        latest_first = reversed(self.refusals[since:])
        return next((why for why in latest_first if why.cause is not Cause.NO_SHORTCUT), None)

    def why_no_shortcut(self) -> Reason | None:
        return next((why for why in self.refusals if why.cause is Cause.NO_SHORTCUT), None)

    def found_elsewhere(self, where: str) -> None:
        """The library's own cache answered."""
        self.account.reached(Outcome.DISK_HIT)
        self.account.reason, self.account.trouble = Reason(Cause.OWN_CACHE, where), ""
        self.account.ms["compile"] = 0.0

    def put_off(self) -> None:
        """This block ends with no event, since the call is made again or goes on later."""
        self._is_put_off = True

    def timed_out(self) -> None:
        if not self.account.timed_out:
            self.account.timed_out = True
            warn_once(
                "lock timeout",
                f"gave up waiting for another compile of {self.op} after "
                f"{self.settings.lock_timeout:g} s (KERNELCACHE_LOCK_TIMEOUT). Compiling it here.",
            )

    def elapsed_ms(self) -> float:
        return (time.perf_counter() - self.started) * 1e3

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Time that an inner block or an inner frame books is not counted twice."""
        ms = self.account.ms
        started, booked = self.clock.read(), sum(ms.values())
        try:
            yield
        finally:
            ms[phase] += max(self.clock.read() - started - (sum(ms.values()) - booked), 0)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Around a real compile, once its reason is known. Raises CompileForbidden before it."""
        self.check_policy()
        earlier, self.is_compiling = self.is_compiling, True
        try:
            with self.timing("compile"):
                yield
        finally:
            self.is_compiling = earlier
        self.did_compile()

    def working(self, work: str) -> contextlib.AbstractContextManager[None]:
        """Around what `Policy.work` names."""
        if work == "other":
            return contextlib.nullcontext()
        return self.compiling() if work == "compile" else self.timing(work)

    def check_policy(self) -> None:
        self.account.lost_shortcut = False  # from here on, the reason is why it compiles
        if self.settings.on_compile != "allow" and not self._policy.helper:
            reason = _printable(self.explanation().text)
            if self.settings.on_compile == "error":
                raise CompileForbidden(self.op, reason)
            warn_once(object(), f"{self.op} is compiling: {reason}")

    def did_compile(self) -> None:
        account = self.account
        account.compiled = True
        account.reached(Outcome.LOCK_TIMEOUT if account.timed_out else Outcome.COMPILED)
        if self.why_not_stored():
            account.reached(Outcome.UNCACHEABLE)

    def explanation(self) -> Explanation:
        return self.account.explanation(self.why_not_stored() or self.why_no_shortcut())

    def __enter__(self) -> Self:
        around = _nearest(Frame)
        self.clock.start(around.clock if around else None, _nearest(InWorker) is not None)
        self._is_put_off = False
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        self.clock.stop()
        if not self._policy.report:
            manifests.report(self.inputs)
        if self._is_put_off or not self._policy.report or isinstance(error, Busy):
            self.clock.hand_back()
        else:
            self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        account = self.account
        outcome, said = account.outcome or Outcome.MEMORY_HIT, self.explanation()
        if isinstance(error, CompileForbidden):
            text = str(Reason(Cause.FORBIDDEN, error.reason))
            outcome, said = Outcome.ERROR, Explanation(text, Cause.FORBIDDEN.value, said.changed)
        elif error is not None:
            # The compiler's own error does not say that an entry was there for another host.
            missed = f"{account.reason}; " if said.cause == Cause.NO_TOOLCHAIN else ""
            outcome, said = Outcome.ERROR, Explanation(missed + cause(error), Cause.ERROR.value)
        elif account.compiled:
            self.totals.misses += 1
        elif outcome is not Outcome.TRACED:
            self.totals.hits += 1
        if account.outcome is not Outcome.TRACED:
            self._pass_on(outcome, error)
        is_memory_hit = outcome is Outcome.MEMORY_HIT
        if is_memory_hit or self._listener is not None:
            self.clock.hand_back()
        if self._listener is not None:
            self._listener.absorb(self, outcome, said)
        elif not is_memory_hit or sinks.wants_memory_hits(self.settings):
            store = None if is_memory_hit else self.store
            sinks.emit(self._event(outcome, said), self.settings, store)

    def _pass_on(self, outcome: Outcome, error: BaseException | None) -> None:
        """To the compile around this one, and to a recording."""
        account = self.account
        manifests.report(self.inputs)
        if self.parent is not None and error is None:
            self.parent.account.add(account, outcome)
        if self._trial is not None:  # a tuned function's first kernel stands for it
            self._trial.entry = self._trial.entry or account.entry
        is_wanted = account.has_known_failure or isinstance(error, CompileForbidden | None)
        if outcome is not Outcome.MEMORY_HIT and is_wanted and not self._policy.helper:
            cost_ms, is_nested = account.found_ms or self.elapsed_ms(), self.parent is not None
            sinks.record(self.op, self._request, cost_ms, is_nested, account.has_known_failure)

    def _saved_ms(self) -> float:
        """A trace before a hit is no cost of the hit, since the compile had needed it too."""
        spent = self.clock.own + self.clock.imports - self.account.ms["trace"]
        return max(sum(saved.add(*made) for made in self.account.made) - max(spent, 0), 0)

    def _event(self, outcome: Outcome, said: Explanation) -> dict[str, Any]:
        """The fields of its `CompileEvent`."""
        wall_ms, account = self.elapsed_ms(), self.account
        variables = environment.snapshot()
        rank = next((variables[name] for name in _RANK_VARIABLES if name in variables), "")
        compiled = account.compiled and outcome is not Outcome.ERROR
        is_hit = not compiled and outcome not in (Outcome.TRACED, Outcome.ERROR)
        made = max(account.made, key=lambda one: one[1]) if is_hit and account.made else (0.0, 0.0)
        self.clock.report()
        store = self.store if compiled or outcome is Outcome.ERROR else None
        return {
            "op": self.op,
            "dsl": self.dsl,
            "outcome": outcome.value,
            "compiled": compiled,
            "wall_ms": round(wall_ms, 3),
            "key": _printable(self.text()),
            "hits": self.totals.hits,
            "misses": self.totals.misses,
            "reason": _printable(said.text),
            "entry": account.entry,
            "trace_ms": round(account.ms["trace"], 3),
            "compile_ms": round(account.ms["compile"], 3),
            "wait_ms": round(account.ms["wait"], 3),
            "load_ms": round(account.ms["load"], 3),
            "saved_ms": round(float(self._saved_ms()), 3) if is_hit else 0.0,
            "made_at": made[0],
            "cost_ms": made[1],
            "started": process_start(),
            "imports_ms": round(timer.read() * 1e3, 3),
            "time": round(time.time(), 6),
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "rank": int(rank) if rank.isdecimal() and len(rank) < 10 else None,
            "own_ms": 0.0 if self.clock.is_in_worker else round(min(self.clock.own, wall_ms), 3),
            "job": self.settings.job or "",
            "in_layer": account.in_layer and outcome is Outcome.DISK_HIT,
            "candidate": self.is_candidate and compiled,
            "remote_failure": store.remote_failure() if store else "",
            "cause": said.cause,
            "changed": tuple(map(_printable, said.changed[:_MAX_CHANGED])),
        }


class Listener(Frame):
    """A frame whose one event stands for those directly inside it."""

    def absorb(self, inner: Frame, outcome: Outcome, said: Explanation) -> None:
        raise NotImplementedError


def is_instrumented() -> bool:
    """Whether an instrumented launch waits to hear of the next compile."""
    return _nearest(Launch, within_parent=True) is not None


def _printable(text: str) -> str:
    if not text:
        return text
    text, most = environment.redactor().text(text), _MAX_TEXT - 200
    return text if len(text) <= _MAX_TEXT else text[:most] + shortened(text[most:])
