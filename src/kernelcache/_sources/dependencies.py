"""Everything that a call depends on apart from its arguments, as parts of a key."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernelcache import _registry
from kernelcache._core.key import ARGUMENT, digest, to_json
from kernelcache._runtime import target
from kernelcache._runtime.messages import cause
from kernelcache._sources import (
    audit,
    bytecode,
    environment_reads,
    local_imports,
    memos,
    packages,
    programs,
)
from kernelcache._sources.ambient import Ambient, DifferentGpus
from kernelcache._sources.local_imports import Follower
from kernelcache._sources.walk import Walk

# A walk is kept for each function and each set of functions and classes passed to it.
_MAX_KEPT = 256
_PYTHON = "{}.{}.{}".format(*sys.version_info) + " -O" * sys.flags.optimize

# Code that names one of these may reach other code by a name in its data.
_HIDING = ("eval", "exec", "pickle", "_pickle", "cloudpickle")

_kept: dict[object, Dependencies] = {}


class Dependencies:
    """One walk from `roots`. If `problem` is set, no shortcut may be read or written."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self.adapters: list[_registry.Adapter] = []
        # Whether the call may only trace, so that its DSL's back end is a second place to hit.
        self.traces = False
        self._held: dict[Any, set[int]] = {}
        with _collector_paused():
            self._walk = walk = self._walked()
        walk.close()
        self._memo_sizes = memos.sizes(walk)
        self._ambient = Ambient(walk.names, walk.strings)
        self.is_reused = False
        self.may_be_kept = not walk.is_weak
        self.problem = walk.problem
        # Arguments that were walked are parts of the key, and not of the list behind it.
        named = [name for name in walk.facts if name.startswith(ARGUMENT)]
        self.arguments = {name: walk.facts.pop(name) for name in named}
        self.facts = walk.facts
        self.digest = walk.digest()

    def _walked(self) -> Walk:
        walk = Walk(Follower())
        try:
            for index, root in enumerate(self._roots):
                walk.bind(f"root {index}", root, "code")
            walk.run()
            self.adapters = _registry.adapters_for(walk.packages)
            # A dtype among its arguments does not make a function trace.
            is_named = walk.problem or not walk.names.isdisjoint(("compile", "jit", "kernel"))
            self.traces = bool(self.adapters and (is_named or walk.has_dsl_code))
            for adapter in self.adapters:
                adapter.add_roots(walk)
            walk.run()
            self._held = memos.count(walk, _state_of)
        except Exception as error:  # a user's object can raise anything when looked at
            walk.give_up(f"looking at what it reaches raised {cause(error)}")
        return walk

    def hold(self) -> bool:
        return self._walk.guards.hold() and self._walk.file_guards.hold()

    def changed(self) -> str | None:
        """Something that is no longer as this walk found it. Memos may have grown."""
        now = Dependencies(self._roots)
        after = now.facts | now.arguments
        for name, value in (self.arguments | self.facts).items():
            if after.get(name) != value and not name.endswith(".cache"):
                return name.partition(" ")[2]
        return None

    def parts(self, arguments: Iterable[object]) -> dict[str, str]:
        """Raises Unknown. Variables come with their raw values."""
        if self.problem:
            raise Unknown(self.problem)
        try:
            parts = {"sources": self.digest, "python": _PYTHON, "host": _MACHINE}
            owned: set[str] = set()
            for adapter in self.adapters:
                parts |= adapter.key_parts()
                owned |= adapter.PACKAGES
            if "target" not in parts:
                parts["target"] = target.current() or "no GPU"
            for package in self._walk.packages - owned - {packages.STANDARD}:
                kind = "compiler" if package in packages.COMPILERS else "package"
                parts[f"{kind} {package}"] = packages.identity(package)
            return self._ambient.facts(arguments) | parts
        except (packages.ChangedWhileLoaded, DifferentGpus) as error:
            raise Unknown(str(error)) from None
        except Exception as error:
            raise Unknown(f"its toolchain is unknown ({cause(error)})") from None

    @contextlib.contextmanager
    def watching(self, started: dict[str, str] | None = None) -> Iterator[list[str]]:
        """Around the call. Afterwards the list says why its result must get no shortcut.

        `started` gets the programs that the call ran and the key lacks.
        """
        doubts: list[str] = []
        walk, generation = self._walk, target.generation
        states = {memo: _state_of(memo) for memo in self._held}
        with contextlib.ExitStack() as stack:
            read = stack.enter_context(environment_reads.watch(walk.modules))
            is_audited = self._ambient.spawns or not walk.names.isdisjoint(_HIDING)
            seen = stack.enter_context(audit.watch(walk.modules)) if is_audited else None
            for recipe in walk.recipes:  # none may answer from a stale memory
                recipe.callers.append(self)
                stack.callback(recipe.callers.remove, self)
                recipe.forget()
            yield doubts
        if seen is not None and started is not None:
            started |= programs.started_by(seen.commands, self._ambient.programs)
        if seen is not None and (hidden := local_imports.hidden(walk, seen)):
            doubts.append(f"it {hidden}")
        doubts += filter(None, [local_imports.doubt(walk)])
        uncounted = sorted(name for name in read if not self._ambient.counts(name))
        if environment_reads.EVERY_VARIABLE in uncounted:
            doubts.append(ReadsVariable("it reads the whole environment"))
        elif uncounted:
            said = f"it reads the variable {uncounted[0]}, whose name it computes"
            doubts.append(ReadsVariable(said))
        if not (walk.file_guards.hold() and walk.loaded_file_guards.hold()):
            doubts.append("a file that it depends on changed during the call")
        for name in sorted(walk.guards.rebound()):
            if not any(bytecode.assigns(code, name) for code in walk.codes):
                doubts.append(f"{name} was reassigned during the call")
        if generation != target.generation:
            doubts.append("the target changed during the call")
        if not doubts:
            with contextlib.suppress(Exception):
                local_imports.settle(walk)
                if memos.sizes(walk) != self._memo_sizes:
                    memos.learn(self._held, states, _state_of)


class ReadsVariable(str):
    """A doubt that is no reason to run the call again while the environment stays the same."""


class Unknown(Exception):
    """What a call depends on cannot be told. The text says why."""


_MACHINE = os.uname().machine


def _state_of(memo: Any) -> str | None:
    walk = Walk(Follower())
    try:
        walk.bind("root", memo.__wrapped__)
        walk.run()
        walk.close()
        facts = Ambient(walk.names, walk.strings).facts()
    except Exception:
        return None
    return None if walk.problem else digest(walk.digest() + to_json(facts))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A walk makes many small objects, and a collection in a torch process takes 100 ms."""
    if not gc.isenabled():  # perhaps by another walk, which may enable it at any moment
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: set[object] = set()
os.register_at_fork(after_in_child=_resume_in_child)


def dependencies(identity: object, roots: Sequence[object], *, fresh: bool) -> Dependencies:
    """Unless `fresh`, an earlier walk with the same `identity` serves while it holds."""
    if identity is None:
        return Dependencies(roots)
    known = None if fresh else _kept.get(identity)
    if known is None or not known.hold():
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        known = _kept[identity] = Dependencies(roots)
        if not known.may_be_kept:
            _kept.pop(identity, None)
    else:
        known.is_reused = True
    return known
