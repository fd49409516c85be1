"""Where a call's inputs come from: this process's last scan, a memo, or a new scan."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from kernelcache._host.collector import collector_paused
from kernelcache._host.messages import tolerated
from kernelcache._inputs.python import memo
from kernelcache._inputs.python.memo import Findings

if TYPE_CHECKING:
    from kernelcache._inputs.python.reachable import PythonInputs

# A scan is kept for each function and each set of functions and classes passed to it.
MAX_KEPT = 256

kept: dict[object, Findings] = {}
# A scan holds the program's globals, which must be free to end and close their files.
atexit.register(kept.clear)
# The memos that this process has tried. If one has failed or served, it is no use again.
_tried: set[str] = set()


class Scans:
    """The scans from one call's roots. `identity` is equal for the same roots in this process."""

    def __init__(
        self,
        roots: Sequence[object],
        identity: object,
        find_dsls: Callable[[Collection[str]], Sequence[Any]],
    ) -> None:
        self._roots, self._identity, self._find_dsls = roots, identity, find_dsls
        self._fresh: PythonInputs | None = None

    def quickest(self, subject: Callable[[], str] | None) -> Findings:
        """Enough for a lookup. With no `subject`, no memo is used.

        `subject` gives the same text for roots that are likely to be alike in another process.
        """
        known = kept.get(self._identity)
        if known is not None and known.hold():
            return known
        name = subject and memo.name_for(subject())
        if not name or name in _tried:
            return self.fresh()
        _tried.add(name)
        if recalled := memo.recall(name, self._roots, self._find_dsls):
            return self._keep(recalled)
        from kernelcache._inputs.python import plan

        found = self.fresh()
        with tolerated("keep the memo of a scan"), collector_paused():
            if planned := plan.memo_of(found, self._roots):
                memo.write(name, planned)
        return found

    def fresh(self) -> PythonInputs:
        """A scan made for this very call, since a wrong entry would outlive this process."""
        if self._fresh is None:
            self._fresh = found = self.new()
            kept.pop(self._identity, None)
            if not found.is_weak:
                self._keep(found)
        return self._fresh

    def new(self) -> PythonInputs:
        from kernelcache._inputs.python.reachable import PythonInputs

        named = {f"root {index}": root for index, root in enumerate(self._roots)}
        return PythonInputs(named, self._find_dsls)

    def _keep(self, found: Findings) -> Findings:
        if len(kept) >= MAX_KEPT:
            kept.clear()
        if self._identity is not None:
            kept[self._identity] = found
        return found
