"""What happened in one lookup, as subscribers and reports get it."""

from __future__ import annotations

import dataclasses
from typing import Any

from kernelcache._model.reason import Outcome, as_stored


@dataclasses.dataclass(frozen=True)
class CompileEvent:
    """One lookup. Times are in milliseconds, and `time` in seconds since the epoch.

    `key` is readable text and `entry` the digest. `hits` and `misses` are the running
    totals of this function in this process, this lookup included. `own_ms` is the part of
    `wall_ms` that is neither an import nor another event's, so it adds up to the time of a job.
    """

    op: str
    dsl: str
    outcome: str
    compiled: bool
    wall_ms: float
    key: str
    hits: int
    misses: int
    reason: str = ""
    entry: str = ""
    trace_ms: float = 0.0
    compile_ms: float = 0.0
    wait_ms: float = 0.0
    load_ms: float = 0.0
    saved_ms: float = 0.0
    time: float = 0.0
    host: str = ""
    pid: int = 0
    rank: int | None = None
    own_ms: float | None = None  # in the events of older releases
    job: str = ""
    in_layer: bool = False  # a disk hit that a read-only layer served
    remote_failure: str = ""  # why it had to do without the remote
    candidate: bool = False  # a compile that an autotuner asked for
    cause: str = ""  # the code behind `reason`, a `Cause`. Events of older releases have none.
    changed: tuple[str, ...] = ()  # the names of the inputs that differ, the likeliest first
    cost_ms: float = 0.0  # of a hit: how long its entry took to make, and when that ended
    made_at: float = 0.0
    started: float = 0.0  # when the process began, and how long it has spent importing so far
    imports_ms: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "changed", tuple(self.changed))  # JSON gives a list

    def as_dict(self) -> dict[str, Any]:
        return as_stored(vars(self))

    def __str__(self) -> str:
        verb = _VERBS.get(self.outcome, self.outcome.replace("_", " "))
        took = f"{self.wall_ms:.0f}" if self.wall_ms >= 10 else f"{self.wall_ms:.2g}"
        line = f"{self.op} [{self.dsl}] {verb} in {took} ms"
        if not self.reason:
            return line
        is_hit = not self.compiled and self.outcome not in (Outcome.ERROR, Outcome.TRACED)
        return f"{line} ({self.reason})" if is_hit else f"{line}: {self.reason}"


_VERBS = {
    Outcome.WAITED.value: "waited for another compile, hit",
    Outcome.LOCK_TIMEOUT.value: "compiled after a lock timeout",
    Outcome.UNCACHEABLE.value: "compiled uncached",
    Outcome.ERROR.value: "failed",
}
