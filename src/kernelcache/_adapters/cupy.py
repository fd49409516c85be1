"""CuPy's kernels, in place of its own folder, which serves the old kernel after a header edit."""

from __future__ import annotations

import functools
import inspect
import io
import os
from contextvars import ContextVar
from typing import Any

from kernelcache._adapters.native import nvrtc
from kernelcache.adapter import require, setting, wrap

NAME = "cupy"
_OUTER = "_compile_with_cache_cuda"

_is_ours: ContextVar[bool] = ContextVar("is_ours", default=False)
_signature = functools.cache(inspect.signature)


def check(compiler: Any) -> None:
    require(compiler, _OUTER, ["backend", "cache_in_memory"])
    require(compiler, "_preprocess")
    require(compiler, "_NVRTCProgram", ["src", "name", "headers", "include_names"])
    require(compiler, "_NVRTCProgram.compile", ["options", "log_stream"])


def install(compiler: Any) -> None:
    if not compiler.runtime.is_hip:
        wrap(compiler, _OUTER, functools.partial(_skip_own_folder, compiler), binds=True)
        wrap(compiler, "_preprocess", _preprocess)
        wrap(compiler._NVRTCProgram, "__init__", _create, binds=True)
        wrap(compiler._NVRTCProgram, "compile", _compile)


def _is_wanted() -> bool:
    is_off = os.environ.get("CUPY_CACHE_IN_MEMORY") == "1"
    return nvrtc.is_wanted(NAME) and not is_off


def _skip_own_folder(compiler: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    call = _signature(original).bind(*args, **kwargs)
    backend = getattr(compiler, "_kernel_cache_backend", None)
    is_users = not type(backend).__module__.startswith(("cupy.", "builtins"))
    keeps_files = is_users or os.environ.get("CUPY_CACHE_SAVE_CUDA_SOURCE")
    if call.arguments.get("backend", "nvrtc") != "nvrtc" or keeps_files or not _is_wanted():
        return original(*args, **kwargs)
    call.arguments["cache_in_memory"] = True
    with setting(_is_ours, True):
        return original(*call.args, **call.kwargs)


def _preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy compiles an empty program, only to name the file in its folder."""
    return "" if _is_ours.get() else original(*args, **kwargs)


def _create(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    given = _signature(original).bind(*args, **kwargs).arguments
    pairs = zip(given.get("include_names", ()), given.get("headers", ()), strict=False)
    args[0]._kernelcache_headers = {os.fsdecode(name): os.fsdecode(text) for name, text in pairs}


def _compile(original: Any, self: Any, options: Any = (), log_stream: Any = None) -> Any:
    if not _is_wanted() or not hasattr(self, "_kernelcache_headers"):
        return original(self, options, log_stream)

    def run() -> nvrtc.Result:
        code, lowered = original(self, options, log := io.StringIO())
        return nvrtc.Result({self.method: code}, lowered or {}, log.getvalue())

    # CuPy names a program after a temporary file, if at all.
    expressions = list(self.name_expressions or ())
    program = nvrtc.Program(
        self.src, list(options), "", self._kernelcache_headers, expressions, caller=original
    )
    result = nvrtc.compile(NAME, program, run, {"format": self.method})
    if log_stream is not None:
        log_stream.write(result.log)
    return result.outputs[self.method], dict(result.lowered) or None
