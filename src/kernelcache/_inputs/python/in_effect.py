"""Reads the settings of Python, torch, NumPy and JAX that are in effect.

A scan asks these through its guards, like the questions in `internals`.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import sys
import types
import warnings
from typing import Any

from kernelcache._inputs.python.internals import may_be_projects
from kernelcache._model import MISSING, pattern
from kernelcache._model.key import digest

# NumPy's defaults for turning an array into text. The others are None.
_PRINTING = {"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "sign": "-"}
_PRINTING |= {"suppress": False, "linewidth": 75, "nanstr": "nan", "infstr": "inf", "legacy": False}
_FORMATTERS = ("formatter", "override_repr")
_BUFFER_SIZE = 8192
# Options for caches, logs and the cluster change no value. Pallas defines its own when imported.
_NOT_JAXS_INPUTS = pattern(
    "cache|_log|traceback|dump|pprint|source|cross_host|timeout|visible_devices|share_binary|proxy"
    "|recoverability|preemption|distributed|pallas|mosaic"
)
_TYPE_ALIASES = {"float": "float64", "complex": "complex128", "int": "int64", "object": "object_"}
_TYPE_ALIASES |= {"a": "bytes_", "bytes": "bytes_", "str": "str_", "unicode": "str_"}


def modes(package: str) -> tuple[tuple[str, str], ...]:
    """The modes that its arithmetic obeys. For torch and NumPy, only those that are set."""
    module: Any = sys.modules.get(package)
    if module is None:
        return ()
    if package == "jax":
        from kernelcache._host import ranks

        context = map(repr, sys.modules["jax._src.config"].trace_context())  # such as the mesh
        options = sorted(one for one in module.config.values.items() if _is_jaxs_input(one[0]))
        text = str([options, *(one for one in context if " at 0x" not in one)])
        found: dict[str, object] = {"JAX's settings": digest(text)[:32]}
        # Any new array can tell its device.
        found |= {"JAX's process": process} if (process := ranks.jaxs_process()) else {}
    elif package == "numpy":
        printing = (one for one in module.get_printoptions().items() if one[0] not in _FORMATTERS)
        found = {f"NumPy's {name}": one for name, one in printing if one != _PRINTING.get(name)}
        if (size := module.getbufsize()) != _BUFFER_SIZE:  # a sum rounds after each buffer
            found["NumPy's buffer size"] = size
        errors = module.geterr().items()
        found |= {f"NumPy's {name} error": how for name, how in errors if how in ("raise", "call")}
    else:
        found = _torch_modes(module)
    return tuple((name, str(value)) for name, value in found.items())


@functools.cache
def _is_jaxs_input(option: str) -> bool:
    return not _NOT_JAXS_INPUTS.search(option)


def numpys_callbacks() -> tuple[object, ...]:
    """The code that a program has given it, to format numbers and to handle errors."""
    numpy = sys.modules["numpy"]
    by_type, whole = map(numpy.get_printoptions().get, _FORMATTERS)
    given = (*(by_type or {}).items(), ("repr", whole), ("error", numpy.geterrcall()))
    return tuple(one for one in given if one[1] is not None)


def numpys_type_names() -> str:
    """Those in `sctypeDict`, where `dtype` looks, that are not the type's own."""
    numpy = vars(sys.modules["numpy"])
    held = ((name, cls, getattr(cls, "__name__", cls)) for name, cls in numpy["sctypeDict"].items())
    others = ((name, own) for name, cls, own in held if numpy.get(name) is not cls and own != name)
    return " ".join(f"{name}={own}" for name, own in others if _TYPE_ALIASES.get(name) != own)


def _torch_modes(torch: Any) -> dict[str, object]:
    found: dict[str, object] = {}
    if (dtype := torch.get_default_dtype()) is not torch.float32:
        found["torch's default dtype"] = dtype
    # `get_default_device` would start CUDA.
    for mode in torch.overrides._get_current_function_mode_stack():
        found["torch's default device"] = getattr(getattr(mode, "device", None), "type", type(mode))
    for device, usual in (("cpu", torch.bfloat16), ("cuda", torch.float16)):
        if (dtype := torch.get_autocast_dtype(device)) is not usual:
            found[f"torch's dtype for autocast on {device}"] = dtype
        if torch.is_autocast_enabled(device):
            found[f"torch's autocast on {device}"] = dtype
    printing = sys.modules["torch._tensor_str"].PRINT_OPTS
    if printing != type(printing)():
        found["torch's printing"] = printing
    if torch.are_deterministic_algorithms_enabled():
        found["torch's deterministic algorithms"] = True
    for name in ("cuda", "mkldnn"):
        precision = getattr(getattr(torch.backends, name), "matmul", None)
        if (precision := getattr(precision, "fp32_precision", "none")) not in ("none", "ieee"):
            found[f"torch's precision for {name}"] = precision
    options = sys.modules.get("torch.utils.serialization.config")
    for name, entry in getattr(options, "_config", {}).items():
        if (value := getattr(options, name)) != entry.default:
            found[f"torch's {name}"] = value
    if sys.modules["torch.serialization"]._serialization_tls.skip_data:
        found["torch's skip_data"] = True
    return found


