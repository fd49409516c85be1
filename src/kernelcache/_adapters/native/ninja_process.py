"""A `ninja` that the job starts through `subprocess`, as SGLang does.

On a hit, the files are written and a program that does nothing runs in its place. On a miss, the
job gets the real process, with its own pipes and time limits. So the lookup runs on a thread, which
holds the lock and waits for that process to end.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import build_folder, host_code, ninja, ninja_file
from kernelcache.adapter import (
    FORCE_LAUNCHERS,
    Artifact,
    Inputs,
    Output,
    Uncacheable,
    cached,
    cause,
    snapshot,
    warn_once,
)

NAME = "ninja"
# Options that only say how fast and how loudly to build. Any other is left to ninja alone.
_SWITCHES = ("-v", "--verbose", "--quiet")
_WITH_VALUE = re.compile(r"(-[Cfjlk])(.*)", re.DOTALL)
# How long the thread waits to hear the status of a process that someone else has collected.
_STATUS_TIMEOUT = 5.0


class _NinjaCommand(NamedTuple):
    program: str
    folder: str
    file: str
    targets: list[str]


class _NinjaFailed(Exception):
    pass


def start(original: Callable[..., None], process: Any, args: Any, *rest: Any) -> None:
    """In place of `Popen._execute_child`."""
    executable, _, _, _, cwd, env, _, _, shell = rest[:9]
    try:
        request = None if executable or ninja.is_building() else _parse(args, cwd, shell)
        parsed = request and ninja_file.read(request.folder, request.file, request.targets)
    except (OSError, RecursionError, Uncacheable):  # as with CMake's file, which is no JIT build
        request = parsed = None
    variables = None if env is None else {os.fsdecode(n): os.fsdecode(v) for n, v in env.items()}
    if parsed or ninja.is_building():
        given = snapshot() if variables is None else variables
        rest = (*rest[:5], {**given, **FORCE_LAUNCHERS}, *rest[6:])
    if not (request and parsed):
        original(process, args, *rest)
        return
    lookup = _Lookup(process, request, parsed, variables)
    with lookup.deciding() as is_hit:
        nothing = [shutil.which("true", path=os.defpath) or sys.executable, "-ISc", ""]
        original(process, (shlex.join(nothing) if shell else nothing) if is_hit else args, *rest)


def _parse(args: Any, cwd: Any, shell: bool) -> _NinjaCommand | None:
    given = [args] if isinstance(args, str | bytes | os.PathLike) else args
    words = list(map(os.fsdecode, given)) if isinstance(given, list | tuple) else []
    if shell:
        words = shlex.split(words[0]) if len(words) == 1 and ninja.is_plain(words[0]) else []
    if not words or os.path.basename(words[0]) != "ninja":
        return None
    options, targets, remaining = {}, [], iter(words[1:])
    for word in remaining:
        if found := _WITH_VALUE.fullmatch(word):
            options[found[1]] = found[2] or next(remaining, "")
        elif not word.startswith("-"):
            targets.append(word)
        elif word not in _SWITCHES:
            return None
    here = os.path.abspath(os.fsdecode(cwd or "."))
    program = os.path.join(here, words[0]) if "/" in words[0] else words[0]
    folder = os.path.realpath(os.path.join(here, options.get("-C", "")))
    return _NinjaCommand(program, folder, options.get("-f", build_folder.NINJA_FILE), targets)


class _Lookup:
    """Runs `cached` on a thread. Its build is the process that the job's own thread starts."""

    def __init__(
        self,
        process: Any,
        request: _NinjaCommand,
        parsed: ninja_file.NinjaFile,
        env: Mapping[str, str] | None,
    ) -> None:
        self._process, self._build = process, _ProcessBuild(request, parsed, env, self._run)
        self._is_hit, self._has_started = Future[bool](), Future[bool]()
        self._is_collected = threading.Event()
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._look_up], daemon=True)

    @contextlib.contextmanager
    def deciding(self) -> Iterator[bool]:
        """Yields whether it is a hit. The block must start a process."""
        try:
            self._thread.start()
        except RuntimeError:  # no more threads: ninja runs uncached
            yield False
            return
        try:
            yield self._is_hit.result()
        except BaseException:
            self._has_started.set_result(False)
            if self._is_hit.done():  # the error may end the job before the event is written
                self._thread.join()
            raise
        for name in ("wait", "poll"):
            setattr(self._process, name, self._after_storing(getattr(self._process, name)))
        self._has_started.set_result(True)

    def _after_storing(self, method: Callable[..., int | None]) -> Callable[..., int | None]:
        """The job may move or delete the outputs as soon as it knows that ninja has ended."""

        def wait(*args: Any, **kwargs: Any) -> int | None:
            if (status := method(*args, **kwargs)) is not None:
                self._is_collected.set()
                self._thread.join()
            return status

        return wait

    def _look_up(self) -> None:
        try:
            cached(self._build)
        except BaseException as error:
            if not self._is_hit.done():  # as under `no_compile`
                self._is_hit.set_exception(error)
            elif not isinstance(error, _NinjaFailed):  # which the job hears of by itself
                warn_once(NAME, f"a build by ninja is not stored ({cause(error)}).")
        if not self._is_hit.done():
            self._is_hit.set_result(True)

    def _run(self, _folder: str) -> None:
        self._is_hit.set_result(False)
        if not self._has_started.result():
            raise _NinjaFailed("ninja did not start")
        try:  # WNOWAIT leaves the status for the job to collect
            ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            status = ended and ended.si_status
        except ChildProcessError:
            self._is_collected.wait(_STATUS_TIMEOUT)
            status = self._process.returncode
        if status != 0:
            raise _NinjaFailed(f"ninja ended with status {status}")


