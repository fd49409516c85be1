"""The callbacks that rewrite or compile generated code: their code and constants count.

What a callback changes by running, such as a counter, does not. We look before and after each
call, and from then on take the later value for the earlier one.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any

import tvm_ffi

from kernelcache._adapters import hooks
from kernelcache._adapters.tilelang import registry
from kernelcache._adapters.tilelang.reads import Read, watched
from kernelcache._cache import Miss
from kernelcache._core.errors import Unencodable
from kernelcache._core.key import digest, to_json
from kernelcache._core.redact import shown_variable
from kernelcache._runtime import environment
from kernelcache._sources import files

if TYPE_CHECKING:
    from kernelcache._adapters.tilelang.reach import Reach
    from kernelcache._adapters.tilelang.request import Request

_PREFIX = "tilelang_callback_"
_COMPILE = "cuda_compile"
_NAMES = ("cuda_postproc", "cutedsl_postproc", "c_host_postproc", _COMPILE)

# A callback with names of both kinds may write a file once, for its user to edit and it to read.
_LOOKS = {"exists", "isfile", "is_file", "FileNotFoundError", "OSError"}
_READS = {"read", "readlines", "read_text", "read_bytes"}

# What the callbacks of the running compile have opened.
reading: ContextVar[Read | None] = ContextVar("reading", default=None)

_lock = threading.RLock()
# TVM's handle for a function -> that function, kept so that the handle stays its own, and ours.
_known: dict[int, tuple[Any, _Callback | None]] = {}
# (fact, value that a call left) -> the value before any call. None stands for absent.
_earlier: dict[tuple[str, str | None], str | None] = {}


class _Callback:
    """Stands in TVM's registry for `call`. `root` is what to walk, None if that is unknown."""

    def __init__(self, name: str, call: Callable[..., Any], root: object) -> None:
        self.name, self.call, self.root = name, call, root
        self._read: Read = {}
        self._kept: set[str] = set()  # strings that it has put aside, such as the code it saw

    def reach(self) -> Reach:
        from kernelcache._adapters.tilelang.reach import Reach

        if self.root is None:
            raise Unencodable(f"the callback {self.name} is not Python code")
        with _lock:
            found = Reach(f"callback {self.name}", self.root)
            names = {*found.facts, *(name for name, value in _earlier if value is None)}
            now = {name: found.facts.get(name) for name in names}
            first = {name: _earlier.get((name, value), value) for name, value in now.items()}
        found.raw, found.facts = found.facts, {n: v for n, v in first.items() if v is not None}
        found.strings = [text for text in found.strings if text not in self._kept]
        return found

    def __call__(self, *args: Any) -> Any:
        if not hooks.is_on("tilelang"):
            return self.call(*args)
        # No key may be made halfway through a call. A compile is too long to hold others up.
        with contextlib.nullcontext() if self.name == _COMPILE else _lock:
            try:
                before = self.reach()
            except Exception:  # then nothing is stored anyway
                return self.call(*args)
            opened: Read = {}
            try:
                return watched(None if self.name == _COMPILE else opened, self.call, *args)
            finally:
                rereads = before.names & _LOOKS and before.names & _READS
                for path in [path for path, found in opened.items() if found is True]:
                    opened[path] = files.content_digest(path) if rereads else False
                self._read |= opened  # with those of earlier calls, which it may have kept
                if (read := reading.get()) is not None:
                    read |= self._read
                with contextlib.suppress(Exception):
                    self._discount(before, self.reach())

    def _discount(self, before: Reach, after: Reach) -> None:
        with _lock:
            self._kept |= {*after.strings} - {*before.strings}
            for name in {*before.raw, *after.raw}:
                if before.raw.get(name) != after.raw.get(name):
                    _earlier[name, after.raw.get(name)] = before.facts.get(name)


def _register(original: Any, name: str, function: Any, override: bool) -> Any:
    short = name.removeprefix(_PREFIX)
    if short not in _NAMES or short == name or isinstance(function, tvm_ffi.Function):
        return original(name, function, override)
    callback = function if isinstance(function, _Callback) else None
    if callback is None and function is not _default(short):
        if not hooks.is_on("tilelang"):
            return original(name, function, override)
        callback = _Callback(short, function, function)
    with _lock:
        handle = original(name, callback or function, override)
        _known[handle.__chandle__()] = handle, callback
    return handle


