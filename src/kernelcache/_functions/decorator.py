"""`jit_cache` and `compile_and_cache`, with the fast path of the memory tier."""

from __future__ import annotations

import collections
import functools
import os
import sys
from collections.abc import Callable, Iterable, MutableMapping
from types import FunctionType

from kernelcache._functions import descriptors
from kernelcache._functions.memory_table import Memory
from kernelcache._host import imports  # noqa: F401 (its fork hook must precede the first call)
from kernelcache._inputs.python import Recipe
from kernelcache._model import MISSING, Totals, careful, lazy

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
CacheInfo = collections.namedtuple("CacheInfo", "hits misses maxsize currsize")

# The engine is imported by the first call, so a program that makes none does not wait for it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ParamSpec, Protocol, TypeVar, overload

    from kernelcache._functions.function import Function, Repeat
    from kernelcache._model.codec import Codec

    SlowPath = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Repeat]]

    _P = ParamSpec("_P")
    _R = TypeVar("_R")
    _R_co = TypeVar("_R_co", covariant=True)

    class CachedFunction(Protocol[_P, _R_co]):
        cache: MutableMapping[tuple[Any, ...], Any]

        @property
        def __wrapped__(self) -> Callable[_P, _R_co]: ...
        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
        def cache_info(self) -> CacheInfo: ...
        def cache_clear(self) -> None: ...


if TYPE_CHECKING:  # mypy wants overloads in a block of their own

    @overload
    def jit_cache(
        fn: Callable[_P, _R],
        *,
        op: str | None = None,
        sources: Sources = (),
        shortcut: bool = True,
        codec: Codec | None = None,
    ) -> CachedFunction[_P, _R]: ...
    @overload
    def jit_cache(
        *,
        op: str | None = None,
        sources: Sources = (),
        shortcut: bool = True,
        codec: Codec | None = None,
    ) -> Callable[[Callable[_P, _R]], CachedFunction[_P, _R]]: ...


def jit_cache(
    fn: Any = None,
    *,
    op: str | None = None,
    sources: Sources = (),
    shortcut: bool = True,
    codec: Codec | None = None,
) -> Any:
    """Caches what a function compiles: in memory, on disk, and once across processes.

    The function returns a compiled CuTe function, `bytes`, or anything that `codec` stores.
    `op` names it in events. `sources` are more files or folders that it depends on. With
    `shortcut=False` each process traces it again, and only the compile is saved.
    """
    if fn is None:
        return functools.partial(jit_cache, op=op, sources=sources, shortcut=shortcut, codec=codec)
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(
            jit_cache(fn.__func__, op=op, sources=sources, shortcut=shortcut, codec=codec)
        )
    if not callable(fn):
        raise TypeError(f"kernelcache caches a function, not {fn!r}. Give a name as op=...")
    if "://" in os.environ.get("KERNELCACHE_READ_ONLY", ""):
        from kernelcache._store.urls import copies

        copies.begin_unless_run_has()
    return Cached(_recipe(fn, sources, shortcut, codec), op).wrapper()


def compile_and_cache(
    key: object,
    compile_fn: Callable[[], _R],
    *,
    op: str | None = None,
    sources: Sources = (),
    shortcut: bool = True,
    codec: Codec | None = None,
) -> _R:
    """`jit_cache` without a decorator. What `compile_fn` reaches counts as well as `key`."""
    if not callable(compile_fn):
        raise TypeError(
            f"compile_and_cache() takes a key and then a function, not {compile_fn!r}. "
            "Write compile_and_cache(key, lambda: cute.compile(...))"
        )
    try:
        from kernelcache._functions.function import call_keyed

        return call_keyed(key, _recipe(compile_fn, sources, shortcut, codec), op)  # type: ignore[no-any-return]
    except Exception as error:
        if not descriptors.ran_out(error):
            raise
    return descriptors.without_cache(op, compile_fn, compile_fn)  # type: ignore[no-any-return]


def _recipe(fn: Any, sources: Sources, shortcut: bool, codec: Codec | None) -> Recipe:
    if isinstance(codec, type) and isinstance(vars(codec).get("encode"), FunctionType):
        raise TypeError(f"codec= takes an instance: write codec={codec.__name__}()")
    if codec is not None and not _is_codec(codec):
        raise TypeError(f"codec= needs the methods encode(result) and decode(data); got {codec!r}")
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    return Recipe(
        fn, [os.path.abspath(os.path.expanduser(path)) for path in listed], shortcut, codec
    )


def _is_codec(codec: object) -> bool:
    return not isinstance(codec, (str, bytes)) and all(
        getattr(codec, name, None) is not None for name in ("encode", "decode")
    )


class _OwnMemory(Memory):
    def __init__(self, owner: Cached) -> None:
        super().__init__(lambda arguments: owner.function.identify(arguments))
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, "memory")


