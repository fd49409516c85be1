"""One line about the events of a whole run."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterable


def summarise(lines: Iterable[bytes]) -> str:
    counts: collections.Counter[str] = collections.Counter()
    compile_ms = saved_ms = 0.0
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            event = json.loads(line)
            is_error = event["outcome"] == "error"
            counts["error" if is_error else "compile" if event["compiled"] else "hit"] += 1
            compile_ms += event["wall_ms"] if event["compiled"] else 0
            saved_ms += event["saved_ms"]

    def count(what: str) -> str:
        return f"{counts[what]} {what}{'' if counts[what] == 1 else 's'}"

    errors = f", {count('error')}" if counts["error"] else ""
    return (
        f"kernelcache: {count('hit')}, {count('compile')} ({compile_ms / 1e3:.1f} s){errors}, "
        f"{saved_ms / 1e3:.1f} s saved"
    )
