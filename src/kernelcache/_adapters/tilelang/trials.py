"""Runs TileLang's autotuner on a part of its list, and hears what becomes of each candidate."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kernelcache._adapters.tilelang import switches
from kernelcache.adapter import (
    FULL,
    Candidate,
    CompileForbidden,
    Trial,
    cause,
    is_hosts_fault,
    is_on,
    pool,
    setting,
    settings,
    snapshot,
    wrap,
)

_tuner = sys.modules["tilelang.autotuner.tuner"]
# From 0.1.13 on, a configuration may have options of its own, which go under this keyword.
PASS_CONFIGS: str = getattr(_tuner, "_PASS_CONFIGS_KEY", "")
_CPU_VARIABLES = ("TILELANG_AUTO_TUNING_CPU_COUNTS", "TILELANG_AUTO_TUNING_CPU_UTILITIES")
# Its times are means, and a mean of fewer launches than this is thrown off by one slow launch.
_FEWEST_LAUNCHES = 10

# By the id of the tuner, whose threads have no context of ours.
_running: dict[int, Trials] = {}


def install() -> None:
    wrap(_tuner.AutoTuner, "_resolve_num_compile_workers", _workers)
    wrap(_tuner.AutoTuner, "_prepare_compile_execution", _start_compiles)
    wrap(_tuner.AutoTuner, "_benchmark_worker_loop", _benchmark_all)
    wrap(_tuner.AutoTuner, "_benchmark_target", _benchmark)


def _workers(original: Any, tuner: Any) -> Any:
    """By itself, each rank takes nine tenths of the host's cores."""
    is_chosen = not snapshot().keys().isdisjoint(_CPU_VARIABLES)
    if is_chosen or not is_on("tilelang"):
        return original(tuner)
    return settings().jobs or min(original(tuner), pool.size())


def _benchmark(original: Any, *args: Any, **kwargs: Any) -> Any:
    with pool.quiet() if is_on("tilelang") else contextlib.nullcontext():
        return original(*args, **kwargs)


def _start_compiles(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    started = original(tuner, *args, **kwargs)
    if (trials := _running.get(id(tuner))) is not None:
        trials.compiles = started[2]
    return started


def _benchmark_all(
    original: Any, tuner: Any, device: Any, tasks: Any, results: Any, *args: Any, **kwargs: Any
) -> Any:
    if (trials := _running.get(id(tuner))) is None:
        return original(tuner, device, tasks, results, *args, **kwargs)

    def put(result: Any) -> None:
        place, _config, _kernel, latency, _reference, status, error = result
        trials.hear(status or "ok", place, latency, error)
        results.put(result)

    return original(tuner, device, tasks, SimpleNamespace(put=put), *args, **kwargs)


def keywords_of(config: dict[str, Any]) -> dict[str, Any]:
    """As the tuner passes a configuration to its compile function."""
    keywords = dict(config)
    if PASS_CONFIGS:
        keywords[PASS_CONFIGS] = keywords.pop("pass_configs", None)
    return keywords


class Trials:
    """`run` is the tuner's own, and `given` its arguments."""

    def __init__(self, tuner: Any, given: dict[str, Any], run: Callable[..., Any]) -> None:
        self._tuner, self._given, self._run = tuner, given, run
        self._configs, self._indices = list(tuner.configs), list[int]()
        self._trials = [Trial() for _ in self._configs]
        self.outcomes: dict[int, Candidate] = {}
        # Of the present run: each future, with the places of the candidates that it compiles.
        self.compiles: dict[Any, list[tuple[int, Any]]] = {}
        # What each run returned, by its winner, and why the last one had none.
        self.results: dict[int, Any] = {}
        self.error: RuntimeError | None = None

    def hear(self, status: str, place: int, latency: float | None, error: Any) -> None:
        index = self._indices[place]
        trial = self._trials[index]
        if status == "ok":
            self.outcomes[index] = Candidate(ms=latency, timing=latency, entry=trial.entry)
        else:
            is_own = trial.is_own and status != "timeout" and not is_hosts_fault(error)
            why = cause(error) if isinstance(error, Exception) else str(error or status).strip()
            failure = why.rpartition("\n")[2]
            self.outcomes[index] = Candidate(entry=trial.entry, failure=failure, is_settled=is_own)

    def _hear_of_failed_compiles(self) -> None:
        compiles, self.compiles = self.compiles, {}
        for future, items in compiles.items():
            if future.done() and not future.cancelled():
                failed = future.exception()
                ends = [(place, failed) for place, _ in items] if failed else future.result()
                for place, *_, error in ends:
                    if error is not None:
                        self.hear("compile_error", place, None, error)

    def time(self, indices: list[int], effort: float) -> list[float]:
        tuner, given, self._indices = self._tuner, dict(self._given), indices
        if effort < FULL:
            given["warmup"] = math.ceil(given["warmup"] * effort)
            given["rep"] = max(round(given["rep"] * effort), _FEWEST_LAUNCHES)
        whole, compile = tuner.configs, tuner._ensure_jit_functions()[0]
        refused: list[CompileForbidden] = []
        tuner.configs = [self._configs[index] for index in indices]
        tuner.jit_compile = lambda **config: self._compile(compile, config)
        if listener := given.get("on_trial"):  # it knows the whole list
            given["on_trial"] = lambda trial: listener(
                trial if trial["index"] is None else trial | {"index": indices[trial["index"]]}
            )
        _running[id(tuner)] = self
        try:
            with setting(switches.forbidden, refused):
                result = self._run(**given)
            self.results[indices[tuner.configs.index(result.config)]] = result
        except RuntimeError as error:
            self.error = error
            self._hear_of_failed_compiles()
            if not self.outcomes.keys() >= {*indices}:
                raise
        finally:
            self._hear_of_failed_compiles()
            tuner.configs, tuner.jit_compile = whole, compile
            del _running[id(tuner)]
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
