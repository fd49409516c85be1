"""The functions in TVM's registry that a compile calls by name, such as a postproc callback.

One that the user has registered counts by its code and constants. The registry does not tell which
Python function is behind a name, so one that is older than our hook cannot be cached.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import tvm_ffi

from kernelcache._adapters.patches import UsersCode
from kernelcache.adapter import Inputs, Uncacheable, copies, is_on, reference, resolve, wrap

if TYPE_CHECKING:
    from kernelcache._adapters.tilelang.request import Request

_PREFIX = "tilelang_callback_"
_COMPILE = "cuda_compile"
_NAMES = ("cuda_postproc", "cutedsl_postproc", "c_host_postproc", _COMPILE)
# Any other name in the compiler's namespaces counts for every kernel: a code generator, a pass, or
# the rule that lowers a tile operation. Left out are the runtime, tuners and other vendors.
_OF_COMPILER = re.compile(
    r"(?!tilelang_callback_(?:hip|metal|ascend|pto)|.*meta_schedule|tvm_callback_(?!cuda_postproc))"
    r"(?:tilelang_callback_|tvm_callback_|ffi\.Module\.create\.|tvm\.(?:contrib\.nvcc|datatype)\."
    r"|(?:tl|tirx?|s_tir|ir|arith|target|transform|node|script)\.)"
)
# Those of them that TileLang and TVM write in Python.
_IN_PYTHON = re.compile(
    r"tilelang_callback_|tvm\.contrib\.|tirx\.build$|tirx?\.index_map"
    r"|tl\.(?:gemm\w*\.|tvm_ffi\.|transform\.z3_)"
)
_GENERATORS = [
    f"target.build.tilelang_{name}"
    for name in ("cuda", "cuda_without_compile", "cutedsl_without_compile", "c", "c_host")
]
# In tvm-ffi's stable ABI, a function has a header, an entry for C, and one for C++ or else null.
_CPP_ENTRY = 32

_lock = threading.RLock()
# TVM's handle for a function -> that function, kept so that the handle stays its own, and ours.
# TileLang's own functions have None for ours.
_known: dict[int, tuple[Any, _Callback | None]] = {}
# The names in the compiler's namespaces under which the user has registered something.
_replaced: set[str] = set()


class _Callback:
    """Stands in TVM's registry for the user's function."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.code = name, UsersCode(f"callback {name}", function)
        self.function = function

    def __call__(self, *args: Any) -> Any:
        if not is_on("tilelang"):
            return self.function(*args)
        read, is_compile = Inputs(), self.name == _COMPILE
        # No key may be made halfway through a call. A compile is too long to hold others up.
        alone = contextlib.nullcontext() if is_compile else _lock
        try:
            with alone, self.code.running(read, with_compilers=True):
                return self.function(*args)
        finally:
            read.report()


def _register(original: Any, name: str, function: Any, override: bool) -> Any:
    short = name.removeprefix(_PREFIX)
    if not _OF_COMPILER.match(name):
        return original(name, function, override)
    short, is_users = short if short in _NAMES else name, not _is_own(function)
    with _lock:
        if is_users and short == name:
            if name not in _replaced and (earlier := _handle(name)) is not None:
                _known[earlier.__chandle__()] = earlier, None
            _replaced.add(name)
        if isinstance(function, tvm_ffi.Function) or (is_users and not is_on("tilelang")):
            return original(name, function, override)
        callback = _Callback(short, function) if is_users else None
        handle = original(name, callback or function, override)
        _known[handle.__chandle__()] = handle, callback
    return handle


def _is_own(function: Any) -> bool:
    """Whether it is a function of TileLang's compiler, which counts with its files."""
    home = str(getattr(function, "__globals__", {}).get("__name__"))
    is_plain = type(function) is FunctionType and not function.__closure__
    is_shipped = home.startswith(("tilelang.", "tvm.")) and not home.startswith("tilelang.tools")
    return is_plain and is_shipped


def is_native(handle: Any) -> bool:
    """Whether it was written in C++, as opposed to Python."""
    return bool(ctypes.c_void_p.from_address(handle.__chandle__() + _CPP_ENTRY).value)


def _handle(name: str) -> Any:
    return tvm_ffi.get_global_func(name, allow_missing=True)


