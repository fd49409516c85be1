"""Sums events, in all and for each function."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

from kernelcache._model.key import ARGUMENT
from kernelcache._model.reason import TUNING, Cause, Outcome
from kernelcache._model.spent import PHASE_WORDS, PHASES, Spent
from kernelcache._reports.events import Brief
from kernelcache._reports.words import duration

# A second compile is a second shape. A third starts to look like a habit.
MIN_RECOMPILES = 2
# Bounds memory where every reason is different.
_MAX_CAUSES = 100

_HITS = (Outcome.DISK_HIT.value, Outcome.REMOTE_HIT.value, Outcome.WAITED.value)
LAYER_HIT = "layer_hit"


def _blamed(event: Brief) -> list[str]:
    """The inputs that changed, as `argument n` or `quack/utils.py`, or else the reason."""
    return [name.removeprefix("file ") for name in event.changed] or [event.reason or "unknown"]


class FunctionSums:
    def __init__(self, op: str, dsl: str) -> None:
        self.op, self.dsl = op, dsl
        self.outcomes: dict[str, int] = collections.defaultdict(int)
        self.causes: dict[str, int] = collections.defaultdict(int)
        self.compiled = self.recompiled = 0
        self.spent, self.saved_ms = Spent(), 0.0

    @property
    def hits(self) -> int:
        return sum(self.outcomes.get(outcome, 0) for outcome in _HITS)

    def blamed(self) -> str:
        return max(self.causes, key=self.causes.__getitem__, default="unknown")

    def as_dict(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "dsl": self.dsl,
            **_sums([self]),
        }


def _sums(functions: Collection[FunctionSums]) -> dict[str, Any]:
    spent = Spent(function.spent for function in functions)
    times = {"wall": spent.total, **spent.phases(), "saved": sum(f.saved_ms for f in functions)}
    return {
        "compiled": sum(function.compiled for function in functions),
        "hits": sum(function.hits for function in functions),
        **{f"{name}_ms": round(ms, 3) for name, ms in times.items()},
    }


class Summary:
    def __init__(self) -> None:
        self._functions: dict[str, FunctionSums] = {}
        # By outcome or LAYER_HIT, and by whether the hit needed a trace.
        self.hits: dict[tuple[str, bool], int] = collections.defaultdict(int)
        self.remote_failures = 0

    def add(self, event: Brief) -> None:
        op, outcome, compiled = event.op, event.outcome, event.compiled
        function = self._functions.get(op)
        if function is None:
            function = self._functions[op] = FunctionSums(op, event.dsl)
        function.outcomes[outcome] += 1
        times = (event.own_ms, event.trace_ms, event.compile_ms, event.wait_ms, event.load_ms)
        function.spent.add(*times, tuned=compiled and op.startswith(TUNING))
        function.saved_ms += event.saved_ms
        self.remote_failures += bool(event.remote_failure)
        if outcome in _HITS:
            self.hits[LAYER_HIT if event.in_layer else outcome, event.trace_ms > 0] += 1
        if compiled:
            function.dsl = event.dsl
            function.compiled += 1
            if not (event.candidate or event.cause == Cause.FIRST):
                function.recompiled += 1
                for cause in _blamed(event):
                    if cause in function.causes or len(function.causes) < _MAX_CAUSES:
                        function.causes[cause] += 1

    def costliest(self) -> list[FunctionSums]:
        return sorted(self._functions.values(), key=lambda function: -function.spent.total)

    def compilers(self) -> list[dict[str, Any]]:
        """The sums for each `dsl`, the costliest first."""
        groups: dict[str, list[FunctionSums]] = {}
        for function in self._functions.values():
            groups.setdefault(function.dsl, []).append(function)
        found = [{"dsl": dsl, **_sums(functions)} for dsl, functions in groups.items()]
        return sorted(found, key=lambda sums: -sums["wall_ms"])

    def recompiling(self) -> list[FunctionSums]:
        found = [function for function in self.costliest() if function.recompiled >= MIN_RECOMPILES]
        return sorted(found, key=lambda function: -function.recompiled)

    def totals(self) -> dict[str, Any]:
        functions = self._functions.values()

        def count(outcome: Outcome) -> int:
            return sum(function.outcomes.get(outcome.value, 0) for function in functions)

        sums = _sums(functions)
        compiled, hits = sums.pop("compiled"), sums.pop("hits")
        return {
            "compiled": compiled,
            "disk_hits": count(Outcome.DISK_HIT),
            "remote_hits": count(Outcome.REMOTE_HIT),
            "waited": count(Outcome.WAITED),
            "lock_timeouts": count(Outcome.LOCK_TIMEOUT),
            "uncacheable": count(Outcome.UNCACHEABLE),
            "errors": count(Outcome.ERROR),
            "layer_hits": sum(n for (tier, _), n in self.hits.items() if tier == LAYER_HIT),
            "shortcut_hits": sum(n for (_, traced), n in self.hits.items() if not traced),
            "traced_hits": sum(n for (_, traced), n in self.hits.items() if traced),
            "remote_failures": self.remote_failures,
            "hit_rate": round(hits / (hits + compiled), 4) if hits + compiled else None,
            **sums,
        }

    def time_table(self) -> tuple[list[str], list[list[str]]]:
        """Titles, and a row for each compiler and for the total. Empty phases are left out."""
        total = {"dsl": "total", **_sums(self._functions.values())}
        phases = [phase for phase in PHASES if total[f"{phase}_ms"]]
        rows = [
            [
                sums["dsl"],
                *(f"{sums[name]:,}" for name in ("compiled", "hits")),
                *(duration(ms) if (ms := sums[f"{p}_ms"]) else "" for p in (*phases, "wall")),
            ]
            for sums in (*self.compilers(), total)
        ]
        return [
            "compiler",
            "compiles",
            "hits",
            *(PHASE_WORDS[phase] for phase in phases),
            "spent",
        ], rows

    def as_dict(self) -> dict[str, Any]:
        return {
            **self.totals(),
            "compilers": self.compilers(),
            "functions": [function.as_dict() for function in self.costliest()],
            "recompiling": [_recompiling(function) for function in self.recompiling()],
        }


def _recompiling(function: FunctionSums) -> dict[str, Any]:
    cause = function.blamed()
    return {
        "op": function.op,
        "compiled": function.compiled,
        "cause": cause,
        "argument": cause.removeprefix(ARGUMENT) if cause.startswith(ARGUMENT) else None,
    }
