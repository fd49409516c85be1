"""How a lookup ended, and why it compiled or stored nothing. Code reads `cause`, never words."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

# How the name of a tuning begins.
TUNING = "tuning of "
# The fields that a stored event has only if they are set.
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


class Cause(str, enum.Enum):
    """Members compare equal to their strings, which events keep in the field `cause`."""

    FIRST = "first"
    CHANGED = "changed"  # an input differs from that of the most similar entry
    EVICTED = "evicted"
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"  # the copy in a layer or the remote is damaged, or did not arrive
    UNLOADABLE = "unloadable"
    UNTRUSTED = "untrusted"  # the entry's signature, or the cache folder's owner
    REJECTED = "rejected"  # the adapter passed over an entry
    NO_TOOLCHAIN = "no_toolchain"  # this host lacks the compiler that built the entry
    FORCED = "forced"
    CACHE_OFF = "cache_off"
    LIBRARY = "library"  # the library compiled or traced for a reason of its own
    OWN_CACHE = "own_cache"  # the library's own cache had the result
    VERIFIED = "verified"
    STALE = "stale"  # KERNELCACHE_VERIFY found a mismatch
    UNCACHEABLE = "uncacheable"
    NOT_STORED = "not_stored"
    NO_SHORTCUT = "no_shortcut"
    FORBIDDEN = "forbidden"
    ERROR = "error"

    def __str__(self) -> str:
        return self.value


class Change(NamedTuple):
    """One input that differs. None means that it was, or now is, absent."""

    name: str
    old: str | None
    new: str | None


class Reason(NamedTuple):
    """`changes` has the likeliest cause first."""

    cause: Cause
    detail: str = ""
    changes: tuple[Change, ...] = ()

    @classmethod
    def between(cls, old: Mapping[str, str], new: Mapping[str, str]) -> Reason | None:
        """How two sets of named inputs differ, or None if they do not."""
        if old == new:
            return None
        from kernelcache._model.explain import differences

        changes = tuple(Change(n, old.get(n), new.get(n)) for n in differences(old, new))
        return cls(Cause.CHANGED, "", changes) if changes else None

    def __str__(self) -> str:
        said = [_WORDS.get(self.cause, "{}").format(self.detail)]
        if self.changes:
            from kernelcache._model.explain import in_words

            said.append(in_words(self.changes))
        return "; ".join(filter(None, said))


# Any other cause is worded by its detail alone.
_WORDS = {
    Cause.FIRST: "first compile",
    Cause.EVICTED: "the entry was evicted",
    Cause.DAMAGED: "the entry was damaged ({})",
    Cause.UNLOADABLE: "the entry did not load ({})",
    Cause.NO_TOOLCHAIN: (
        "{} is absent (KERNELCACHE_TRUST_TOOLCHAIN=1 uses what was built with it elsewhere)"
    ),
    Cause.VERIFIED: "verified",
    Cause.STALE: "KERNELCACHE_VERIFY found a stale shortcut",
    Cause.NOT_STORED: "not stored: {}",
    Cause.NO_SHORTCUT: "no shortcut: {}",
    Cause.FORBIDDEN: "the compile was forbidden: {}",
}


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
