"""Notes in a manifest what a compile reads while it runs: files, variables and programs."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from kernelcache._base import environment
from kernelcache._base.config import PREFIX, setting
from kernelcache._base.messages import cause
from kernelcache._inputs import commands, packages
from kernelcache._inputs.manifest import FILE, FOLDER, VARIABLE, Manifest

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan

_T = TypeVar("_T")
# What these open is code, which a scan counts.
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib", "zipimport", "linecache")


class Observation:
    """With a `scan`, only the code that it found is observed: a signal handler is no input."""

    def __init__(
        self, manifest: Manifest, scan: Scan | None, only_programs: bool, with_compilers: bool
    ) -> None:
        self.manifest, self.scan, self.only_programs = manifest, scan, only_programs
        self.with_compilers = with_compilers or only_programs
        # The module and the name of each class or function, and the code of each string.
        self.unpickled: list[tuple[str, str]] = []
        self.evaluated: list[CodeType] = []
        self.earlier_threads = set(sys._current_frames())

    def covers(self, frame: FrameType | None, is_own_thread: bool) -> bool:
        """`frame` is the code that acts, or None where a library's function was called directly."""
        if frame is None or self.scan is None:
            return is_own_thread or threading.get_ident() not in self.earlier_threads
        return self.scan.may_run(frame, self.evaluated)


_here: ContextVar[Observation | None] = ContextVar("observation", default=None)
_active: list[Observation] = []


def call(function: Callable[[], _T]) -> _T:
    """Calls observed code. What kernelcache reads in any other frame of its own is ignored."""
    return function()


@contextlib.contextmanager
def observe(
    manifest: Manifest,
    scan: Scan | None = None,
    *,
    only_programs: bool = False,
    with_compilers: bool = False,
) -> Iterator[Observation]:
    """What a compiler package reads is in its adapter's key, so it does not count.

    `with_compilers`, the programs that such a package starts do. With `only_programs`, they and
    other programs are all that counts.
    """
    _listen()
    observation = Observation(manifest, scan, only_programs, with_compilers)
    manifest.modules |= scan.modules if scan else set()
    _active.append(observation)
    _swap(os._Environ, _Environ)
    try:
        with setting(_here, observation):
            yield observation
    finally:
        _active.remove(observation)
        if not _active:
            _swap(_Environ, os._Environ)
        if _active:  # another thread may have started one just now
            _swap(os._Environ, _Environ)


def report(manifest: Manifest) -> None:
    """An inner compile's inputs are inputs of the compile around it, whether it hit or not."""
    here = _here.get()
    for observation in [here] if here else list(_active):
        if (
            here
            or observation.covers(None, False)
            or (observation.scan and observation.scan.recipes)
        ):
            observation.manifest.include(manifest)


def _observers(*, of_program: bool = False) -> list[Observation]:
    """Those for whom the running code works."""
    frame: FrameType | None = sys._getframe(1)
    module = ""
    while frame is not None and frame.f_code is not call.__code__:
        module = str(frame.f_globals.get("__name__"))
        owner = packages.opaque(module)
        if module.startswith(_IMPORTERS) or (module[:12] == "kernelcache." and module != __name__):
            return []
        if owner is None or owner in packages.COMPILERS:
            break
        frame = frame.f_back
    else:
        frame, module = None, "builtins"
    here, is_compiler = _here.get(), packages.opaque(module) in packages.COMPILERS
    return [
        observation
        for observation in ([here] if here else list(_active))
        if (of_program or not observation.only_programs)
        and (not is_compiler or (of_program and observation.with_compilers))
        and observation.covers(None if is_compiler else frame, here is not None)
    ]


def _made(path: Any, *_: object) -> None:
    here = _here.get()
    for observation in [here] if here else list(_active):
        if not isinstance(path, int):
            observation.manifest.made.add(os.path.abspath(os.fsdecode(path)))


def _opened(path: Any, _mode: object, flags: int) -> None:
    if flags & (os.O_TRUNC | os.O_EXCL):
        _made(path)
    elif not flags & os.O_WRONLY:
        _read(FILE, path)


def _read(kind: str, path: Any) -> None:
    if not isinstance(path, int) and not os.fsdecode(path or ".").startswith(("/proc/", "/sys/")):
        for observation in _observers():
            observation.manifest.add(kind, os.fsdecode(path or "."))


def _started(command: Any, cwd: Any = None, variables: Any = None) -> None:
    words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in (variables or {}).items()}
    for observation in _observers(of_program=True):
        commands.add(
            observation.manifest,
            list(map(os.fsdecode, words)),
            os.fsdecode(cwd or ""),
            given or environment.snapshot(),
        )


def _evaluated(code: CodeType) -> None:
    for observation in _observers():
        observation.evaluated.append(code)


def _unpickled(module: str, name: str) -> None:
    for observation in _observers():
        observation.unpickled.append((module, name))


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.listdir": functools.partial(_read, FOLDER),
    "os.scandir": functools.partial(_read, FOLDER),
    "tempfile.mkdtemp": _made,
    "subprocess.Popen": lambda _program, *rest: _started(*rest),
    "os.posix_spawn": lambda _program, command, variables: _started(command, None, variables),
    "os.system": _started,
    "exec": _evaluated,
    "pickle.find_class": _unpickled,
}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _active and event in _EVENTS:
        try:
            _EVENTS[event](*args)
        except Exception as error:
            for observation in list(_active):
                observation.manifest.untracked.append(f"observing it raised {cause(error)}")


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so a process that only hits never gets one."""
    sys.addaudithook(_audit)


class _Environ(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, (str, bytes)) and not os.fsdecode(name).startswith(PREFIX):
            for observation in _observers():
                if not (observation.scan and os.fsdecode(name) in observation.scan.strings):
                    observation.manifest.add(VARIABLE, os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        for observation in _observers():
            observation.manifest.untracked.append("it reads the whole environment")
        return super().__iter__()


def _swap(old: type, new: type) -> None:
    for environ in (os.environ, os.environb):
        if type(environ) is old:
            environ.__class__ = new
