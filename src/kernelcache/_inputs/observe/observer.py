"""Notes in a manifest what a compile reads while it runs, with no declaration."""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from kernelcache._host.settings.config import setting
from kernelcache._inputs.kinds import EXISTS, FILE, FOLDER, PATHS
from kernelcache._inputs.manifest import Manifest, on_report
from kernelcache._inputs.observe import children, libraries, observations, paths, watchers
from kernelcache._inputs.observe.observations import Observation, ScannedCode, active, memo_reads

_audited = paths.AUDITED | libraries.AUDITED | watchers.AUDITED | children.AUDITED
# Events that come before any frame exists, as when a Python child opens its script.
_of_the_interpreter: dict[str, Callable[..., None]] = {}
_guard = threading.RLock()
_installed = contextlib.ExitStack()
# An audit hook cannot be removed, so between compiles ours is a C function that does nothing.
# Python code would let threads switch inside native code, which crashes JAX. It would also keep
# our modules alive at exit, so that finalizers would run after Python has cleared their globals.
_hook: Any = functools.partial(operator.is_)


@contextlib.contextmanager
def observe(
    manifest: Manifest, scan: ScannedCode | None = None, **options: Any
) -> Iterator[Observation]:
    """The options are those of Observation."""
    observation = Observation(manifest, scan, **options)
    manifest.modules |= scan.modules if scan else set()
    _begin(observation)
    try:
        with setting(observations.here, observation):
            yield observation
    finally:
        with _guard:
            if observation in active:
                active.remove(observation)
            if not active:
                _installed.close()
        _end(observation)
        for memo in memo_reads.keys() & observation.memos:
            _add_earlier(manifest, memo_reads[memo])
        manifest.settle()


def _add_earlier(manifest: Manifest, earlier: Manifest) -> None:
    """Adds what memoised code has read, in this block or before it."""
    for name, one in list(earlier.inputs.items()):
        if one.kind in PATHS and manifest.outputs.holds(one.subject):
            del earlier.inputs[name]  # it looked for the file, and then made it
        elif manifest.inputs.get(name, one).state != one.state:
            manifest.untracked.append(f"{one.label} changed after memoised code had read it")
    manifest.include(earlier)
    manifest.unknown_programs += earlier.unknown_programs


def _begin(observation: Observation) -> None:
    _listen()
    with _guard:
        if not active:
            _installed.close()  # a fork may have inherited them
            for module in (paths, libraries, watchers, children):
                module.install(_installed)
            _installed.callback(_hook.__setstate__, (operator.is_, (), None, None))
            _hook.__setstate__((_audit, (), None, None))
        active.append(observation)


def _end(observation: Observation) -> None:
    with observation.noting() as found:
        watchers.add_environment_loops(observation, found)
        watchers.add_assigned(observation, found)
        watchers.add_imported_modules(observation, found)
    while observation.at_end:
        with observation.noting():
            observation.at_end.pop(0)()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # Taking the frame is an event itself, so the name is looked at first.
    if not active:
        return
    if event in _of_the_interpreter:
        _of_the_interpreter[event](*args)
    elif event in _audited and (frame := sys._getframe().f_back):
        _audited[event](frame, *args)
    elif event.startswith(("os.", "fcntl.")) and (frame := sys._getframe().f_back):
        paths.unknown_event(frame, event)


@functools.cache
def _listen() -> None:
    """Even an idle hook slows `id` and `sys._getframe`, so a process that only hits has none."""
    sys.addaudithook(_hook)
    os.register_at_fork(after_in_child=lambda: globals().update(_guard=threading.RLock()))


def _around() -> list[Observation]:
    """Those that this thread works for. One that calls cached functions may use any thread."""
    own = observations.here.get()
    return [
        one
        for one in observations.candidates()
        if one.covers(None, is_own_thread=one is own) or (one.scan and one.scan.recipes)
    ]


def report(manifest: Manifest) -> None:
    """An inner compile's inputs are inputs of the compile around it, whether it hit or not."""
    for observation in _around() if manifest.inputs or manifest.untracked else ():
        with observation.noting() as found:
            found.include(manifest)


on_report.append(report)


def declare(path: str) -> None:
    for observation in _around():
        with observation.noting() as found:
            add_declared(found, observation.path(path))
            observation.manifest.is_declared = True


def add_declared(manifest: Manifest, path: str) -> None:
    """A file, all the files in a folder, or those that match a pattern."""
    manifest.is_declared = True
    if os.path.isdir(path):
        for folder, inner, names in os.walk(path):
            inner[:] = [name for name in inner if name not in ("__pycache__", ".git")]
            manifest.add(FOLDER, folder)
            for name in names:
                manifest.add(FILE, os.path.join(folder, name))
    elif glob.has_magic(path) and not os.path.exists(path):
        for folder in glob.glob(os.path.dirname(path), recursive=True) or ["."]:
            manifest.add(FOLDER, folder)
        for match in glob.glob(path, recursive=True):
            add_declared(manifest, match)
    else:
        manifest.add(FILE, path)


def observe_this_process() -> None:
    """In a Python that a compile has started. Its modules are inputs too."""
    path, _, cwd = os.environ[children.REPORT].partition(":")
    observation = Observation(Manifest())
    observation.cwd, observation.send = cwd, functools.partial(children.send, path)

    def add_code(path: str) -> None:
        if path[:1] != "<" and paths.is_input(path):
            with observation.noting() as found:
                found.add(FILE, observation.path(path))

    def opened(frame: FrameType, path: Any, *args: Any) -> None:
        """An import opens compiled modules and zip archives, whose code names another file."""
        is_import = str(frame.f_globals.get("__name__")).startswith(observations.IMPORTERS)
        if is_import and isinstance(path, str) and "/__pycache__/" not in path:
            add_code(path)
        paths.AUDITED["open"](frame, path, *args)

    def importing(_frame: FrameType, name: str, extension: str | None, *_: object) -> None:
        with observation.noting() as found:
            if extension and paths.is_input(extension):
                found.add(FILE, extension)
            # A new module could hide this one, or be the optional one that was missing.
            is_own = name.partition(".")[0] in (*sys.stdlib_module_names, "kernelcache")
            for folder in () if is_own else filter(paths.is_input, sys.path):
                for end in ("", ".py"):
                    found.add(
                        EXISTS, observation.path(os.path.join(folder, *name.split(".")) + end)
                    )

    _audited.update({"exec": lambda _, code: add_code(code.co_filename), "import": importing})
    _audited["open"], _of_the_interpreter["cpython.run_file"] = opened, add_code
    children.watch_input(observation, path)
    observations.here.set(observation)
    _begin(observation)
    atexit.register(_end, observation)
    children.send(path, Manifest())  # tells the parent that this process is observed