def _default(name: str) -> Any:
    return getattr(sys.modules["tilelang.cuda.backend"], _PREFIX + name, None)


def _current(name: str) -> _Callback | None:
    """None if there is none, or only TileLang's own."""
    with _lock:
        handle = tvm_ffi.get_global_func(_PREFIX + name, allow_missing=True)
        if handle is None:
            return None
        if handle.__chandle__() in _known:
            return _known[handle.__chandle__()][1]
        root = registry.function_behind(handle, 3 if name == _COMPILE else 2, _default(name))
        if root is not None and root is _default(name):
            _known[handle.__chandle__()] = handle, None
            return None
        callback = _Callback(name, handle, root)
        tvm_ffi.register_global_func(_PREFIX + name, callback, override=True)
        return callback


def _names(request: Request) -> tuple[str, ...]:
    if request.context.module.name == "cpu":
        return ("c_host_postproc",)
    if request.backend == "tvm_ffi":
        return ("cuda_postproc", "c_host_postproc", _COMPILE)
    return ("cutedsl_postproc" if request.backend == "cutedsl" else "cuda_postproc",)


class Registered:
    """The callbacks that a request would meet now, as parts of its key."""

    def __init__(self, request: Request) -> None:
        self.parts: dict[str, str] = {}
        self.shown: dict[str, str] = {}
        self.strings: list[str] = []
        self._home = ""
        for callback in filter(None, map(_current, _names(request))):
            found = callback.reach()
            self.parts[f"callback {callback.name}"] = digest(to_json(found.facts))[:32]
            self.parts |= found.ambient
            self.strings += found.strings
            self._home = self._home or found.home
        for name, value in self.parts.items():
            if name.startswith("variable "):
                self.shown[name] = shown_variable(name.partition(" ")[2], value)

    def discovered(self, read: Read) -> dict[str, Any]:
        rows = [
            [
                path,
                os.path.relpath(path, self._home) if self._home and path[:1] == "/" else "",
                found,
            ]
            for path, found in sorted(read.items())
            if found is not False
        ]
        return {"read": rows} if rows else {}

    def verify(self, late: Mapping[str, Any]) -> None:
        """A path may have moved with the callback's module, so both places must agree."""
        for path, relative, found in late.get("read", ()):
            places = [path, f"{self._home}/{relative}"] if relative else [path]
            if set(map(files.content_digest, places)) - {None} != {found} - {None}:
                name = environment.redactor().text(os.path.basename(path))
                raise Miss(f"{name}, which a callback reads, changed")


def references(request: Request) -> dict[str, str | None]:
    """Raises Unencodable for a callback that cannot be imported by its name."""
    from kernelcache._core.encoding import reference

    found: dict[str, str | None] = {}
    for name in _names(request):
        callback = _current(name)
        root = callback and callback.root
        if callback and (type(root) is not FunctionType or "<" in root.__qualname__):
            raise Unencodable(f"the callback {name} is not a function at the top of a module")
        found[name] = reference(root) if callback else None
    return found


@contextlib.contextmanager
def registered(name: str, reference: str | None) -> Iterator[None]:
    """For a block, the callback is the named function, or TileLang's default."""
    from kernelcache._core.decoding import resolve

    def put(function: Any) -> None:
        if function is not None:
            tvm_ffi.register_global_func(_PREFIX + name, function, override=True)
        elif tvm_ffi.get_global_func(_PREFIX + name, allow_missing=True) is not None:
            tvm_ffi.remove_global_func(_PREFIX + name)

    earlier = tvm_ffi.get_global_func(_PREFIX + name, allow_missing=True)
    put(resolve(reference) if reference else _default(name))
    try:
        yield
    finally:
        put(earlier)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


def install(*, is_pristine: bool) -> None:
    """`is_pristine` says that TileLang is still being imported, so nobody else has registered."""
    handle = tvm_ffi.get_global_func(_PREFIX + _COMPILE, allow_missing=True)
    if is_pristine and handle is not None:
        _known[handle.__chandle__()] = handle, None
    hooks.wrap(tvm_ffi.core, "_register_global_func", _register)
    os.register_at_fork(after_in_child=_new_lock)
