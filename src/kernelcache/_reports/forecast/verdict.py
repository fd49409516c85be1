"""Which entries of a bundle or a folder will miss in this environment, and why."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kernelcache._engine.compile import MANIFEST
from kernelcache._model.entry import RESULT, SHORTCUT, SOURCES, Entry
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._reports import terminal, words
from kernelcache._reports.entries import tiers
from kernelcache._reports.forecast import manifests
from kernelcache._reports.forecast.host import Doubt, Host
from kernelcache._store.signing import Keys

_NEVER_CHECKED = "the job's own code, files, arguments and variables"
# A manifest may lead to a shortcut, and that to a result.
_MAX_LINKS = 2


class Misses(NamedTuple):
    """Entries that miss for one cause. With `traces_only`, their shortcuts do, and they hit."""

    cause: str
    traces_only: bool
    entries: int
    cost_ms: float
    functions: list[str]

    def __str__(self) -> str:
        effect = " to trace again" if self.traces_only else ""
        count = words.counted(self.entries, "entry")
        return f"{count} ({words.duration(self.cost_ms)}{effect}): {self.cause}"


class Forecast(NamedTuple):
    entries: int
    misses: list[Misses]
    unchecked: list[str]

    @property
    def fitting(self) -> int:
        return self.entries - sum(group.entries for group in self.misses)

    def as_dict(self) -> dict[str, Any]:
        misses = [group._asdict() for group in self.misses]
        return {**self._asdict(), "fitting": self.fitting, "misses": misses}

    def __str__(self) -> str:
        if not self.entries:
            return "it holds no entries"
        return f"{self.fitting:,} of {words.counted(self.entries, 'entry')} can be used here"


class _Checked(NamedTuple):
    """What we keep of an entry. `cause` is empty if it fits."""

    kind: str
    op: str
    cost_ms: float
    points_to: Address | None
    cause: str


def check(among: Sequence[tiers.Tier], host: Host, keys: Keys) -> Forecast:
    checked: dict[Address, _Checked] = {}
    unchecked: dict[str, None] = {}
    # A library's kernels mostly read the same headers.
    of_manifest = functools.lru_cache(16)(lambda data: manifests.doubts(data, host))
    for stored in terminal.progress(tiers.listed(among), "Checking"):
        try:
            entry = Entry(stored.tier.get(stored.address) or b"", stored.address)
            header = entry.header
            if header.kind == SOURCES:  # no hit depends on it
                continue
            doubts = [Doubt(f"it {said}")] if (said := keys.objection(entry)) else []
            if not doubts and header.kind in (RESULT, SHORTCUT):
                doubts += host.doubts(header)
                # Other files follow from another version, and would only bury that cause.
                if MANIFEST in entry and not any(doubt.is_miss for doubt in doubts):
                    doubts += of_manifest(entry.payload(MANIFEST))
        except (BadEntry, OSError) as error:
            why = cause(error) if isinstance(error, OSError) else error
            checked[stored.address] = _Checked(RESULT, "", 0.0, None, f"it is damaged: {why}")
            continue
        unchecked |= dict.fromkeys(doubt.text for doubt in doubts if not doubt.is_miss)
        why = "; ".join(dict.fromkeys(doubt.text for doubt in doubts if doubt.is_miss))
        checked[stored.address] = _Checked(
            header.kind, header.op, header.cost_ms, header.points_to, why
        )
    results = _with_their_links(checked)
    return Forecast(len(results), _grouped(results.values()), [*unchecked, _NEVER_CHECKED])


def _with_their_links(checked: dict[Address, _Checked]) -> dict[Address, list[_Checked]]:
    """Each result, followed by the shortcuts and manifests that lead to it."""
    found = {address: [one] for address, one in checked.items() if one.kind == RESULT}
    for one in checked.values():
        address = one.points_to
        for _ in range(_MAX_LINKS):
            if address in found:
                found[address].append(one)
                break
            address = checked[address].points_to if address in checked else None
    return found


def _grouped(results: Iterable[list[_Checked]]) -> list[Misses]:
    """The costliest first. A shortcut's cost includes its result's."""
    groups = collections.defaultdict(list)
    for result, *links in results:
        if failing := next((one for one in (result, *links) if one.cause), None):
            traces_only = failing.kind == SHORTCUT
            cost_ms = max(one.cost_ms for one in (result, *links)) - result.cost_ms * traces_only
            groups[failing.cause, traces_only].append((failing.op, cost_ms))
    found = [
        Misses(*key, len(own), round(sum(ms for _, ms in own), 1), sorted({op for op, _ in own}))
        for key, own in groups.items()
    ]
    return sorted(found, key=lambda group: -group.cost_ms)
