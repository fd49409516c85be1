"""What a shortcut returns: a kernel that is called like a fresh one, without a trace."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from kernelcache._adapters.cute import toolchain
from kernelcache._adapters.cute.engine import Engine
from kernelcache.adapter import (
    Artifact,
    decode,
    resolve,
    scan_as,
)

STATE = "state"
_ERROR = "CUDADialectError"


class EntryMark:
    """Marks a compiled function with its entry. `wrapper` is how tvm-ffi takes keywords."""

    __slots__ = ("entry", "shortcut", "wrapper")

    def __init__(self, entry: str, wrapper: Any = None, shortcut: Artifact | None = None) -> None:
        self.entry = entry
        self.wrapper = wrapper
        self.shortcut = shortcut


scan_as(EntryMark, "entry", package="cutlass")


def wrapper_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return {
        "arg_names": call["names"],
        "arg_defaults": decode(call["defaults"]),
        "kwonly_names": call["keywords"],
        "kwonly_defaults": decode(call["keyword_defaults"]),
        "map_dataclass_to_tuple": call["dataclasses"],
    }


class Kernel(functools.partial[Any]):
    """Launches without CuTe DSL. For anything else it builds the DSL's own object, and asks it.

    It is a `partial` since that passes a call on without a Python frame.
    """

    _kernelcache: EntryMark
    _restored: Callable[[], Any]
    _function: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for the DSL's own, where a program can name that."""
        shortcut = self._kernelcache.shortcut
        if shortcut is None or "cutlass" not in sys.modules:
            return Kernel
        return resolve(shortcut.meta["class"])  # type: ignore[no-any-return]

    def to(self, device: object = None) -> Any:
        return self if self._function is not None else self._restored().to(device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__ptx__", "__cubin__", "__sass__", "__mlir__"):
            raise AttributeError(name)
        return getattr(vars(self)["_restored"](), name)

    def __tvm_ffi_object__(self) -> Any:
        return self._function

    def __repr__(self) -> str:
        return f"<cached CuTe kernel {self._kernelcache.entry[-12:]}>"


def load(shortcut: Artifact, entry: Artifact, restore: Callable[..., Any]) -> Any:
    """`restore` builds the DSL's own object, if that is ever needed."""
    meta = shortcut.meta
    call = meta["call"]
    engine = Engine.of(entry, toolchain.runtime_libraries(), meta["name"], tvm_ffi=call is not None)
    origin = EntryMark(meta["entry"], None, shortcut)
    made: list[Any] = []

    def restored() -> Any:
        if not made:
            made.append(restore(shortcut, entry, engine, origin))
        return made[0]

    if call is None:
        # Its arguments are the DSL's own tensors, so a launch needs the DSL in any case.
        if "cutlass" in sys.modules:
            return restored()
        function, launch = None, lambda *args, **kwargs: restored()(*args, **kwargs)
    else:
        _register_error()
        function = engine.tvm_ffi_function()
        launch = _with_keywords(function, call)
        if call["converts"]:
            launch = _converting(launch, call, restored)
    kernel = Kernel(launch)
    vars(kernel).update(_kernelcache=origin, _restored=restored, _function=function)
    return kernel


_templates: dict[str, tuple[types.FunctionType, str]] = {}


def _with_keywords(function: Any, call: dict[str, Any]) -> Any:
    """tvm-ffi compiles a wrapper for each kernel. We have it compile one for each signature."""
    signature = repr(call)
    if signature not in _templates:
        from tvm_ffi.utils.kwargs_wrapper import make_kwargs_wrapper

        def placeholder() -> None: ...

        made: Any = make_kwargs_wrapper(placeholder, **wrapper_arguments(call))
        (name,) = (name for name, value in made.__globals__.items() if value is placeholder)
        _templates[signature] = (made, name)
    template, name = _templates[signature]
    wrapper = types.FunctionType(
        template.__code__, {**template.__globals__, name: function}, None, template.__defaults__
    )
    wrapper.__kwdefaults__ = template.__kwdefaults__
    return wrapper


def _converting(launch: Any, call: dict[str, Any], restored: Callable[[], Any]) -> Any:
    """The DSL turns ctypes pointers into addresses. A plain address needs no turning."""
    places = call["converts"]

    def converting(*args: Any, **kwargs: Any) -> Any:
        for index, name, path in places:
            value = args[index] if index < len(args) else kwargs.get(name, 0)
            try:
                for step in path:
                    value = value[step]
            except (TypeError, LookupError):
                value = None
            if type(value) is not int or not 0 <= value < 1 << 64:
                return restored()(*args, **kwargs)
        return launch(*args, **kwargs)

    return converting


@functools.cache
def _register_error() -> None:
    """A failed launch raises the DSL's own error class, which is then imported."""
    import tvm_ffi

    def make(message: str) -> Any:
        from cutlass.cutlass_dsl import tvm_ffi_provider

        return getattr(tvm_ffi_provider, _ERROR, RuntimeError)(message)

    if "cutlass.cutlass_dsl.tvm_ffi_provider" not in sys.modules:
        tvm_ffi.register_error(_ERROR, make)
