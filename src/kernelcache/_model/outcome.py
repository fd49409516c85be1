"""How a lookup ended, and how its event is stored."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

# How the name of a tuning begins.
TUNING = "tuning of "
_ONLY_IF_SET = (
    *("job", "in_layer", "remote_failure", "candidate", "cause", "changed"),
    *("cost_ms", "made_at", "started", "imports_ms"),
)


class Outcome(str, enum.Enum):
    """How a lookup ended. Members compare equal to their strings."""

    MEMORY_HIT = "memory_hit"
    TRACED = "traced"  # work that no cache spares, such as Dynamo's: neither a hit nor a compile
    DISK_HIT = "disk_hit"
    REMOTE_HIT = "remote_hit"
    WAITED = "waited"  # another process or thread compiled it meanwhile
    COMPILED = "compiled"
    LOCK_TIMEOUT = "lock_timeout"  # compiled after waiting in vain
    UNCACHEABLE = "uncacheable"  # compiled, and nothing could be stored
    ERROR = "error"

    def __str__(self) -> str:
        return self.value


def as_stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `CompileEvent` as JSON data."""
    stored = dict(fields)
    if fields["own_ms"] is None:
        del stored["own_ms"]
    for name in _ONLY_IF_SET:
        if not fields[name]:
            del stored[name]
    if fields["changed"]:
        stored["changed"] = list(fields["changed"])
    return stored
