"""quack, and the copy of it inside torch: their `jit_cache` becomes ours."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from kernelcache._adapters import cute
from kernelcache._engine import hooks
from kernelcache._engine.inheritance import with_settings
from kernelcache._functions.decorator import Cached
from kernelcache._functions.shortcut import Call
from kernelcache._host import capacity, imports
from kernelcache._host.environment import WORKER
from kernelcache._host.settings.config import careful, override, settings
from kernelcache._inputs.python.recipe import Recipe
from kernelcache._tuning import failures
from kernelcache.adapter import (
    Inputs,
    Output,
    Unsupported,
)

_NAME = "quack"
_IS_WORKER = WORKER in os.environ


def check(module: ModuleType) -> None:
    hooks.require(module, "jit_cache", ("fn",))
    for name in ("CACHE_ENABLED", "CACHE_DIR", "EXTRA_SOURCE_DIRS"):
        if name not in vars(hooks.require(module, "_state")):
            raise Unsupported(f"it has no cache.{name}")
    cute.check(sys.modules["cutlass"])


def install(module: ModuleType) -> None:
    original = module.jit_cache

    @functools.wraps(original)
    def jit_cache(fn: Any) -> Any:
        return _QuackCached(module, original, fn).hooked()

    if hasattr(module._state, "jit_cache"):  # too late: its kernels are decorated already
        _convert_earlier(original, jit_cache)
    module.jit_cache = jit_cache  # type: ignore[attr-defined]
    if module.__name__.startswith("quack."):
        imports.when_imported(
            "quack.autotuner", functools.partial(hooks.guarded, "quack tuning", _install_tuning)
        )
        imports.when_imported(
            "quack.cache.async_compile", functools.partial(hooks.guarded, "quack", _size_its_pool)
        )


def _size_its_pool(pools: ModuleType) -> None:
    """By itself, each rank starts eight workers on any host."""

    def shared_executor(original: Any) -> Any:
        is_new = pools._shared_executor is None and pools._active_pool is None
        if is_new and hooks.is_on(_NAME) and "QUACK_COMPILE_WORKERS" not in os.environ:
            executor = pools._make_executor(capacity.jobs(capacity.PROCESS_BYTES))
            atexit.register(executor.shutdown, wait=False, cancel_futures=True)
            vars(pools)["_shared_executor"] = executor
        return original()

    if {"_shared_executor", "_active_pool", "_make_executor"} <= vars(pools).keys():
        hooks.wrap(pools, "get_shared_executor", shared_executor)


@functools.cache
def _stand_in_for_the_gpu() -> None:
    """quack knows how to answer the one question that its traces put to the driver."""
    with contextlib.suppress(Exception):
        sys.modules["quack.cache.async_compile"]._install_gpu_blind_device_attrs()


def _install_tuning(module: ModuleType) -> None:
    from kernelcache._adapters import quack_tuning

    quack_tuning.install(module)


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
    hooks.rebind({original: jit_cache})


class _QuackCached(Cached):
    def __init__(self, module: ModuleType, original: Any, fn: Any) -> None:
        super().__init__(Recipe(fn, (), True, None), None, _QuackCall)
        self._module = module
        self._theirs = functools.cache(lambda: original(fn))

    def hooked(self) -> Any:
        depth = getattr(self._module._state, "_COMPILE_ONLY_DEPTH", None)
        if depth is not None:
            self.is_careful = lambda: careful.get() or depth.get()
        return self.wrapper()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        if not hooks.is_on(_NAME):
            return self._theirs()(*args, **kwargs), False
        if _IS_WORKER and "quack.cache.async_compile" in sys.modules:
            _stand_in_for_the_gpu()
        state = self._module._state
        self.recipe.sources = tuple(map(str, state.EXTRA_SOURCE_DIRS))
        block = getattr(state, "_CACHE_DIR_OVERRIDE", None)
        folder = (block and block.get()) or (None if settings().dir else state.CACHE_DIR)
        with override(dir=folder, disable=None if state.CACHE_ENABLED else True):
            result, may_repeat = super().call(args, kwargs)
        if hasattr(state, "_COMPILE_ONLY_DEPTH") and state._COMPILE_ONLY_DEPTH.get():
            return self._module._noop_kernel, False
        return result, may_repeat

    def cache_clear(self) -> None:
        super().cache_clear()
        self._theirs.cache_clear()


class _QuackCall(Call, failures.Fallible[Any]):
    is_foreign = True
    _is_candidate = False

    def result(self) -> Any:
        self._is_candidate = failures.current() is not None
        with failures.reported(self.lookup, self):
            return super().result()

    def build(self, out: Output, inputs: Inputs) -> Any:
        key = self.shortcut_key()
        if key is None or not self._is_candidate:
            return super().build(out, inputs)
        with failures.remembering(self.lookup, key, self, inputs):
            return super().build(out, inputs)

    def missed(self) -> None:
        """With a compile pool active, a worker fills the cache, and quack calls again later."""
        function, lookup, key = self.recipe.function, self.lookup, self.shortcut_key()
        if key is not None and self._is_candidate:
            failures.raise_if_known(lookup, key, self)
        pools = sys.modules.get("quack.cache.async_compile")
        pool = (
            pools.get_active_pool()
            if pools and function.__module__.partition(".")[0] != "torch"
            else None
        )
        if pools is None or pool is None or key is None or lookup.store is None:
            return
        now = lookup.settings
        if now.on_compile != "allow" or now.recompile or now.jobs == 1:
            return
        state, _ = pool.poll(key.address.digest)
        if state == "new":
            ours = copy.copy(pool)  # it shares the table of futures
            ours._executor = SimpleNamespace(
                submit=lambda work, *args: pool._executor.submit(with_settings(work), *args)
            )
            run: Any = self.run
            # The worker only checks that this path exists.
            if not ours.submit(key.address.digest, function, run.args, run.keywords, "/dev/null"):
                return
            pool.n_submitted += 1
        if state in ("new", "pending"):
            lookup.put_off()  # the worker reports the compile
            raise pools.CompilePending(key.address.digest, function.__qualname__)