def _default(name: str) -> Any:
    """Up to 0.1.13 this is TVM's handle, and later the Python function."""
    home = sys.modules.get("tilelang.cuda.backend") or sys.modules["tilelang.engine.lower"]
    return getattr(home, _PREFIX + name, None)


def _current(name: str) -> _Callback | None:
    """None if there is none, or only TileLang's own. Raises Uncacheable."""
    if (handle := _handle(_PREFIX + name if name in _NAMES else name)) is None:
        return None
    if handle.__chandle__() not in _known:
        raise Uncacheable(
            f"the callback {name} is not Python code, or was registered before kernelcache.enable()"
        )
    return _known[handle.__chandle__()][1]


def _names(request: Request) -> list[str]:
    if request.back_end.device == "cpu":
        names = ["c_host_postproc"]
    elif request.back_end.name == "tvm_ffi":
        names = ["cuda_postproc", "c_host_postproc", _COMPILE]
    else:
        names = ["cutedsl_postproc" if request.back_end.name == "cutedsl" else "cuda_postproc"]
    return names + sorted(_replaced)


def add(inputs: Inputs, request: Request) -> None:
    """The callbacks that the request would meet now."""
    with _lock:
        for callback in filter(None, map(_current, _names(request))):
            callback.code.add(inputs)


def references(request: Request) -> dict[str, str | None]:
    """Raises Uncacheable for a callback that cannot be imported by its name."""
    found: dict[str, str | None] = {}
    for name in _names(request):
        callback = _current(name)
        root = callback and callback.function
        if callback and name not in _NAMES:
            raise Uncacheable(f"the program has replaced {name}")
        if callback and (type(root) is not FunctionType or "<" in root.__qualname__):
            raise Uncacheable(f"the callback {name} is not a function at the top of a module")
        if name in _NAMES:
            found[name] = reference(root) if callback else None
    return found


@contextlib.contextmanager
def registered(name: str, place: str | None) -> Iterator[None]:
    """For a block, the callback is the function at that place, or TileLang's default."""

    def put(function: Any) -> None:
        if function is not None:
            tvm_ffi.register_global_func(_PREFIX + name, function, override=True)
        elif _handle(_PREFIX + name) is not None:
            tvm_ffi.remove_global_func(_PREFIX + name)

    earlier = _handle(_PREFIX + name)
    put(resolve(place) if place else _default(name))
    try:
        yield
    finally:
        put(earlier)


def leads_to(handle: Any, own: Any) -> bool:
    """Whether TVM's handle is that of TileLang's own function.

    We call it with no arguments while that function has other code, which tells who called it.
    A callback of the user's needs arguments, so it does not even start.
    """
    if isinstance(own, tvm_ffi.Function):
        return bool(handle.__chandle__() == own.__chandle__())
    stand_in = lambda: __import__("sys")._getframe(1).f_code.co_name  # noqa: E731
    code, own.__code__ = own.__code__, stand_in.__code__
    try:
        return bool(handle() == leads_to.__name__)
    except Exception:  # from the user's callback
        return False
    finally:
        own.__code__ = code


def _replaced_earlier() -> Iterator[str]:
    """Listing the registry takes 8 ms. If we saw TileLang's import, a registration leads here."""
    is_late = "tilelang" not in copies.seen
    names = tvm_ffi.registry.list_global_func_names() if is_late else filter(_handle, _GENERATORS)
    for name in filter(_OF_COMPILER.match, names):
        if name.startswith("tl.gemm"):
            if not _is_kept_by_tilelang(_handle(name)):
                yield name
        elif not _IN_PYTHON.match(name) and not is_native(_handle(name)):
            yield name


def _is_kept_by_tilelang(handle: Any) -> bool:
    """Its decorator leaves the handle of a tile operation's rule in the module or the class."""
    spaces = copies.namespaces("tilelang.tileop").values()
    held = (getattr(one, "__func__", one) for owner in spaces for one in vars(owner).values())
    return any(isinstance(one, tvm_ffi.Function) and handle.same_as(one) for one in held)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


def install() -> None:
    handle = _handle(_PREFIX + _COMPILE)
    if handle is not None and leads_to(handle, _default(_COMPILE)):
        _known[handle.__chandle__()] = handle, None
    _replaced.update(_replaced_earlier())
    wrap(tvm_ffi.core, "_register_global_func", _register)
    os.register_at_fork(after_in_child=_new_lock)
