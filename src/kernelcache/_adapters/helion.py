"""Helion's tuning results. Its kernels are Triton's, and take the path of that adapter."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from kernelcache import _tuning
from kernelcache._adapters import callers, hooks
from kernelcache._core.encoding import module_name
from kernelcache._core.key import ARGUMENT, digest, to_json
from kernelcache._modes import is_compile_only
from kernelcache._sources import packages

NAME = "helion"

# With another of Helion's caches, such as the one for AOT kernels, the user has chosen it.
_PLAIN_CACHES = ("LocalAutotuneCache", "StrictLocalAutotuneCache")
# Generated code quotes its source with line numbers, and a code object's repr has a path.
_INCIDENTAL = re.compile(r'^\s*#.*\n| at 0x\w+(, file ".*?", line \d+)?', re.MULTILINE)


def _kernels() -> ModuleType:
    return sys.modules["helion.runtime.kernel"]  # as an attribute, the name is a function's


def check(helion: ModuleType) -> None:
    """Raises Misfit unless Helion has every private name that we need."""
    if "helion.runtime.kernel" not in sys.modules:
        raise hooks.Misfit("it has no helion.runtime.kernel")
    hooks.require(_kernels(), "BoundKernel.autotune", ("args", "force"))
    for name in ("ensure_config_exists", "_implicit_config", "set_config", "to_triton_code"):
        hooks.require(_kernels(), f"BoundKernel.{name}")
    hooks.require(_kernels(), "Kernel.specialization_key")
    for path in ("Config.from_json", "_utils.counters", "autotuner.base_cache.should_skip_cache"):
        hooks.require(helion, path)
    for path in ("runtime.settings.default_autotuner_fn", "runtime.default_launcher"):
        hooks.require(helion, path)


@functools.cache
def install(helion: ModuleType) -> None:
    hooks.wrap(_kernels().BoundKernel, "autotune", _autotune)
    hooks.wrap(_kernels().BoundKernel, "ensure_config_exists", _ensure_config_exists)


def _is_ours(bound: Any) -> bool:
    return hooks.is_on(NAME) and getattr(bound.settings, "backend", "triton") == "triton"


def _autotune(
    original: Any, bound: Any, args: Sequence[object], *, force: bool = True, **options: Any
) -> Any:
    if not _is_ours(bound):
        return original(bound, args, force=force, **options)
    helion = sys.modules["helion"]
    is_forced = force or bound.settings.force_autotune
    listed = [] if is_forced else bound.kernel.configs

    def untuned() -> Any:
        return listed[0] if listed else bound.config_spec.default_config()

    def tune() -> tuple[Any, Any]:
        config = original(bound, args, force=force, **options)
        return config, _data(config)

    if not _is_plain_search(bound, listed):
        return untuned() if is_compile_only() else tune()[0]
    function, own_hits = bound.kernel.fn, _own_hits()
    config = _tuning.tuned(
        f"{module_name(function.__module__)}.{function.__qualname__}",
        NAME,
        lambda: _parts(bound, args, listed, untuned()),
        tune=tune,
        restore=lambda data: helion.Config.from_json(json.dumps(data)),
        untuned=untuned,
        compiles=True,
        again=is_forced,
        was_own_hit=lambda: _own_hits() > own_hits,
        new_lookup=functools.partial(callers.lookup_for, bound.kernel),
    )
    if not is_compile_only():
        bound.set_config(config)
    return config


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


def _parts(bound: Any, args: Sequence[object], listed: Sequence[Any], first: Any) -> dict[str, str]:
    from kernelcache._adapters.triton import toolchain

    kernel, settings = bound.kernel, bound.settings
    keys = [_INCIDENTAL.sub("", repr(key)) for key in kernel.specialization_key(tuple(args))]
    named = dict(zip(kernel.signature.parameters, keys[: len(args)], strict=False))
    # The code for one configuration shows every helper and constant that the kernel reaches.
    code = _INCIDENTAL.sub("", bound.to_triton_code(first))
    search = [repr(config) for config in listed] or [
        repr(getattr(settings, f"autotune_{name}", None))
        for name in ("effort", "config_overrides", "best_of_k", "search_acf")
    ]
    return {ARGUMENT + name: _readable(text) for name, text in named.items()} | {
        "source": digest(code),
        "search": digest(to_json(search)),
        "code": digest(to_json(keys[len(args) :])),
        "compiler helion": packages.identity(NAME),
        "compiler triton": toolchain.compiler(),
    }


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
