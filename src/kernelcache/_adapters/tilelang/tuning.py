"""TileLang's autotuner: the winner is kept as data, and rebuilt through the kernel cache."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import tilelang
from tilelang.autotuner.param import AutotuneResult

from kernelcache._adapters.tilelang import switches, toolchain
from kernelcache._adapters.tilelang.key import key_of, traced
from kernelcache._adapters.tilelang.request import Request, plain
from kernelcache._base.config import setting
from kernelcache._base.encoding import module_name
from kernelcache._base.errors import CompileForbidden, Unencodable
from kernelcache._base.key import Key, digest, to_json
from kernelcache._base.lazy import lazy
from kernelcache._base.modes import is_compile_only
from kernelcache._engine import hooks
from kernelcache._engine.compiles import serve
from kernelcache._engine.tuning import Tuning
from kernelcache._inputs.python.reachable import PythonInputs
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
)

_tuner = sys.modules["tilelang.autotuner.tuner"]
# How the candidates are measured, apart from `ProfileArgs`.
_MEASURING = ("warmup", "rep", "timeout", "early_stop", "early_stop_factor")
_PROGRAMS = ("ref_prog", "supply_prog", "manual_check_prog")


def install() -> None:
    hooks.wrap(_tuner.AutoTuner, "run", _run)
    hooks.wrap(_tuner.AutoTuner, "generate_cache_key", _no_key)
    hooks.wrap(_tuner.AutoTuneImpl, "__call__", _call)


def _is_ours(tuner: Any) -> bool:
    if not hooks.is_on("tilelang"):
        return False
    kind = getattr(getattr(tuner.compile_args.target, "kind", None), "name", None)
    return kind in (None, "cuda", "c", "llvm")


def _no_key(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a key, TileLang neither reads its pickles nor writes any."""
    return None if _is_ours(tuner) else original(tuner, *args, **kwargs)


