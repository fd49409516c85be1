"""torch's switches, options and variables. Each is an input, unless a list says why not.

tests/field/test_torch_reviewed.py fails on a getter or a variable that nobody has reviewed.
"""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
from types import FunctionType
from typing import Any

import torch

from kernelcache._adapters.inductor.beyond_key.references import defaults_of
from kernelcache.adapter import Inputs, digest, switches

# These act while AOTAutograd traces. A backward graph compiles later, when they may be different.
_OF_TRACE = re.compile(
    r"sdp|attention|autocast|grad_|inference_mode|anomaly|view_replay|dtensor|torch_function|multithreading"
    r"|functorch|opt_einsum|default_device|^defaults of|^torch\._(dynamo|functorch|export)\."
)
# torch's keys have these configurations, but for the options that they list as ignored.
_IN_TORCHS_KEYS = {
    "torch._inductor.config": "_cache_config_ignore_prefix",
    "torch._inductor.config_comms": "_cache_config_ignore_prefix",
    "torch._functorch.config": "_save_config_ignore",
}
# Options that say where to cache, how to log, how many workers to use, or when Dynamo gives up.
_NO_OPTIONS = re.compile(
    r"^(trace\.|repro_|extended_debug|log_|debug_dir|base_dir|job_id|verbose|_\w+_ignore)|cache"
    r"|compile_threads|worker_|cutlass_dir|recompile|suppress_errors|profile"
)
VARIABLES = (
    *("TORCHINDUCTOR_", "INDUCTOR_", "PYTORCH_REORDER_", "PYTORCH_SINK_", "FX_PATCH_"),
    *("_SPLITTER_", "TORCH_COMPILE_BACKEND", "TENSORIFY_", "TORCH_AUTOTUNE_", "FLYDSL_GPU"),
    "TRITON_USE_META_WS",
)
NO_VARIABLES = re.compile(r"CACHE|REDIS|_DIR$|THREADS|WORKER|POOL|LOG|PREFETCH|PATTERN_MATCH_DEBUG")


def is_of_trace(name: str) -> bool:
    return _OF_TRACE.search(name.partition(" ")[2]) is not None


def states() -> tuple[dict[str, str], dict[str, Any], list[str]]:
    """Each switch's state, the options that hold code, and the names of all that the user set."""
    found = {f"switch {name}": answer for name, answer in switches.answers().items()}
    code, changed = {}, []
    # `set_flush_denormal` has no getter. Constants are folded with the processor's modes.
    found["switch flush_denormal"] = str(sys.float_info.min / 2 == 0)
    tiny = sys.float_info.epsilon / 8
    found["switch rounding"] = str([1 + tiny > 1, 1 - tiny < 1, tiny - 1 > -1])
    einsum = torch.backends.opt_einsum
    found["switch opt_einsum"] = str(einsum.is_available() and einsum.enabled and einsum.strategy)
    found["the defaults of torch's functions"] = _defaults()
    for name in list(os.environ):
        if name.startswith(VARIABLES) and not NO_VARIABLES.search(name):
            found[f"variable {name}"] = Inputs().variable(name)
            changed.append(name)
    for name, module in _configurations():
        ignored = tuple(getattr(module, _IN_TORCHS_KEYS.get(name, "none"), ()))
        for option, value in _changed_options(module).items():
            changed.append(option)
            if not _is_plain(value):
                code[f"{name}.{option}"] = value
            elif name not in _IN_TORCHS_KEYS or option.startswith(ignored):
                text = sorted(map(str, value)) if isinstance(value, set | frozenset) else value
                found[f"option {name}.{option}"] = str(text)
    return found, code, changed


def inductors_options() -> dict[str, Any]:
    return _changed_options(sys.modules["torch._inductor.config"])


def _defaults() -> str:
    """Of the functions that a graph's nodes call in their turn."""
    owners = torch.nn.functional, torch.functional, torch.nn.init, torch.Tensor
    held = (one for owner in owners for one in [*vars(owner).values()])
    return digest([defaults_of(one) for one in held if type(one) is FunctionType])[:32]


def _configurations() -> list[tuple[str, Any]]:
    kind = torch.utils._config_module.ConfigModule
    names = [name for name in list(sys.modules) if "config" in name and name.startswith("torch.")]
    return [(name, sys.modules[name]) for name in names if isinstance(sys.modules[name], kind)]


def _changed_options(module: Any) -> dict[str, Any]:
    """Those that differ from their default, other than the ones that are no inputs."""
    found = {}
    for name, entry in module._config.items():
        if not (entry.alias or entry.hide or _is_no_option(name)):
            # Reading a deprecated option through its module would warn.
            value = entry.user_override
            value = value.get() if hasattr(value, "reset") else value
            given = (entry.env_value_force, value, entry.env_value_default, entry.default)
            unset = torch.utils._config_module._UNSET_SENTINEL
            value = next(one for one in given if one is not unset)
            if value is not entry.default and (not _is_plain(value) or value != entry.default):
                found[name] = value
    return found


@functools.cache
def _is_no_option(name: str) -> bool:
    return _NO_OPTIONS.search(name) is not None


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | enum.Enum | torch.dtype | None)