class Cached:
    """The state of one cached function. Several wrappers may share it.

    cloudpickle copies a wrapper of `__main__` with its closure and attributes. So a wrapper reaches
    all state through this object, which is pickled without its results and counts.
    """

    is_foreign = False

    def __init__(self, recipe: Recipe, op: str | None) -> None:
        self.recipe = recipe
        self.is_careful: Callable[[], object] = careful.get
        self.totals = Totals()
        self.memory = _OwnMemory(self)
        self.first = self.memory.repeats.first
        recipe.forget = self.memory.repeats.clear
        self._op = op
        self._wrapper: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        from kernelcache._model.encoding import module_name

        return _received, (module_name("__main__"), self.recipe, self._op)

    @lazy
    def function(self) -> Function:
        from kernelcache._functions.function import Function

        missed = self.missed if self.is_foreign else None
        return Function(self.recipe, self._op, self.memory, self.totals, missed)

    def missed(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For `LibraryCache`: no entry has that name, and the function is about to run."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Repeat]:
        """The result, and whether the fast path may repeat it."""
        try:
            return self.function.call(args, kwargs)
        except Exception as error:
            if not descriptors.ran_out(error):
                raise
        run = functools.partial(self.recipe.function, *args, **kwargs)
        return descriptors.without_cache(self._op, self.recipe.function, run), False

    def cache_info(self) -> CacheInfo:
        """Hits from any tier, real compiles, no size limit, and the results in memory."""
        return CacheInfo(self.totals.hits, self.totals.misses, None, len(self.memory))

    def cache_clear(self) -> None:
        """Empties the memory tier and resets the counts. Entries on disk stay."""
        self.memory.clear()
        self.totals.hits = self.totals.misses = 0

    def repeat_or_call(self, slow: SlowPath, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (newer := self._successor()) is not None:
            return newer(*args, **kwargs)
        if self.is_careful():
            return slow(args, kwargs)[0]
        result = self.memory.repeats.find(args, kwargs)
        if result is not MISSING:
            self.totals.hits += 1
            return result
        result, may_repeat = slow(args, kwargs)
        if may_repeat:
            self.memory.repeats.add(args, kwargs, result, self._test_for(may_repeat))
        return result

    def _successor(self) -> Any:
        """`%autoreload` gives the old wrapper the new one's attributes, but not its closure."""
        owner, wrapper = getattr(self._wrapper, "_kernelcache_cached", (self, None))
        return None if owner is self else wrapper

    def _test_for(self, may_repeat: Repeat) -> Callable[[Any], bool] | None:
        if not callable(may_repeat):
            return None
        if self._wrapper is None or "IPython" not in sys.modules:
            return may_repeat
        return lambda values: self._successor() is None and may_repeat(values)

    def wrapper(self, call: SlowPath | None = None) -> Any:
        slow = call or self.call

        def cached(*args: Any, **kwargs: Any) -> Any:
            is_careful = self.is_careful  # calling an attribute directly is slower
            if not (kwargs or is_careful()):
                try:
                    place, kind, test, result = self.first[args]
                    if type(args[place]) is kind and (test is None or test(args)):
                        self.totals.hits += 1
                        return result
                except Exception:  # new or unhashable arguments
                    pass
            return self.repeat_or_call(slow, args, kwargs)

        functools.update_wrapper(cached, self.recipe.function)
        vars(cached).update(
            cache=self.memory,
            cache_info=self.cache_info,
            cache_clear=self.cache_clear,
            _kernelcache=self.recipe,
            _kernelcache_cached=(self, cached),
        )
        self._wrapper = cached
        return cached


def _received(script: str, *fields: Any) -> Cached:
    """Keys name a script by its file, so a worker needs the sender's name to hit its entries."""
    from kernelcache._model import encoding

    encoding.sending_script = script
    return Cached(*fields)


class LibraryCache(Cached):
    """`jit_cache` in the place of a library's own caching decorator.

    `wrapper()` gives the decorated function. Override `call` to follow the library's switches.

    The function was written for another cache. So its user gets no advice, an argument that has no
    encoding costs only the shortcut, and a candidate's failure is stored. While `is_unusual()` is
    true, even a memory hit goes through `call`.
    """

    is_foreign = True

    def __init__(
        self, function: Callable[..., Any], is_unusual: Callable[[], object] | None = None
    ) -> None:
        super().__init__(Recipe(function, (), True, None), None)
        if is_unusual is not None:
            self.is_careful = lambda: careful.get() or is_unusual()

    def depend_on(self, sources: Iterable[str]) -> None:
        """Like `jit_cache(sources=...)`, for the calls from now on."""
        self.recipe.sources = tuple(sources)
