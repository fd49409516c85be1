"""TileLang's autotuner: the winner is kept as data, and rebuilt through the kernel cache."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import tilelang
from tilelang.autotuner.param import AutotuneResult

from kernelcache._adapters.tilelang import switches, toolchain, trials, waits
from kernelcache._adapters.tilelang.key import as_json, key_of, traced
from kernelcache._adapters.tilelang.request import Request, plain
from kernelcache.adapter import (
    ARGUMENT,
    FULL,
    NOT_KNOWN,
    Artifact,
    Candidate,
    Compile,
    CompileForbidden,
    Inputs,
    Output,
    PythonInputs,
    Table,
    Trial,
    Tuner,
    Uncacheable,
    cached,
    digest,
    is_compile_only,
    is_on,
    lazy,
    pool,
    reference,
    settings,
    tune,
    wrap,
)

_tuner = sys.modules["tilelang.autotuner.tuner"]
# How the candidates are measured, apart from `ProfileArgs`.
_MEASURING = ("warmup", "rep", "timeout", "early_stop", "early_stop_factor")
# Its default numbers of launches. Each round traces again, so a short list gains nothing.
_USUAL, _FEWEST_TO_SHORTEN = {"warmup": 25, "rep": 100, "early_stop": False, "on_trial": None}, 8
_PROGRAMS = ("ref_prog", "supply_prog", "manual_check_prog")


def install() -> None:
    trials.install()
    wrap(_tuner.AutoTuner, "run", _run, binds=True)
    wrap(_tuner.AutoTuner, "generate_cache_key", _no_key)
    for name in ("_load_result_from_disk", "_save_result_to_disk"):
        wrap(_tuner.AutoTuner, name, _unless_ours)
    wrap(_tuner.AutoTuneImpl, "__call__", _call)


def _is_ours(tuner: Any) -> bool:
    if not is_on("tilelang"):
        return False
    kind = getattr(getattr(tuner.compile_args.target, "kind", None), "name", None)
    return kind in (None, "cuda", "c", "llvm")


class _UnusedKey:
    """A key that finds nothing in TileLang's memory, and for which it touches no pickle."""


