"""Takes the place of the cubin cache underneath TileLang's kernels.

A kernel's entry holds its cubin already. So only the compiles that pass no kernel cache get an
entry here: those of `tilelang.lower`, a bare `JITKernel` and the autotuner's groups.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from tilelang.cache.cuda_binary_cache import CUDABinaryCache

from kernelcache._adapters.tilelang import switches, toolchain
from kernelcache.adapter import (
    Artifact,
    Inputs,
    Output,
    digest,
    is_on,
    setting,
    when_imported,
    wrap,
)

_BINARY = "binary"
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)")

# The inputs of the kernel that is being compiled.
_around: ContextVar[Inputs | None] = ContextVar("around", default=None)
# TileLang asked its cache, so the next call of a compiler is the one that it would have stored.
_was_asked: ContextVar[bool] = ContextVar("was_asked", default=False)


@contextlib.contextmanager
def observed(inputs: Inputs) -> Iterator[None]:
    """The compilers that run in this block count as inputs, with their headers."""
    with setting(_around, inputs), inputs.observe(only_programs=True):
        yield


def install() -> None:
    wrap(CUDABinaryCache, "load", _load)
    wrap(CUDABinaryCache, "save", _save)
    for name in ("nvcc", "nvrtc"):
        hook = functools.partial(_hook_compiler, name)
        when_imported("tilelang", f"tilelang.contrib.{name}", hook)


def _hook_compiler(name: str, module: Any) -> None:
    wrap(module, "compile_cuda", functools.partial(_compile, name), binds=True)


def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_on("tilelang"):
        return original(*args, **kwargs)
    _was_asked.set(_around.get() is None)
    return None


def _save(original: Any, *args: Any, **kwargs: Any) -> None:
    if not is_on("tilelang"):
        original(*args, **kwargs)


def _compile(compiler: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    cubin = _Cubin(compiler, given, lambda: original(*args, **kwargs))
    if not _was_asked.get():
        return cubin.run(_around.get())
    _was_asked.set(False)
    return switches.cached(cubin, lambda: cubin.arch)


class _Cubin(switches.TileLangCompile[Any]):
    def __init__(self, compiler: str, given: dict[str, Any], run: Callable[[], Any]) -> None:
        self._compiler, self._format, self._run = compiler, given.get("target_format"), run
        self._code, options, arch = str(given["code"]), given.get("options"), given.get("arch")
        self._options = [options] if isinstance(options, str) else list(map(str, options or ()))
        self.arch = " ".join(arch) if isinstance(arch, list) else str(arch)
        name = next(iter(_KERNEL.findall(self._code)), "kernel")
        self.op, self.family = f"cubin of {name}", f"tilelang cubin {name}"

    def run(self, inputs: Inputs | None) -> Any:
        if inputs is not None and self._compiler == "nvrtc":  # it is no program to observe
            inputs.source(self._code, self._options)
        return self._run()

    def key(self, inputs: Inputs) -> None:
        switches.refuse_if_off()
        inputs.values({"traced code": digest(self._code)[:32], "target": self.arch})
        inputs.value("format", self._format)
        toolchain.add(inputs, {self._compiler}, self._options)

    def build(self, out: Output, inputs: Inputs) -> Any:
        with inputs.observe(only_programs=True):
            out.add(_BINARY, binary := self.run(inputs))
        return binary

    def load(self, artifact: Artifact) -> Any:
        return bytearray(artifact[_BINARY])
