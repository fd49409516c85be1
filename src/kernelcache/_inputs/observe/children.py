"""Notices the processes that observed code starts.

A Python child, or a fork, observes itself and appends what it finds to a file of its parent's.
Any other program is judged by its command line.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from kernelcache._host import environment, functions, imports
from kernelcache._host.memory_file import memory_file
from kernelcache._inputs import kinds
from kernelcache._inputs.files.executables import FORCE_LAUNCHERS
from kernelcache._inputs.kinds import Input
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.observe import observations
from kernelcache._inputs.observe.observations import Observation, action
from kernelcache._inputs.programs.commands import CommandReader

# Private: the file to which a Python child reports, and the folder in which the compile began.
REPORT = "_KERNELCACHE_REPORT"
_OWN_INPUT = "a program that it starts reads this process's standard input"
_SITE = os.path.join(os.path.dirname(__file__), "site")


def send(path: str, found: Manifest) -> None:
    outputs = found.outputs
    lists = [
        [*found.inputs.values()],
        [outputs.before, [*outputs.copied], [*outputs.extended], [*outputs.asked]],
        found.untracked,
        found.unknown_programs,
    ]
    with open(path, "ab", buffering=0) as file:
        file.write(json.dumps([*lists, found.is_declared]).encode() + b"\n")


def watch_input(observation: Observation, report: str) -> None:
    """In a Python child that has inherited the standard input of the process with that file."""

    class Watched(io.FileIO):
        def readinto(self, buffer: Any) -> Any:
            with observation.noting() as found:
                found.untracked.append(_OWN_INPUT)
            return super().readinto(buffer)

        def readall(self) -> bytes:
            self.readinto(bytearray())
            return super().readall()

    with contextlib.suppress(OSError):  # either may have none
        if os.path.samestat(os.fstat(0), os.stat(f"{os.path.dirname(report)}/0")):
            old, buffer = sys.stdin, io.BufferedReader(Watched(0, closefd=False))
            sys.stdin = io.TextIOWrapper(buffer, old.encoding, old.errors)


def _report_file(observation: Observation, *, is_due: bool) -> str:
    descriptor, manifest = memory_file(), observation.manifest

    def receive() -> None:
        with open(descriptor, "rb") as file:
            reports = list(map(json.loads, file))
        if is_due and not reports:
            manifest.unknown_programs.append("a Python that ignores PYTHONPATH")
        for inputs, (*written, asked), untracked, unknown_programs, is_declared in reports:
            with observation.noting() as found:
                for one in map(Input._make, inputs):
                    if one.kind in kinds.PATHS:
                        found.inputs[one.kind, one.subject] = one
                    else:  # a later process can only check its own variables and packages
                        found.add(one.kind, one.subject, one.label)
                found.untracked += untracked
            manifest.outputs.update(*written)
            manifest.outputs.asked.update(asked)
            manifest.unknown_programs += unknown_programs
            manifest.is_declared |= is_declared

    observation.at_end.append(receive)
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def _starting(
    frame: FrameType | None, words: list[Any], cwd: Any, given: Any
) -> tuple[dict[str, str], list[CommandReader]]:
    """Returns the variables that the child needs besides its own."""
    usual, added, commands = environment.snapshot(), dict[str, str](), []
    for observation in action(frame, is_program=True).observations:
        with observation.noting() as found:
            env = {
                os.fsdecode(n): os.fsdecode(v) for n, v in getattr(given, "items", usual.items)()
            }
            if given is not None and given is not os.environ:
                observation.environment_copies += 2 * len(env.keys() & usual.keys()) > len(usual)
            has_moved = environment.working_folder() != observation.cwd
            folder = observation.path(cwd) if cwd or has_moved else ""
            commands.append(command := CommandReader(found))
            command.add(list(map(os.fsdecode, words)), folder, env)
            found.unknown_programs += _with_hidden_variables(found) if given is None else ()
            observation.at_end.append(functools.partial(_check_input, command, observation))
            may_see_all = command.starts_python or found.unknown_programs
            observation.tie_to_folders_in(None if may_see_all else " ".join(command.as_text), found)
            for word in map(os.fsdecode, words[1:]):
                observation.tie_to_folders_in_output(os.path.join(folder, word), found)
            observation.has_run_programs = True
            added |= FORCE_LAUNCHERS if command.has_launcher else {}
            if command.starts_python:
                added[REPORT] = f"{_report_file(observation, is_due=True)}:{observation.cwd}"
                added["PYTHONPATH"] = ":".join(filter(None, [_SITE, env.get("PYTHONPATH")]))
    return added, commands


def _with_hidden_variables(found: Manifest) -> list[str]:
    """Its reads were worked out from `os.environ`, which is not what it inherits."""
    names = [name for kind, name in found.inputs if kind in (kinds.VARIABLE, kinds.SEARCH_PATH)]
    hidden = [n for n in names if n != "PYTHONPATH" and environment.only_in_c(n) is not None]
    return [f"a program with {name} set outside os.environ" for name in hidden]


def _check_input(command: CommandReader, observation: Observation) -> None:
    observation.manifest.include(command.manifest)
    if command.reading_input:
        observation.manifest.unknown_programs.append("a compiler with its source in a pipe")
    if command.reads_input:
        observation.manifest.untracked.append(_OWN_INPUT)


def _wrap_popen(original: Any) -> Callable[..., Any]:
    names = getattr(functions.unhooked(original), "__globals__", None)
    if names is not vars(subprocess):
        return _wrap_patched_popen(original)
    signature = inspect.signature(original)

    def _execute_child(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        words = given["args"]
        words = [words] if isinstance(words, str | bytes | os.PathLike) else list(words)
        given["args"] = (
            words if not isinstance(given["args"], str | bytes | os.PathLike) else given["args"]
        )
        words = ["/bin/sh", "-c", *words] if given["shell"] else words
        words = [given["executable"] or words[0], *words[1:]] if words else words
        added, commands = _starting(sys._getframe(1), words, given["cwd"], given["env"])
        if added:
            given["env"] = {
                **(environment.snapshot() if given["env"] is None else given["env"]),
                **added,
            }
        vars(given["self"])["_kernelcache_commands"] = commands
        for command in commands if given["p2cread"] > 0 else ():
            command.reads_input = False  # the call has given it another
        if os.path.isfile(source := f"/proc/self/fd/{given['p2cread']}"):
            for command in commands:
                with open(source, "rb") as file:
                    command.add_input(file.read())
        return original(*bound.args, **bound.kwargs)

    return _execute_child


def _wrap_patched_popen(original: Any) -> Callable[..., Any]:
    """The patch may start another command than the one that we would see."""

    def _execute_child(*args: Any, **kwargs: Any) -> Any:
        for observation in action(sys._getframe(1)).observations:
            with observation.noting() as found:
                found.unknown_programs.append("a program through a patched Popen._execute_child")
        return original(*args, **kwargs)

    return _execute_child


def _wrap_communicate(original: Any) -> Callable[..., Any]:
    def communicate(self: Any, input: Any = None, *args: Any, **kwargs: Any) -> Any:
        for command in vars(self).get("_kernelcache_commands", ()) if input is not None else ():
            command.add_input(input)
        printed = original(self, input, *args, **kwargs)
        for observation in action(sys._getframe(1)).observations:
            with observation.noting() as found:
                for text in filter(None, (input, printed[0])):
                    observation.tie_to_folders_in(text if type(text) is str else bytes(text), found)
        return printed

    return communicate


def _system(frame: FrameType, command: Any) -> None:
    """It takes no variables, so the child's are set for C code alone until the compile ends."""
    added = _starting(frame, ["/bin/sh", "-c", command], None, None)[0]
    for name, value in added.items():
        os.putenv(name, value)
    for observation in observations.candidates() if added else ():
        observation.at_end.append(functools.partial(_restore, added))


