"""Notices what observed code asks of the file system.

Python reports opening and listing to an audit hook. For the rest, a stand-in takes the place of
the function while any compile is observed. An operation that is not known here forbids storing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import posix
import re
import stat
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from kernelcache._inputs import files, kinds
from kernelcache._inputs.files import packages
from kernelcache._inputs.kinds import EXISTS, FILE, FOLDER, HOST, LINK
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.observe import listing_order, observations, status_use
from kernelcache._inputs.observe.observations import ELSEWHERE, Action, Observation, action

# These use no more of a file's status than whether it is there, and of which type.
_ONLY_LOOK = {
    *(f"genericpath.{name}" for name in ("exists", "lexists", "isfile", "isdir", "islink")),
    *(f"pathlib.{name}" for name in ("exists", "is_file", "is_dir", "is_symlink")),
    *("posixpath.islink", "posixpath.lexists", "glob", "os.walk", "os._walk"),
}
# These use one field of it, or only check that what they have read is still fresh.
_FIELD_OF = {
    **{f"genericpath.get{field}": f"st_{field}" for field in ("size", "mtime", "ctime", "atime")},
    **dict.fromkeys(("linecache", "importlib", "numpy", "torch"), "st_size"),
}
_RESOLVE = ("posixpath.realpath", "pathlib.resolve")
# Audit events that read nothing, or whose reads come as events of their own.
_HARMLESS = {
    *(f"os.{name}" for name in ("chdir", "chmod", "chown", "remove", "rmdir", "symlink", "utime")),
    *(f"os.{name}" for name in ("truncate", "setxattr", "removexattr", "lockf", "walk", "fwalk")),
    *("os.kill", "os.killpg", "fcntl.flock", "fcntl.lockf"),
    "fcntl.fcntl",
}
_OF_THE_KERNEL = re.compile(r"/(proc|sys|dev(?!/shm\b))(/|$)")
_EMPTY = ("/dev/null", "/dev/zero", "/dev/stdout", "/dev/stderr")
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)|/dev/stdin")


def is_input(path: str) -> bool:
    return not _OF_THE_KERNEL.match(path) and not packages.is_standard(path)


@contextlib.contextmanager
def _noting(observation: Observation, path: Any, folder: int | None) -> Iterator[Any]:
    """Yields a manifest and the path as it lists it. `folder` is a `dir_fd`."""
    with observation.noting() as found:
        if isinstance(path, int):
            path = _path_of(path)
        elif folder is not None:
            path = os.path.join(_path_of(folder), os.fsdecode(path))
        yield found, observation.path(path)


def _path_of(descriptor: int) -> str:
    try:
        return posix.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:  # it is not open, so the operation will fail
        return "/dev/null"


def _acting(frame: FrameType | None) -> Action:
    act = action(frame)
    return act if act.through.keys().isdisjoint(ELSEWHERE) else act._replace(observations=[])


def _read(frame: FrameType, path: Any, folder: int | None = None) -> None:
    if isinstance(path, int):
        _read_descriptor(frame, path)
        return
    for observation in _acting(frame).observations:
        with _noting(observation, path, folder) as (found, name):
            if number := _DESCRIPTOR.fullmatch(name):
                _add_descriptor(observation, found, int(number[1] or 0))
            elif name == "/proc/cpuinfo":
                found.add(HOST, "CPU", "CPU features")
            elif _is_stream(name) and not found.outputs.holds(name):
                found.untracked.append(f"it reads {name}, which is no ordinary file")
            elif is_input(name):
                found.add(FILE, name)
                observation.tie_to_folders_in_output(name, found)


def _is_stream(path: str) -> bool:
    """Whether it exists, and can give other content with no trace in its status."""
    try:
        mode, real = posix.stat(path).st_mode, os.path.realpath(path)
    except (OSError, ValueError):
        return False
    is_ordinary = stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and not _OF_THE_KERNEL.match(real))
    return not is_ordinary and real not in _EMPTY and path not in _EMPTY


def _read_descriptor(frame: FrameType, descriptor: Any, *_: object) -> None:
    """What the call has opened itself was noted then."""
    if any(descriptor in one.earlier_descriptors for one in observations.active):
        act = _acting(frame)
        for observation in () if "multiprocessing" in act.through else act.observations:
            with observation.noting() as found:
                _add_descriptor(observation, found, descriptor)


def _add_descriptor(observation: Observation, found: Manifest, descriptor: int) -> None:
    if observation.earlier_descriptors.get(descriptor, -1) == observations.inode_of(descriptor):
        found.untracked.append(f"it reads {_path_of(descriptor)}, which was open before the call")


def _opened(frame: FrameType, path: Any, _mode: object, flags: int) -> None:
    if frame.f_code is _Looking.__call__.__code__:  # `os.open`, which has been noted
        return
    _open(frame, path, flags)


def _open(frame: FrameType, path: Any, flags: int = 0, *_: object, dir_fd: Any = None) -> None:
    if flags & (os.O_EXCL | os.O_TRUNC):
        _made(frame, path, 0, dir_fd)
        return
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and not isinstance(path, int):
        for observation in _acting(frame).observations:
            with _noting(observation, path, dir_fd) as (found, name):
                found.outputs.extended.add(os.path.realpath(name))
    if not flags & os.O_WRONLY:
        _read(frame, path, dir_fd)


def _made(_frame: FrameType, path: Any, _mode: object, folder: int | None) -> None:
    for observation in observations.candidates() if not isinstance(path, int) else ():
        with observation.noting() as found:
            above = _path_of(folder) if folder is not None and folder >= 0 else ""
            found.outputs.expect(os.path.join(above, os.fsdecode(path)))


def _linked(frame: FrameType, source: Any, path: Any, source_folder: int, folder: int) -> None:
    """A rename or a hard link. What lay at `source` can then be read at `path`."""
    for observation in action(frame).observations:
        above = source_folder if source_folder >= 0 else None
        with _noting(observation, source, above) as (found, name):
            if posix.access(f"{name}/", os.F_OK) and not found.outputs.holds(name):
                found.untracked.append(f"it moves the folder {name}, which it did not make")
            elif is_input(name):
                found.add(FILE, name)
                found.outputs.copied.add(name)
    _made(frame, path, 0, folder)


def _copied_status(frame: FrameType, source: Any, _path: Any) -> None:
    for observation in _acting(frame).observations:
        with _noting(observation, source, None) as (found, name):
            found.outputs.copied.add(name)


def _listed(frame: FrameType, path: Any, *, are_items: bool = False) -> None:
    act = _acting(frame)
    for observation in act.observations:
        with _noting(observation, path, None) as (found, name):
            if packages.is_standard(name):
                continue
            found.add(FOLDER, name)
            if len(files.names_in(name)) > 1 and listing_order.may_matter(act.frame):
                found.add(kinds.ORDER, name, f"the order of the files in {os.path.basename(name)}")
            if are_items and not act.through and (fields := status_use.of_items(observation.scan)):
                for inner in files.names_in(name):
                    found.add(FILE, os.path.join(name, inner))
                    _add_status(found, os.path.join(name, inner), fields)


def _looked(
    function: str, frame: FrameType, path: Any, mode: Any = 0, *, dir_fd: Any = None, **options: Any
) -> None:
    act, follows = _acting(frame), options.get("follow_symlinks", function in ("stat", "access"))
    through, kind = act.through.keys(), EXISTS if follows else LINK
    for observation in act.observations:
        with _noting(observation, path, dir_fd) as (found, name):
            if (which := act.through.get("shutil.which")) and which.f_locals["path"]:
                is_usual = which.f_locals["path"] == os.environ.get("PATH", "").split(":")
                found.add(kinds.PROGRAM, os.fsdecode(which.f_locals["cmd"]) if is_usual else name)
            elif not through.isdisjoint(_RESOLVE):
                if kind == LINK and is_input(name) and not observation.is_above_the_code(name):
                    found.add(LINK, name)
            elif not packages.is_standard(name):
                # A file's size or time may have been asked for.
                is_read = (
                    through.isdisjoint(_ONLY_LOOK) and is_input(name) and files.signature(name)
                )
                found.add(FILE if is_read else EXISTS, name)
                if through.isdisjoint((*_ONLY_LOOK, "jinja2", "shutil")) and is_input(name):
                    _add_status(found, name, _fields_used(act, gives_status="stat" in function))
                if kind == LINK and "glob" not in through:
                    found.add(LINK, name)
                for bit, allowed in kinds.ACCESS.items():
                    if mode & bit:
                        found.add(allowed, name, f"the permission of {os.path.basename(name)}")


def _looked_at_descriptor(frame: FrameType, descriptor: Any) -> None:
    _read_descriptor(frame, descriptor)
    path = _path_of(descriptor)
    if is_input(path) and posix.access(path, os.F_OK):  # not a pipe or a file with no name
        _looked("stat", frame, path)


def _fields_used(act: Action, *, gives_status: bool) -> set[str]:
    """A library's function may use any, as `samefile` or an archive's does."""
    if known := {_FIELD_OF[name] for name in act.through if name in _FIELD_OF}:
        return known
    if not {frame.f_code.co_name for frame in act.through.values()} <= {"stat", "lstat"}:
        return {status_use.ANY}
    return status_use.of_asker(act.frame) if gives_status else set()


def _add_status(found: Manifest, path: str, fields: set[str]) -> None:
    for field, kind in kinds.STATUS.items():
        if field in fields or (status_use.ANY in fields and field != "st_atime"):
            found.add(kind, path, f"the {field[3:]} of {os.path.basename(path)}")
            if field == "st_mode" and found.outputs.holds(path):
                found.add(kinds.ANSWER, "os.umask", "the umask")


def unknown_event(frame: FrameType, event: str) -> None:
    if event not in _HARMLESS:
        act = _acting(frame)
        for observation in () if "shutil" in act.through else act.observations:
            with observation.noting() as found:
                found.untracked.append(f"it calls {event}, whose answer cannot be checked again")


AUDITED: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.listdir": _listed,
    "os.scandir": functools.partial(_listed, are_items=True),
    "sqlite3.connect": _read,
    "mmap.__new__": _read_descriptor,
    "os.mkdir": _made,
    "os.rename": _linked,
    "os.link": _linked,
    "shutil.copymode": _copied_status,
    "shutil.copystat": _copied_status,
}
_REPLACED: dict[str, Callable[..., None]] = {
    **{name: functools.partial(_looked, name) for name in ("stat", "access", "lstat", "readlink")},
    **dict.fromkeys(("read", "readv", "pread", "preadv"), _read_descriptor),
    "fstat": _looked_at_descriptor,
    "open": _open,  # its audit event leaves out `dir_fd`
}
# These keep references of their own to such functions, in some releases of Python.
_WITH_REFERENCES = ("glob", "pathlib", "pathlib._local", "pathlib._abc", "pathlib._os")


class _Looking:
    """Stands in for `os.stat` or the like. Unlike a function, it never becomes a method."""

    def __init__(self, original: Callable[..., Any], note: Callable[..., None]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._note = original, note

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if observations.active and (args or "path" in kwargs):
            with contextlib.suppress(TypeError):  # the arguments are wrong, as the original says
                self._note(sys._getframe(1), *args, **kwargs)
        return self._original(*args, **kwargs)

    # `os.supports_fd` and its kin are sets of these functions.
    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original


def install(undo: contextlib.ExitStack) -> None:
    modules = [sys.modules[name] for name in _WITH_REFERENCES if name in sys.modules]
    classes = {one for module in modules for one in vars(module).values() if isinstance(one, type)}
    stand_ins = {}
    for name, note in _REPLACED.items():
        if original := getattr(os, name, None):
            stand_ins[id(original)] = stand_in = _Looking(original, note)
            undo.enter_context(observations.replaced(os, name, stand_in))
    for owner in (*modules, *classes):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if isinstance(value, staticmethod) else value
            if id(function) in stand_ins:
                undo.enter_context(observations.replaced(owner, name, stand_ins[id(function)]))
