"""The few exceptions that cross module boundaries."""


class BadEntry(Exception):
    """Stored bytes are damaged, or an entry exceeds a limit. Always a miss with a reason."""


class Unencodable(Exception):
    """A value has no canonical encoding, so it cannot be part of a key."""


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
