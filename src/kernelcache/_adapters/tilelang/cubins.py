"""Takes the place of the cubin cache underneath TileLang's kernels.

A kernel's entry holds its cubin already. So only the compiles that pass no kernel cache get an
entry here: those of `tilelang.lower`, a bare `JITKernel` and the autotuner's groups.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from contextvars import ContextVar
from typing import Any

from tilelang.cache.cuda_binary_cache import CUDABinaryCache

from kernelcache import _cache
from kernelcache._adapters import hooks
from kernelcache._adapters.tilelang import switches
from kernelcache._adapters.tilelang.surroundings import Surroundings
from kernelcache._config import setting
from kernelcache._core.entry import Entry
from kernelcache._core.key import Key, digest, to_json
from kernelcache._runtime import imports
from kernelcache._runtime.messages import cause

_CODEC, _BINARY = "tilelang-cubin", "binary"
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)")

_is_bypassed: ContextVar[bool] = ContextVar("is_bypassed", default=False)
# TileLang asked its cache, so the next call of a compiler is the one that it would have stored.
_was_asked: ContextVar[bool] = ContextVar("was_asked", default=False)


def bypassed() -> contextlib.AbstractContextManager[None]:
    return setting(_is_bypassed, True)


def install() -> None:
    hooks.wrap(CUDABinaryCache, "load", _load)
    hooks.wrap(CUDABinaryCache, "save", _save)
    for name in ("nvcc", "nvrtc"):
        imports.when_imported(f"tilelang.contrib.{name}", functools.partial(_hook_compiler, name))


def _hook_compiler(name: str, module: Any) -> None:
    hooks.wrap(module, "compile_cuda", functools.partial(_compile, name))


def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not hooks.is_on("tilelang"):
        return original(*args, **kwargs)
    _was_asked.set(not _is_bypassed.get())
    return None


def _save(original: Any, *args: Any, **kwargs: Any) -> None:
    if not hooks.is_on("tilelang"):
        original(*args, **kwargs)


def _compile(compiler: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if not _was_asked.get():
        return original(*args, **kwargs)
    _was_asked.set(False)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    code, options = str(given["code"]), list(map(str, given.get("options") or ()))
    name = next(iter(_KERNEL.findall(code)), "kernel")
    arch = " ".join(given["arch"]) if isinstance(given["arch"], list) else str(given["arch"])

    def surroundings() -> tuple[Surroundings, Key]:
        around = Surroundings({compiler}, options, [code])
        parts = {"traced code": digest(code)[:32], "target": arch}
        parts["format"] = to_json(given.get("target_format"))
        return around, Key(f"tilelang cubin {name}", parts | around.parts, around.shown)

    def load(entry: Entry) -> bytearray:
        around.verify(entry.header.meta)
        return bytearray(entry.payload(_BINARY))

    def build() -> tuple[Any, _cache.Record | None]:
        binary = original(*args, **kwargs)
        try:
            late = around.discovered(code)
            if surroundings()[1].address == key.address:
                return binary, _cache.Record(_CODEC, {_BINARY: bytes(binary)}, late)
        except _cache.Miss:
            pass
        except Exception as error:
            _cache.cannot_store(lookup, cause(error))
            return binary, None
        lookup.uncacheable = "not stored: one of its inputs changed during the compile"
        return binary, None

    with switches.looking_up(f"cubin of {name}", lambda: arch) as lookup:
        if found := switches.unless_uncached(lookup, surroundings):
            around, key = found
            return _cache.fetch(lookup, key, load, build)
        with lookup.compiling():
            return original(*args, **kwargs)
