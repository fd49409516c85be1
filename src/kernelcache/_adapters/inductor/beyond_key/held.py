"""Finds the outside code that torch holds, and so may call in a compile.

We do not list the places where code can be registered. We follow every reference from torch's
modules, through classes, tables, objects and closures, and list only the places that are harmless.
That is some 100,000 objects, so a later look visits only the tables that have changed.
"""

from __future__ import annotations

import atexit
import collections
import gc
import sys
import threading
import types
from collections.abc import Iterable, Mapping
from gc import is_tracked
from typing import Any, NamedTuple

import torch

from kernelcache._adapters.inductor.beyond_key import patches, references, registered
from kernelcache._adapters.inductor.beyond_key.owners import (
    FOLDER,
    home,
    is_custom,
    is_outside,
    op_name,
)
from kernelcache._adapters.inductor.beyond_key.references import is_harmless, is_namespace, name_of

# A value, the step that led to it (or None), and its key or name there.
_Step = tuple[Any, Any, Any]
# How many tables are compared in one call. More would mean more to visit again after a change.
_GROUP = 16


class Held(NamedTuple):
    """Outside code by the name of its place. What is filed under a custom op counts with that."""

    places: dict[str, list[Any]]
    by_op: dict[str, list[Any]]


class _Search:
    """It does not enter what is in `known` again."""

    def __init__(self, known: Mapping[int, object] | None = None) -> None:
        # torch's own objects by id. Holding one keeps its id.
        self.seen: dict[int, object] = {}
        self._known = known
        # By the id of what holds them: the steps to outside code, and torch's own misplaced things.
        self._outside: dict[int, list[_Step]] = {}
        self._patched: dict[int, dict[str, list[Any]]] = {}
        self._groups: list[tuple[list[_Step], list[Any]]] = []
        self._contents: list[int] = []
        # What these hold belongs to one thread, and often to one compile.
        self.thread_locals: list[_Step] = []

    def visit(self, steps: Iterable[_Step]) -> None:
        """Breadth first, so that a place is named by the shortest way to it."""
        queue, new = collections.deque(steps), []
        while queue:
            found = self._look_into(queue.popleft())
            queue += found
            new += found
        if self._known is None:
            self._watch(new)

    def add(self, roots: list[_Step]) -> None:
        self.seen.update({id(root[0]): root[0] for root in roots})
        self._watch(roots)
        self.visit(roots)

    def _watch(self, steps: list[_Step]) -> None:
        parts = [(one, references.mutable_part(one[0])) for one in steps]
        parts = [one for one in parts if one[1] is not None]
        for start in range(0, len(parts), _GROUP):
            group, tables = map(list, zip(*parts[start : start + _GROUP], strict=True))
            self._groups.append((group, tables))
            self._contents.append(_contents(tables))

    def visit_changed(self) -> None:
        now = [_contents(tables) for _, tables in self._groups]
        pairs = zip(self._groups, self._contents, now, strict=True)
        changed = [step for (group, _), old, new in pairs if old != new for step in group]
        self._contents = now
        self.visit(changed)

    def _look_into(self, step: _Step) -> list[_Step]:
        owner, seen, known = step[0], self.seen, self._known or ()
        prefix = f"{name_of(owner)}." if is_namespace(owner) else ""
        if prefix:
            self._patched[id(owner)] = patches.of_torchs_own(owner)
        entered: list[_Step] = []
        outside = [(value, step, key) for key, value in registered.by_others(owner, step[2])]
        for key, value in references.items(owner):
            kind = type(value)
            # The collector does not track an empty dict, in which code may yet be registered.
            if not is_tracked(value) and (kind is not dict or references.is_for_data(key)):
                continue
            if (number := id(value)) in seen or number in known:
                continue
            # Most are plain functions of torch's.
            is_plain = kind is types.FunctionType and value.__closure__ is None
            if kind is types.BuiltinFunctionType and not value.__module__:
                continue
            if is_plain and value.__code__.co_filename.startswith(FOLDER):
                seen[number] = value
                continue
            if prefix and ((key[:2] == "__" and not callable(value)) or is_harmless(prefix + key)):
                continue
            if (not prefix and _counts_elsewhere(key)) or issubclass(kind, types.ModuleType):
                continue
            if is_outside(where := home(value)):
                if not op_name(value) and not (prefix and patches.is_imported(value, owner)):
                    outside.append((value, step, key))
            elif references.is_entered(value, where):
                seen[number] = value
                is_apart = self._known is None and issubclass(kind, threading.local)
                (self.thread_locals if is_apart else entered).append((value, step, key))
            elif kind is types.FunctionType:
                seen[number] = value
        if outside or id(owner) in self._outside:
            self._outside[id(owner)] = outside
        return entered

    def is_whole(self) -> bool:
        """False if something that led to outside code has been taken out of its table."""
        for _, step, _ in (one for each in self._outside.values() for one in each):
            while step[1] is not None:
                value, step, _ = step
                if not any(one is value for _, one in references.items(step[0])):
                    return False
        return True

    def add_to(self, found: Held) -> Held:
        for patched in filter(None, self._patched.values()):
            found.places.update({name: list(parts) for name, parts in patched.items()})
        for each in self._outside.values():
            for step in each:
                _note(step, found)
        return found


