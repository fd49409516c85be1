"""A call that `kernelcache.instrument` reports under a name of the user's."""

from __future__ import annotations

from collections.abc import Callable

from kernelcache._engine.account import COST, Explanation
from kernelcache._engine.frame import Frame, Listener
from kernelcache._model import Totals
from kernelcache._model.reason import Cause, Outcome


class InstrumentedCall(Listener):
    """The frames in it become one event, under its name.

    It caches nothing. Where `key` gives None, the key of the last frame is used.
    """

    def __init__(self, op: str, dsl: str, key: Callable[[], str | None], totals: Totals) -> None:
        super().__init__(op, dsl, totals=totals)
        self.is_parent = False
        self._custom_key, self._said = key, Explanation()
        self.last: Frame | None = None

    def text(self) -> str:
        custom = self._custom_key()
        return custom if custom is not None else self.last.text() if self.last else ""

    def absorb(self, inner: Frame, outcome: Outcome, said: Explanation) -> None:
        account, self.last = self.account, inner
        if outcome is Outcome.ERROR:
            return  # the call's own end says whether it failed
        if inner.totals is self.totals:  # counted there, and again when this one ends
            self.totals.misses -= inner.account.compiled
            self.totals.hits -= not inner.account.compiled
        account.add(inner.account, outcome)
        if account.outcome is outcome:
            self._said, account.entry = said, inner.account.entry
        for phase, ms in inner.account.ms.items():
            account.ms[phase] += ms

    def otherwise(self, outcome: Outcome, why: str, counts: tuple[int, int] | None = None) -> None:
        """What happened if no frame of ours has said so. `counts` are another cache's totals."""
        account = self.account
        if account.outcome is None:
            account.outcome, self._said = outcome, Explanation(why, why and Cause.LIBRARY.value)
            account.compiled = COST[outcome] >= COST[Outcome.COMPILED]
            account.ms["compile"] = self.elapsed_ms() * account.compiled
        if counts is not None:
            self.totals.hits = counts[0] - (not account.compiled)
            self.totals.misses = counts[1] - account.compiled

    def explanation(self) -> Explanation:
        return self._said

    def _pass_on(self, outcome: Outcome, error: BaseException | None) -> None:
        """The frames in it have done that."""
