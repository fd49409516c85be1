"""Where the time of many events went. `stats`, `report` and `run --summary` all sum it here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

PHASES = ("trace", "compile", "tune", "wait", "load", "other")
# What is left of a lookup is the work on its key, and on storing its result.
PHASE_WORDS = {phase: phase for phase in PHASES} | {"other": "key and store"}
START_PARTS = {
    "launch": "launching the process",
    "imports": "imports",
    "lookups": "compilers and the cache",
    "program": "the program's own work",
}


class Spent:
    """Milliseconds by phase. Each moment of a process is in one phase of one event."""

    __slots__ = (*PHASES, "total")

    def __init__(self, parts: Iterable[Spent] = ()) -> None:
        self.trace = self.compile = self.tune = self.wait = self.load = self.other = 0.0
        self.total = 0.0
        for part in parts:
            for name in self.__slots__:
                setattr(self, name, getattr(self, name) + getattr(part, name))

    def add(
        self, own: float, trace: float, compile: float, wait: float, load: float, *, tuned: bool
    ) -> None:
        """One event. Where it shared its time with others, each phase shrinks alike."""
        named = trace + compile + wait + load
        share = own / named if named > own else 1.0
        self.total += own
        self.trace += trace * share
        self.compile += compile * share
        self.wait += wait * share
        self.load += load * share
        if named < own and tuned:
            self.tune += own - named
        elif named < own:
            self.other += own - named

    def phases(self) -> dict[str, float]:
        return {phase: getattr(self, phase) for phase in PHASES}


class Start:
    """One process, from its beginning to the end of its last event."""

    def __init__(self, host: str, pid: int, rank: int | None, started: float) -> None:
        self.host, self.pid, self.rank, self.started = host, pid, rank, started
        self.wall_ms = self.imports_ms = self.own_ms = 0.0

    def parts(self) -> dict[str, float]:
        """They add up to `wall_ms`, even where threads have compiled side by side."""
        imports = min(self.imports_ms, self.wall_ms)
        lookups = min(self.own_ms, self.wall_ms - imports)
        return {"imports": imports, "lookups": lookups, "program": self.wall_ms - imports - lookups}


class Starts:
    def __init__(self) -> None:
        self.by_process: dict[object, Start] = {}

    def add(self, event: Mapping[str, Any]) -> None:
        """`event` is as `as_dict` gives it."""
        if started := float(event.get("started", 0)):
            host, pid = event["host"], event["pid"]
            if (start := self.by_process.get((host, pid, started))) is None:
                start = Start(host, pid, event.get("rank"), started)
                self.by_process[host, pid, started] = start
            start.wall_ms = max(start.wall_ms, (event["time"] - started) * 1e3)
            start.imports_ms = max(start.imports_ms, float(event.get("imports_ms", 0)))
            start.own_ms += float(event.get("own_ms", 0))
