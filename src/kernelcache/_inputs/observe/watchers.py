"""Notices the files, libraries, packages and variables that observed code asks for.

Python reports most of them to an audit hook. For the rest, a stand-in takes the place of the
function while any compile is observed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from kernelcache._host.settings.config import PREFIX
from kernelcache._inputs import files, kinds
from kernelcache._inputs.files import packages
from kernelcache._inputs.kinds import EXISTS, FILE, FOLDER, HOST, VARIABLE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.observe import observations
from kernelcache._inputs.observe.observations import Observation, action

_ONLY_LOOK = {
    *(f"genericpath.{name}" for name in ("exists", "lexists", "isfile", "isdir", "islink")),
    *(f"pathlib.{name}" for name in ("exists", "is_file", "is_dir", "is_symlink")),
    *("posixpath.islink", "posixpath.lexists", "glob", "os.walk", "os._walk"),
}
# These ask for things that another kind of input stands for.
_ELSEWHERE = {"importlib.metadata", "subprocess", "asyncio", "multiprocessing.util"}
_OF_THE_SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so")
_OF_THE_DRIVER = re.compile(r"lib(cuda|nvidia-ml|amdhip64)\.so")


def is_input(path: str) -> bool:
    return not path.startswith(("/proc/", "/sys/", "/dev/")) and not packages.is_standard(path)


def _note(frame: FrameType | None, kind: str, path: Any) -> None:
    act = action(frame)
    if isinstance(path, int) or not act.through.keys().isdisjoint(_ELSEWHERE):
        return
    for observation in act.observations:
        with observation.noting() as found:
            name = observation.path(path)
            if (which := act.through.get("shutil.which")) and which.f_locals["path"]:
                is_usual = which.f_locals["path"] == os.environ.get("PATH", "").split(":")
                found.add(kinds.PROGRAM, os.fsdecode(which.f_locals["cmd"]) if is_usual else name)
            elif name == "/proc/cpuinfo":
                found.add(HOST, "CPU", "CPU features")
            elif is_input(name):
                # A file's size or time may have been asked for.
                is_read = act.through.keys().isdisjoint(_ONLY_LOOK) and os.path.isfile(name)
                found.add(FILE if is_read and kind == EXISTS else kind, name)


def _made(_frame: FrameType, path: Any, *_: object) -> None:
    for observation in observations.candidates() if not isinstance(path, int) else ():
        with observation.noting() as found:
            found.outputs.expect(os.fsdecode(path))


def _opened(frame: FrameType, path: Any, _mode: object, flags: int) -> None:
    if flags & (os.O_EXCL | os.O_TRUNC):
        _made(frame, path)
    elif not flags & os.O_WRONLY:
        _note(frame, FILE, path)


def _linked(frame: FrameType, source: Any, path: Any, *_: object) -> None:
    _note(frame, FILE, source)
    is_folder = not isinstance(source, int) and os.access(os.fsdecode(source) + "/", os.F_OK)
    for observation in action(frame).observations if is_folder else ():
        with observation.noting() as found:
            if not found.outputs.holds(name := os.fsdecode(source)):
                found.untracked.append(f"it moves the folder {name}, which it did not make")
    _made(frame, path)


def _loaded(frame: FrameType, given: Any) -> None:
    name = os.fsdecode(given or "")
    for observation in action(frame).observations if name else ():
        with observation.noting() as found:
            if _OF_THE_DRIVER.match(os.path.basename(name)):
                found.add(HOST, "GPU", "GPU model")
            elif not _OF_THE_SYSTEM.match(os.path.basename(name)):
                path = observation.path(name) if "/" in name else ""
                found.add(*((FILE, path) if path else (kinds.LIBRARY, name)))
                observation.at_end.append(functools.partial(_add_loaded, observation, path or name))


def _add_loaded(observation: Observation, name: str) -> None:
    """The file that the loader chose, and the libraries that this needs."""
    for path in files.loaded_with(os.path.basename(os.path.realpath(name))):
        if path.endswith(" (deleted)"):
            observation.manifest.untracked.append(f"{name} changed after it was loaded")
        elif not path.startswith(("/usr/lib", "/lib")) and is_input(path):
            observation.manifest.add(FILE, path)


def _evaluated(frame: FrameType, code: CodeType) -> None:
    for observation in action(frame).observations:
        observation.evaluated.append(code)


def _unpickled(frame: FrameType, module: str, name: str) -> None:
    for observation in action(frame).observations:
        observation.unpickled.append((module, name))


AUDITED: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.listdir": lambda frame, path: _note(frame, FOLDER, path),
    "os.scandir": lambda frame, path: _note(frame, FOLDER, path),
    "sqlite3.connect": lambda frame, path: _note(frame, FILE, path),
    "os.mkdir": _made,
    "os.rename": _linked,
    "os.link": _linked,
    "ctypes.dlopen": _loaded,
    "exec": _evaluated,
    "pickle.find_class": _unpickled,
}


class _Looking:
    """Stands in for `os.stat` or the like. Unlike a function, it never becomes a method."""

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        if observations.active and kwargs.get("dir_fd") is None:
            _note(
                sys._getframe(1), EXISTS, path if isinstance(path, str | bytes | os.PathLike) else 0
            )
        return self._original(path, *args, **kwargs)

    # `os.supports_fd` and its kin are sets of these functions.
    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original


class _Environ(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        act = action(sys._getframe(1))
        is_library = not act.through.keys().isdisjoint((*_ELSEWHERE, "shutil.which"))
        for observation in () if is_library or type(name) not in (str, bytes) else act.observations:
            text, scan = os.fsdecode(name), observation.scan
            is_counted = text.startswith(PREFIX) or (scan and text in scan.strings - {"_"})
            if not is_counted and _place(act.frame) not in observation.environment_loops[-1:]:
                with observation.noting() as found:
                    found.add(VARIABLE, text)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        act = action(sys._getframe(1))
        for observation in act.observations if act.through.keys().isdisjoint(_ELSEWHERE) else ():
            observation.environment_loops.append(_place(act.frame))
        return super().__iter__()


def _place(frame: FrameType | None) -> tuple[int, int]:
    return (id(frame), frame.f_lasti) if frame else (0, 0)


def add_environment_loops(observation: Observation, manifest: Manifest) -> None:
    """A copy of all variables is harmless if a program got it, since we know what that reads.

    The code may still look into its copy, so the variables that its strings could name count.
    """
    loops = set(observation.environment_loops)
    if len(loops) > observation.environment_copies:
        manifest.untracked.append("it reads the whole environment")
    elif loops and (words := [w for w in observation.words if re.fullmatch(r"[A-Z_][A-Z\d_]+", w)]):
        manifest.add(kinds.VARIABLES, " ".join(sorted(words)), "a variable that it copies")


class _Finder:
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


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:  # or someone has wrapped ours, and needs it to stay
            setattr(owner, name, earlier)


def install(undo: contextlib.ExitStack) -> None:
    # Before Python 3.11, pathlib keeps its own reference to `os.stat`.
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for owner, name in [
        (os, "stat"),
        (os, "lstat"),
        (os, "access"),
        *[(accessor, "stat")] * bool(accessor),
    ]:
        undo.enter_context(replaced(owner, name, _Looking(getattr(owner, name))))
    for environ in (os.environ, os.environb):
        if type(environ) is os._Environ:
            undo.enter_context(replaced(environ, "__class__", _Environ))
    # A new list, since another thread may be going through the old one.
    sys.meta_path = [finder := _Finder(), *sys.meta_path]
    undo.callback(lambda: setattr(sys, "meta_path", [f for f in sys.meta_path if f is not finder]))
