"""A few lines about the events of a whole run."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from kernelcache._engine.account import Saved
from kernelcache._model.reason import TUNING, Outcome
from kernelcache._model.spent import PHASE_WORDS, START_PARTS, Spent, Starts

# Less than this would be printed as 0.0 s.
_LEAST_MS = 50
_MOST_PARTS = 6
_PHASE_FIELDS = ("trace_ms", "compile_ms", "wait_ms", "load_ms")


class RunSummary:
    """`began` is when the command was started, in seconds since the epoch, if that is known."""

    def __init__(self, lines: Iterable[bytes], began: float | None = None) -> None:
        self._began, self._starts, self._saved = began, Starts(), Saved()
        self._counts: collections.Counter[str] = collections.Counter()
        self._by_compiler: dict[str, Spent] = collections.defaultdict(Spent)
        self.saved_ms = 0.0
        for line in lines:
            with contextlib.suppress(  # a torn line, or one that is no event
                ValueError, KeyError, TypeError, ArithmeticError, RecursionError, AttributeError
            ):
                self._add(json.loads(line))

    def _add(self, event: dict[str, Any]) -> None:
        outcome, compiled = event["outcome"], event["compiled"]
        if outcome != Outcome.TRACED:
            kind = "error" if outcome == Outcome.ERROR else "compile" if compiled else "hit"
            self._counts[kind] += 1
        self._by_compiler[str(event.get("dsl"))].add(
            float(event.get("own_ms", event["wall_ms"])),
            *(float(event.get(name, 0)) for name in _PHASE_FIELDS),
            tuned=compiled and event.get("op", "").startswith(TUNING),
        )
        self._starts.add(event)
        saved_ms = float(event["saved_ms"])
        if "made_at" in event:  # ranks that hit the same entry save its time once
            saved_ms = min(saved_ms, self._saved.add(event["made_at"], event.get("cost_ms", 0)))
        self.saved_ms += saved_ms

    def start(self) -> dict[str, float]:
        """Milliseconds up to the last lookup of the process that spent most on lookups."""
        busiest = max(self._starts.by_process.values(), key=lambda one: one.own_ms, default=None)
        if busiest is None:
            return {}
        launch = max(busiest.started - self._began, 0) * 1e3 if self._began else 0.0
        return {"launch": launch, **busiest.parts()}

    def __str__(self) -> str:
        def count(what: str) -> str:
            return f"{self._counts[what]} {what}{'' if self._counts[what] == 1 else 's'}"

        errors = f", {count('error')}" if self._counts["error"] else ""
        compiling = _seconds(Spent(self._by_compiler.values()).compile)
        return (
            f"{_the_start(self.start())}{_where_time_went(self._by_compiler)}"
            f"kernelcache: {count('hit')}, {count('compile')} ({compiling}){errors}, "
            f"{_seconds(self.saved_ms)} saved"
        )


def summarise(lines: Iterable[bytes]) -> str:
    return str(RunSummary(lines))


def _the_start(parts: Mapping[str, float]) -> str:
    said = [f"{START_PARTS[name]} {_seconds(ms)}" for name, ms in parts.items() if ms >= _LEAST_MS]
    total = _seconds(sum(parts.values()))
    return f"kernelcache saw {total} up to the last lookup: {', '.join(said)}\n" if said else ""


def _seconds(ms: float) -> str:
    return f"{ms / 1e3:.1f} s"


def _where_time_went(by_compiler: Mapping[str, Spent]) -> str:
    parts = {
        f"{dsl} {PHASE_WORDS[phase]}": ms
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
