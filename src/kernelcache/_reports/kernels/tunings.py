"""The candidates of a tuning, with the kernels that they compiled to."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any, NamedTuple

from kernelcache._model.entry import Entry
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.kernels.contents import PROBLEMS, contents_of
from kernelcache._reports.kernels.cubins import Resources
from kernelcache._tuning.tuner import CODEC, PAYLOAD, Table

_RESULT = "result"


class Ranked(NamedTuple):
    """A candidate. Its fields are those of `show --json`."""

    config: str
    ms: float | None
    is_winner: bool = False
    failure: str = ""
    entry: str = ""
    kernels: tuple[Resources, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "kernels": [kernel._asdict() for kernel in self.kernels]}

    @property
    def why(self) -> str:
        """A compiler may quote the source between its error's class and its last words."""
        lines = [line.strip() for line in self.failure.split("\n") if line.strip()]
        return " … ".join(lines[:1] + lines[1:][-1:])

    @property
    def time(self) -> str:
        if self.ms is None:
            return "failed" if self.failure else "not timed"
        return f"{self.ms * 1e3:.1f} µs" if self.ms < 1 else f"{self.ms:.3f} ms"


def is_tuning(entry: Entry) -> bool:
    return entry.header.codec == CODEC


def _ms(timing: Any) -> float | None:
    first = timing[0] if isinstance(timing, list) and timing else timing
    return float(first) if type(first) in (int, float) and 0 <= first < math.inf else None


def candidates_of(entry: Entry) -> list[Ranked]:
    """The fastest first. Raises ValueError or BadEntry."""
    try:
        found = _from_table(entry) if PAYLOAD in entry else _from_result(entry)
    except (LookupError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError("its candidates do not parse") from error
    return sorted(found, key=lambda one: (one.ms is None, bool(one.failure), one.ms or 0))


def _from_table(entry: Entry) -> list[Ranked]:
    table = Table.decode(entry.payload(PAYLOAD))
    return [
        Ranked(str(one.config), _ms(one.ms), i == table.winner, str(one.failure), str(one.entry))
        for i, one in enumerate(table.candidates)
    ]


def _from_result(entry: Entry) -> list[Ranked]:
    """Inductor and earlier releases store only the times, or only the winner."""
    result = json.loads(entry.payload(_RESULT))
    if isinstance(result, list):
        timed = {f"configuration {index + 1}": one for index, one in enumerate(result)}
    else:
        timed = result if isinstance(result, dict) else {}
    # A configuration's own numbers are whole.
    times = [one[0] if isinstance(one, list) and one else one for one in timed.values()]
    if not times or any(type(one) is not float for one in times):
        return [Ranked(json.dumps(result), None, is_winner=True)]
    best = min(times)
    return [
        Ranked(config, _ms(ms), ms == best, "" if math.isfinite(ms) else "it gave no time")
        for config, ms in zip(timed, times, strict=True)
    ]


def with_kernels(candidates: list[Ranked], catalogue: Catalogue) -> list[Ranked]:
    """A candidate whose entry has gone keeps its time."""

    def completed(one: Ranked) -> Ranked:
        with contextlib.suppress(*PROBLEMS):
            if entry := catalogue.result_with(one.entry):
                return one._replace(kernels=tuple(contents_of(entry, catalogue).kernels()))
        return one

    return list(map(completed, candidates))


def kernel_entry(entry: Entry, catalogue: Catalogue) -> tuple[Entry, str]:
    """The entry whose kernels stand for this one, and a note if that is a guess.

    That is where a shortcut leads, or a tuning's winner.
    """
    entry = catalogue.followed(entry) or entry
    if not is_tuning(entry):
        return entry, ""
    winner = next((one.entry for one in candidates_of(entry) if one.is_winner), "")
    if winner:
        return catalogue.result_with(winner) or entry, ""
    if newest := catalogue.kernel_tuned_by(entry.header):
        return newest, "The tuning does not name its winner's entry. This is its function's newest."
    return entry, ""
