"""Lookups inside a call that `kernelcache.instrument` reports under a name of the user's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelcache._engine.lookup import COST, Lookup, launch, listener
from kernelcache._model.event import Outcome
from kernelcache._model.fast_path import Totals


class InstrumentedCall(Lookup):
    """Around an instrumented call: the lookups in it become one event, under its name.

    It caches nothing. Where `key` gives None, the key of the last lookup is used.
    """

    def __init__(self, op: str, dsl: str, key: Callable[[], str | None], totals: Totals) -> None:
        super().__init__(op, dsl, self._readable_key, totals)
        self._custom_key = key
        self.last: Lookup | None = None

    def _readable_key(self) -> str:
        custom = self._custom_key()
        return custom if custom is not None else self.last.text() if self.last else ""

    def absorb(self, lookup: Lookup, outcome: Outcome, reason: str) -> None:
        self.last = lookup
        if outcome is Outcome.ERROR:
            return  # the call's own end says whether it failed
        if lookup.totals is self.totals:  # counted there, and again when this one ends
            self.totals.misses -= lookup.compiled
            self.totals.hits -= not lookup.compiled
        self.reached(outcome)
        if self.outcome is outcome:
            self.reason, self.entry = reason, lookup.entry
        self.compiled |= lookup.compiled
        self.in_layer |= lookup.in_layer
        self.found_ms += lookup.found_ms
        for phase, ms in lookup.ms.items():
            self.ms[phase] += ms

    def otherwise(
        self, outcome: Outcome, reason: str, counts: tuple[int, int] | None = None
    ) -> None:
        """What happened if no lookup of ours has said so. `counts` are another cache's totals."""
        if self.outcome is None:
            self.outcome, self.reason = outcome, reason
            self.compiled = COST[outcome] >= COST[Outcome.COMPILED]
            self.ms["compile"] = self.elapsed_ms() * self.compiled
        if counts is not None:
            self.totals.hits = counts[0] - (not self.compiled)
            self.totals.misses = counts[1] - self.compiled

    def __enter__(self) -> InstrumentedCall:
        self._tokens = (listener.set(self), self.clock.start())
        return self

    def _pass_on(self, outcome: Outcome, error: BaseException | None) -> None:
        """The lookups in it have done that."""


def lookup_for(
    function: object, op: str, dsl: str, text: Callable[[], str] | None = None, **options: Any
) -> Lookup:
    """A lookup for `function`, named after the instrumented launch that it is part of, if any."""
    instrument, args, kwargs = launch.get() or (None, (), {})
    if instrument is None or not instrument.owns(function):
        return Lookup(op, dsl, text, **options)
    lookup = Lookup(instrument.op, instrument.dsl, text, instrument.count_hits(), **options)
    usual = lookup.text
    lookup.text = lambda: usual() if (own := instrument.key(args, kwargs)) is None else own
    return lookup
