"""Reads the event files. A line that is torn, or is no event, is skipped."""

from __future__ import annotations

import calendar
import contextlib
import dataclasses
import heapq
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernelcache._model.event import CompileEvent
from kernelcache._reports import terminal
from kernelcache._reports.entries import folder
from kernelcache._store.local import listing
from kernelcache._store.local.directory import EVENTS, Directory


class Brief(NamedTuple):
    """The fields that are summed. `parse(line)` gives the rest."""

    time: float
    op: str
    dsl: str
    outcome: str
    compiled: bool
    reason: str
    wall_ms: float
    compile_ms: float
    wait_ms: float
    saved_ms: float
    trace_ms: float
    load_ms: float
    own_ms: float
    job: str
    in_layer: bool
    remote_failed: bool
    candidate: bool
    line: str


# The usual line, matched in a third of the time that parsing takes. Any other is parsed.
_USUAL = re.compile(
    r'\{"op":"<text>","dsl":"<text>","outcome":"<text>","compiled":(true|false),'
    r'"wall_ms":<number>,"key":"[^"]*","hits":[^"]*"misses":[^"]*"reason":"<text>",'
    r'"entry":"[^"]*","trace_ms":<number>,"compile_ms":<number>,"wait_ms":<number>,'
    r'"load_ms":<number>,"saved_ms":<number>,"time":<number>,"host":"[^"]*","pid":[^"]*'
    r'"rank":\w+(?:,"own_ms":<number>)?(?:,"job":"<text>")?(,"in_layer":true)?\}$'.replace(
        "<text>", r'([^"\\]*)'
    ).replace("<number>", r"([0-9]{1,11}\.[0-9]+)")
)
_TYPES: dict[str, tuple[type, ...]] = {
    "str": (str,),
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "float | None": (float, int),
    "int | None": (int, type(None)),
    "tuple[str, ...]": (list,),
}
_FIELDS = {field.name: _TYPES[str(field.type)] for field in dataclasses.fields(CompileEvent)}
_NUMBERS = [name for name, types in _FIELDS.items() if float in types]


def parse(line: str) -> CompileEvent | None:
    try:
        raw = json.loads(line)
        # A later release may write more fields.
        known: dict[str, Any] = {name: raw[name] for name in _FIELDS if name in raw}
        event = CompileEvent(**known)
    except (ValueError, TypeError, RecursionError):
        return None
    is_sound = all(type(value) in _FIELDS[name] for name, value in known.items()) and all(
        0 <= known.get(name, 0) < 1e11 for name in _NUMBERS
    )
    return event if is_sound else None


def in_file(path: str, since: float = 0.0, job: str | None = None) -> Iterator[Brief]:
    match, make = _USUAL.match, tuple.__new__
    # Writers may rename or trim the file meanwhile.
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if usual := match(line):
                (op, dsl, outcome, compiled, wall, reason, trace, spent, wait, load, saved, when,
                 own, label, in_layer) = usual.groups()  # fmt: skip
                fields = (float(when), op, dsl, outcome, compiled == "true", reason, float(wall),
                          float(spent), float(wait), float(saved), float(trace), float(load),
                          float(own or wall), label or "", bool(in_layer), False, False,
                          line)  # fmt: skip
            elif event := parse(line):
                own_ms = event.wall_ms if event.own_ms is None else event.own_ms
                fields = (event.time, event.op, event.dsl, event.outcome, event.compiled,
                          event.reason, event.wall_ms, event.compile_ms, event.wait_ms,
                          event.saved_ms, event.trace_ms, event.load_ms, own_ms, event.job,
                          event.in_layer, bool(event.remote_failure), event.candidate,
                          line)  # fmt: skip
            else:
                continue
            if fields[0] >= since and (job is None or fields[-5] == job):
                yield make(Brief, fields)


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
        self._count = count
        self._heap: list[Brief] = []
        # An earlier event would not be kept.
        self.threshold = 0.0

    def add(self, brief: Brief) -> None:
        if len(self._heap) < self._count:
            heapq.heappush(self._heap, brief)
        elif brief.time >= self.threshold:
            heapq.heappushpop(self._heap, brief)
            self.threshold = self._heap[0].time

    def events(self) -> list[CompileEvent]:
        """The earliest first."""
        return list(filter(None, (parse(brief.line) for brief in sorted(self._heap))))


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
