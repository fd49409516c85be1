"""One attempt at one compile. Every result in kernelcache comes this way:

    key -> memory -> tiers -> lock -> tiers again -> build -> store

The attempt runs in a `Frame`, which collects what happens and ends in one event. What only a miss
needs is imported on a miss.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kernelcache._engine import finding
from kernelcache._engine.compile import USUAL, Artifact, Compile, Output, Policy
from kernelcache._engine.frame import Frame, current_trial
from kernelcache._engine.memory import Hit, Slot
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import Miss, Uncacheable, cause
from kernelcache._model.key import Key
from kernelcache._model.reason import Outcome, Reason

if TYPE_CHECKING:
    from typing_extensions import Self

    from kernelcache._engine.failures import CandidateCompile

_T = TypeVar("_T")


def cached(compile: Compile[_T], policy: Policy = USUAL, frame: Frame | None = None) -> _T:
    """The result, loaded or built once across threads, processes and hosts.

    With `frame`, it is part of that block's event and has none of its own.
    """
    with Attempt(compile, policy, frame) as attempt:
        found = attempt.find()
        return attempt.build() if found is None else found.value


def peek(compile: Compile[_T], policy: Policy = USUAL) -> _T | None:
    """The stored result, or None. It builds nothing, waits for nobody and has no event."""
    with Attempt(compile, policy._replace(report=False)) as attempt:
        found = attempt.peek()
        return None if found is None else found.value


class Attempt(Generic[_T]):
    """The steps of `cached`, for callers that do something between them.

    `key` supplies the key in place of `compile.key`, and is asked again at each step.
    """

    def __init__(
        self,
        compile: Compile[_T],
        policy: Policy = USUAL,
        frame: Frame | None = None,
        key: Callable[[], Key | None] | None = None,
    ) -> None:
        self._compile, self._policy, self._given_key = compile, policy, key
        self.frame = frame or Frame(compile.op, compile.dsl, policy)
        self._owns_frame, self._earlier_refusals = frame is None, len(self.frame.refusals)
        self._key: Key | None = None
        self._has_asked_for_key = False
        self._block, self._lock = contextlib.ExitStack(), contextlib.ExitStack()
        self._slot: Slot | None = None
        self._candidate: CandidateCompile | None = None
        self._to_verify: tuple[Key, Artifact] | None = None
        # Why the last look found nothing, if the look itself could tell.
        self._why_missing: Reason | None = None

    def __enter__(self) -> Self:
        if self._owns_frame:
            self._block.enter_context(self.frame)
        if self._policy.remember_failure and (trial := current_trial()) is not None:
            from kernelcache._engine.failures import CandidateCompile

            self._candidate = CandidateCompile(self.frame, self._compile)
            self._block.enter_context(self._candidate.reported_to(trial))
        return self

    def __exit__(self, *error: Any) -> None:
        self.unlock()
        self._block.__exit__(*error)

    def key(self) -> Key | None:
        """None if there is none. The frame then knows why."""
        if self._given_key is not None:
            return self._given_key()
        if not self._has_asked_for_key:
            self._has_asked_for_key, compile, inputs = True, self._compile, Inputs()
            try:
                compile.key(inputs)
                family = compile.family or f"{self.frame.dsl} {self.frame.own_op}"
                self._key = self.frame.key = inputs.as_key(family)
            except Uncacheable as error:
                self.frame.refuse(str(error), quiet=error.quiet)
            except Exception as error:  # if the call itself is wrong, the compiler will say so
                self.frame.refuse(f"it has no key ({cause(error)})")
            else:
                self.frame.include(inputs.manifest, inputs.no_shortcut)
        return self._key

    def peek(self) -> Hit[_T] | None:
        """Looks in memory and in the tiers. It waits for no other process, and explains nothing."""
        if (key := self.key()) is None:
            return None
        if self._slot is None and self._compile.memory is not None:
            self._slot = self._block.enter_context(Slot.of(self.frame, self._compile.memory, key))
            if (remembered := self._slot.recall()) is not None:
                return remembered
        try:
            if not self._policy.verify:
                return Hit(self.remember(finding.find(self.frame, key, self._compile.load)))
            self._to_verify = key, finding.find(self.frame, key, lambda artifact: artifact)
            self.frame.account.forget_hit()
        except Miss as miss:
            self._why_missing = miss.reason
            if self._candidate is not None and not self._policy.verify:
                self._candidate.raise_if_known(key)
        return None

    def never_wait(self) -> None:
        """For a build that turns out to need other processes, before `find`."""
        self._policy = self._policy._replace(wait=False)

    def find(self, *, lock: bool = True) -> Hit[_T] | None:
        """After a miss, the frame has the reason, and others wait until this attempt has built."""
        found = self.peek()
        if found is not None or (key := self.key()) is None or self._stored_to_verify(key):
            return found
        if lock and (found := self._lock_and_look_again(key)) is not None:
            self.unlock()
            return found
        from kernelcache._engine import reasons

        reasons.explain_miss(self.frame, key, self._why_missing, self._compile, self._policy)
        return None

    def _lock_and_look_again(self, key: Key) -> Hit[_T] | None:
        from kernelcache._engine import waiting

        store, found = self.frame.store, None
        has_waited = waiting.take_lock(self._lock, self.frame, key, self._policy.wait)
        if has_waited and store is not None and store.directory.has(key.address):
            self.unlock()  # or the waiters would load one after another
            if (found := self.peek()) is None:
                has_waited = waiting.take_lock(self._lock, self.frame, key, self._policy.wait)
        found = found or self.peek()
        if found is not None and has_waited:
            self.frame.account.reached(Outcome.WAITED)
        return found

    def unlock(self) -> None:
        self._lock.close()

    def build(self) -> _T:
        """Runs the compile after a miss, and stores what it leaves."""
        from kernelcache._engine import progress, verifying

        frame, key, account = self.frame, self.key(), self.frame.account
        if key is not None and (stored := self._stored_to_verify(key)):
            return self.remember(verifying.build(frame, self._compile, self._policy, stored))
        started, waited, found = time.perf_counter(), account.ms["wait"], account.found_ms
        out, inputs = self.new_output(), Inputs()
        with contextlib.ExitStack() as around:
            if key is None:
                around.enter_context(progress.shown(f"waiting for {frame.op}"))
            around.enter_context(frame.working(self._policy.work))
            if key is not None and self._candidate is not None:
                around.enter_context(self._candidate.remembering(key, inputs))
            value = self._compile.build(out, inputs)
        # A later hit saves this work and that of the entries found on the way, but no waiting.
        own_ms = (time.perf_counter() - started) * 1e3 - (account.ms["wait"] - waited)
        self.store(out, inputs, own_ms + account.found_ms - found)
        return self.remember(value)

    def new_output(self) -> Output:
        is_wanted = self.key() is not None and self.frame.store is not None
        return Output(is_wanted=is_wanted, refuse=self.frame.refuse, is_listed=self._policy.report)

    def store(self, out: Output, inputs: Inputs, cost_ms: float, ended: float = 0.0) -> None:
        """Stores the artifact unless this attempt met a reason not to, and unlocks."""
        from kernelcache._engine import storing

        if (key := self.key()) is not None:
            if self.frame.why_not_stored(since=self._earlier_refusals):
                out.discard()
            storing.keep(self.frame, key, out, inputs, cost_ms, ended)
        self.unlock()

    def remember(self, value: _T) -> _T:
        """Keeps the value in the compile's memory, if it has one."""
        return value if self._slot is None else self._slot.remember(value)

    def _stored_to_verify(self, key: Key) -> Artifact | None:
        earlier, stored = self._to_verify or (None, None)
        return stored if earlier is not None and earlier.address == key.address else None
