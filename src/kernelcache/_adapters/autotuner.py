"""Triton's autotuner, and quack's, which has the same shape.

Both call `check_disk_cache` for a new tuning key if `cache_results` is true. So we hook those
two, and a launch that is already tuned runs none of our code.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from types import CellType
from typing import Any

from kernelcache.adapter import (
    FULL,
    Candidate,
    CompileForbidden,
    Table,
    Trial,
    Tuner,
    Unsupported,
    cause,
    is_compile_only,
    is_on,
    require,
    settings,
    tune,
    wrap,
)

_FAILED = [math.inf] * 3


class Timings(Tuner[bool]):
    """One call that needs tuning. Its result says whether it needed no benchmark.

    `configs` are those left after pruning, and `benchmark` is the library's own for all of them.
    """

    adapter: str
    function: Any

    @staticmethod
    def function_of(tuner: Any) -> Any:
        """What is tuned."""
        raise NotImplementedError

    @staticmethod
    def name_of(function: Any) -> str:
        raise NotImplementedError

    @staticmethod
    def is_supported() -> bool:
        return True

    def compile(self, indices: list[int], *, all_of_them: bool = False) -> None:
        """Ahead of their launches, with the outcome in `trials`. It may stop at a fatal error."""
        raise NotImplementedError

    def time(self, indices: list[int], effort: float) -> list[Any]:
        """With that share of the library's own benchmark."""
        raise NotImplementedError

    def can_shorten(self, count: int) -> bool:
        """Whether the benchmark is the library's own, and has something to gain."""
        raise NotImplementedError

    def kernel_of(self, index: int) -> Hashable:
        """Equal for candidates that launch the same code in the same way."""
        return index

    def check_winner(self, index: int) -> None:
        """Raises if a stored winner does not compile or load."""

    def after_choice(self, config: Any) -> None:
        """Does to the arguments what the library does after its benchmark."""

    def __init__(
        self, original: Any, tuner: Any, tuning_key: Any, configs: Any, bench_fn: Callable[[], None]
    ) -> None:
        self.function = self.function_of(tuner)
        self.name = self.name_of(self.function)
        self._original, self.tuning_key = original, tuning_key
        self.tuner, self.configs, self.benchmark = tuner, list(configs), bench_fn
        self.count, self.cells = len(self.configs), _cells(bench_fn)
        self.args, self.kwargs = (self.cells[name].cell_contents for name in ("args", "kwargs"))
        # Not the tuner's `nargs`, which another thread may clear while this one waits.
        self.positional = dict(zip(tuner.arg_names, self.args, strict=False))
        self.named = self.positional | self.kwargs
        self.trials = [Trial() for _ in self.configs]

    def run(self) -> bool:
        if is_compile_only():
            self._stand_in()
            return True
        if self.kwargs.get("warmup") is True:  # nothing is launched, so the times mean nothing
            self.compile(list(range(self.count)))
            self.benchmark()
            return False
        return tune(self)

    def measure(self, indices: list[int]) -> tuple[bool, dict[int, Candidate], int | None]:
        if not self.tuning.is_shared and self.has_hooks():
            return self._as_the_library_would(lambda: self.compile(indices)), {}, None
        self.compile(indices)
        if not self.tuning.is_shared and self.may_wait():
            return self._as_the_library_would(lambda: None), {}, None
        started, self.tuner.nargs = time.time(), self.positional
        with self.tuning.benchmark(len(indices)) as self.step:
            is_long = self.can_shorten(len(indices))
            found = self.tuning.time(
                indices, self.time, may_shorten=is_long, kernel_of=self.kernel_of
            )
        in_full = [index for index in indices if found[index][1] == FULL]
        winner = min(in_full or indices, key=lambda index: found[index][0])
        self._choose(winner, {index: timing for index, (timing, _) in found.items()})
        self.tuner.bench_time = time.time() - started
        measured = {index: self._outcome(index, *found[index]) for index in indices}
        return False, measured, None if measured[winner].ms is None else winner

    def _as_the_library_would(self, prepare: Callable[[], None]) -> bool:
        """For a kernel that may communicate, every rank must make the same launches."""

        from kernelcache.adapter import pool

        def benchmark() -> None:
            prepare()
            with pool.quiet():
                self.benchmark()

        if vars(self.tuner).get("cache_results"):
            return bool(self._original(self.tuner, self.tuning_key, self.configs, benchmark))
        benchmark()
        return False

    def _outcome(self, index: int, timing: Any, effort: float) -> Candidate:
        trial = self.trials[index]
        try:
            plain = list(map(float, timing)) if isinstance(timing, list | tuple) else float(timing)
            if math.isfinite(ms := plain[0] if isinstance(plain, list) else plain):
                return Candidate(ms=ms, timing=plain, effort=effort, entry=trial.entry)
        except (TypeError, ValueError, IndexError):
            pass
        failure = "its benchmark gave no time" if trial.error is None else _reason(trial.error)
        return Candidate(entry=trial.entry, failure=failure, is_settled=trial.is_own)

    def _choose(self, winner: int, timings: dict[int, Any]) -> None:
        self.tuner.configs_timings = {self.configs[i]: timing for i, timing in timings.items()}
        self.tuner.cache[self.tuning_key] = self.configs[winner]
        self.tuner.bench_time = 0
        self.after_choice(self.configs[winner])

    def use(self, data: Any, table: Table | None) -> bool:
        assert table is not None
        self.check_winner(table.winner)
        self._choose(table.winner, dict(enumerate(self.data_of(table))))
        return True

    def data_of(self, table: Table) -> list[Any]:
        is_list = isinstance(table.candidates[table.winner].timing, list)
        failed = _FAILED if is_list else math.inf
        return [failed if one.ms is None else one.timing for one in table.candidates]

    def _stand_in(self) -> None:
        """Any configuration may win later. One that does not compile would have lost."""
        tuner = self.tuner
        self.compile(list(range(self.count)), all_of_them=True)
        for trial in self.trials:
            if isinstance(trial.error, CompileForbidden):
                raise trial.error
        compiled = (c for c, t in zip(self.configs, self.trials, strict=True) if t.error is None)
        if not isinstance(tuner.cache, _Choices):
            tuner.cache = _Choices(tuner.cache)
            tuner.cache.stand_ins = {}
        tuner.cache.stand_ins[self.tuning_key] = next(compiled, self.configs[0])
        tuner.configs_timings, tuner.bench_time = {}, 0