def _contents(tables: list[Any]) -> int:
    return hash(tuple(map(id, gc.get_referents(*tables))))


def _counts_elsewhere(key: object) -> bool:
    """An entry for an outside type, or for a custom op's name, counts with that type or op."""
    if type(key) is str:
        return is_custom(key)
    return issubclass(type(key), type) and is_outside(home(key))


_torch, _lock = _Search(), threading.RLock()


def in_torch() -> Held:
    global _torch
    with _lock:
        try:
            _torch.visit_changed()
            if not _torch.is_whole():
                _torch = _Search()
            _torch.add([root for root in _roots() if id(root[0]) not in _torch.seen])
        except BaseException:
            _torch = _Search()  # it has marked objects as seen that it never looked into
            raise
        (of_thread := _Search(_torch.seen)).visit(_torch.thread_locals)
        return of_thread.add_to(_torch.add_to(Held({}, {})))


@atexit.register
def _forget() -> None:
    """Or each of Python's garbage collections at exit would go through all that we hold."""
    global _torch
    if _lock.acquire(blocking=False):
        _torch = _Search()
        _lock.release()


def _roots() -> list[_Step]:
    names = sorted(filter(references.takes_part, list(sys.modules)))
    modules = [one for one in map(sys.modules.get, names) if type(one) is types.ModuleType]
    operators = [(vars(getattr(torch.ops, name)), None, name) for name in ("aten", "prims")]
    return [*((module, None, "") for module in modules), *operators]


def in_objects(named: Mapping[str, object]) -> dict[str, list[Any]]:
    """The outside code that these lead to, other than through torch's modules."""
    (search := _Search(_torch.seen)).visit([(dict(named), None, "")])
    places, by_op = search.add_to(Held({}, {}))
    return places | by_op


def _note(step: _Step, found: Held) -> None:
    way = [step]  # from the nearest module or class
    while way[0][1] is not None and not is_namespace(way[0][1][0]):
        way.insert(0, way[0][1])
    (_, namespace, root), parts, names = way[0], [step[0]], []
    # How it was registered, such as the pattern that it replaces, is in the objects around it.
    for value, _, _ in reversed(way[:-1]):
        if issubclass(type(value), dict | list):
            break
        parts.append(references.outline(value))
    for value, above, key in way[1:]:
        if issubclass(type(above[0]), dict):
            keys = key if type(key) is tuple else (key,)
            names += [op_name(one) or one for one in keys if op_name(one) or type(one) is str]
            parts += [str(one) for one in keys if op_name(one)]
        elif above is way[0] and type(key) is int and references.takes_part(home(value)):
            names.append(str(key))  # such as which of the passes holds a pattern
    if custom := next(filter(is_custom, names), ""):
        found.by_op.setdefault(custom, []).extend([*parts, root])
        return
    # Many modules import one table, so its name is given without any of theirs.
    if namespace is not None and not any(issubclass(type(one[0]), dict | list) for one in way):
        root = f"{name_of(namespace[0])}.{root}"
    found.places.setdefault(" ".join(filter(None, [root, *names])), []).extend(parts)
