"""Where the time of many events went. `stats`, `report` and `run --summary` all sum it here."""

from __future__ import annotations

from collections.abc import Iterable

PHASES = ("trace", "compile", "tune", "wait", "load", "other")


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