def check(tuner_class: Any, method: str) -> None:
    require(tuner_class, "check_disk_cache", ("tuning_key", "configs", "bench_fn"))
    require(tuner_class, "_bench", ("config",))
    code = require(tuner_class, f"{method}.__code__")
    cells = {"args", "kwargs", "pruned_configs"}
    if "cache_results" not in code.co_names or not cells <= set(code.co_cellvars):
        raise Unsupported(f"its Autotuner.{method} has changed")


def install(tuner_class: Any, timings: type[Timings]) -> None:
    def is_ours(tuner: Any) -> bool:
        is_inherited = type(tuner).check_disk_cache is tuner_class.check_disk_cache
        if not (is_inherited and is_on(timings.adapter)):
            return False
        return is_compile_only() or (timings.is_supported() and not settings().disable)

    def check_disk_cache(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tuner):
            return original(tuner, *args, **kwargs)
        return timings(original, tuner, *args, **kwargs).run()

    wrap(tuner_class, "check_disk_cache", check_disk_cache)
    tuner_class.cache_results = property(
        lambda tuner: vars(tuner).get("cache_results") or is_ours(tuner),
        lambda tuner, value: vars(tuner).update(cache_results=value),
    )


def _cells(benchmark: Callable[[], None]) -> dict[str, CellType]:
    while hasattr(benchmark, "__wrapped__"):
        benchmark = benchmark.__wrapped__
    return dict(zip(benchmark.__code__.co_freevars, benchmark.__closure__ or (), strict=True))


def _reason(error: Exception) -> str:
    """Triton's errors start with a position and the source, and end with the cause."""
    last = str(getattr(error, "error_message", None) or "").strip().rpartition("\n")[2]
    return f"{cause(error)} {last}" if last and last not in cause(error) else cause(error)


class _Choices(dict[Any, Any]):
    """A tuner's memory, with stand-ins that answer a lookup but do not count as tuned."""

    stand_ins: dict[Any, Any]

    def __missing__(self, key: Any) -> Any:
        return self.stand_ins[key]
