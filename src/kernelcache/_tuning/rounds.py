"""A shorter benchmark: all candidates briefly, and only the close ones in full."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

from kernelcache._tuning.tuner import FULL

# Shares of the library's own benchmark. For Triton they are 5 and 25 ms, or about 40 and 200
# launches of a short kernel.
_BRIEF, _CLOSER = 0.04, 0.2
# A candidate is a clear loser if even its better launches take this much longer than the best.
_BRIEF_MARGIN = 1.2
# The second look is good to about 1%, so those that it drops would win by less than that.
_CLOSER_MARGIN, _FINALISTS = 1.04, 3


def median(timing: Any) -> float:
    """A timing is a time, or its median followed by other quantiles."""
    return float(timing[0] if isinstance(timing, (list, tuple)) else timing)


def _lowest(timing: Any) -> float:
    return float(min(timing) if isinstance(timing, (list, tuple)) else timing)


def shortened(
    indices: list[int],
    measure: Callable[[list[int], float], list[Any]],
    kernel_of: Callable[[int], Hashable],
) -> dict[int, tuple[Any, float]]:
    """Each candidate's last timing and its effort. The best of them was taken in full.

    Of candidates that came to the same kernel, only one gets past the first round.
    """
    found: dict[int, tuple[Any, float]] = {}

    def ranked(some: list[int], effort: float) -> list[int]:
        timings = measure(some, effort)
        found.update((i, (timing, effort)) for i, timing in zip(some, timings, strict=True))
        return sorted(filter(lambda i: math.isfinite(time(i)), some), key=time)

    def time(index: int) -> float:
        return median(found[index][0])

    order = ranked(indices, _BRIEF)
    same: dict[Hashable, list[int]] = {}
    for index in order:
        if _lowest(found[index][0]) <= time(order[0]) * _BRIEF_MARGIN:
            same.setdefault(kernel_of(index), []).append(index)
    left = [first for first, *_ in same.values()]
    if len(left) > _FINALISTS:
        order = ranked(left, _CLOSER)
        left = [i for i in order[:_FINALISTS] if time(i) <= time(order[0]) * _CLOSER_MARGIN]
    while left:
        ranked(left, FULL)
        for first, *others in same.values():
            found.update(dict.fromkeys(others, found[first]))
        # One that was dropped may now lead, if the finalists were lucky before.
        best = min(found, key=lambda i: (time(i), -found[i][1]))
        best = next((group[0] for group in same.values() if best in group), best)
        left = [best] if found[best][1] < FULL and math.isfinite(time(best)) else []
    return {index: found[index] for index in indices}
