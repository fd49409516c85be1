"""The processes of one program agree on whether they all load it, or all compile it.

XLA divides its tuning among them, so a process that compiles would wait for ever for one that has
a hit. And two compiles may tune differently, so all must load the result of the same compile.

They vote in the key-value store of JAX's coordinator. The decision is written once, by a process
that has no entry, by the last one to vote, or by one that is tired of waiting.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import time
import traceback
from typing import Any

from kernelcache.adapter import digest, settings, warn_once

# A slower process is probably not under kernelcache at all. After that we hardly wait again.
_FIRST_WAIT_S, _LATER_WAIT_S = 120.0, 2.0
# Where the others may never come, this is for the usual gap between processes.
_ALONE_WAIT_S = 10.0
_has_waited_in_vain = False
# One program may be compiled several times, in the same order in each process.
_times: collections.Counter[tuple[int, str]] = collections.Counter()
# The names of the votes that this process has begun.
_begun: set[str] = set()


class Vote:
    """On one compile of a module, which is the same in all `processes`."""

    def __init__(self, module: Any, processes: set[int]) -> None:
        state = sys.modules["jax._src.distributed"].global_state
        self._client: Any = state.client
        self._rank, self._size = state.process_id, len(processes)
        program = digest(module.operation.get_asm(large_elements_limit=8))
        group = f"kernelcache/{digest(sorted(processes))}"
        name, self._list = f"{group}/{program}", f"{group}/begun"
        _times[id(self._client), name] += 1
        self._name = f"{name}/{_times[id(self._client), name]}"
        self._is_again = _times[id(self._client), name] > 1
        self._is_first = self._rank == min(processes)
        # The id of the compile whose result they will all have: a stored one, or a new one.
        self.decision = ""
        _begun.add(self._name)
        with contextlib.suppress(RuntimeError, AttributeError):  # the vote will report it
            self._client.key_value_set(f"{self._list}/{digest(self._name)}", self._name, True)

    def all_have(self, compile_id: str, seconds: float) -> bool:
        """Votes for a result that took that long, and waits. Only the first vote counts."""
        if not self.decision and compile_id and self._client is not None:
            try:
                self._vote(compile_id, seconds)
            except Exception as error:
                _warn_of(error)
        self.refuse()
        return self.decision == compile_id

    def refuse(self) -> None:
        """Makes them all compile, unless they have decided. It waits for nobody."""
        if not self.decision:
            self.decision = os.urandom(12).hex()
            if self._client is not None:
                try:
                    self._propose(self.decision)
                    self._read(_FIRST_WAIT_S)
                except Exception as error:
                    _warn_of(error)

    def _vote(self, compile_id: str, seconds: float) -> None:
        self._client.key_value_set(f"{self._name}/votes/{self._rank}", compile_id, True)
        votes = [vote for _, vote in self._client.key_value_dir_get(f"{self._name}/votes")]
        if set(votes) == {compile_id}:
            if len(votes) == self._size:
                self._propose(compile_id)
            self._wait(seconds)

    def _wait(self, seconds: float) -> None:
        """Where the others may never come, it waits no longer than the compile took."""
        limit = min(0 if _has_waited_in_vain else _FIRST_WAIT_S, settings().lock_timeout)
        started = time.monotonic()
        while not self.decision:
            try:
                self._read(_LATER_WAIT_S)
            except RuntimeError as error:
                waited = time.monotonic() - started
                if waited >= limit or "DEADLINE_EXCEEDED" not in str(error):
                    raise
                if settings().on_compile == "error":  # giving up would fail the job
                    continue
                if waited >= max(seconds, _ALONE_WAIT_S) and self._may_be_alone():
                    return
                # The first process gives way first, since programs often compile more there.
                may_give_way = self._is_first or waited >= max(seconds, 2 * _LATER_WAIT_S)
                if may_give_way and self._have_others_gone_on():
                    return

    def _may_be_alone(self) -> bool:
        """One process alone may clear JAX's memory, or call `lower().compile()` to log a cost."""
        code = sys.modules["jax._src.stages"].Lowered.compile.__code__
        is_ahead = any(frame.f_code is code for frame, _ in traceback.walk_stack(None))
        return is_ahead or self._is_again

    def _have_others_gone_on(self) -> bool:
        return any(name not in _begun for _, name in self._client.key_value_dir_get(self._list))

    def _propose(self, decision: str) -> None:
        with contextlib.suppress(RuntimeError):  # another process was first
            self._client.key_value_set(f"{self._name}/decision", decision)

    def _read(self, seconds: float) -> None:
        key = f"{self._name}/decision"
        self.decision = self._client.blocking_key_value_get(key, int(seconds * 1e3))


def _warn_of(error: Exception) -> None:
    global _has_waited_in_vain
    _has_waited_in_vain = True
    warn_once(
        "JAX's ranks",
        f"JAX's other processes did not say in time whether they have a program "
        f"({str(error).partition(':')[0]}), so all compile it. Turn the cache on in each of them, "
        "and compile such a program in all or in none.",
    )
