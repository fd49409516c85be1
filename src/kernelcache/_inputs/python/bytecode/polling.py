"""Finds code that sleeps in a loop, which is how one rank waits for a file from another."""

from __future__ import annotations

import dis
import itertools
from collections import defaultdict
from types import CodeType

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# The next instruction does not follow these.
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_A", "JUMP_B", "JUMP_FORWARD")


def polls(code: CodeType) -> bool:
    if "sleep" not in code.co_names:
        return False
    # A jump backward is not enough: Python puts exception handlers last, and they jump back too.
    steps = list(listing := dis.Bytecode(code))
    after: dict[int, set[int]] = defaultdict(set)
    for step, following in itertools.zip_longest(steps, steps[1:]):
        if following and not step.opname.startswith(_ENDS):
            after[step.offset].add(following.offset)
        if step.opcode in _JUMPS:
            after[step.offset].add(step.argval)
    for handler in getattr(listing, "exception_entries", ()):  # jumps in Python 3.10
        after[handler.start].add(handler.target)
    return any(_leads_back(step.offset, after) for step in steps if step.argval == "sleep")


def _leads_back(start: int, after: dict[int, set[int]]) -> bool:
    seen: set[int] = set()
    pending = {start}
    while pending := set().union(*(after[one] for one in pending)) - seen:
        seen |= pending
    return start in seen
