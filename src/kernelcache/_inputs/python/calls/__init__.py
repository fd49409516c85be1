"""Judges the calls that scanned code makes outside itself while it runs.

A pure one needs nothing. A question's answer goes into the manifest. Any other forbids a shortcut.
Much that is reachable never runs, so a doubtful name counts only if its line does.
"""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from inspect import CO_OPTIMIZED
from types import FrameType, ModuleType
from typing import Any

from kernelcache._inputs import kinds
from kernelcache._inputs.files import packages
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.observe import libraries
from kernelcache._inputs.observe.observations import Observation, memo_reads
from kernelcache._inputs.python import bytecode, known
from kernelcache._inputs.python.bytecode import uses
from kernelcache._inputs.python.bytecode.uses import COMPUTED, CONSTANT, GLOBAL, Operand, Use
from kernelcache._inputs.python.calls import lines
from kernelcache._inputs.python.calls.reach import (
    ASK_BY_NAME,
    Reach,
    attributes_of,
    follow,
    is_dict_key,
    is_open,
    static_attribute,
)
from kernelcache._inputs.python.known import Sort, Verdict
from kernelcache._inputs.python.scan import Definition, Scan
from kernelcache._model import MISSING

_THREADS = ("Thread", "Timer", "start_new_thread")
_SEEN_WHOLE = (type(None), int, float, complex, str, bytes, os.PathLike)


@contextlib.contextmanager
def watching(scan: Scan, observation: Observation, tracers: Collection[str] = ()) -> Iterator[None]:
    """Around a block that is observed. Calls into the packages in `tracers` are being traced."""
    judge = None
    with observation.noting():
        judge = None if scan.uncacheable else _Judge(scan, observation, tracers)
    if judge is None:
        yield
        return
    listener = lines.LineListener(judge.choose, judge.report)
    listener.is_complete = not _may_run_unheard(scan)
    is_worth_it = listener.is_complete and judge.reach.needs_watching()
    try:
        with lines.listening(listener) if is_worth_it else contextlib.nullcontext():
            yield
    finally:
        with observation.noting():
            judge.finish(saw_all=listener.is_complete)


def _may_run_unheard(scan: Scan) -> bool:
    """Whether scanned code may run in a fork, or on a thread whose lines are not reported."""
    names = scan.names
    if "fork" in names or "ProcessPoolExecutor" in names:
        return True
    if any(name.startswith("multiprocessing") for name in names):
        return True
    has_threads = not (names.isdisjoint(_THREADS) or names.isdisjoint(("threading", "_thread")))
    return not lines.SEES_ALL_THREADS and (has_threads or scan.has_pool or scan.has_queue)


