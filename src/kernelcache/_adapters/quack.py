"""quack, and the copy of it inside torch: their `jit_cache` becomes ours."""

from __future__ import annotations

import atexit
import copy
import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from kernelcache import adapter
from kernelcache._adapters import cute
from kernelcache.adapter import (
    FirstUse,
    LibraryCache,
    Unsupported,
    enclosing,
    is_on,
    override,
    rebind,
    require,
    settings,
    tolerated,
    when_imported,
    wrap,
)

_NAME = "quack"
# Set in the workers of `kernelcache precompile`, which see no GPU.
_IS_WORKER = "_KERNELCACHE_WORKER" in os.environ


def check(module: ModuleType) -> None:
    require(module, "jit_cache", ("fn",))
    for name in ("CACHE_ENABLED", "CACHE_DIR", "EXTRA_SOURCE_DIRS"):
        if name not in vars(require(module, "_state")):
            raise Unsupported(f"it has no cache.{name}")
    cute.check(sys.modules["cutlass"])


def install(module: ModuleType) -> None:
    original = module.jit_cache

    @functools.wraps(original)
    def jit_cache(fn: Any) -> Any:
        return _QuackCached(module, original, fn).wrapper()

    if hasattr(module._state, "jit_cache"):  # too late: its kernels are decorated already
        _convert_earlier(original, jit_cache)
    module.jit_cache = jit_cache  # type: ignore[attr-defined]
    if module.__name__.startswith("quack."):
        when_imported(_NAME, "quack.autotuner", _await_tuning)
        when_imported(_NAME, "quack.cache.async_compile", _size_its_pool)


def _size_its_pool(pools: ModuleType) -> None:
    """By itself, each rank starts eight workers on any host."""

    def shared_executor(original: Any) -> Any:
        is_new = pools._shared_executor is None and pools._active_pool is None
        if is_new and is_on(_NAME) and "QUACK_COMPILE_WORKERS" not in os.environ:
            executor = pools._make_executor(adapter.process_count())
            atexit.register(executor.shutdown, wait=False, cancel_futures=True)
            vars(pools)["_shared_executor"] = executor
        return original()

    if {"_shared_executor", "_active_pool", "_make_executor"} <= vars(pools).keys():
        wrap(pools, "get_shared_executor", shared_executor)


@functools.cache
def _stand_in_for_the_gpu() -> None:
    """quack knows how to answer the one question that its traces put to the driver."""
    with tolerated("stand in for the GPU in quack"):
        sys.modules["quack.cache.async_compile"]._install_gpu_blind_device_attrs()


def _await_tuning(module: ModuleType) -> None:
    def install_tuning() -> None:
        from kernelcache._adapters import quack_tuning

        quack_tuning.install(module)

    FirstUse("quack tuning", ["quack.autotuner:Autotuner.prune_configs"], install_tuning)


def _convert_earlier(original: Any, jit_cache: Callable[[Any], Any]) -> None:
    """Replaces quack's wrappers in every module that holds one, and in its classes."""
    code, ours = original(lambda: None).__code__, functools.cache(jit_cache)
    modules = [one for one in list(sys.modules.values()) if type(one) is ModuleType]
    classes = {id(v): v for one in modules for v in list(vars(one).values()) if type(v) is type}
    for owner in (*modules, *classes.values()):
        for name, value in list(vars(owner).items()):
            is_static = type(value) is staticmethod
            wrapper = value.__func__ if is_static else value
            if type(wrapper) is FunctionType and wrapper.__code__ is code:
                new = ours(vars(wrapper)["__wrapped__"])
                setattr(owner, name, staticmethod(new) if is_static else new)
    rebind({original: jit_cache})


class _QuackCached(LibraryCache):
    def __init__(self, module: ModuleType, original: Any, fn: Any) -> None:
        depth = getattr(module._state, "_COMPILE_ONLY_DEPTH", None)
        super().__init__(fn, None if depth is None else depth.get)
        self._module, self._function = module, fn
        self._theirs = functools.cache(lambda: original(fn))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if not is_on(_NAME):
            return self._theirs()(*args, **kwargs), False
        if _IS_WORKER and "quack.cache.async_compile" in sys.modules:
            _stand_in_for_the_gpu()
        state = self._module._state
        self.depend_on(map(str, state.EXTRA_SOURCE_DIRS))
        block = getattr(state, "_CACHE_DIR_OVERRIDE", None)
        folder = (block and block.get()) or (None if settings().dir else state.CACHE_DIR)
        if folder or not state.CACHE_ENABLED:
            with override(dir=folder, disable=None if state.CACHE_ENABLED else True):
                result, may_repeat = super().call(args, kwargs)
        else:
            result, may_repeat = super().call(args, kwargs)
        if hasattr(state, "_COMPILE_ONLY_DEPTH") and state._COMPILE_ONLY_DEPTH.get():
            return self._module._noop_kernel, False
        return result, may_repeat

    def cache_clear(self) -> None:
        super().cache_clear()
        self._theirs.cache_clear()

    def missed(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """With a compile pool active, a worker fills the cache, and quack calls again later."""
        function, frame, now = self._function, enclosing(), settings()
        pools = sys.modules.get("quack.cache.async_compile")
        if pools is None or function.__module__.partition(".")[0] == "torch":
            return
        if (pool := pools.get_active_pool()) is None or frame is None or frame.store is None:
            return
        if now.on_compile != "allow" or now.recompile or now.jobs == 1:
            return
        state, _ = pool.poll(name)
        if state == "new":
            ours = copy.copy(pool)  # it shares the table of futures
            ours._executor = SimpleNamespace(
                submit=lambda work, *args: pool._executor.submit(adapter.with_settings(work), *args)
            )
            # The worker only checks that this path exists.
            if not ours.submit(name, function, args, kwargs, "/dev/null"):
                return
            pool.n_submitted += 1
        if state in ("new", "pending"):
            frame.put_off()  # the worker reports the compile
            raise pools.CompilePending(name, function.__qualname__)
