"""quack's autotuner, whose own key has neither the GPU model nor the source."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import threading
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from kernelcache._adapters import autotuner
from kernelcache._adapters.cute import toolchain
from kernelcache.adapter import (
    FULL,
    CompileForbidden,
    Inputs,
    Uncacheable,
    cause,
    code_digest,
    current_trial,
    digest,
    encode,
    is_hosts_fault,
    reference,
    require,
    setting,
    show,
    wrap,
)

_GRAPH_BENCHMARK = "_bench_cuda_graph_l2_rotate"
# That function's defaults. Fewer calls than the last would not reach every copy of the inputs.
_WARMUP_MS, _CALLS, _FEWEST_CALLS = 200, 200, 32
# Each round heats the GPU and copies the inputs anew, which takes as long as two candidates.
_FEWEST_TO_SHORTEN = 8

# The tuning that is timing its candidates now, and with what effort.
_round: ContextVar[tuple[_QuackTimings, float] | None] = ContextVar("round", default=None)


@functools.cache
def install(module: ModuleType) -> None:
    """Takes `quack.autotuner`. Raises Unsupported."""
    autotuner.check(require(module, "Autotuner"), "__call__")
    autotuner.install(module.Autotuner, _QuackTimings)
    wrap(module.Autotuner, "_bench", _bench)
    require(module, _GRAPH_BENCHMARK, ("warmup_target_ms", "n_timed_calls"))
    wrap(module, _GRAPH_BENCHMARK, _graph_benchmark)
    hooked = module.Autotuner.check_disk_cache
    # Dynamo must not trace ours either. It would unwrap anything but a new function.
    module.Autotuner.check_disk_cache = module.torch.compiler.disable(
        lambda *args, **kwargs: hooked(*args, **kwargs)
    )


def _bench(original: Any, tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
    now = _round.get()
    if now is None or now[0].tuner is not tuner:
        return original(tuner, *args, config=config, **kwargs)
    trial = now[0].trial_of[id(config)]
    with trial.running():
        timing = original(tuner, *args, config=config, **kwargs)
    if isinstance(trial.error, CompileForbidden):  # quack takes any error for a lost candidate
        raise trial.error
    now[0].step.done += 1
    return timing


def _graph_benchmark(original: Any, *args: Any, **kwargs: Any) -> Any:
    now, trial = _round.get(), current_trial()
    if now is not None and now[1] < FULL:
        kwargs["warmup_target_ms"] = _WARMUP_MS * now[1]
        kwargs["n_timed_calls"] = max(round(_CALLS * now[1]), _FEWEST_CALLS)
    try:
        return original(*args, **kwargs)
    except Exception as error:
        if trial is not None:
            trial.fail(error, is_own=not is_hosts_fault(error))
        raise


class _QuackTimings(autotuner.Timings):
    """What is tuned is any Python function, so ranks share a result only where it is named."""

    adapter, dsl = "quack", "cutedsl"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.again = bool(os.environ.get("QUACK_FORCE_CACHE_UPDATE"))
        self.trial_of = dict(zip(map(id, self.configs), self.trials, strict=True))

    @staticmethod
    def function_of(tuner: Any) -> Any:
        return tuner.fn

    @staticmethod
    def name_of(function: Any) -> str:
        named = function if hasattr(function, "__qualname__") else type(function)
        return reference(named).replace(":", ".")

    def key(self, inputs: Inputs) -> None:
        self.loose_key(inputs)
        for name, text in self._switches().items():
            inputs.argument(name, text)
        configs = [_text(config.all_kwargs()) for config in self.configs]
        inputs.value("list of configurations", digest(configs))

    def loose_key(self, inputs: Inputs) -> None:
        for name, value in self.named.items():
            if _is_tensor(value):
                layout = tuple(min(stride, 2) for stride in value.stride())
                text = f"{value.dtype} of shape {tuple(value.shape)} and layout {layout}"
                inputs.argument(name, text)
            elif name in self.tuner.keys:
                inputs.argument(name, _text(value))
        inputs.value("compiler cutlass", toolchain.compiler())
        inputs.value("source", _source(self.function))
        inputs.package("quack")

    def _switches(self) -> dict[str, str]:
        """A switch picks another kernel, for which another configuration may be best."""
        return {n: _text(v) for n, v in self.named.items() if isinstance(v, bool | str | None)}

    def call_digest(self) -> str:
        return digest(self._switches())

    def listed(self) -> list[tuple[str, str]]:
        return [(digest(_text(one.all_kwargs()))[:32], str(one)) for one in self.configs]

    def compile(self, indices: list[int], *, all_of_them: bool = False) -> None:
        """In a benchmark, quack's own pool compiles them."""
        for index in indices if all_of_them else ():
            try:
                with self.trials[index].running():
                    self.function(*self.args, **self.kwargs, **self.configs[index].all_kwargs())
            except Exception as error:
                self.trials[index].fail(error, is_own=False)

    def can_shorten(self, count: int) -> bool:
        tuner = self.tuner
        is_own = tuner._do_bench is None and tuner.pre_hook is None and tuner.post_hook is None
        return is_own and count >= _FEWEST_TO_SHORTEN

    def time(self, indices: list[int], effort: float) -> list[Any]:
        """quack's own loop, on a part of the list."""
        self.step.done, self.step.total = 0, len(indices)
        configs = self.cells["pruned_configs"].cell_contents = [self.configs[i] for i in indices]
        try:
            with setting(_round, (self, effort)):
                self.benchmark()
        finally:
            self.tuner.cache.pop(self.tuning_key, None)
        return [self.tuner.configs_timings[config] for config in configs]

    def check_winner(self, index: int) -> None:
        """Only a call can tell, and it has effects. So we watch the one that comes next."""
        tuner, thread = self.tuner, threading.get_ident()

        @functools.wraps(self.function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return self.function(*args, **kwargs)
            tuner.fn = self.function
            try:
                return self.function(*args, **kwargs)
            except CompileForbidden:
                raise
            except Exception as error:
                why = cause(error)
            tuner.cache.pop(self.tuning_key, None)
            self.tuning.without_stored_winner(why)
            tuner.best_config = config = tuner.cache[self.tuning_key]
            return tuner.fn(*self.args, **self.kwargs, **config.all_kwargs())

        tuner.fn = watched


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "stride") and hasattr(value, "dtype")


def _text(value: Any) -> str:
    try:
        return show(encode(value))
    except Uncacheable:
        if " at 0x" in repr(value):
            raise
        return repr(value)


def _source(function: Any) -> str:
    """Of the tuned function's file. Every configuration computes the same, so this is enough."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        raise Uncacheable("the tuned object has no source")
    source = "".join(linecache.getlines(code.co_filename))
    return code_digest(source) if source else digest(code.co_code)