class _Judge:
    def __init__(self, scan: Scan, observation: Observation, tracers: Collection[str]) -> None:
        self._scan, self._observation, self._tracers = scan, observation, tracers
        self.reach = Reach(scan, tracers, scan.definitions)
        self._uses: dict[tuple[int, int], list[Use]] = defaultdict(list)
        # Chains that were not there yet when their line began, such as `numpy.random.rand`.
        self._later: dict[tuple[int, bytecode.Chain], Any] = {}
        # Code with an import whose name is used on the same line, where no frame shows it yet.
        self._importing: dict[int, Definition] = {}
        self._import_lines: set[tuple[int, int]] = set()
        self._unseen: list[str] = []
        self._natives: set[str] = set()
        self._native_calls = 0
        # A line may run a million times. These are the verdicts that have been noted, and the uses
        # that have been judged, each with the object that it started from.
        self._noted: set[Verdict] = set()
        self._judged: dict[tuple[int, int], Callable[[], object]] = {}

    def choose(self, frame: FrameType) -> set[int]:
        """The lines of the frame's code on which something doubtful may be called."""
        code, reach = frame.f_code, self.reach
        if packages.opaque(str(frame.f_globals.get("__name__"))):
            return set()
        if not self._scan.may_run(frame, self._observation.evaluated):
            return set()
        imports = uses.imported_in(code)
        reach.variables.update(imports)
        self._import_lines.update((id(code), line) for line in imports.values())
        chosen = set()
        for use in uses.in_code(code):
            is_imported_here = use.operand.scope == COMPUTED and use.line in imports.values()
            if is_imported_here or self._is_doubtful(use, frame):
                self._uses[id(code), use.line].append(use)
                chosen.add(use.line)
        return chosen

    def _is_doubtful(self, use: Use, frame: FrameType) -> bool:
        reach, (scope, chain, _) = self.reach, use.operand
        attributes = chain if scope == COMPUTED else chain[1:]
        if any(word in reach.methods or word in reach.in_modules for word in attributes):
            return True
        if scope == COMPUTED:
            return False
        if is_dict_key(frame.f_code, chain):
            return False
        if _is_variable(use.operand, frame):
            return chain[0] in reach.variables
        value, path, _ = follow(_root(use.operand, frame), chain[1:])
        if value is MISSING or value is getattr or is_open(value):
            return True
        return reach.matters(known.of(value, path))

    def report(self, frame: FrameType) -> bool:
        """A chosen line is about to run. Returns whether the shortcut is already forbidden."""
        for use in self._uses[id(frame.f_code), frame.f_lineno]:
            scope, chain, _ = use.operand
            if scope == COMPUTED:
                self._by_name(chain, use, frame, is_on_any=True)
                if (id(frame.f_code), frame.f_lineno) in self._import_lines:
                    parsed = bytecode.parse(frame.f_code)
                    self._importing[id(parsed)] = Definition(parsed, frame.f_globals, {})
            elif (root := _root(use.operand, frame)) is getattr and use.arguments:
                self._getattr(use, frame)
            elif _is_variable(use.operand, frame) and not (
                chain[0] in self.reach.variables or is_open(root)
            ):  # what it holds was judged where the code got it
                self._by_name(chain[1:], use, frame, is_on_any=False)
            elif self._judged.get((id(use), id(root)), object)() is not root:
                natives = self._native_calls
                self._chain(root, chain[1:], use, frame)
                if natives == self._native_calls:  # whose arguments may differ next time
                    self._judged[id(use), id(root)] = _reference(root)
        return any(verdict.sort is Sort.UNKNOWN for verdict in self._noted)

    def _chain(self, root: Any, chain: bytecode.Chain, use: Use, frame: FrameType) -> None:
        value, path, rest = follow(root, chain)
        if value is MISSING and chain:
            self._later[id(root), chain] = root
        elif (verdict := self.reach.of_registry(value)) is not None:
            self._note(verdict)
        elif is_open(value):
            if use.given_to not in ASK_BY_NAME:
                self._handed(value)
        elif (verdict := known.of(value, path)) is not None:
            self.reach.add_methods(value, verdict)
            is_only_named = verdict.sort is Sort.TYPE and (rest or use.arguments is None)
            if not (is_only_named or (verdict.sort is Sort.NATIVE and rest)):
                self._note(verdict, _values(use, frame))
        self._by_name(rest, use, frame, is_on_any=False)

    def _by_name(self, rest: bytecode.Chain, use: Use, frame: FrameType, is_on_any: bool) -> None:
        """Attributes of objects that are not known. Unless `is_on_any`, the first is no module."""
        for index, word in enumerate(rest):
            in_module = self.reach.in_modules.get(word) if is_on_any or index else None
            for verdict in filter(None, (self.reach.methods.get(word), in_module)):
                self._note(verdict, _values(use, frame) if index == len(rest) - 1 else None)

    def _getattr(self, use: Use, frame: FrameType) -> None:
        owner, word = [*(_values(use, frame) or ()), MISSING][:2]
        if type(word) is str and (is_open(owner) or known.holds_settings(owner)):
            self._chain(owner, (word,), use._replace(arguments=None, given_to=""), frame)
        elif is_open(owner):
            self._note(Verdict(Sort.UNKNOWN, f"a computed attribute of {owner.__name__}"))

    def _handed(self, module: ModuleType) -> None:
        """A module goes into a variable. If that was not foreseen, no line was chosen for it."""
        if id(module) not in self.reach.modules:
            for _, verdict in attributes_of(module, self.reach.attribute_names):
                self._note(verdict)

    def _note(self, verdict: Verdict, arguments: list[Any] | None = None) -> None:
        if verdict in self._noted or not self.reach.matters(verdict):
            return
        sort, name, asks = verdict
        if sort is Sort.NATIVE:
            self._native_calls += 1
            if name not in self._natives and not packages.opaque(name):
                self._natives.add(name)
                libraries.called(self._observation, name)
            given = None if arguments is None else _flat(arguments)
            if given is not None:
                libraries.given(self._observation, given)
                return
        self._noted.add(verdict)
        with self._observation.noting() as found:
            if sort is Sort.QUESTION:
                found.add(kinds.ANSWER, asks, f"the answer of {asks}")
                for memo in self._observation.memos:  # any may ask it later, and keep the answer
                    memo_reads.setdefault(memo, Manifest()).include(found)
            elif sort is Sort.SETTING:
                found.untracked.append(
                    f"it calls {name}, which cannot be asked in advance; import its module "
                    "beforehand, and call it by its name"
                )
            elif sort is Sort.NATIVE:
                self._unseen.append(name)
            else:
                found.untracked.append(f"it calls {name}, which may read what we cannot see")

    def finish(self, *, saw_all: bool) -> None:
        """Unless it `saw_all` the lines that ran, all that is reachable counts."""
        scan, reach = self._scan, self.reach
        verdicts = set(reach.held)
        for (_, chain), root in self._later.items():
            value, path, _ = follow(root, chain)
            verdicts.add(
                reach.of_registry(value, path) or known.of(value, path) or _absent(value, path)
            )
        if self._importing or not saw_all:
            # Its modules have been imported by now.
            definitions = [*scan.definitions] if not saw_all else [*self._importing.values()]
            for name, parsed in scan.unimported_code.items() if not saw_all else ():
                if isinstance(module := sys.modules.get(name), ModuleType):
                    definitions.append(Definition(parsed, vars(module), {}))
            late = Reach(scan, self._tracers, definitions, only_imports=saw_all)
            verdicts |= {*late.named, *late.in_modules.values()}
            verdicts |= set() if saw_all else {*late.methods.values(), *late.by_getattr}
        for verdict in sorted(verdicts, key=lambda verdict: verdict.name):
            self._note(verdict)
        if self._unseen and not self._observation.manifest.is_declared:
            with self._observation.noting() as found:
                found.untracked.append(
                    f"it calls {self._unseen[0]}, native code whose arguments cannot be seen (pass "
                    "it plain variables, or name what it reads with kernelcache.depends_on)"
                )


