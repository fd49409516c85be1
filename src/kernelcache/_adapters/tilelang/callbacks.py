"""The callbacks that rewrite or compile generated code: their code and constants count.

What a callback changes by running, such as a counter, does not. We look before and after each
call, and from then on take the later value for the earlier one.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import tvm_ffi

from kernelcache._adapters.tilelang import registry
from kernelcache._engine import hooks
from kernelcache._inputs.kinds import DEFAULT, FILE
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.errors import Unencodable
from kernelcache._model.key import digest, to_json
from kernelcache.adapter import (
    Inputs,
    Uncacheable,
)

if TYPE_CHECKING:
    from kernelcache._adapters.tilelang.request import Request
    from kernelcache._inputs.python.reachable import PythonInputs

_PREFIX = "tilelang_callback_"
_COMPILE = "cuda_compile"
_NAMES = ("cuda_postproc", "cutedsl_postproc", "c_host_postproc", _COMPILE)

_lock = threading.RLock()
# TVM's handle for a function -> that function, kept so that the handle stays its own, and ours.
_known: dict[int, tuple[Any, _Callback | None]] = {}
# (input, value that a call left) -> the value before any call. None stands for absent.
_earlier: dict[tuple[str, str | None], str | None] = {}


class _Callback:
    """Stands in TVM's registry for `call`. `root` is what to scan, None if that is unknown."""

    def __init__(self, name: str, call: Callable[..., Any], root: object) -> None:
        self.name, self.call, self.root = name, call, root
        # What it has read in any call, since it may have kept that.
        self._read = Manifest()

    def scan(self) -> tuple[PythonInputs, dict[str, str]]:
        """What it reaches now, and that without the changes that its own calls have made."""
        from kernelcache._inputs.python.reachable import PythonInputs

        if self.root is None:
            raise Uncacheable(f"the callback {self.name} is not Python code")
        with _lock:
            found = PythonInputs({f"callback {self.name}": self.root}, by_file=False, by_field=True)
            names = {*found.inputs, *(name for name, value in _earlier if value is None)}
            now = {name: found.inputs.get(name) for name in names}
            first = {name: _earlier.get((name, value), value) for name, value in now.items()}
        return found, {name: value for name, value in first.items() if value is not None}

    def __call__(self, *args: Any) -> Any:
        from kernelcache._inputs.observe import observer

        if not hooks.is_on("tilelang") or self.root is None:
            return self.call(*args)
        # No key may be made halfway through a call. A compile is too long to hold others up.
        with contextlib.nullcontext() if self.name == _COMPILE else _lock:
            (before, first), read = self.scan(), Manifest()
            try:
                with observer.observe(read, before.scan, with_compilers=True):
                    return self.call(*args)
            finally:
                self._note(read)
                after = self.scan()[0].inputs
                with _lock:
                    for name in {*before.inputs, *after}:
                        if before.inputs.get(name) != after.get(name):
                            _earlier[name, after.get(name)] = first.get(name)

    def _note(self, read: Manifest) -> None:
        from kernelcache._inputs.observe import observer

        for name, one in read.inputs.items():
            if one.kind in (FILE, DEFAULT) and self.name != _COMPILE:
                read.inputs[name] = one._replace(label=f"{one.label}, which a callback reads,")
        read.include(self._read)
        self._read = read
        observer.report(read)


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


def add(inputs: Inputs, request: Request) -> None:
    """The callbacks that the request would meet now."""
    for callback in filter(None, map(_current, _names(request))):
        found, first = callback.scan()
        inputs.value(f"callback {callback.name}", digest(to_json(first))[:32])
        inputs.values(found.parts(of_host=False))


def references(request: Request) -> dict[str, str | None]:
    """Raises Unencodable for a callback that cannot be imported by its name."""
    from kernelcache._model.encoding import reference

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
    from kernelcache._model.decoding import resolve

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
