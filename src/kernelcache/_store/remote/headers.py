"""Reads the headers of remote entries, and none of their payloads."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kernelcache._model.entry import Header, header_end, parse_header
from kernelcache._model.errors import BadEntry
from kernelcache._store.remote.backend import Backend, Listed

# Most headers are shorter. A longer one costs a second request.
_FIRST_READ = 2048


def read_starts(backend: Backend, items: Sequence[Listed]) -> list[bytes]:
    """Each entry up to the end of its header. One that has gone is empty."""
    starts = backend.get_starts([(item.address, min(item.size, _FIRST_READ)) for item in items])
    ends = {}
    for index, start in enumerate(starts):
        with contextlib.suppress(BadEntry):
            if header_end(start) > len(start):
                ends[index] = header_end(start)
    longer = backend.get_starts([(items[index].address, end) for index, end in ends.items()])
    for index, start in zip(ends, longer, strict=True):
        starts[index] = start
    return starts


def parsed(start: bytes) -> Header | None:
    """Unverified, and so only for display and for choosing. None if it is damaged."""
    try:
        return parse_header(start)[0]
    except BadEntry:
        return None