def _reference(thing: object) -> Callable[[], object]:
    """A weak one if it can be, since the code may count on the object's end."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing


def _absent(value: object, path: str) -> Verdict:
    """For an attribute that is not in its module's dict even after the call."""
    module = path.rpartition(".")[0]
    is_computed = "__getattr__" in getattr(sys.modules.get(module), "__dict__", ())
    is_unknown = value is MISSING and is_computed and not known.is_all_pure(module)
    return Verdict(Sort.UNKNOWN if is_unknown else Sort.PURE, path)


def _is_variable(operand: Operand, frame: FrameType) -> bool:
    """Whether it starts at a function's own variable, which may differ each time."""
    return operand.scope != GLOBAL and bool(frame.f_code.co_flags & CO_OPTIMIZED)


def _root(operand: Operand, frame: FrameType) -> Any:
    name = operand.chain[0]
    if operand.scope != GLOBAL:
        if name in (variables := frame.f_locals):
            return variables[name]
        if _is_variable(operand, frame):
            return MISSING
    return frame.f_globals.get(name, frame.f_builtins.get(name, MISSING))


def _values(use: Use, frame: FrameType) -> list[Any] | None:
    """Of its arguments, with MISSING for one that is computed. None unless it is called."""

    def value(operand: Operand) -> Any:
        if operand.scope in (CONSTANT, COMPUTED):
            return operand.value if operand.scope == CONSTANT else MISSING
        return static_attribute(_root(operand, frame), operand.chain[1:])

    return None if use.arguments is None else list(map(value, use.arguments))


def _flat(values: Collection[Any]) -> list[Any] | None:
    """Without their containers. None if one may hold a path where we cannot see it."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in (tuple, list, dict):
            inner = _flat([*value, *value.values()] if kind is dict else value)
            if inner is None:
                return None
            found += inner
        elif issubclass(kind, _SEEN_WHOLE):
            found.append(value)
        elif kind.__module__.partition(".")[0] not in ("numpy", "torch"):
            verdict = known.of(kind)
            if verdict is None or verdict.sort is not Sort.NATIVE:  # or else it is a handle
                return None
    return found
