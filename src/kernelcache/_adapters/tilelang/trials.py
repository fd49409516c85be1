"""Runs TileLang's autotuner on a part of its list, and hears what becomes of each candidate."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from kernelcache._adapters.tilelang import switches
from kernelcache._engine import hooks
from kernelcache._engine.workers import pool
from kernelcache._host import capacity, environment
from kernelcache._host.settings.config import setting, settings
from kernelcache._model.errors import CompileForbidden, cause
from kernelcache.adapter import FULL, Candidate, Trial, is_hosts_fault

_tuner = sys.modules["tilelang.autotuner.tuner"]
_CPU_VARIABLES = ("TILELANG_AUTO_TUNING_CPU_COUNTS", "TILELANG_AUTO_TUNING_CPU_UTILITIES")
# Its times are means, and a mean of fewer launches than this is thrown off by one slow launch.
_FEWEST_LAUNCHES = 10

_running: ContextVar[Trials | None] = ContextVar("trials", default=None)


def install() -> None:
    hooks.wrap(_tuner.TrialReporter, "emit", _emit)
    hooks.wrap(_tuner.AutoTuner, "_resolve_num_compile_workers", _workers)
    hooks.wrap(_tuner.AutoTuner, "_benchmark_target", _benchmark)


def _workers(original: Any, tuner: Any) -> Any:
    """By itself, each rank takes nine tenths of the host's cores."""
    is_chosen = not environment.snapshot().keys().isdisjoint(_CPU_VARIABLES)
    if is_chosen or not hooks.is_on("tilelang"):
        return original(tuner)
    return settings().jobs or min(original(tuner), capacity.jobs())


def _benchmark(original: Any, *args: Any, **kwargs: Any) -> Any:
    with pool.quiet() if hooks.is_on("tilelang") else contextlib.nullcontext():
        return original(*args, **kwargs)


def _emit(
    original: Any, reporter: Any, status: str, index: Any = None, *args: Any, **more: Any
) -> Any:
    if (trials := _running.get()) is not None and index is not None:
        index = trials.hear(status, index, more.get("latency"), more.get("error"))
    return original(reporter, status, index, *args, **more)


def keywords_of(config: dict[str, Any]) -> dict[str, Any]:
    """As the tuner passes a configuration to its compile function."""
    keywords = dict(config)
    keywords[_tuner._PASS_CONFIGS_KEY] = keywords.pop("pass_configs", None)
    return keywords


class Trials:
    """`run` is the tuner's own, and `given` its arguments."""

    def __init__(self, tuner: Any, given: dict[str, Any], run: Callable[..., Any]) -> None:
        self._tuner, self._given, self._run = tuner, given, run
        self._configs, self._indices = list(tuner.configs), list[int]()
        self._trials = [Trial() for _ in self._configs]
        self.outcomes: dict[int, Candidate] = {}
        # What each run returned, by its winner, and why the last one had none.
        self.results: dict[int, Any] = {}
        self.error: RuntimeError | None = None

    def hear(self, status: str, place: int, latency: float | None, error: Any) -> int:
        index = self._indices[place]
        trial = self._trials[index]
        if status == "ok":
            self.outcomes[index] = Candidate(ms=latency, timing=latency, entry=trial.entry)
        else:
            is_own = trial.is_own and status != "timeout" and not is_hosts_fault(error)
            why = cause(error) if isinstance(error, Exception) else str(error or status).strip()
            failure = why.rpartition("\n")[2]
            self.outcomes[index] = Candidate(entry=trial.entry, failure=failure, is_settled=is_own)
        return index

    def time(self, indices: list[int], effort: float) -> list[float]:
        tuner, given, self._indices = self._tuner, dict(self._given), indices
        if effort < FULL:
            given["warmup"] = math.ceil(given["warmup"] * effort)
            given["rep"] = max(round(given["rep"] * effort), _FEWEST_LAUNCHES)
        whole, compile = tuner.configs, tuner._ensure_jit_functions()[0]
        refused: list[CompileForbidden] = []
        tuner.configs = [self._configs[index] for index in indices]
        tuner.jit_compile = lambda **config: self._compile(compile, config)
        try:
            with setting(switches.forbidden, refused), setting(_running, self):
                result = self._run(**given)
            self.results[indices[tuner.configs.index(result.config)]] = result
        except RuntimeError as error:
            self.error = error
            if not self.outcomes.keys() >= {*indices}:
                raise
        finally:
            tuner.configs, tuner.jit_compile = whole, compile
        if refused:  # the best of the rest is not the winner
            raise refused[0]
        times = (self.outcomes.get(index, Candidate()).ms for index in indices)
        return [math.inf if ms is None else ms for ms in times]

    def _compile(self, compile: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        """In the tuner's threads, which do not say which candidate it is."""

        def is_it(index: int) -> bool:
            own = keywords_of(self._configs[index])
            return all(own.get(name) is keywords.get(name) for name in own | keywords)

        index = next(filter(is_it, self._indices), None)
        with (Trial() if index is None else self._trials[index]).running():
            return compile(**keywords)