def _restore(names: Mapping[str, str]) -> None:
    usual = environment.snapshot()
    for name in names:
        os.putenv(name, usual[name]) if name in usual else os.unsetenv(name)


def _spawned(frame: FrameType, path: Any, words: Any, env: Any) -> None:
    if frame.f_globals.get("__name__") != "subprocess":
        _starting(frame, [path, *words[1:]], None, env)


def _forking(frame: FrameType) -> None:
    for observation in action(frame, is_program=True).observations:
        with observation.noting():
            _forks.append((observation, _report_file(observation, is_due=False)))


_forks: list[tuple[Observation, str]] = []


def _in_fork() -> None:
    """A fork of another thread's has nothing to do with the compile."""
    observations.active[:] = [observation for observation, _ in _forks]
    for observation, path in _forks:
        observation.send = functools.partial(send, path)
    _forks.clear()


os.register_at_fork(after_in_parent=_forks.clear, after_in_child=_in_fork)


def _watch_processes(module: Any) -> None:
    start = module.BaseProcess.start

    @functools.wraps(start)
    def started(process: Any) -> None:
        if observations.active:
            method = process._start_method or sys.modules["multiprocessing"].get_start_method()
            for observation in action(sys._getframe(1)).observations if method != "fork" else ():
                observation.manifest.unknown_programs.append(f"a process by {method}")
        start(process)

    module.BaseProcess.start = started


AUDITED: dict[str, Callable[..., None]] = {
    "os.system": _system,
    "os.posix_spawn": _spawned,
    "os.exec": _spawned,
    "os.fork": _forking,
}


@functools.cache
def _watch_multiprocessing() -> None:
    imports.when_imported("multiprocessing.process", _watch_processes)


@functools.cache
def _popen_classes() -> list[type]:
    """Python's own, since a program may have bound the name to a wrapper or a subclass."""
    plain = (one for one in object.__subclasses__() if type(one) is type)  # a metaclass may raise
    named = (one for one in plain if one.__name__ == "Popen")
    return [one for one in named if one.__module__ == subprocess.__name__]


def install(undo: contextlib.ExitStack) -> None:
    _watch_multiprocessing()
    for name, wrap in (("_execute_child", _wrap_popen), ("communicate", _wrap_communicate)):
        for popen in _popen_classes():
            undo.enter_context(observations.replaced(popen, name, wrap(getattr(popen, name))))