def _call(original: Any, decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (is_compile_only() and hooks.is_on("tilelang")):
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
    if not _will_tune(tuner):
        return original(tuner, *args, **kwargs)
    return _Tuning(tuner, bound.arguments, lambda: original(tuner, *args, **kwargs)).winner()


def _will_tune(tuner: Any) -> bool:
    """It does not if the caller has given a tunable argument, or a list that it will reject."""
    if not isinstance(tuner.configs, (list, tuple)) or not tuner.configs:
        return False
    positional, named = tuner._kernel_parameters or ((), ())
    parameters = list(inspect.signature(tuner.fn).parameters)
    given = {*parameters[: len(positional)], *dict(named)}
    known = {*parameters, "pass_configs"}
    return all(
        isinstance(config, dict) and config.keys() <= known for config in tuner.configs
    ) and (given.isdisjoint(tuner.configs[0]))


class _Tuning(Tuning[Any]):
    def __init__(self, tuner: Any, given: dict[str, Any], run: Any) -> None:
        self._tuner, self._given, self._run = tuner, given, run
        self._compile, self._trace = tuner._ensure_jit_functions()
        self._function = function = getattr(tuner.fn, "orig_func", tuner.fn)
        super().__init__(f"{module_name(function.__module__)}.{function.__name__}", toolchain.NAME)
        self._configs, self.memory, self._has_tuned = tuner.configs, tuner._memory_cache, False

    def winner(self) -> Any:
        if switches.is_off() or tilelang.env.is_autotune_cache_disabled():
            return self.untuned() if is_compile_only() else self.tune()[0]
        result = self.result(switches.new_lookup(self.op))
        if isinstance(result, dict):
            # Only now, since what a compile raises must not pass for a damaged entry.
            result = self._rebuilt(result["index"], result["latency"], result["ref_latency"])
        if not self._has_tuned and result.latency is not None:
            _tuner.TrialReporter(self._given["on_trial"], _tuner.logger).emit("cache_hit")
        return result

    def _keywords(self, index: int) -> dict[str, Any]:
        config = dict(self._configs[index])
        config[_tuner._PASS_CONFIGS_KEY] = config.pop("pass_configs", None)
        return config

    def _key_of(self, index: int) -> Key:
        configs = self._configs[index].get("pass_configs")
        options = self._tuner._merge_pass_configs_into_compile_args(configs)
        return key_of(Request.of(self._trace(**self._keywords(index)), vars(options)))

    @lazy
    def _first(self) -> Key:
        return self._key_of(0)

    def key(self, inputs: Inputs) -> None:
        """The first candidate brings the target and the toolchain for all."""
        first, profile = self._first, dict(vars(self._tuner.profile_args))
        inputs.values(first.readable() | {"traced kernel": first.address.digest})
        for name in _PROGRAMS:
            # Inputs to measure with are often random, and the winner is a right kernel for any.
            if (program := profile.pop(name, None)) is not None:
                inputs.python(f"program {name}", program, tensors_by_type=True)
        measuring = {name: self._given.get(name) for name in _MEASURING}
        configs = digest(to_json(list(map(_shown, self._configs))))[:32]
        inputs.value("way of measuring", digest(str([profile, measuring]))[:32])
        inputs.value("list of configurations", configs)
        inputs.value("traced candidates", self._candidates([first.address.digest, configs]))

    def _trace_all(self) -> str:
        found = []
        for index in range(len(self._configs)):
            try:
                found.append(traced(self._trace(**self._keywords(index))))
            except Exception:  # the tuner passes over such a candidate
                found.append("")
        return digest(to_json(found))[:32]

    def _candidates(self, known: list[str]) -> str:
        """Hundreds of traces take seconds, so what the function reaches is a shortcut to them."""
        lookup = switches.new_lookup(f"candidates of {self.name}")
        if len(self._configs) < 4 or lookup.settings.verify:
            return self._trace_all()
        roots = {"kernel": self._function, "call": [str(self._tuner._kernel_parameters), known]}
        found = PythonInputs(roots)
        if found.scan.uncacheable:
            return self._trace_all()
        candidates = _Candidates(lookup.op, found, self._trace_all)
        return serve(lookup, candidates, compiles=False, may_wait=False)

    def tune(self) -> tuple[Any, Any]:
        refused: list[CompileForbidden] = []
        self._has_tuned = True
        try:
            with setting(switches.forbidden, refused):
                result = self._run()
        except RuntimeError:
            if not refused:
                raise
        if refused:  # the best of the rest is not the winner
            raise refused[0]
        try:
            index = list(self._configs).index(result.config)
            return result, {
                "index": index,
                "config": _shown(result.config),
                "latency": result.latency,
                "ref_latency": result.ref_latency,
                "kernel": self._key_of(index).address.digest,
            }
        except Exception:
            return result, None

    def restore(self, data: dict[str, Any]) -> dict[str, Any]:
        key = self._key_of(data["index"]) if data["index"] else self._first
        if key.address.digest != data["kernel"]:
            raise Miss("the kernel that won has changed")
        return data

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
        with _tuner.concurrent.futures.ThreadPoolExecutor(
            self._tuner._resolve_num_compile_workers()
        ) as pool:
            tasks = [pool.submit(self._rebuilt, i, None, None) for i in range(len(self._configs))]
        errors = [task.exception() for task in tasks]
        for error in errors:
            if isinstance(error, CompileForbidden):
                raise error
        return tasks[errors.index(None) if None in errors else 0].result()


def _shown(config: dict[str, Any]) -> dict[str, Any]:
    """What a value does to the kernel counts by the trace, so an object needs only its type."""
    shown = {}
    for name, value in config.items():
        try:
            shown[name] = plain(value)
        except Unencodable:
            shown[name] = type(value).__name__
    return shown


class _Candidates(Compile[str]):
    def __init__(self, name: str, found: PythonInputs, trace_all: Callable[[], str]) -> None:
        self.family, self._found, self._trace_all = f"tilelang {name}", found, trace_all

    def key(self, inputs: Inputs) -> None:
        inputs.values(self._found.parts())

    def build(self, out: Output, inputs: Inputs) -> str:
        found = self._found.run(self._trace_all, inputs.manifest)
        if not inputs.manifest.untracked:
            out.add("digest", found.encode())
        return found

    def load(self, artifact: Artifact) -> str:
        return artifact["digest"].decode()
