"""An attempt whose steps a library calls from separate hooks: ask the cache, compile, store."""

from __future__ import annotations

import contextlib
import time
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from kernelcache._engine.account import Clock
from kernelcache._engine.attempt import Attempt
from kernelcache._engine.compile import USUAL, Artifact, Compile, Policy
from kernelcache._engine.frame import Frame
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import Miss
from kernelcache._model.reason import Cause, Outcome, Reason

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")
_NO_RESULT = Reason(Cause.NOT_STORED, "the library handed over no result")


class _SplitFrame(Frame):
    """The frames in it are other compiles, so it does not repeat their outcomes."""

    def __init__(self, op: str, dsl: str, policy: Policy) -> None:
        super().__init__(op, dsl, policy)
        self.op, self._listener, self.is_parent = op, None, False


class SplitLookup:
    """A block with one event. Hooks inside it call `get`, say what work follows, and call `put`.

    A block in which nothing is found and no work is announced has no event.
    """

    def __init__(self, op: str, dsl: str, policy: Policy = USUAL) -> None:
        self.frame: Frame = _SplitFrame(op, dsl, policy)
        self._policy = policy
        self._attempt: Attempt[Any] | None = None
        self._phase, self._since = "", 0.0
        self._is_settled = False
        # When the block ended, and how long it was.
        self._end: tuple[float, float] | None = None

    def __enter__(self) -> Self:
        self._end = None
        self.frame.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        frame = self.frame
        self._end_attempt()
        self._begin("")
        self._end = time.time(), frame.elapsed_ms()
        if frame.account.compiled and not self._is_settled and not frame.why_not_stored():
            frame.refuse(_NO_RESULT, quiet=True)
        if frame.account.outcome is None and (error is None or isinstance(error, Miss)):
            frame.put_off()
        frame.__exit__(kind, error, traceback)

    @property
    def reason(self) -> Reason | None:
        """Why `get` missed."""
        return self.frame.account.reason or self.frame.why_not_stored()

    def get(self, compile: Compile[_T], *, lock: bool = False) -> _T:
        """Raises Miss. With `lock`, others then wait until `put` or the end of the block."""
        self._end_attempt()
        attempt = Attempt(compile, self._policy, self.frame)
        self._attempt = attempt
        if (found := attempt.find(lock=lock)) is None:
            raise Miss(self.reason)
        self._is_settled = True
        self._begin("load")
        return found.value

    def compiling(self, why: str | Reason | None = None, *, kept: bool = False) -> None:
        """The library compiles from here on. Raises CompileForbidden.

        `why` replaces the reason, as where there was no `get` or its result was of no use.
        `kept` says that the result goes into another lookup's entry.
        """
        frame = self.frame
        if not frame.account.compiled:
            reason = self._replace_reason(why)
            if reason and frame.key is None and not frame.why_not_stored() and not kept:
                frame.refuse(reason, quiet=True)
            frame.check_policy()
            self._work("compile")
            self._is_settled = kept

    def tuning(self) -> None:
        """The library benchmarks from here on, which `no_compile` allows."""
        self._work("")

    def tracing(self, why: str | Reason | None = None) -> None:
        """The library traces from here on. That is neither a hit nor a compile."""
        self._replace_reason(why)
        self.frame.account.outcome = Outcome.TRACED
        self._begin("trace")

    def found_elsewhere(self, reason: str) -> None:
        """The library's own cache had the result. A `put` may still store it."""
        self.frame.found_elsewhere(reason)
        self._begin("load")

    def verified(self, stored: Artifact, *, agrees: bool) -> None:
        """For KERNELCACHE_VERIFY, where the adapter has compared. A stale entry is removed."""
        from kernelcache._engine import verifying

        verifying.report(self.frame, stored, agrees=agrees)

    def put(self, compile: Compile[_T], cost_ms: float = 0.0) -> _T:
        """Stores what `compile.build` leaves, and returns its result.

        This may come after the block has ended. `cost_ms` is what a hit saves, which is by default
        the time of the block.
        """
        frame = self.frame
        is_unasked = frame.key is None and not frame.why_not_stored()
        attempt = Attempt(compile, self._policy, frame, None if is_unasked else lambda: frame.key)
        out, inputs = attempt.new_output(), Inputs()
        result = compile.build(out, inputs)
        ended, took = self._end or (time.time(), frame.elapsed_ms())
        attempt.store(out, inputs, cost_ms or max(took - frame.account.ms["wait"], 0), ended)
        self._is_settled = True
        self._end_attempt()
        return result

    def _end_attempt(self) -> None:
        if self._attempt is not None:
            self._attempt.__exit__(None, None, None)
            self._attempt = None  # it holds the compile, whose end `get` waits for

    def _replace_reason(self, why: str | Reason | None) -> Reason | None:
        if why:
            self.frame.account.reason = Reason(Cause.LIBRARY, why) if isinstance(why, str) else why
        return self.frame.account.reason

    def _work(self, phase: str) -> None:
        self._is_settled = False
        self.frame.did_compile()
        self._begin(phase)

    def _begin(self, phase: str) -> None:
        """Ends the present phase. What has been booked meanwhile is not counted again."""
        ms, clock = self.frame.account.ms, self.frame.clock
        if self._phase:
            ms[self._phase] += max(clock.read() - sum(ms.values()) - self._since, 0)
        self._phase, self._since = phase, clock.read() - sum(ms.values())


class _AwaitedPut:
    """A miss whose `put` has not come. If it never does, the event says so."""

    def __init__(self, compile: Compile[Any], split: SplitLookup) -> None:
        self._split, self._reported = split, Clock.reported
        self._elapsed = split.frame.elapsed_ms()
        self._finalizer = weakref.finalize(compile, self._give_up)

    def resume(self) -> SplitLookup:
        """Books the time since `get` as the compile, less what other events have reported."""
        self._finalizer.detach()
        frame = self._split.frame
        gap = max(frame.elapsed_ms() - self._elapsed - (Clock.reported - self._reported), 0)
        frame.account.ms["compile"] = gap
        frame.clock.alone += gap
        frame.clock.own += 0 if frame.clock.is_nested else gap
        return self._split

    def _give_up(self) -> None:
        # We do not know when the library gave up, so the event has only the time of `get`.
        self._split.frame.started = time.perf_counter() - self._elapsed / 1e3
        with self._split:
            pass


_awaited: weakref.WeakKeyDictionary[Compile[Any], _AwaitedPut] = weakref.WeakKeyDictionary()


def get(compile: Compile[_T]) -> _T:
    """For calls that no block can span. Raises Miss, and then `put` is due. Takes no lock."""
    with SplitLookup(compile.op, compile.dsl) as split:
        with contextlib.suppress(Miss):
            return split.get(compile)
        split.frame.check_policy()
    split.frame.did_compile()
    _awaited[compile] = _AwaitedPut(compile, split)
    raise Miss(split.reason)


def put(compile: Compile[Any]) -> None:
    """Stores what `compile.build` hands over. The time since its `get` counts as the compile."""
    awaited = _awaited.pop(compile, None)
    with awaited.resume() if awaited else SplitLookup(compile.op, compile.dsl) as split:
        split.frame.did_compile()
        split.put(compile)
