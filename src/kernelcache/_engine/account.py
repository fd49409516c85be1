"""What has happened in one frame so far: the facts that its event reports."""

from __future__ import annotations

from typing import NamedTuple

from kernelcache._model.outcome import Outcome
from kernelcache._model.reason import Cause, Reason

# When one call makes several compiles, its event tells of the costliest outcome.
COST = {outcome: cost for cost, outcome in enumerate(Outcome)}


class Explanation(NamedTuple):
    """An event's fields `reason`, `cause` and `changed`."""

    text: str = ""
    cause: str = ""
    changed: tuple[str, ...] = ()


class Account:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.compiled = self.timed_out = self.in_layer = False
        self.reason: Reason | None = None
        # Whether `reason` is why a shortcut missed, and not why a compiler ran.
        self.lost_shortcut = False
        # Whether its error is stored like a result, so that a recording is to ask for it too.
        self.has_known_failure = False
        # The digest of its entry, and what was wrong with the remote when it missed.
        self.entry = self.trouble = ""
        self.ms = {"trace": 0.0, "compile": 0.0, "wait": 0.0, "load": 0.0}
        # What the entries that it found had cost to compile.
        self.found_ms = 0.0
        # For each of them: when its compile ended, and how long it took.
        self.made: list[tuple[float, float]] = []

    def reached(self, outcome: Outcome) -> None:
        if self.outcome is None or COST[outcome] > COST[self.outcome]:
            self.outcome = outcome

    def forget_hit(self) -> None:
        self.outcome, self.found_ms, self.made, self.entry = None, 0.0, [], ""

    def add(self, inner: Account, outcome: Outcome) -> None:
        """A frame inside this one has ended with that outcome."""
        self.reached(outcome)
        self.compiled |= inner.compiled
        self.in_layer |= inner.in_layer
        self.found_ms += inner.found_ms
        self.made += inner.made

    def explanation(self, refusal: Reason | None) -> Explanation:
        """Why it missed, and then why its result was not stored."""
        reason, missed = self.reason, str(self.reason or "")
        if reason and self.lost_shortcut and not self.compiled:
            if reason.cause is not Cause.FIRST:
                missed = f"traced again: {missed}"
            elif refusal:  # every call is the first, and the refusal says why
                reason, missed = None, ""
            else:
                missed = "traced: first call with this key"
        if (first := reason or refusal) is None:
            return Explanation()
        said = dict.fromkeys(filter(None, [missed, self.trouble, str(refusal or "")]))
        changed = tuple(change.name for change in first.changes)
        return Explanation("; ".join(said), first.cause.value, changed)