class _ProcessBuild(ninja.Build):
    """We cannot know which outputs the job will use, so all are stored, and their depfiles too."""

    def __init__(
        self,
        request: _NinjaCommand,
        parsed: ninja_file.NinjaFile,
        env: Mapping[str, str] | None,
        run: Callable[[str], object],
    ) -> None:
        super().__init__(NAME, request.folder, run, PatchesBelow(NAME), {}, parsed)
        self._env, self._ninja = env, [request.program, "-f", request.file]

    def key(self, inputs: Inputs) -> None:
        super().key(inputs)
        inputs.value("outputs", [path.removeprefix(f"{self._folder}/") for path in self._kept()])

    def _kept(self) -> list[str]:
        return [path for step in self._file.steps for path in (step.output, step.depfile) if path]

    def _folder_to_build_in(self, stack: contextlib.ExitStack) -> str:
        if build_folder.is_busy(self._folder, [NAME, *self._outputs]):
            raise OSError("another build is running there")
        self._before = build_folder.listing(self._folder, self._outputs)
        return self._folder

    def _hand_over(self, out: Output, folder: str) -> None:
        kept = [os.path.normpath(os.path.join(folder, path)) for path in self._kept()]
        now = build_folder.listing(folder, self._outputs)
        written = [path for path in now if now[path] != self._before.get(path)]
        if others := sorted(set(written) - set(kept)):
            out.discard(f"it also writes {os.path.basename(others[0])}")
            return
        depfiles = {step.depfile for step in self._file.steps}
        try:
            for index, (name, path) in enumerate(zip(self._kept(), kept, strict=True)):
                if name not in depfiles or os.path.exists(path):
                    with open(path, "rb") as file:
                        out.add(str(index), file.read(), compress=name not in self._file.products)
        except OSError as error:
            out.discard(f"its output cannot be read ({cause(error)})")
        if any(os.stat(path).st_ctime_ns > self._ended for path in filter(os.path.exists, kept)):
            out.discard("an output changed after ninja had ended")
        out.meta["folders"] = host_code.folders_of(self._key)
        out.meta["programs"] = [
            index for index, path in enumerate(kept) if os.access(path, os.X_OK)
        ]

    def load(self, artifact: Artifact) -> None:
        moved = dict(zip(artifact.meta["folders"], host_code.folders_of(self._key), strict=True))
        for index, path in enumerate(self._kept()):
            if str(index) in artifact:
                data = artifact[str(index)]
                if path not in self._outputs:  # SGLang's own cache goes by the paths in a depfile
                    data = host_code.with_paths(data, moved, space="\\ ")
                mode = 0o777 if index in artifact.meta["programs"] else 0o666
                build_folder.place(self._folder, path, data, mode)
