"""Triton's autotuner, and quack's, which has the same shape.

Both call `check_disk_cache` for a new tuning key if `cache_results` is true. So we hook those
two, and a launch that is already tuned runs none of our code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from kernelcache._base.errors import CompileForbidden, Unsupported
from kernelcache._base.modes import is_compile_only
from kernelcache._engine import hooks
from kernelcache._engine.instrumented import lookup_for
from kernelcache._engine.tuning import Tuning, is_shared
from kernelcache._inputs.inputs import Inputs


class Call(NamedTuple):
    """The call that needs tuning, and the configurations left after pruning."""

    tuner: Any
    key: Any
    configs: list[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def named(self) -> dict[str, Any]:
        """Not the tuner's `nargs`, which another thread may clear while this one waits."""
        return dict(zip(self.tuner.arg_names, self.args, strict=False)) | self.kwargs


class Library(Protocol):
    adapter: str
    dsl: str

    def function(self, tuner: Any) -> Any:
        """What is tuned."""

    def name(self, function: Any) -> str: ...

    def may_share(self) -> bool: ...

    def is_forced(self) -> bool: ...

    def key(self, call: Call, inputs: Inputs) -> None: ...

    def compile(self, call: Call, config: Any) -> None:
        """In compile-only mode."""

    def after_hit(self, call: Call, config: Any) -> None:
        """Does to the arguments what benchmarking would have done."""


def check(tuner_class: Any, method: str) -> None:
    hooks.require(tuner_class, "check_disk_cache", ("tuning_key", "configs", "bench_fn"))
    code = hooks.require(tuner_class, f"{method}.__code__")
    if "cache_results" not in code.co_names or not {"args", "kwargs"} <= set(code.co_cellvars):
        raise Unsupported(f"its Autotuner.{method} has changed")


def install(tuner_class: Any, library: Library) -> None:
    def is_ours(tuner: Any) -> bool:
        is_inherited = type(tuner).check_disk_cache is tuner_class.check_disk_cache
        if not (is_inherited and hooks.is_on(library.adapter)):
            return False
        name = library.name(library.function(tuner))
        return is_compile_only() or (library.may_share() and is_shared(name))

    def check_disk_cache(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tuner):
            return original(tuner, *args, **kwargs)
        return _tune(library, tuner, *args, **kwargs)

    hooks.wrap(tuner_class, "check_disk_cache", check_disk_cache)
    tuner_class.cache_results = property(
        lambda tuner: vars(tuner).get("cache_results") or is_ours(tuner),
        lambda tuner, value: vars(tuner).update(cache_results=value),
    )


def _tune(library: Library, tuner: Any, tuning_key: Any, configs: Any, bench_fn: Any) -> bool:
    """Returns whether it needed no benchmark."""
    call = Call(tuner, tuning_key, list(configs), *_arguments(bench_fn))
    if is_compile_only():
        _compile_all(library, call)
        return True
    if call.kwargs.get("warmup") is True:  # nothing is launched, so the times mean nothing
        bench_fn()
        return False

    function = library.function(tuner)
    tuning = _Timings(library, call, bench_fn)
    timings = tuning.result(lookup_for(function, tuning.op, tuning.dsl))
    if timings is None:
        return False
    tuner.configs_timings = dict(zip(call.configs, timings, strict=True))
    tuner.cache[tuning_key] = best = call.configs[timings.index(min(timings))]
    tuner.bench_time = 0
    library.after_hit(call, best)
    return True


class _Timings(Tuning[Any]):
    """Its result is the time of each configuration, or None where the tuner has just set them."""

    def __init__(self, library: Library, call: Call, benchmark: Callable[[], None]) -> None:
        super().__init__(library.name(library.function(call.tuner)), library.dsl)
        self._library, self._call, self._benchmark = library, call, benchmark
        self.again = library.is_forced()

    def key(self, inputs: Inputs) -> None:
        self._library.key(self._call, inputs)

    def tune(self) -> tuple[Any, Any]:
        self._benchmark()
        return None, _plain(list(map(self._call.tuner.configs_timings.get, self._call.configs)))

    def restore(self, data: Any) -> Any:
        if _plain(data) is None or len(data) != len(self._call.configs):
            raise ValueError("it does not fit the configurations")
        return list(data)


def _arguments(benchmark: Callable[[], None]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    while hasattr(benchmark, "__wrapped__"):
        benchmark = benchmark.__wrapped__
    cells = dict(zip(benchmark.__code__.co_freevars, benchmark.__closure__ or (), strict=True))
    return cells["args"].cell_contents, cells["kwargs"].cell_contents


def _plain(timings: list[Any]) -> list[Any] | None:
    """None unless they are times, or lists of quantiles, and some configuration ran."""
    try:
        plain: list[Any] = [
            list(map(float, timing)) if isinstance(timing, (list, tuple)) else float(timing)
            for timing in timings
        ]
        best = min(plain)
        return plain if math.isfinite(best[0] if isinstance(best, list) else best) else None
    except (TypeError, ValueError, IndexError):
        return None


class _Choices(dict[Any, Any]):
    """A tuner's memory, with stand-ins that answer a lookup but do not count as tuned."""

    stand_ins: dict[Any, Any]

    def __missing__(self, key: Any) -> Any:
        return self.stand_ins[key]


def _compile_all(library: Library, call: Call) -> None:
    """Any configuration may win later. One that does not compile would have lost."""
    tuner, compiled = call.tuner, []
    for config in call.configs:
        try:
            library.compile(call, config)
        except CompileForbidden:
            raise
        except Exception:
            continue
        compiled.append(config)
    if not isinstance(tuner.cache, _Choices):
        tuner.cache = _Choices(tuner.cache)
        tuner.cache.stand_ins = {}
    tuner.cache.stand_ins[call.key] = (compiled or call.configs)[0]
    tuner.configs_timings, tuner.bench_time = {}, 0
