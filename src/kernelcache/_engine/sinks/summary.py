"""A line or two about the events of a whole run."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping

from kernelcache._model.event import TUNING, Outcome
from kernelcache._model.spent import Spent

# Less than this would be printed as 0.0 s.
_LEAST_MS = 50
_MOST_PARTS = 6
_PHASE_FIELDS = ("trace_ms", "compile_ms", "wait_ms", "load_ms")


def summarise(lines: Iterable[bytes]) -> str:
    counts: collections.Counter[str] = collections.Counter()
    by_compiler: dict[str, Spent] = collections.defaultdict(Spent)
    saved_ms = 0.0
    for line in lines:
        with contextlib.suppress(
            ValueError, KeyError, TypeError, ArithmeticError, RecursionError, AttributeError
        ):
            event = json.loads(line)
            outcome, compiled = event["outcome"], event["compiled"]
            if outcome != Outcome.TRACED:
                counts[
                    "error" if outcome == Outcome.ERROR else "compile" if compiled else "hit"
                ] += 1
            by_compiler[str(event.get("dsl"))].add(
                float(event.get("own_ms", event["wall_ms"])),
                *(float(event.get(name, 0)) for name in _PHASE_FIELDS),
                tuned=compiled and event.get("op", "").startswith(TUNING),
            )
            saved_ms += event["saved_ms"]

    def count(what: str) -> str:
        return f"{counts[what]} {what}{'' if counts[what] == 1 else 's'}"

    errors = f", {count('error')}" if counts["error"] else ""
    compiling = _seconds(Spent(by_compiler.values()).compile)
    return _where_time_went(by_compiler) + (
        f"kernelcache: {count('hit')}, {count('compile')} ({compiling}){errors}, "
        f"{_seconds(saved_ms)} saved"
    )


def _seconds(ms: float) -> str:
    return f"{ms / 1e3:.1f} s"


def _where_time_went(by_compiler: Mapping[str, Spent]) -> str:
    parts = {
        f"{dsl} {phase}": ms
        for dsl, spent in by_compiler.items()
        for phase, ms in spent.phases().items()
        if ms >= _LEAST_MS
    }
    if not parts:
        return ""
    total = Spent(by_compiler.values()).total
    shown = collections.Counter(parts).most_common(_MOST_PARTS)
    rest = total - sum(ms for _, ms in shown)
    said = [f"{name} {_seconds(ms)}" for name, ms in shown]
    said += [f"the rest {_seconds(rest)}"] if rest >= _LEAST_MS else []
    return f"kernelcache saw {_seconds(total)} spent: {', '.join(said)}\n"
