"""Helion's tuning results. Its kernels are Triton's, and take the path of that adapter."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from kernelcache.adapter import (
    Candidate,
    CompileForbidden,
    Inputs,
    Table,
    Tuner,
    Unsupported,
    cause,
    digest,
    is_compile_only,
    is_on,
    pool,
    reference,
    require,
    setting,
    tune,
    wrap,
)

NAME = "helion"

# With another of Helion's caches, such as the one for AOT kernels, the user has chosen it.
_PLAIN_CACHES = ("LocalAutotuneCache", "StrictLocalAutotuneCache")
# Generated code quotes its source with line numbers, and a code object's repr has a path.
_INCIDENTAL = re.compile(r'^\s*#.*\n| at 0x\w+(, file ".*?", line \d+)?', re.MULTILINE)

# Where the results of Helion's benchmarks are wanted.
_timed: ContextVar[list[Any] | None] = ContextVar("timed", default=None)


def _kernels() -> ModuleType:
    return sys.modules["helion.runtime.kernel"]  # as an attribute, the name is a function's


def check(helion: ModuleType) -> None:
    """Raises Unsupported unless Helion has every private name that we need."""
    if "helion.runtime.kernel" not in sys.modules:
        raise Unsupported("it has no helion.runtime.kernel")
    require(_kernels(), "BoundKernel.autotune", ("args", "force"))
    for name in ("ensure_config_exists", "_implicit_config", "set_config", "to_triton_code"):
        require(_kernels(), f"BoundKernel.{name}")
    require(_kernels(), "Kernel.specialization_key")
    for path in ("Config.from_json", "_utils.counters", "autotuner.base_cache.should_skip_cache"):
        require(helion, path)
    for path in ("runtime.settings.default_autotuner_fn", "runtime.default_launcher"):
        require(helion, path)


@functools.cache
def install(helion: ModuleType) -> None:
    wrap(_kernels().BoundKernel, "autotune", _autotune)
    wrap(_kernels().BoundKernel, "ensure_config_exists", _ensure_config_exists)
    search = require(helion, "autotuner.base_search.BaseSearch")
    wrap(search, "benchmark_batch", _benchmark_batch)
    provider = require(helion, "autotuner.benchmark_provider.LocalBenchmarkProvider")
    wrap(provider, "_decide_num_jobs", _jobs)


def _is_ours(bound: Any) -> bool:
    return is_on(NAME) and getattr(bound.settings, "backend", "triton") == "triton"


def _autotune(
    original: Any, bound: Any, args: Sequence[object], *, force: bool = True, **options: Any
) -> Any:
    if not _is_ours(bound):
        return original(bound, args, force=force, **options)
    listed = [] if force or bound.settings.force_autotune else bound.kernel.configs
    search = _HelionTuner(bound, args, force, lambda: original(bound, args, force=force, **options))
    search.is_off = not _is_plain_search(bound, listed)
    return tune(search)


def _jobs(original: Any, provider: Any) -> Any:
    """By itself, each rank starts a process for each core of the host."""
    is_ours = is_on(NAME) and not provider.settings.autotune_precompile_jobs
    return min(original(provider), pool.size()) if is_ours else original(provider)


def _benchmark_batch(original: Any, *args: Any, **kwargs: Any) -> Any:
    results = original(*args, **kwargs)
    if (heard := _timed.get()) is not None:
        heard += results
    return results


class _HelionTuner(Tuner[Any]):
    dsl, compiles = NAME, True

    def __init__(self, bound: Any, args: Sequence[object], force: bool, run: Any) -> None:
        function, self.function = bound.kernel.fn, bound.kernel
        self.name = reference(function).replace(":", ".")
        self._bound, self._args, self._search, self._hits = bound, args, run, _own_hits()
        self.again = force or bound.settings.force_autotune
        self._configs = [] if self.again else bound.kernel.configs
        self.count = len(self._configs) if len(self._configs) > 1 else 0

    def key(self, inputs: Inputs) -> None:
        search = [repr(config) for config in self._configs] or [
            repr(getattr(self._bound.settings, f"autotune_{name}", None))
            for name in ("effort", "config_overrides", "best_of_k", "search_acf")
        ]
        self._add_kernel(inputs, self.untuned())
        inputs.value("search", digest(search))

    def _add_kernel(self, inputs: Inputs, config: Any) -> None:
        from kernelcache._adapters.triton import toolchain

        kernel, args = self._bound.kernel, self._args
        keys = [_INCIDENTAL.sub("", repr(key)) for key in kernel.specialization_key(tuple(args))]
        for name, text in zip(kernel.signature.parameters, keys[: len(args)], strict=False):
            inputs.argument(name, _readable(text))
        # The code for one configuration shows every helper and constant that the kernel reaches.
        inputs.value("source", digest(_INCIDENTAL.sub("", self._bound.to_triton_code(config))))
        inputs.value("code", digest(keys[len(args) :]))
        inputs.value("compiler triton", toolchain.compiler())
        inputs.package(NAME)

    def _run(self) -> Any:
        with pool.quiet():
            config = self._search()
        if _own_hits() > self._hits:
            self.tuning.found_elsewhere("from the library's own cache")
        return config

    def search(self) -> tuple[Any, Any]:
        config = self._run()
        return config, _data(config)

    def restore(self, data: Any) -> Any:
        return None if self.count else sys.modules["helion"].Config.from_json(json.dumps(data))

    def use(self, data: Any, table: Table | None) -> Any:
        """Its kernel compiles and loads in its first call, so we watch that call."""
        found = self._configs[table.winner] if table else data
        if is_compile_only():
            return found
        bound = self._bound
        bound.set_config(found)
        run = bound._run

        @functools.wraps(run)
        def watched(*args: object) -> Any:
            bound._run = run
            try:
                return run(*args)
            except CompileForbidden:
                raise
            except Exception as error:
                why = cause(error)
            self.tuning.without_stored_winner(why)
            return bound._run(*args)

        bound._run = watched
        return found

    def untuned(self) -> Any:
        return self._configs[0] if self._configs else self._bound.config_spec.default_config()

    def loose_key(self, inputs: Inputs) -> None:
        self._add_kernel(inputs, self._bound.config_spec.default_config())

    def listed(self) -> list[tuple[str, str]]:
        return [(digest(repr(config))[:32], repr(config)) for config in self._configs]

    def measure(self, indices: list[int]) -> tuple[Any, dict[int, Candidate], int | None]:
        kernel, heard = self._bound.kernel, list[Any]()
        kernel.configs = [self._configs[index] for index in indices]
        try:
            with setting(_timed, heard):
                config = self._run()
        finally:
            kernel.configs = self._configs
        measured = dict.fromkeys(indices, Candidate())
        for index, result in itertools.product(indices, heard):
            if result.config == self._configs[index]:
                ms = float(result.perf) if math.isfinite(result.perf) else None
                failure = "" if ms is not None else str(result.status)
                measured[index] = Candidate(ms=ms, failure=failure, is_settled=failure != "timeout")
        return config, measured, self._configs.index(config) if config in self._configs else None

    def data_of(self, table: Table) -> Any:
        return _data(self._configs[table.winner])


def _own_hits() -> int:
    return int(sys.modules["helion"]._utils.counters["autotune"]["cache_hit"])


def _is_plain_search(bound: Any, listed: Sequence[Any]) -> bool:
    """Whether Helion would benchmark, and nothing of the user's has a say in the result."""
    helion, settings = sys.modules["helion"], bound.settings
    if helion.autotuner.base_cache.should_skip_cache():
        return False
    if listed:
        return len(listed) > 1
    return bool(
        settings.autotune_effort != "none"
        and settings.autotune_cache in _PLAIN_CACHES
        and settings.autotuner_fn is helion.runtime.settings.default_autotuner_fn
    )


def _data(config: Any) -> Any:
    """None if it would not come back the same."""
    try:
        text = config.to_json()
        return json.loads(text) if type(config).from_json(text) == config else None
    except (TypeError, ValueError):
        return None


def _readable(key: str) -> str:
    return key.replace(", frozenset())", ")").replace("torch.Size", "").replace("torch.", "")


def _ensure_config_exists(original: Any, bound: Any, args: Sequence[object]) -> None:
    """In compile-only mode the kernel gets a launcher for one call, and so stays untuned."""
    if not (is_compile_only() and _is_ours(bound)) or bound._run is not None:
        original(bound, args)
        return
    launch = sys.modules["helion"].runtime.default_launcher
    config = bound._implicit_config() or bound.autotune(args, force=False)
    compiled = [bound.compile_config(each) for each in bound.kernel.configs or [config]]

    def compile_only(*given: object) -> Any:
        bound._run = None
        results = [
            run(*given, _launcher=functools.partial(launch, warmup=True)) for run in compiled
        ]
        return results[0]

    bound._run = compile_only
