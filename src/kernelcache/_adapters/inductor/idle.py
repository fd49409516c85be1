"""Spares a warm start the work that torch does for a compile that never comes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from torch._functorch import aot_autograd
from torch._inductor import async_compile, codecache, compile_fx
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_worker import subproc_pool

from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Policy,
    cached,
    is_on,
    require,
    settings,
    wrap,
)

# About what the workers take to start. Until loads have taken that long, they would not help.
_WORTH_WORKERS = 3.0


def check() -> None:
    for name in ("wakeup", "use_process_pool", "triton"):
        require(AsyncCompile, name)
    require(aot_autograd, "create_aot_state", ("aot_config",))
    require(compile_fx, "fx_codegen_and_compile")
    require(codecache, "torch_key")


def install() -> None:
    wrap(AsyncCompile, "wakeup", _workers.wake_later)
    wrap(AsyncCompile, "use_process_pool", _workers.are_ready)
    for name in ("wakeup", "use_process_pool"):  # `wrap` has bound these class methods
        setattr(AsyncCompile, name, staticmethod(getattr(AsyncCompile, name)))
    wrap(AsyncCompile, "triton", _workers.kernel)
    wrap(aot_autograd, "create_aot_state", _workers.tracing)
    wrap(compile_fx, "fx_codegen_and_compile", _workers.compiling)
    wrap(codecache, "torch_key", _source_hash.get)
    for module in (async_compile, subproc_pool):  # they have imported it by name
        module.torch_key = codecache.torch_key


class _DeferredWorkers(threading.local):
    """Inductor starts its workers before it looks in any cache. Each imports torch, and the job
    waits for them when it exits. We start them when a graph really compiles.
    """

    def __init__(self) -> None:
        self._wake: Callable[[], None] | None = None
        self._is_compiling = self._is_loading = False
        self._load_seconds = 0.0

    def wake_later(self, original: Callable[[], None]) -> None:
        if self._is_compiling or not is_on("inductor"):
            original()
        else:
            self._wake = original

    def _wake_now(self) -> None:
        wake, self._wake = self._wake, None
        if wake is not None:
            wake()

    def tracing(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """After a miss in AOTAutograd's cache, the workers start while it traces.

        A graph that its cache cannot hold is traced in every process, so that tells nothing.
        """
        if any(getattr(one, "cache_info", None) for one in (*args, *kwargs.values())):
            self._wake_now()
        return original(*args, **kwargs)

    def compiling(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._wake_now()
        earlier, self._is_compiling = self._is_compiling, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_compiling = earlier

    def kernel(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A stored graph asks for each of its kernels, and mostly holds their binaries itself."""
        if self._is_compiling or self._load_seconds > _WORTH_WORKERS or not is_on("inductor"):
            return original(*args, **kwargs)
        started, self._is_loading = time.monotonic(), True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_loading = False
            self._load_seconds += time.monotonic() - started

    def are_ready(self, original: Callable[[], bool]) -> bool:
        """Asking torch would start them."""
        is_started = AsyncCompile._ready_future is not None
        return (is_started or not self._is_loading) and original()


class _SourceHash(Compile[bytes]):
    """torch reads all of its source in every process, for the keys of its caches."""

    op, dsl, family = "torch_key", "inductor", "torch_key"

    def __init__(self) -> None:
        self._compute: Callable[[], bytes] = bytes
        self._found = b""

    def get(self, original: Callable[[], bytes]) -> bytes:
        if not self._found and is_on("inductor"):
            self._compute = original
            # Inductor asks just before it forks, and a connection would not survive that.
            local = settings()._replace(remote=None)
            policy = Policy(work="other", wait=False, report=False, helper=True, settings=local)
            self._found = cached(self, policy)
        return self._found or original()

    def key(self, inputs: Inputs) -> None:
        inputs.package("torch", skip=_is_no_source)

    def build(self, out: Output, inputs: Inputs) -> bytes:
        out.add("key", found := self._compute())
        return found

    def load(self, artifact: Artifact) -> bytes:
        return artifact["key"]


def _is_no_source(name: str) -> bool:
    return name in ("__pycache__", "include", "lib", "bin", "share", "test")


_workers, _source_hash = _DeferredWorkers(), _SourceHash()
