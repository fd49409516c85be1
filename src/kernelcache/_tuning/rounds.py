"""A shorter benchmark: all candidates briefly, and only the close ones in full.

That relies on steady timings. The noisier they are, as on a GPU that others use, the more
candidates are timed in full.
"""

from __future__ import annotations

import math
import statistics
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
# With two timings of one kernel further apart than this, a short look proves nothing.
_TOO_NOISY = 1.15


def _median(timing: Any) -> float:
    """A timing is a time, or its median followed by other quantiles."""
    return float(timing[0] if isinstance(timing, (list, tuple)) else timing)


def _quantiles(timing: Any) -> list[float]:
    return list(map(float, timing if isinstance(timing, (list, tuple)) else [timing]))


def _ratio(times: list[float]) -> float:
    """Of the longest to the shortest. A candidate that failed says nothing about noise."""
    times = [time for time in times if 0 < time < math.inf]
    return max(times) / min(times) if times else 1.0


class _Rounds:
    def __init__(self, measure: Callable[[list[int], float], list[Any]]) -> None:
        self._measure = measure
        # Each candidate's last timing with its effort, and all of its medians.
        self.found: dict[int, tuple[Any, float]] = {}
        self.medians: dict[int, list[float]] = {}
        self._spreads: list[float] = []

    def time(self, index: int) -> float:
        return _median(self.found[index][0])

    def ranked(self, some: list[int], effort: float) -> list[int]:
        """Times these, and returns those that ran, the fastest first."""
        for index, timing in zip(some, self._measure(some, effort), strict=True):
            self.found[index] = timing, effort
            self.medians.setdefault(index, []).append(_median(timing))
            self._spreads.append(_ratio(_quantiles(timing)))
        return sorted((index for index in some if math.isfinite(self.time(index))), key=self.time)

    def noise(self) -> float:
        """The factor by which a timing may be off, to judge by repeats and by the quantiles."""
        to_either_side = math.sqrt(statistics.median(self._spreads))
        return max(to_either_side, *map(_ratio, self.medians.values()))

    def doubtful(self, candidates: list[int]) -> list[int]:
        """Those of them that could still win, and have not been timed in full."""
        ran = [index for index in candidates if math.isfinite(self.time(index))]
        best, noise = min(map(self.time, ran), default=math.inf), self.noise()
        if noise > _TOO_NOISY:
            reach = math.inf
        elif noise > _CLOSER_MARGIN:
            reach = best * noise**3  # both timings may be off, and by more than we have seen
        else:
            reach = best  # one that was dropped leads if the finalists were lucky before
        in_full = [index for index in ran if self.found[index][1] == FULL]
        if noise <= _CLOSER_MARGIN and any(self.time(index) == best for index in in_full):
            return []
        return [index for index in ran if index not in in_full and self.time(index) <= reach]


def shortened(
    indices: list[int],
    measure: Callable[[list[int], float], list[Any]],
    kernel_of: Callable[[int], Hashable],
) -> dict[int, tuple[Any, float]]:
    """Each candidate's last timing and its effort. The best of them was taken in full.

    Of candidates that came to the same kernel, only one gets past the first round.
    """
    rounds = _Rounds(measure)
    found, order = rounds.found, rounds.ranked(indices, _BRIEF)
    alike: dict[Hashable, list[int]] = {}
    for index in order:
        alike.setdefault(kernel_of(index), []).append(index)
    others = {first: rest for first, *rest in alike.values()}
    limit = rounds.time(order[0]) * _BRIEF_MARGIN if order else 0
    left = [first for first in others if min(_quantiles(found[first][0])) <= limit]
    if len(left) <= _FINALISTS:
        # So few timings may agree with their repeats by chance, so near misses get a second look.
        reach = limit * _BRIEF_MARGIN if len(left) > 1 else math.inf
        near = [index for index in others if index not in left and rounds.time(index) <= reach]
        if near:
            rounds.ranked(near[:_FINALISTS], _BRIEF)
    else:
        order = rounds.ranked(left, _CLOSER)
        limit = rounds.time(order[0]) * _CLOSER_MARGIN if order else 0
        left = [index for index in order[:_FINALISTS] if rounds.time(index) <= limit]
    while left := left or rounds.doubtful(list(others)):
        rounds.ranked(left, FULL)
        left = []
    for first, rest in others.items():
        found.update(dict.fromkeys(rest, found[first]))
    return {index: found[index] for index in indices}