def _no_key(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(tuner):
        return original(tuner, *args, **kwargs)
    vars(tuner)["_kernelcache_key"] = key = _UnusedKey()
    return key


def _unless_ours(original: Any, tuner: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    return None if type(key) is _UnusedKey else original(tuner, key, *args, **kwargs)


def _past_its_cache(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(tuner, *args, **kwargs)
    finally:
        tuner._memory_cache.pop(vars(tuner).pop("_kernelcache_key", None), None)


def _call(original: Any, decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (is_compile_only() and is_on("tilelang")):
        return original(decorated, *args, **kwargs)
    known = set(decorated._tuner_cache)
    try:
        return original(decorated, *args, **kwargs)
    finally:  # a candidate that only stood in must not pass for the winner later
        for key in decorated._tuner_cache.keys() - known:
            del decorated._tuner_cache[key]


def _run(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(tuner):
        return original(tuner, *args, **kwargs)
    bound = inspect.signature(original).bind(tuner, *args, **kwargs)
    bound.apply_defaults()
    if callable(tuner.configs) and tuner._kernel_parameters:
        positional, named = tuner._kernel_parameters
        tuner.configs = tuner.configs(*positional, **dict(named))
    run = functools.partial(_past_its_cache, original, tuner)
    if not _will_tune(tuner):
        return run(*args, **kwargs)
    given = dict(list(bound.arguments.items())[1:])
    return _Tuning(tuner, given, run).winner()


def _will_tune(tuner: Any) -> bool:
    """It does not if the caller has given a tunable argument, or a list that it will reject."""
    if not isinstance(tuner.configs, (list, tuple)) or not tuner.configs:
        return False
    positional, named = tuner._kernel_parameters or ((), ())
    parameters = list(inspect.signature(tuner.fn).parameters)
    given = {*parameters[: len(positional)], *dict(named)}
    known = {*parameters, *["pass_configs"] * bool(trials.PASS_CONFIGS)}
    return all(
        isinstance(config, dict) and config.keys() <= known for config in tuner.configs
    ) and (given.isdisjoint(tuner.configs[0]))


class _Tuning(Tuner[Any]):
    def __init__(self, tuner: Any, given: dict[str, Any], run: Any) -> None:
        self._tuner, self._given, self._run = tuner, given, run
        self._compile, self._trace = tuner._ensure_jit_functions()
        self._function = function = getattr(tuner.fn, "orig_func", tuner.fn)
        self.name = f"{reference(function).partition(':')[0]}.{function.__name__}"
        self.dsl, self.settings = toolchain.NAME, switches.policy().settings
        self.is_off = switches.is_off() or tilelang.env.is_autotune_cache_disabled()
        self._configs, self.memory = tuner.configs, tuner._memory_cache
        self.count, self._ref_latency = len(self._configs), None

    def winner(self) -> Any:
        result = tune(self)
        if self._given.get("on_trial") and not self.tuning.has_tuned and result.latency is not None:
            _tuner.TrialReporter(self._given["on_trial"], _tuner.logger).emit("cache_hit")
        return result

    def _keywords(self, index: int) -> dict[str, Any]:
        return trials.keywords_of(self._configs[index])

    def _key_of(self, index: int) -> Any:
        options = self._tuner.compile_args
        if configs := self._configs[index].get("pass_configs"):
            options = self._tuner._merge_pass_configs_into_compile_args(configs)
        return key_of(Request.of(self._trace(**self._keywords(index)), vars(options)))

    @lazy
    def _first(self) -> Any:
        return self._key_of(0)

    def key(self, inputs: Inputs) -> None:
        """The first candidate brings the target and the toolchain for all."""
        first, configs = self._first, digest(list(map(_shown, self._configs)))[:32]
        inputs.values(first.readable() | {"traced kernel": first.address.digest})
        self._add_measuring(inputs)
        inputs.value("list of configurations", configs)
        inputs.value("traced candidates", self._candidates([first.address.digest, configs]))

    def loose_key(self, inputs: Inputs) -> None:
        """What each candidate computes is in its digest, so this need only find the function."""
        parts = self._first.readable().items()
        inputs.values({n: v for n, v in parts if not n.startswith((ARGUMENT, "traced "))})
        self._add_measuring(inputs)
        held = [cell.cell_contents for cell in getattr(self._function, "__closure__", None) or ()]
        numbers = [value for value in held if isinstance(value, int | float | str)]
        inputs.value("call", digest(str([self._tuner._kernel_parameters, numbers]))[:32])

    def _add_measuring(self, inputs: Inputs) -> None:
        profile = dict(vars(self._tuner.profile_args))
        for name in _PROGRAMS:
            # Inputs to measure with are often random, and the winner is a right kernel for any.
            if (program := profile.pop(name, None)) is not None:
                inputs.python(f"program {name}", program, tensors_by_type=True)
        measuring = {name: self._given.get(name) for name in _MEASURING}
        inputs.value("way of measuring", digest(str([profile, measuring]))[:32])

    def listed(self) -> list[tuple[str, str]]:
        shown = [as_json(_shown(config)) for config in self._configs]
        codes = [code for code, _ in self._traces]
        return [(digest(code + text)[:32], text) for code, text in zip(codes, shown, strict=True)]

    @lazy
    def _traces(self) -> list[tuple[str, str]]:
        """For each candidate, a digest of its code, and why it might wait for another rank."""
        found = []
        for index in range(self.count):
            try:
                func = self._trace(**self._keywords(index))
            except Exception:  # the user's error, for which the tuner passes over the candidate
                found.append(("", ""))
            else:
                found.append((traced(func), waits.why_may_wait(func)))
        return found

    def _trace_all(self) -> str:
        vars(self).pop("_traces", None)  # what the traces read may be under observation now
        return digest([code for code, _ in self._traces])[:32]

    def has_hooks(self) -> bool:
        programs = (getattr(self._tuner.profile_args, name) for name in _PROGRAMS)
        return any(hook is not None for hook in (*programs, self._given.get("on_trial")))

    def may_wait(self) -> str:
        if not self.tuning.has_key:
            return NOT_KNOWN
        if any("postproc" in name for name in self._first.parts):
            return "a callback changes its source"
        return next((why for _, why in self._traces if why), "")

    def _candidates(self, known: list[str]) -> str:
        """Hundreds of traces take seconds, so what the function reaches is a shortcut to them."""
        if len(self._configs) < 4 or settings().verify:
            return self._trace_all()
        roots = {"kernel": self._function, "call": [str(self._tuner._kernel_parameters), known]}
        found = PythonInputs(roots)
        if found.uncacheable:
            return self._trace_all()
        candidates = _Candidates(f"candidates of {self.name}", found, self._trace_all)
        return cached(candidates, switches.policy(work="trace", wait=False, report=False))

    def measure(self, indices: list[int]) -> tuple[Any, dict[int, Candidate], int | None]:
        runs = trials.Trials(self._tuner, self._given, self._run)
        is_own = _USUAL.items() <= (_USUAL | self._given).items() and not self.has_hooks()
        is_long = is_own and len(indices) >= _FEWEST_TO_SHORTEN
        may_shorten = is_long and (self.tuning.is_shared or not self.may_wait())
        found = self.tuning.time(indices, runs.time, may_shorten=may_shorten)
        measured = {
            index: runs.outcomes.get(index, Candidate())._replace(effort=effort)
            for index, (_, effort) in found.items()
        }
        in_full = [i for i in runs.results if found[i][1] == FULL and found[i][0] < math.inf]
        winner = min(in_full, key=lambda index: found[index][0], default=None)
        if winner is None:
            if len(indices) == self.count:
                raise runs.error or RuntimeError("no candidate ran")
            return None, measured, None
        self._ref_latency = runs.results[winner].ref_latency
        return runs.results[winner], measured, winner

    def data_of(self, table: Table) -> dict[str, Any]:
        return {
            "index": table.winner,
            "config": _shown(self._configs[table.winner]),
            "latency": table.candidates[table.winner].ms,
            "ref_latency": self._ref_latency,
        }

    def use(self, data: Any, table: Table | None) -> Any:
        assert table is not None
        with Trial().running():
            return self._rebuilt(
                table.winner, table.candidates[table.winner].ms, data["ref_latency"]
            )

    def _rebuilt(self, index: int, latency: float | None, ref_latency: float | None) -> Any:
        kernel, config = self._compile(**self._keywords(index)), dict(self._configs[index])
        if latency is not None:
            kernel.update_tuner_result(latency=latency, config=config, ref_latency=ref_latency)
        return AutotuneResult(
            latency=latency,
            config=config,
            ref_latency=ref_latency,
            libcode=kernel.get_kernel_source(),
            func=kernel.prim_func,
            kernel=kernel,
        )

    def untuned(self) -> Any:
        """Any candidate may win later, so all are compiled. The first that does stands in."""
        ended: dict[int, tuple[Any, Exception | None]] = {}

        def compile(index: int) -> Any:
            with Trial().running():
                return self._rebuilt(index, None, None)

        tasks = [functools.partial(compile, index) for index in range(self.count)]
        pool.run(tasks, lambda index, *outcome: ended.update({index: outcome}))
        results, errors = zip(*(ended[index] for index in range(self.count)), strict=True)
        for error in errors:
            if isinstance(error, CompileForbidden):
                raise error
        if None not in errors:
            raise errors[0]
        return results[errors.index(None)]


def _shown(config: dict[str, Any]) -> dict[str, Any]:
    """What a value does to the kernel counts by the trace, so an object needs only its type."""
    shown = {}
    for name, value in config.items():
        try:
            shown[name] = plain(value)
        except Uncacheable:
            shown[name] = type(value).__name__
    return shown


class _Candidates(Compile[str]):
    def __init__(self, name: str, found: PythonInputs, trace_all: Callable[[], str]) -> None:
        self.op, self.dsl, self._found, self._trace_all = name, toolchain.NAME, found, trace_all

    def key(self, inputs: Inputs) -> None:
        inputs.values(self._found.parts())

    def build(self, out: Output, inputs: Inputs) -> str:
        found = self._found.run(self._trace_all, inputs.manifest)
        if not inputs.manifest.untracked:
            out.add("digest", found.encode())
        return found

    def load(self, artifact: Artifact) -> str:
        return artifact["digest"].decode()
