"""The few exceptions that cross module boundaries."""

import re

from kernelcache._model.reason import Cause, Reason


class BadEntry(Exception):
    """Stored bytes are damaged, or an entry exceeds a limit. Always a miss with a reason."""


class Miss(Exception):
    """No entry serves this compile. `reason` says why, if that is already known."""

    def __init__(self, reason: str | Reason | None = None) -> None:
        if isinstance(reason, str):
            reason = Reason(Cause.REJECTED, reason) if reason else None
        self.reason = reason
        super().__init__(*[self.reason] if self.reason else [])


class Busy(BaseException):
    """Someone else is compiling this, and the caller has other work. No adapter is to catch it."""


class Uncacheable(Exception):
    """The compile runs, but is not stored. The text says why.

    The user is warned once, unless `quiet` says that they asked for it, as with a dump.
    """

    def __init__(self, reason: str, *, quiet: bool = False) -> None:
        super().__init__(reason)
        self.quiet = quiet


class Unencodable(Uncacheable):
    """A value has no canonical encoding, so it cannot be part of a key or a recording."""


class Malformed(Unencodable):
    """Data that no encoder wrote, as after a slip in an edited recording."""


class Unsupported(Exception):
    """The installed version of a library lacks something that its adapter needs."""


class CompileForbidden(RuntimeError):
    """A compile was about to start under `no_compile()` or `KERNELCACHE_ON_COMPILE=error`.

    `op` names the function, and `reason` says why no entry served the call.
    """

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(op, reason)
        self.op = op
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"kernelcache: {self.op} would compile, which is forbidden here: {self.reason}. "
            "Cover this call in warm-up, or allow compiles."
        )


def cause(error: BaseException) -> str:
    """An exception in a few words."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    try:
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # the DSL's colours
        lines = [line.strip() for line in text.splitlines() if line.strip()]
    except Exception:
        lines = []
    return type(error).__name__ + (f": {lines[0]}" if lines else "")
