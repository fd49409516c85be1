"""Notices the native libraries that observed code loads, and the paths that it gives them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from kernelcache._inputs import files
from kernelcache._inputs.kinds import FILE, HOST, LIBRARY
from kernelcache._inputs.observe import paths
from kernelcache._inputs.observe.observations import Observation, action
from kernelcache._inputs.programs import tools

# Hosts differ in these to no effect. But the C library can tell anything about a host, and so can
# the process itself, which has no name.
_PURE = re.compile(r"lib(m|stdc\+\+|gcc_s)\.so")
_OF_THE_SYSTEM = re.compile(r"lib(c|dl|rt|pthread)\.so|$")
_OF_THE_DRIVER = re.compile(r"lib(cuda|nvidia-ml|amdhip64)\.so")
# These read no more than the files that they are given. NVRTC has an adapter.
_REVIEWED = re.compile(r"(_?safetensors|_?regex|_?yaml|orjson|msgpack|xxhash|pydantic_core)\b")
_REVIEWED_FILE = re.compile(rf"{_PURE.pattern}|{_OF_THE_DRIVER.pattern}|libnvrtc\.so")
_MAX_PATH = 4096
# A function of Python's own C interface may look at its caller's frame.
_OF_PYTHON = 4
# The classes of ctypes functions whose calls are being watched. Each library has its own.
_watched: list[Any] = []


def _loaded(frame: FrameType, given: Any) -> None:
    name = os.fsdecode(given or "")
    for observation in action(frame).observations:
        with observation.noting() as found:
            if _OF_THE_DRIVER.match(os.path.basename(name)):
                found.add(HOST, "GPU", "GPU model")
            elif _OF_THE_SYSTEM.match(os.path.basename(name)):
                found.untracked.append("it loads the C library, whose answers cannot be checked")
            elif not _PURE.match(os.path.basename(name)):
                path = observation.path(name) if "/" in name else ""
                found.add(*((FILE, path) if path else (LIBRARY, name)))
                observation.at_end.append(functools.partial(_add_loaded, observation, path or name))


def _add_loaded(observation: Observation, name: str) -> None:
    """The file that the loader chose, and the libraries that this needs."""
    for path in files.loaded_with(os.path.basename(os.path.realpath(name))):
        if path.endswith(" (deleted)"):
            observation.manifest.untracked.append(f"{name} changed after it was loaded")
        elif not path.startswith(("/usr/lib", "/lib")) and paths.is_input(path):
            observation.manifest.add(FILE, path)


def given(observation: Observation, values: Iterable[Any]) -> None:
    """For the arguments of native code: each that may be a path counts as a file or a folder."""
    for value in values:
        if isinstance(value, str | bytes | os.PathLike):
            with observation.noting() as found:
                text = os.fsdecode(value)
                if 0 < len(text) < _MAX_PATH and "\0" not in text and paths.is_input(text):
                    tools.add_path(found, observation.path(text))


def called(observation: Observation, name: str) -> None:
    """Native code can find files and variables by itself, and keep state between calls.

    `name` is a function's dotted name, or the name of a library's file.
    """
    is_reviewed = _REVIEWED.match(name) or _REVIEWED_FILE.match(name)
    if observation.scan and observation.scan.by_file and not is_reviewed:
        with observation.noting() as found:
            found.unknown_programs.append(f"the native code of {name}")


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    ctypes = sys.modules["ctypes"]
    for observation in action(sys._getframe(1)).observations:
        texts = (ctypes.c_char_p, ctypes.c_wchar_p, ctypes.Array)
        given(observation, [getattr(a, "value", None) if isinstance(a, texts) else a for a in args])
        # A function that was looked up in a library keeps that library alive here.
        library = (function._objects or {}).get("0")
        called(observation, os.path.basename(getattr(library, "_name", None) or "a library"))
    return ctypes._CFuncPtr.__call__(function, *args, **kwargs)


def _watch_calls(*_: object) -> None:
    base = getattr(sys.modules.get("ctypes"), "_CFuncPtr", None)
    for kind in base.__subclasses__() if base else ():
        if "__call__" not in vars(kind) and not getattr(kind, "_flags_", 0) & _OF_PYTHON:
            kind.__call__ = _call
            _watched.append(kind)


def _stop_watching_calls() -> None:
    while _watched:
        del _watched.pop().__call__


AUDITED: dict[str, Callable[..., None]] = {"ctypes.dlopen": _loaded, "ctypes.dlsym": _watch_calls}


def install(undo: contextlib.ExitStack) -> None:
    _watch_calls()
    undo.callback(_stop_watching_calls)
