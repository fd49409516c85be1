"""Notices the variables, modules and packages that observed code asks for, and the code it runs."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from kernelcache._host import debuggers, environment
from kernelcache._host.settings.config import PREFIX
from kernelcache._inputs import kinds
from kernelcache._inputs.files import packages
from kernelcache._inputs.kinds import VARIABLE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.observe.observations import (
    ELSEWHERE,
    IMPORTERS,
    Observation,
    action,
    active,
    call,
    replaced,
)


def _evaluated(frame: FrameType, code: CodeType) -> None:
    for observation in action(frame).observations:
        observation.evaluated.append(code)


def _unpickled(frame: FrameType, module: str, name: str) -> None:
    for observation in action(frame).observations:
        observation.unpickled.append((module, name))


def _assigned(frame: FrameType, name: Any, *_: object) -> None:
    """A hit would not set the variable, and the next compile may read it."""
    text, stack = os.fsdecode(name), (each for each, _ in traceback.walk_stack(frame))
    own = itertools.takewhile(lambda each: each.f_code is not call.__code__, stack)
    if any(str(each.f_globals.get("__name__")).startswith(IMPORTERS) for each in own):
        return  # a module that is imported later sets it then
    for observation in action(frame).observations:
        if observation.scan and observation.scan.by_file:
            observation.assigned.setdefault(text, environment.snapshot().get(text))


def add_assigned(observation: Observation, manifest: Manifest) -> None:
    for name, before in observation.assigned.items():
        if environment.snapshot().get(name) != before:
            manifest.untracked.append(f"it sets the variable {name}, and a hit would skip that")


def _debugged(frame: FrameType, *_: object) -> None:
    """A debugger can change a variable. It may attach from any thread, or in a signal's handler."""
    if not str(frame.f_globals.get("__name__")).startswith("kernelcache."):
        debuggers.interruptions += 1
        for observation in [one for one in active if one.scan]:
            observation.manifest.untracked.append("a debugger was attached during the call")


AUDITED: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("sys.settrace", "sys.monitoring.register_callback", "pdb.Pdb"), _debugged),
    "exec": _evaluated,
    "pickle.find_class": _unpickled,
    **dict.fromkeys(("os.putenv", "os.unsetenv"), _assigned),
}


class _Environ(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        act = action(sys._getframe(1))
        is_library = not act.through.keys().isdisjoint((*ELSEWHERE, "shutil.which"))
        for observation in () if is_library or type(name) not in (str, bytes) else act.observations:
            text, scan = os.fsdecode(name), observation.scan
            is_counted = text.startswith(PREFIX) or (scan and text in scan.strings - {"_"})
            if not is_counted and _place(act.frame) not in observation.environment_loops[-1:]:
                with observation.noting() as found:
                    found.add(VARIABLE, text)
        # Not `super()`: another thread may have put the usual class back by now.
        return os._Environ.__getitem__(self, name)

    def __iter__(self) -> Iterator[Any]:
        act = action(sys._getframe(1))
        for observation in act.observations if act.through.keys().isdisjoint(ELSEWHERE) else ():
            observation.environment_loops.append(_place(act.frame))
        return os._Environ.__iter__(self)


def _place(frame: FrameType | None) -> tuple[int, int]:
    return (id(frame), frame.f_lasti) if frame else (0, 0)


def add_environment_loops(observation: Observation, manifest: Manifest) -> None:
    """A copy of all variables is harmless if a program got it, since we know what that reads.

    The code may still look into its copy, so the variables that its strings could name count.
    """
    loops = set(observation.environment_loops)
    if len(loops) > observation.environment_copies:
        manifest.untracked.append("it reads the whole environment")
        manifest.add(kinds.VARIABLES, "", "a variable")  # for a result in memory
    elif loops and (words := [w for w in observation.words if re.fullmatch(r"[A-Z_][A-Z\d_]+", w)]):
        # A module that the call imported may have set one. The key has its value from before.
        before, now = observation.variables_before, environment.snapshot()
        named = observation.scan.strings & now.keys() if observation.scan else ()
        words += [f"-{name}" for name in named if now[name] != before.get(name)]
        manifest.add(kinds.VARIABLES, " ".join(sorted(words)), "a variable that it copies")


class _ImportWatcher:
    """Finds nothing, but hears which modules and installed projects are asked about."""

    def find_spec(self, name: str, *_: object) -> None:
        frame: FrameType | None = sys._getframe(1)
        while (
            frame
            and frame.f_code.co_name != "find_spec"
            and "importlib" in frame.f_code.co_filename
        ):
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__") == "importlib.util":
            self._note(frame, kinds.MODULE, name)

    def find_distributions(self, context: Any = None) -> list[Any]:
        self._note(sys._getframe(1), kinds.PACKAGE, getattr(context, "name", None) or "")
        return []

    def invalidate_caches(self) -> None: ...

    def _note(self, frame: FrameType, kind: str, name: str) -> None:
        for observation in action(frame).observations:
            with observation.noting() as found:
                found.add(kind, name, f"{kind} {name}" if name else "the list of packages")


def add_imported_modules(observation: Observation, manifest: Manifest) -> None:
    """`find_spec` asks no finder about a module that is imported, so any string may name one."""
    if observation.scan and "find_spec" in observation.scan.names:
        for name in sorted(observation.words & sys.modules.keys()):
            if packages.opaque(name) != packages.STANDARD and not name.startswith("__"):
                manifest.add(kinds.MODULE, name)


def install(undo: contextlib.ExitStack) -> None:
    for environ in (os.environ, os.environb):
        if type(environ) is os._Environ:
            undo.enter_context(replaced(environ, "__class__", _Environ))
    # A new list, since another thread may be going through the old one.
    sys.meta_path = [finder := _ImportWatcher(), *sys.meta_path]
    undo.callback(lambda: setattr(sys, "meta_path", [f for f in sys.meta_path if f is not finder]))
