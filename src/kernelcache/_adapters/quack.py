"""quack, and the copy of it inside torch: their `jit_cache` becomes ours."""

from __future__ import annotations

import copy
import functools
import gc
import importlib
import sys
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache._adapters import cute, hooks
from kernelcache._config import careful, override, settings
from kernelcache._core.encoding import MISSING
from kernelcache._decorator import Cached
from kernelcache._modes import for_caller, real
from kernelcache._runtime import imports
from kernelcache._shortcut import Call
from kernelcache._sources.recipe import Recipe

_NAME = "quack"


def check(module: ModuleType) -> None:
    hooks.require(module, "jit_cache", ("fn",))
    for name in ("CACHE_ENABLED", "CACHE_DIR", "EXTRA_SOURCE_DIRS"):
        if name not in vars(hooks.require(module, "_state")):
            raise hooks.Misfit(f"it has no cache.{name}")
    cute.check(sys.modules["cutlass"])


def install(module: ModuleType) -> None:
    original = module.jit_cache

    @functools.wraps(original)
    def jit_cache(fn: Any) -> Any:
        return _Cached(module, original, fn).hooked()

    if hasattr(module._state, "jit_cache"):  # too late: its kernels are decorated already
        _convert_earlier(original, jit_cache)
    module.jit_cache = jit_cache  # type: ignore[attr-defined]
    if module.__name__.startswith("quack."):
        imports.when_imported(
            "quack.autotuner", functools.partial(hooks.guarded, "quack tuning", _install_tuning)
        )


def _install_tuning(module: ModuleType) -> None:
    from kernelcache._adapters import quack_tuning

    quack_tuning.install(module)


def _convert_earlier(original: Any, jit_cache: Callable[[Any], Any]) -> None:
    """Others hold quack's wrappers by now, so each is changed in place to call ours."""
    code = original(lambda: None).__code__
    if code.co_freevars != _forwarder().__code__.co_freevars:
        raise hooks.Misfit("call kernelcache.enable() before importing it")
    for wrapper in gc.get_referrers(code):
        if isinstance(wrapper, types.FunctionType) and wrapper.__closure__:
            cell = wrapper.__closure__[code.co_freevars.index("fn")]
            ours = cell.cell_contents = jit_cache(cell.cell_contents)
            wrapper.__code__ = _forwarder().__code__
            vars(wrapper).update(
                {name: getattr(ours, name) for name in ("cache", "cache_info", "cache_clear")}
            )
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("jit_cache") is original:
            module.jit_cache = jit_cache  # type: ignore[attr-defined]


def _forwarder(cache: Any = None, fn: Any = None, hits: Any = None, misses: Any = None) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal cache, hits, misses  # the same cells as in quack's wrapper
        return fn(*args, **kwargs)

    return wrapper


class _Cached(Cached):
    def __init__(self, module: ModuleType, original: Any, fn: Any) -> None:
        super().__init__(Recipe(fn, (), True, None), None, _Call)
        self._module = module
        self._theirs = functools.cache(lambda: original(fn))
        # quack takes any hashable argument, so those without an encoding still hit in memory.
        self._by_equality: dict[object, Any] = {}

    def hooked(self) -> Any:
        depth = getattr(self._module._state, "_COMPILE_ONLY_DEPTH", None)
        if depth is not None:
            self.is_careful = lambda: careful.get() or depth.get()
        return self.wrapper()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        if not hooks.is_on(_NAME):
            return self._theirs()(*args, **kwargs), False
        state = self._module._state
        self.recipe.sources = [str(folder) for folder in state.EXTRA_SOURCE_DIRS]
        block = getattr(state, "_CACHE_DIR_OVERRIDE", None)
        folder = (block and block.get()) or (None if settings().dir else state.CACHE_DIR)
        with override(dir=folder, disable=None if state.CACHE_ENABLED else True):
            result, may_repeat = self._call(args, kwargs)
        if hasattr(state, "_COMPILE_ONLY_DEPTH") and state._COMPILE_ONLY_DEPTH.get():
            return self._module._noop_kernel, False
        return result, may_repeat

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        key = (*args, *sorted(kwargs.items()))
        if self._by_equality:
            try:
                result = self._by_equality.get(key, MISSING)
            except TypeError:
                result = MISSING
            if result is not MISSING:
                self.totals.hits += 1
                return for_caller(result), False
        result, may_repeat = super().call(args, kwargs)
        if not may_repeat and self.function.bind(args, kwargs).problem:
            self._by_equality[key] = real(result)
        return result, may_repeat

    def cache_clear(self) -> None:
        super().cache_clear()
        self._by_equality.clear()
        self._theirs.cache_clear()


class _Call(Call):
    def _uncached(self) -> Any:
        """The traced IR still makes a key."""
        self.forgo_shortcut(self.arguments.problem)
        return self._through_store()

    def _unstorable(self, why: str, traces: bool) -> None:
        self.lookup.doubts.append(why)

    def _missed(self) -> None:
        """With a compile pool active, a worker fills the cache, and quack calls again later."""
        function, lookup, key = self.recipe.function, self.lookup, self.key()
        pools = sys.modules.get("quack.cache.async_compile")
        pool = (
            pools.get_active_pool()
            if pools and function.__module__.partition(".")[0] != "torch"
            else None
        )
        if pools is None or pool is None or key is None or lookup.store is None:
            return
        if lookup.settings.on_compile != "allow" or lookup.settings.recompile:
            return
        state, _ = pool.poll(key.address.digest)
        if state == "new":
            ours = copy.copy(pool)  # it shares the table of futures
            ours._executor = _Enabling(pool._executor, lookup.store.directory.path)
            run: Any = self._run
            # The worker only checks that this path exists.
            if not ours.submit(key.address.digest, function, run.args, run.keywords, "/dev/null"):
                return
            pool.n_submitted += 1
        if state in ("new", "pending"):
            lookup.is_silent = True  # the worker reports the compile
            raise pools.CompilePending(key.address.digest, function.__qualname__)


class _Enabling:
    def __init__(self, executor: Any, folder: str) -> None:
        self.submit = functools.partial(executor.submit, _in_worker, folder)


def _in_worker(folder: str, work: Callable[..., Any], *args: Any) -> Any:
    importlib.import_module("kernelcache").enable()
    with override(dir=folder, adapters=[_NAME]):
        return work(*args)
