"""The getters of torch's process-wide switches. Each is asked, unless a list here says why not."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable

_GETTER = re.compile(r"(^|_)(get|is|are)(_|[A-Z])|(?<!set_)_enabled$")
# Why each group of the getters in `torch._C` is no input.
_NO_INPUTS = {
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
# These choose a GPU's libraries, or a scan asks for them only where they matter.
NOT_FOR_THE_CPU = (
    "cublas|cudnn|miopen|rocm|_backend$|sm_carveout|fa[34]_"
    "|autocast|is_(fwd_)?grad_enabled|inference_mode|torch_function|default_d"
)


@functools.cache
def getters() -> dict[str, Callable[..., object]]:
    reviewed, native = re.compile("|".join(_NO_INPUTS.values())), sys.modules["torch"]._C
    names = [name for name in dir(native) if _GETTER.search(name) and not reviewed.fullmatch(name)]
    return {name: one for name in names if callable(one := getattr(native, name))}


def answers(without: str = "") -> dict[str, str]:
    """By a short name. `without` is a pattern for the getters to leave out."""
    return {name: _answer(getter, arguments) for name, getter, arguments in _questions(without)}


@functools.cache
def _questions(without: str) -> list[tuple[str, Callable[..., object], tuple[str, ...]]]:
    return [
        (" ".join([re.sub(r"^_?get_|^_|_getter$", "", name), *arguments]), getter, arguments)
        for name, getter in getters().items()
        if not (without and re.search(without, name))
        for arguments in _ARGUMENTS.get(name, [()])
    ]


def _answer(getter: Callable[..., object], arguments: tuple[str, ...]) -> str:
    try:
        return str(getter(*arguments))
    except (TypeError, RuntimeError) as error:  # as for a backend that this build lacks
        return type(error).__name__
