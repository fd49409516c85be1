"""CuTe DSL's files, settings and target, the same whether or not it is imported."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any

from kernelcache.adapter import Inputs, is_on, snapshot, target

NAME = "cutedsl"
RUNTIME = "libcute_dsl_runtime.so"

_PREFIXES = ("CUTE_DSL_", "CUTE_EXPERIMENTAL_DSL_")
# These do not change the code. Any other variable with a prefix counts, known to us or not.
_HARMLESS = {
    *("ARCH", "LIBS", "PTXAS_PATH", "CACHE_DIR", "DUMP_DIR", "DISABLE_FILE_CACHING"),
    *("JIT_CACHE_MAX_ELEMS", "LOG_LEVEL", "LOG_TO_CONSOLE", "LOG_TO_FILE", "LOG_AUTOTUNE"),
    *("SHOW_STACKTRACE", "FILTER_STACKTRACE", "WARNINGS_IGNORE", "JIT_TIME_PROFILING"),
}
# The DSL copies these when it is imported, and programs assign to the copy. With defaults.
_SETTINGS: dict[str, object] = {
    **dict.fromkeys(("debug", "lineinfo", "enable_assertions", "enable_tvm_ffi"), False),
    **dict.fromkeys(("enable_pyir", "auto_m2s", "mangle_scalar_by_type", "dryrun"), False),
    **dict.fromkeys(("keep_ptx", "keep_cubin", "keep_sass", "keep_ir", "keep_ir_clean"), False),
    **dict.fromkeys(("print_ir", "warnings_as_errors", "no_cache"), False),
    **dict.fromkeys(("tolerate_m2m", "use_extension_compiler"), True),
    "compiler_opt": "",
    "compiler_backend": "legacy",
}
# What the DSL compiles for when it finds no GPU.
_FALLBACK_ARCH = "sm_100a"
_FLAVOUR = re.compile(r"_cutlass_ir(?:\.|_version_)cu(\d+)\.")

# Keeps compiles apart where the DSL has no lock of its own, and guards the installing of hooks.
lock: Any = threading.RLock()


def _free_lock() -> None:
    """In a forked child, whose parent's other threads are gone."""
    if not lock._is_owned():
        lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_lock)


@functools.cache
def _folder() -> str:
    spec = importlib.util.find_spec("cutlass")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("CuTe DSL is not installed")
    return os.path.dirname(spec.origin)


@functools.cache
def _flavour() -> str:
    """The CUDA major version of the compiler that the DSL loads, of those installed."""
    loaded = getattr(sys.modules.get("cutlass._mlir._mlir_libs._cutlass_ir"), "__file__", None)
    names = [loaded] if loaded else os.listdir(f"{_folder()}/_mlir/_mlir_libs")
    found = sorted({int(match[1]) for match in map(_FLAVOUR.search, names) if match})
    if len(found) > 1:
        newest = target.driver_major()
        found = [major for major in found if newest is None or major <= newest]
    return str(found[-1]) if found else ""


@functools.cache
def _default_runtime() -> str:
    root = os.path.dirname(os.path.dirname(_folder()))
    paths = [f"{root}/cu{_flavour()}/lib/{RUNTIME}", f"{root}/lib/{RUNTIME}"]
    return next(filter(os.path.exists, paths), paths[0])


def runtime_libraries() -> list[str]:
    listed = snapshot().get("CUTE_DSL_LIBS")
    return listed.split(os.pathsep) if listed else [_default_runtime()]


@functools.cache
def compiler() -> str:
    def is_other_flavour(name: str) -> bool:
        match = name.startswith("_cutlass_ir") and _FLAVOUR.match(name)
        return bool(match and match[1] != _flavour())

    found = Inputs().package("cutlass", skip=is_other_flavour, extra=[_default_runtime()])
    return found.replace(" ", f" cu{_flavour()} ", 1)


_variables: tuple[Mapping[str, str], dict[str, str], dict[str, object]] | None = None


def _from_environment() -> tuple[dict[str, str], dict[str, object]]:
    """The variables that count, and the settings that follow from them."""
    global _variables
    now = snapshot()
    if _variables is None or _variables[0] is not now:
        counted = {
            f"variable {name}": value
            for name, value in now.items()
            if name.startswith(_PREFIXES) and name.partition("DSL_")[2] not in _HARMLESS
        }
        implied = dict(_SETTINGS)
        if compiler().startswith("4.8."):
            implied["use_extension_compiler"] = False
        for name, default in _SETTINGS.items():
            text = now.get(f"CUTE_DSL_{name.upper()}", "")
            if text.strip():
                is_switch = isinstance(default, bool)
                implied[name] = (
                    text.strip().lower() in ("1", "true", "yes", "on") if is_switch else text
                )
        _variables = (now, counted, implied)
    return _variables[1:]


def variables() -> dict[str, str]:
    return _from_environment()[0]


def holds_lock() -> bool:
    own = getattr(sys.modules.get("cutlass.base_dsl.dsl_lock"), "dsl_lock", None)
    return any(one is not None and one._is_owned() for one in (own, lock))


def is_flash_attention(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("flash_attn.")


def is_wanted(function: Any) -> bool:
    return is_on("flash_attention" if is_flash_attention(function) else "cute")


def _settings() -> Any:
    return next(
        (dsl.envar for dsl in target.cute_instances() if dsl.envar.prefix == "CUTE_DSL"), None
    )


def arch() -> str:
    """What the DSL will choose. Asking it could initialise CUDA."""
    live = _settings()
    chosen = vars(live).get("_arch") if live else snapshot().get("CUTE_DSL_ARCH")
    return chosen or target.present_arch() or _FALLBACK_ARCH


def shortcut_parts() -> dict[str, str]:
    counted, implied = _from_environment()
    parts = {
        **counted,
        "target": arch(),
        "compiler cutlass": compiler(),
        "compiler tvm_ffi": Inputs().package("tvm_ffi"),
    }
    live = getattr(_settings(), "__dict__", {})
    for name, value in implied.items():
        if live.get(name, value) != value:
            parts[f"setting {name}"] = str(live[name])
    return parts
