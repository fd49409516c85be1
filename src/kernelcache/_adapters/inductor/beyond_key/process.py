"""What the process adds to every graph: torch's switches, and the outside code that it holds."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kernelcache._adapters.inductor.beyond_key import (
    dispatcher,
    frameworks,
    held,
    patches,
    ranks,
    references,
    registered,
    switches,
)
from kernelcache._adapters.inductor.beyond_key.owners import home
from kernelcache.adapter import Tables, Uncacheable, collector_paused, digest

# What a compile itself has made of a state: a pass has counted its calls, or torch has copied a
# table. A process with hits makes no such change, so the state before it still counts.
_own_changes: dict[tuple[str, str], str] = {}
_by_op: dict[str, list[Any]] = {}


class State(str):
    """The digest of some outside code, with the strings in that code."""

    words: Collection[str] = ()


class Unreadable(str):
    """The state of code that may do anything. It is not complete, so nothing is stored under it."""

    why = ""


def state_of(name: str, code: list[Any]) -> str:
    state = _scanned(code)
    return _own_changes.get((name, state), state)


def excuse(name: str, code: list[Any], before: str) -> None:
    """Call it after a compile, with the state that `state_of` gave before."""
    _excuse(name, _scanned(code), before)


def _excuse(name: str, now: str, before: str) -> None:
    if now != before:
        _own_changes[name, now] = before


def _scanned(code: list[Any]) -> str:
    from kernelcache.adapter import PythonInputs

    known = [one for one in code if not isinstance(one, dispatcher.Unseen)]
    found = PythonInputs({"its code": known}, by_file=False, replace=frameworks.stand_in)
    try:
        for one in code:
            if isinstance(one, dispatcher.Unseen):
                raise Uncacheable(f"we cannot see the code of {one}")
        readable = State(digest([found.digest, found.parts(of_host=False)])[:32])
        readable.words = found.scan.strings
        return readable
    except Uncacheable as error:
        # What we did see keeps torch's own folder from serving a graph from before an edit.
        state = Unreadable(digest([found.digest, *map(_identity, code)])[:32])
        state.why = str(error)
        return state


def _identity(code: Any) -> str:
    if isinstance(code, str | dispatcher.Unseen):
        return str(code)
    bytecode = getattr(getattr(code, "__code__", None), "co_code", b"")
    return f"{home(code)} {getattr(code, '__qualname__', type(code).__name__)} {bytecode.hex()}"


class Process:
    """Its state now. `code` is the outside code by place."""

    def __init__(self) -> None:
        code, found = _look()
        states = {name: _own_changes.get((name, one), one) for name, one in found.items()}
        self.states = {name: state for name, state in states.items() if state}
        self.code = {name: each for name, each in code.items() if name in self.states}

    def excuse_changes(self) -> None:
        """Call it after a compile, or after loading one."""
        for name, now in _look()[1].items():
            _excuse(name, now, self.states.get(name, ""))


def filed_under(op: str = "") -> list[Any]:
    """The outside code that torch's tables held at the last look for a custom op, or for any."""
    return _by_op.get(op, []) if op else [one for each in _by_op.values() for one in each]


@collector_paused()
def _look() -> tuple[dict[str, list[Any]], dict[str, str]]:
    global _by_op
    states, options, changed = switches.states()
    code, _by_op = held.in_torch()
    kernels = dispatcher.kernels()
    unseen = {name: one for name, one in kernels.items() if isinstance(one, dispatcher.Unseen)}
    redefined = patches.definitions()
    code |= held.in_objects(options | kernels | redefined)
    code |= {name: [one] for name, one in unseen.items()}
    # What the user has put there may be one of torch's own functions.
    states |= {f"option {name}": references.outline(value) for name, value in options.items()}
    states |= {name: references.outline(kernel) for name, kernel in kernels.items()}
    states |= ranks.for_options(changed) | registered.patterns()
    states |= {name: _outline_of(parts) for name, parts in redefined.items()}
    # torch marks those of its other namespaces as it imports their modules.
    states["the set of ops with side effects"] = digest(registered.with_side_effects("aten"))[:32]
    states |= patches.rearranged()
    return code, states | {name: _scanned(each) for name, each in code.items()}


def _outline_of(values: Sequence[Any]) -> str:
    return digest([[Tables.text(one), references.outline(one)] for one in values])[:32]


def words_in(states: Iterable[str]) -> set[str]:
    return {word for state in states if isinstance(state, State) for word in state.words}


def unreadable_in(states: Mapping[str, str]) -> str:
    """Why nothing may be stored under these states, or ""."""
    found = ((name, state) for name, state in states.items() if isinstance(state, Unreadable))
    return next((f"{name} cannot be followed: {state.why}" for name, state in found), "")
