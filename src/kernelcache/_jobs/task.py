"""What passes between the caller and a worker. Both are plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelcache._model.key import to_json
from kernelcache._model.redact import shortened

COMPILED, CACHED, FAILED, SKIPPED = "compiled", "cached", "failed", "skipped"
# Only from a look at the cache: the kernel is not there.
MISSING = "missing"
# The request is not one that any job records.
MALFORMED = "malformed"

# What a worker may do for a task.
LOOK, TRACE, COMPILE = "look", "trace", "compile"
# Compile, unless someone else is at it, and give way to the job that runs beside it.
AHEAD = "ahead"

# Starts each warning in a worker's output, so that its owner can repeat it.
WARNING = "warning from "


class Task(NamedTuple):
    op: str
    kind: str
    request: dict[str, Any]
    target: str | None
    # Whether `target` is another than the recorded one.
    is_retargeted: bool = False
    cost_ms: float = 0
    # The profile of the GPU to stand in for, as JSON.
    device: str = ""

    @property
    def raw_key(self) -> str:
        """The arguments as the recording has them, for a call that ended with no event."""
        parts = (self.request.get(name) for name in ("args", "kwargs", "constexprs"))
        return shortened(
            ", ".join(
                to_json(item) for part in parts if isinstance(part, list) for item in part[1:]
            )
        )


class Precompiled(NamedTuple):
    """How one kernel ended: `status` is compiled, cached, failed or skipped."""

    op: str
    key: str
    target: str | None
    status: str
    reason: str = ""
    seconds: float = 0.0
    # The digests of its entries, and the most memory that its worker had used by then.
    entries: Sequence[str] = ()
    worker_bytes: int = 0
    # What the user can do about a failure, if we know.
    remedy: str = ""
