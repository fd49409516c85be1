"""Reads the events that version 0.1.0 stored. They have no `cause`, only that version's words."""

from __future__ import annotations

import functools
import re

from kernelcache._model.reason import Cause

_CHANGE = re.compile(r"(argument \S+) .*|(?!the )(.+?) (?:was .*, now .*|changed|is (?:now )?\w+)")


@functools.lru_cache(maxsize=1024)
def cause_in(reason: str) -> tuple[str, tuple[str, ...]]:
    """The fields `cause` and `changed`. Of the causes, the statistics need only these two."""
    if reason.startswith("first compile"):
        return Cause.FIRST.value, ()
    matches = filter(None, map(_CHANGE.fullmatch, reason.split("; ")))
    changed = tuple(match[1] or match[2] for match in matches)
    return Cause.CHANGED.value if changed else "", changed
