"""torch's process-wide switches. Each is an input, unless a list here says why not.

tests/field/test_torch_reviewed.py fails on a getter or a variable that nobody has reviewed.
"""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from kernelcache._adapters.inductor.beyond_key.references import defaults_of
from kernelcache.adapter import Inputs, digest

GETTER = re.compile(r"(^|_)(get|is|are)(_|[A-Z])|(?<!set_)_enabled$")
# Why each group of the getters in `torch._C` is no input.
NO_INPUTS = {
    "it sets something": r"_?set_.*|_tracer_set_.*",
    "it is about a device's state at run time": r"_(cuda|mps|mtia|xpu|accelerator|rocm)_.*"
    r"|_get_(accelerator|graph_exec_group)|_is_default_mobile_cpu_allocator_set",
    "it is about TorchScript or a saved model": r"_(jit|debug|llvm)_.*|_is_tracing|_get_(caught_jit"
    r"|model_|mobile_|module_info|upgrader|\w*operator_version|version_calc|file_format|graph_exec"
    r"|tracing_state|value_trace|custom_class).*",
    "it asks about its argument": r"_dispatch_.*|_any_output_.*|_is_(alias_of|\w+_tensor|key_in_tls"
    r"|opaque_type_registered|pybind11_type|autocast_available)|_get_(schema|operation_overload|tensor_metadata"
    r"|nested_int|fake_constant|constant_bool_symnode|obj_in_tls|cudnn_batch_norm_reserve_space_size)",
    "the modes count as outside code": r"_get_(dispatch_mode|dispatch_stack_at|function_stack_at)",
    "it only warns, logs or counts": r"_get_(backcompat_.*|warnAlways|cpp_backtrace|thread_name"
    r"|DTensor_sharding_propagator_cache_stats|symbolize_mode)|vitals_enabled",
    "it follows from torch's build": r"_is_\w+_available|_is_xnnpack_enabled"
    r"|_get_(all_dtypes|blas_default_backend)",
    "it counts for graphs with C++ kernels": r"get_num_(interop_)?threads|_get_cpu_capability",
    "a newer getter has the answer": r"(get|is)_autocast_(cpu|gpu|ipu|xla)_.*"
    r"|_get_(cublas_allow_tf32|cudnn_allow_tf32|float32_matmul_precision)",
}
_DEVICES: list[tuple[str, ...]] = [("cpu",), ("cuda",), ("xpu",)]
_ARGUMENTS: dict[str, list[tuple[str, ...]]] = {
    "get_autocast_dtype": _DEVICES,
    "is_autocast_enabled": _DEVICES,
    "_get_fp32_precision_getter": [
        (backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")
    ],
}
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


@functools.cache
def getters() -> dict[str, Callable[..., Any]]:
    """Those that are asked."""
    reviewed = re.compile("|".join(NO_INPUTS.values()))
    names = [name for name in dir(torch._C) if GETTER.search(name) and not reviewed.fullmatch(name)]
    return {name: one for name in names if callable(one := getattr(torch._C, name))}


def is_of_trace(name: str) -> bool:
    return _OF_TRACE.search(name.partition(" ")[2]) is not None


def states() -> tuple[dict[str, str], dict[str, Any], list[str]]:
    """Each switch's state, the options that hold code, and the names of all that the user set."""
    found, code, changed = {}, {}, []
    for name, getter in getters().items():
        for arguments in _ARGUMENTS.get(name, [()]):
            short = re.sub(r"^_?get_|^_|_getter$", "", name)
            found[" ".join(["switch", short, *arguments])] = _answer(getter, arguments)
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


def _answer(getter: Callable[..., Any], arguments: tuple[str, ...]) -> str:
    try:
        return str(getter(*arguments))
    except (TypeError, RuntimeError) as error:  # as for a backend that this build lacks
        return type(error).__name__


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
