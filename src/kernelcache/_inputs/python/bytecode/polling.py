"""Finds loops in which one rank may wait for a file from another.

Such a loop sleeps, or it looks at files until a condition holds. A search through a list is none.
The ways to look are too many to list, so in doubt any loop that calls something may be one.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import CodeType

from kernelcache._inputs.python.bytecode import uses

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMING = {*dis.hasname, *dis.hasfree, *dis.haslocal}
# The next instruction does not follow these.
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_A", "JUMP_B", "JUMP_FORWARD")
_LOOKS = {
    *("exists", "lexists", "is_file", "isfile", "is_dir", "isdir", "is_symlink", "islink"),
    *("listdir", "scandir", "iterdir", "walk", "glob", "iglob", "rglob", "readlink", "access"),
    *("stat", "lstat", "getsize", "getmtime", "open", "read_text", "read_bytes"),
}
# Beside one of these, a `for` loop may count attempts.
_COUNTS = {"range", "count", "repeat", "cycle", "iter"}
_PAUSES = {"sleep", "wait", "acquire", "select", "poll"}
# Among a loop's names, it stands for any call.
_CALL = "()"

_Graph = dict[int, set[int]]


def polls(codes: Collection[CodeType], *, in_doubt: bool = False) -> bool:
    own = [code for code in codes if "-packages/" not in code.co_filename]
    if in_doubt and any(_may_retry(code) for code in own):
        return True
    looks, retries = _with_helpers(_LOOKS, own), _with_helpers(_PAUSES, own) | _COUNTS
    sleeps = _with_helpers({"sleep"}, own)
    own_looking = {*own} if any(_names(code) & _LOOKS for code in own) else ()
    for code in codes:
        names = _names(code)
        # A variable that is called may hold a function that looks.
        called = _called_variables(code) if code in own_looking else set()
        if not (called or names & looks or names & sleeps):
            continue
        if code.co_name in names and names & _LOOKS and names & _PAUSES:
            return True  # it calls itself
        for words, is_for, ends_early in _loops(code):
            looks_again = (words & looks or words & called) and (not is_for or names & retries)
            if "sleep" in words or (ends_early and (looks_again or words & sleeps)):
                return True
    return False


@functools.lru_cache(maxsize=4096)
def _may_retry(code: CodeType) -> bool:
    """Whether it repeats a call until a condition holds."""
    counts = _names(code) & (_COUNTS | _PAUSES)
    loops = _loops(code)
    return any(ends and _CALL in words and (counts or not is_for) for words, is_for, ends in loops)


def _names(code: CodeType) -> set[str]:
    """With those of its lambdas and comprehensions."""
    inner = (one for one in code.co_consts if type(one) is CodeType)
    return {*code.co_names, *code.co_freevars}.union(*map(_names, inner))


def _called_variables(code: CodeType) -> set[str]:
    calls = (use.operand for use in uses.in_code(code) if use.arguments is not None)
    return {one.chain[0] for one in calls if one.scope == uses.LOCAL and len(one.chain) == 1}


def _with_helpers(words: set[str], codes: list[CodeType]) -> set[str]:
    """Adds the names of the functions that use one of the words, also through each other."""
    found, named = set(words), [(code.co_name, _names(code)) for code in codes]
    while more := {name for name, names in named if names & found} - found:
        found |= more
    return found


def _loops(code: CodeType) -> Iterator[tuple[set[str], bool, bool]]:
    """Of each loop: its names, whether it is a `for`, and whether it can stop at a condition."""
    steps, after = _flow(code)
    before: _Graph = defaultdict(set)
    for start, ends in after.items():
        for end in ends:
            before[end].add(start)
    returning = _reached({at for at, step in steps.items() if "RETURN_" in step.opname}, before)
    # A jump backward is not enough: Python puts exception handlers last, and they jump back too.
    for head in sorted({end for start in after for end in after[start] if end < start}):
        # It does not go around an outer loop, which starts earlier.
        inside = _reached(after[head], after, head) & _reached({head}, before, head)
        if head not in inside:
            continue
        words: set[str] = set()
        ends_early = False
        for step in map(steps.__getitem__, inside):
            if step.opcode in _NAMING:  # newer Pythons load two variables at once
                words.update(step.argval if type(step.argval) is tuple else [step.argval])
            words.update(_names(step.argval) if type(step.argval) is CodeType else ())
            words.update([_CALL] if step.opname.startswith("CALL") else ())
            is_exit = step.opname != "FOR_ITER" and (after[step.offset] - inside) & returning
            ends_early |= bool(is_exit) or step.opname == "YIELD_VALUE"
        first = next(at for at in sorted(inside) if steps[at].opname != "EXTENDED_ARG")
        yield words, steps[first].opname == "FOR_ITER", ends_early


def _flow(code: CodeType) -> tuple[dict[int, dis.Instruction], _Graph]:
    """The instructions by offset, and which can follow each."""
    steps = list(listing := dis.Bytecode(code))
    after: _Graph = defaultdict(set)
    for step, following in itertools.zip_longest(steps, steps[1:]):
        if following and not step.opname.startswith(_ENDS):
            after[step.offset].add(following.offset)
        if step.opcode in _JUMPS:
            after[step.offset].add(step.argval)
        if step.opname == "SETUP_FINALLY":  # Python 3.10's `try`, which has no table of handlers
            for one in (one for one in steps if step.offset < one.offset < step.argval):
                after[one.offset].update([step.argval] if one.opname.startswith("CALL") else ())
    for handler in getattr(listing, "exception_entries", ()):
        for step in (one for one in steps if handler.start <= one.offset < handler.end):
            after[step.offset].add(handler.target)
    return {step.offset: step for step in steps}, after


def _reached(starts: set[int], edges: _Graph, lowest: int = 0) -> set[int]:
    seen: set[int] = set()
    pending = starts
    while pending := {at for at in pending - seen if at >= lowest}:
        seen |= pending
        pending = set().union(*(edges.get(at, ()) for at in pending))
    return seen
