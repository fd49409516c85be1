"""Turns a finished scan into its memo. `memo` follows the plan that is made here."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from kernelcache._host import environment, functions, releases
from kernelcache._inputs.files import packages
from kernelcache._inputs.process import ProcessInputs
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.guards import (
    ATTRIBUTE,
    EQUAL,
    FIXED,
    ONCE,
    SAME,
    TUPLE,
    VIEWS,
    Guards,
    Read,
)
from kernelcache._inputs.python.memo import KNOWN, PLAIN, TYPE, USUAL, Strings, fingerprint
from kernelcache._inputs.python.reachable import PythonInputs
from kernelcache._model import MISSING, pattern

# The type of constant that `functions.ordered_code` must replace before marshal can have it.
_UNMARSHALLED = (
    frozenset if sys.version_info < (3, 11) else slice if sys.version_info >= (3, 14) else None
)
_CALLS = (ONCE, EQUAL, SAME)
_STRING = pattern(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_SCALARS = PLAIN - {bytes, CodeType}


def memo_of(found: PythonInputs, roots: Sequence[object]) -> dict[str, Any] | None:
    """None if another process could not repeat all that the scan looked at."""
    scan = found.scan
    if scan.uncacheable or not scan.guards.is_complete or releases.untested("scan"):
        return None
    scan.guards.once(packages.users_among, tuple(packages.asked))
    planner = _Planner([*scan.guards.reads(), *scan.file_guards.reads()])
    plan = planner.plan(roots)
    arguments = _without_secrets(found.arguments, planner.plain)
    if arguments is None or not planner.has_reached(scan.objects()):
        return None
    return {
        "digest": found.digest,
        "arguments": arguments,
        "traces": found.traces,
        "has_project_code": found.has_project_code,
        "packages": scan.packages,
        "dsls": [dsl.__name__ for dsl in found.dsls],
        "names": ProcessInputs.telling(scan.names),
        "strings": " ".join(sorted(map(Strings.token, scan.strings))),
        "unimported": [name for name, path in scan.unimported.items() if path is not None],
        "files": [
            (path, None if state is None or state.is_racy else tuple(state), content, is_loaded)
            for path, (state, content, is_loaded) in scan.files.items()
        ],
        "plan": plan,
    }


def _without_secrets(arguments: dict[str, str], plain: list[Any]) -> dict[str, list[Any]] | None:
    """Each text in pieces. A string that may be a secret is given by its place in `plain`."""
    redact, split = environment.redactor().constant, {}
    places: dict[str, tuple[int, ...]] = {}
    for name, text in arguments.items():
        pieces: list[Any] = [text]
        if redact(text) != text:
            places = places or dict(_strings_in(plain, ()))
            pieces = [places.get(piece, piece) for piece in _STRING.split(text)]
            rest = "".join(piece for piece in pieces if type(piece) is str)
            if redact(rest) != rest:
                return None
        split[name] = pieces
    return split


def _strings_in(values: Sequence[Any], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    for index, value in enumerate(values):
        if type(value) is str:
            yield repr(value), (*above, index)
        elif type(value) is tuple:
            yield from _strings_in(value, (*above, index))


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is CodeType and _UNMARSHALLED is not None:
        return not any(_has_unmarshalled(code.co_consts) for code in bytecode.nested(value))
    return kind in PLAIN or (kind is tuple and _holds_scalars(value))


def _has_unmarshalled(constants: tuple[Any, ...]) -> bool:
    kinds = set(map(type, constants))
    inner = (each for each in constants if type(each) is tuple)
    return _UNMARSHALLED in kinds or (tuple in kinds and any(map(_has_unmarshalled, inner)))


def _holds_scalars(items: tuple[Any, ...]) -> bool:
    """Not bytes, for marshal would take an array with the same content for them."""
    return all(type(i) in _SCALARS or (type(i) is tuple and _holds_scalars(i)) for i in items)


class _Planner:
    def __init__(self, reads: list[Read]) -> None:
        self._places = {id(thing): place for place, thing in enumerate(KNOWN)}
        self._things: list[Any] = list(KNOWN)
        # The plain values of all rounds so far.
        self.plain: list[Any] = []
        # The reads that are not yet in the plan, by the id of their owner.
        self._waiting: dict[int, list[Read]] = defaultdict(list)
        # Answers that were compared by value, so that their contents count.
        self._answers: set[int] = set()
        for how, owner, what, values in reads:
            if how in _CALLS and _is_plain(owner):
                owner, what = MISSING, (what[0], (owner, *what[1]))
            if how == EQUAL:
                self._answers.update(map(id, values))
            if not _is_plain(owner):
                self._waiting[id(owner)].append((how, owner, what, values))
        self._owners = set(self._waiting)
        # One read of each usual type brings it into the plan. The fingerprint covers the others.
        self._usual_kinds: set[int] = set()

    def has_reached(self, things: list[Any]) -> bool:
        """A scan that came upon anything else has looked in some way that is not on record."""
        return not self._waiting and all(id(t) in self._places or _is_plain(t) for t in things)

    def plan(self, roots: Sequence[object]) -> list[Any]:
        rounds: list[Any] = []
        steps: list[Any] = []
        found, new = list(roots), [MISSING, sys.modules]
        while found:
            known = len(self._things)
            rounds.append((steps, *self._sort_out(found)))
            steps, found = self._steps([*new, *self._things[known:]])
            new = []
        return rounds

    def _sort_out(self, found: list[Any]) -> tuple[Any, ...]:
        """Sorts a round's results into plain values, new objects and objects seen before.

        Returns a mask for each sort, the places of the objects seen before, and a fingerprint.
        """
        is_plain, is_new, is_old = (bytearray(len(found)) for _ in range(3))
        values, places, known = [], [], len(self._things)
        for index, value in enumerate(found):
            if (place := self._places.get(id(value))) is not None:
                is_old[index] = 1
                places.append(place)
                continue
            if _is_plain(value):
                is_plain[index] = 1
                values.append(value)
            if not is_plain[index] or type(value) is CodeType:  # code is too large to hash twice
                is_new[index] = 1
                self._places[id(value)] = len(self._things)
                self._things.append(value)
        self.plain += values
        masks = map(bytes, (is_plain, is_new, is_old))
        return (*masks, places, fingerprint(values, self._things[known:]))

    def _steps(self, owners: list[Any]) -> tuple[list[Any], list[Any]]:
        """The next round: its steps, and what they gave in this process."""
        by_kind: dict[str, dict[tuple[int, Any], Any]] = defaultdict(dict)
        for owner in owners:
            usual = () if owner is MISSING or owner is sys.modules else self._usual(owner)
            for how, _, what, values in (*usual, *self._waiting.pop(id(owner), ())):
                by_kind[how].setdefault((self._places[id(owner)], what), values)
        for read in by_kind.get(ATTRIBUTE, ()):
            by_kind[FIXED].pop(read, None)
        steps: list[Any] = []
        found: list[Any] = []
        for how, reads in by_kind.items():
            places: list[Any] = [place for place, _ in reads]
            names = [] if how in VIEWS or how == TYPE else [what for _, what in reads]
            if how in _CALLS:
                places = [place or None for place in places]
                names = [(sys.intern(f.__module__), f.__name__, args) for f, args in names]
            elif how in VIEWS:
                found.append(tuple(map(len, reads.values())))
            steps.append((how, places, names))
            found += [value for values in reads.values() for value in values]
        return steps, found

    def _usual(self, thing: Any) -> Iterator[Read]:
        """What the scan takes from any object of a kind, with no record of its own."""
        kind, guards = type(thing), Guards()
        if id(kind) not in USUAL or id(kind) not in self._usual_kinds:
            self._usual_kinds.add(id(kind))
            yield TYPE, thing, None, (kind,)
        if kind is FunctionType:
            for name in ("__module__", "__qualname__", "__name__", "__globals__"):
                guards.fixed(thing, name)
            if id(thing.__dict__) in self._owners:
                for name in ("__dict__", "__closure__", "__code__", "__defaults__"):
                    guards.fixed(thing, name)
        elif issubclass(kind, type):
            guards.once(internals.name_of, thing)
            if id(internals.class_dict(thing)) in self._owners:
                guards.once(internals.class_dict, thing)
        elif issubclass(kind, ModuleType):
            guards.fixed(thing, "__dict__")
        elif kind is dict and "__name__" in thing and id(thing) not in self._answers:
            guards.item(thing, "__name__")
        elif issubclass(kind, tuple):
            yield TUPLE, thing, None, VIEWS[TUPLE](thing)
        elif kind is CodeType and not _is_plain(thing):
            guards.once(functions.ordered_code, thing)
        elif id(thing) in self._answers and kind in (dict, list):
            guards.mapping(thing) if kind is dict else guards.contents(thing)
        yield from guards.reads()
