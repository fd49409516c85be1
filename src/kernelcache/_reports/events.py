"""Reads the event files. A line that is torn, or is no event, is skipped."""

from __future__ import annotations

import calendar
import contextlib
import dataclasses
import functools
import heapq
import itertools
import json
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelcache._model.event import CompileEvent
from kernelcache._reports import old_events, terminal
from kernelcache._reports.entries import folder
from kernelcache._store.local import listing
from kernelcache._store.local.directory import EVENTS, Directory


class Brief(NamedTuple):
    """The fields that are summed. `event` gives the rest."""

    time: float
    op: str
    dsl: str
    outcome: str
    compiled: bool
    reason: str
    cause: str
    changed: Sequence[str]
    entry: str
    compile_ms: float
    wait_ms: float
    saved_ms: float
    trace_ms: float
    load_ms: float
    own_ms: float
    job: str
    in_layer: bool
    remote_failure: str
    candidate: bool
    fields: dict[str, Any]

    def event(self) -> CompileEvent:
        # A later release may write more fields.
        known = {name: value for name, value in self.fields.items() if name in _FIELDS}
        known["changed"] = tuple(known.get("changed", ()))
        return CompileEvent(**known)


_TYPES: dict[str, tuple[type, ...]] = {
    "str": (str,),
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "float | None": (float, int),
    "int | None": (int, type(None)),
    "tuple[str, ...]": (list,),
}
_DECLARED = dataclasses.fields(CompileEvent)
_FIELDS = {field.name: _TYPES[str(field.type)] for field in _DECLARED}
_DEFAULTS = {f.name: f.default for f in _DECLARED if f.default is not dataclasses.MISSING}
_numbers_in = operator.itemgetter(*(name for name, types in _FIELDS.items() if float in types))
_summed_in = operator.itemgetter(*Brief._fields[:-1])


@functools.lru_cache(maxsize=256)
def _is_an_event(names: tuple[str, ...], types: tuple[type, ...]) -> bool:
    """Millions of lines have a few shapes between them, so each shape is checked once."""
    is_complete = _FIELDS.keys() <= {*names, *_DEFAULTS}
    pairs = zip(names, types, strict=True)
    return is_complete and all(kind in _FIELDS.get(name, [kind]) for name, kind in pairs)


def _parse(line: bytes) -> Brief | None:
    try:
        raw = json.loads(line.decode())
        if not _is_an_event(tuple(raw), tuple(map(type, raw.values()))):
            return None
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    fields = {**_DEFAULTS, "own_ms": raw["wall_ms"], **raw}
    for number in _numbers_in(fields):
        if not 0 <= number < 1e11:
            return None
    if fields["changed"] and set(map(type, fields["changed"])) != {str}:
        return None
    if fields["reason"] and not fields["cause"]:
        fields["cause"], fields["changed"] = old_events.cause_in(fields["reason"])
    return Brief._make((*_summed_in(fields), raw))


def in_file(path: str, since: float = 0.0, job: str | None = None) -> Iterator[Brief]:
    # Writers may rename or trim the file meanwhile.
    with contextlib.suppress(OSError), open(path, "rb") as lines:
        for brief in map(_parse, lines):
            if brief and brief.time >= since and job in (None, brief.job):
                yield brief


def _end(file: listing.File) -> float:
    """No event in the file is later. The day in its name covers a file server's slow clock."""
    try:
        return max(file.used, calendar.timegm(time.strptime(file.name[:10], "%Y-%m-%d")) + 86400)
    except ValueError:
        return float("inf")


def files(directory: Directory, since: float) -> Iterator[listing.File]:
    """The latest first."""
    found = listing.files_in(
        directory, [name for name in listing.folders(directory) if name == EVENTS]
    )
    wanted = [file for file in found if file.kind == EVENTS and _end(file) >= since]
    return terminal.progress(sorted(wanted, key=_end, reverse=True), "Reading events")


def read(directory: Directory, since: float = 0.0, job: str | None = None) -> Iterator[Brief]:
    """In no order."""
    for file in files(directory, since):
        yield from in_file(folder.path_of(directory, file), since, job)


class Latest:
    """Keeps the latest `count` of the events that it is given."""

    def __init__(self, count: int) -> None:
        self._count, self._order = count, itertools.count()
        self._heap: list[tuple[float, int, Brief]] = []
        # An earlier event would not be kept.
        self.threshold = 0.0

    def add(self, brief: Brief) -> None:
        if len(self._heap) < self._count:
            heapq.heappush(self._heap, (brief.time, next(self._order), brief))
        elif brief.time >= self.threshold:
            heapq.heappushpop(self._heap, (brief.time, next(self._order), brief))
            self.threshold = self._heap[0][0]

    def events(self) -> list[CompileEvent]:
        """The earliest first."""
        return [brief.event() for _, _, brief in sorted(self._heap)]


def latest(
    directory: Directory,
    count: int,
    wanted: Callable[[Brief], bool],
    since: float = 0.0,
    job: str | None = None,
) -> list[CompileEvent]:
    kept = Latest(count)
    for file in files(directory, since):
        if _end(file) >= kept.threshold:
            for brief in filter(wanted, in_file(folder.path_of(directory, file), since, job)):
                kept.add(brief)
    return kept.events()