def torchs_cpu() -> str:
    """The last bits of a result depend on the library that computes it, and on its threads."""
    from kernelcache._host import switches

    torch, states = sys.modules["torch"], switches.answers(switches.NOT_FOR_THE_CPU)
    threads, cpu = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return f"{threads} threads, {cpu}, switches {digest(' '.join(states.values()))[:8]}"


def torchs_generators() -> list[bytes]:
    """The states of the default ones. Those of GPUs exist once CUDA has started."""
    import ctypes

    found: list[bytes] = []
    # It may be absent or half imported, or capturing a CUDA graph.
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        torch = sys.modules["torch"]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                state = generator.get_state()
                found.append(ctypes.string_at(state.data_ptr(), state.numel()))
    return found


def torchs_thread() -> str:
    """What this thread puts around each operator, such as autograd or fake tensors."""
    native = sys.modules["torch"]._C
    added, skipped = (
        native._dispatch_tls_local_include_set(),
        native._dispatch_tls_local_exclude_set(),
    )
    stack = map(native._get_dispatch_stack_at, range(native._len_torch_dispatch_stack()))
    keys = f"{added.raw_repr():x}/{skipped.raw_repr():x}/{native._is_fwd_grad_enabled():d}"
    parts = [f"gradients {'on' if native.is_grad_enabled() else 'off'}", f"keys {keys}"]
    return ", ".join([*parts, *(type(one).__name__ for one in stack)])


def added_to_torch() -> tuple[tuple[tuple[str, str], ...], tuple[object, ...]]:
    """What runs in place of its operators: kernels, each with its file, modes and hooks."""
    torch, kernels = sys.modules["torch"], []
    for name in _python_kernels(len(torch.library._impls)):
        _, operator, key = name.split("/")
        for line in torch._C._dispatch_dump(f"aten::{operator}").splitlines():
            path = line.partition(" registered at ")[2].partition(" :: ")[0].rpartition(":")[0]
            is_torchs = path.startswith(torch.__path__[0]) and not path.endswith("/library.py")
            if line.startswith((f"{key}:", f"{key}[")) and path[-4:] != ".cpp" and not is_torchs:
                kernels.append((operator, path))
    modes = sys.modules["torch.utils._python_dispatch"]._get_current_dispatch_mode_stack()
    modes += torch.overrides._get_current_function_mode_stack()
    modes = [one for one in modes if may_be_projects(type(one).__module__)]
    modes += torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    return tuple(kernels), tuple(modes)


@functools.lru_cache(maxsize=1)
def _python_kernels(_count: int) -> list[str]:
    names = [*sys.modules["torch"].library._impls]
    return sorted(name for name in names if name[:5] == "aten/" and name[-5:] != "/Meta")


def raising_warnings() -> str:
    """The filters of warnings, if any of them turns a warning into an exception."""
    return str(warnings.filters) if any(one[0] == "error" for one in warnings.filters) else ""


def unusual_digits() -> str:
    """The limit on the digits of an integer as text, unless that is Python's own."""
    limit = getattr(sys, "get_int_max_str_digits", lambda: None)()
    return "" if limit == getattr(sys.int_info, "default_max_str_digits", None) else str(limit)


def unusual_encoding() -> str:
    """The encoding that `open` uses by default, unless that is UTF-8."""
    import _locale  # `locale` would import `re`

    name = "" if sys.flags.utf8_mode else _locale.nl_langinfo(_locale.CODESET)
    return "" if name == "UTF-8" else name


def error_handler(name: str) -> Any:
    """What `codecs.register_error` has filed under that name, unless it is Python's own."""
    with contextlib.suppress(LookupError, ValueError):
        handler = codecs.lookup_error(name)
        is_own = type(handler) is types.BuiltinFunctionType and handler.__self__ is None
        return None if is_own and handler.__name__.removesuffix("_errors") == name else handler
    return None


def shown_setting(owner: object, name: str) -> str:
    return repr(setting(owner, name))


def setting(owner: object, name: str) -> Any:
    if type(owner) is types.ModuleType:  # its __getattr__ may import
        return vars(owner).get(name, MISSING)
    with contextlib.suppress(Exception), warnings.catch_warnings():  # the library's getter
        warnings.simplefilter("ignore")
        return getattr(owner, name)
    return MISSING


def answers(function: Any) -> str | None:
    """None if it needs other arguments than a kind of device, or answers with an object."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return answers_aloud(function)


def answers_aloud(function: Any) -> str | None:
    answers = []
    for arguments in ((), ("cuda",), ("cpu",)):
        try:
            answers.append(repr(function(*arguments)))
        except TypeError:
            continue
        except Exception as error:  # such as a rank before there is a process group
            answers.append(type(error).__name__)
        if _takes_no_device(function):
            return answers[0] if not arguments and " at 0x" not in answers[0] else None
    text = ", ".join(dict.fromkeys(answers)) if len(set(answers)) == 1 else ", ".join(answers)
    return text if text and " at 0x" not in text else None


@functools.lru_cache(maxsize=256)
def _takes_no_device(function: Any) -> bool:
    import inspect

    with contextlib.suppress(TypeError, ValueError):
        return not any("device" in name for name in inspect.signature(function).parameters)
    return False


# The questions whose answers a program sets while it runs.
SETTINGS = (
    modes,
    numpys_callbacks,
    torchs_cpu,
    torchs_thread,
    raising_warnings,
    shown_setting,
    answers,
)
