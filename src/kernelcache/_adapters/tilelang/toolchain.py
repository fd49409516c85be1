"""TileLang's own files, the compilers that it starts, and the variables that they read."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Collection, Iterable

import tilelang
from tilelang import tvm
from tilelang.contrib import cc

from kernelcache._adapters.patches import Patches
from kernelcache.adapter import Inputs, Uncacheable, digest, snapshot

NAME = "tilelang"
# The module, which the package hides behind an object of the same name.
_paths = sys.modules["tilelang.env"]
TEMPLATES: str = os.path.normpath(_paths.TILELANG_TEMPLATE_PATH)
CUTLASS: str = os.path.normpath(_paths.CUTLASS_INCLUDE_DIR or "/nonexistent")
CUDA_HOME: str = _paths.CUDA_HOME or "/usr/local/cuda"

# Other vendors, tools, and what only shapes the traced code. Each file costs a first hit 5 µs.
_NOT_COMPILER = {
    *("3rdparty", "src", "lib", "ascend", "metal", "rocm", "webgpu", "pto", "ptodsl", "torch"),
    *("autotuner", "carver", "profiler", "testing", "tools", "autodd.py"),
}
_OF_TVM = ("tirx/transform", "s_tir/transform", "contrib/cc.py", "runtime/module.py")
# These do not change the code, or count by what they come to. Any other with a prefix counts.
_HARMLESS = re.compile(
    r"TL_(CUTLASS_PATH|TEMPLATE_PATH|LOWER_TRACE\w*|PERF_\w+|IKET_OUTPUT_DIR)"
    r"|TILELANG_(CACHE_DIR|TMP_DIR|DISABLE_CACHE|KERNEL_CACHE_USE_LIB_STAMP|PRINT_ON_COMPILATION"
    r"|CLEANUP_TEMP_FILES|JIT_DIAGNOSTICS|COMPILE_TIMEOUT_SECONDS|PASS_DIFF\w*|PASS_PROFILE\w*"
    r"|AUTO_TUNING_\w+|DEFAULT_TARGET|EXECUTION_BACKEND|VERBOSE|LAYOUT_COST_MODEL|ENABLE_IR_SPAN"
    r"|EMIT_LINE_DIRECTIVES|CUTEDSL_HOST_LAUNCHER|CUTEDSL_REQUIRE_\w+)"
)
# What launches, tunes or stores kernels, or serves other vendors. Any other monkeypatch counts.
_AROUND_THE_COMPILER = (
    r"tilelang\.(?:ascend|metal|rocm|webgpu|pto\w*)\b"
    r"|tilelang\.(?:autotuner|cache|carver|profiler|testing|tools|env)\b"
    r"|tilelang\.jit(?:\.(?!adapter|kernel)|$)|.*\.JITKernel\.(?!_compile_and_create_adapter)"
    r"|tilelang\.(?:compile|par_compile|jit|autotune|JITKernel|Profiler|logger)$"
)

patches = Patches([NAME, "tvm"], lambda name: not re.match(_AROUND_THE_COMPILER, name))


@functools.cache
def compiler() -> str:
    """As this process loaded it."""
    return on_disk()


def on_disk() -> str:
    """Raises Uncacheable if its files have changed since."""
    ffi = str(sys.modules["tvm_ffi.core"].__file__)
    native = {tilelang._LIB_PATH, ffi}
    places = [*_paths.TL_LIBS, *(tilelang.env.TVM_LIBRARY_PATH or "").split(os.pathsep)]
    for place in {*places, f"{os.path.dirname(ffi)}/lib"}:
        native |= {path for path in _inside(place) if os.path.basename(path).startswith("libtvm")}
    extra = sorted(native, key=os.path.basename)
    for name in _OF_TVM:
        inner = f"{os.path.dirname(tvm.__file__)}/{name}"
        extra += [inner, *_inside(inner)]
    state = Inputs().package(NAME, skip=_NOT_COMPILER.__contains__, extra=extra)
    return f"{tilelang.__version__} {state.split()[-1]}"


def _inside(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for name in sorted(names) if name != "__pycache__"]


def add(inputs: Inputs, compilers: Collection[str], given: Iterable[str]) -> None:
    """`compilers` are some of "nvcc", "nvrtc" and "c++". Their headers show in the compile."""
    now, text = snapshot(), "\n".join(given)
    text = text and inputs.with_paths(text, inputs.portable)
    inputs.value("flags", text, shown=text.replace("\n", " ") or "none")
    inputs.value("compiler tilelang", compiler())
    inputs.value("headers of TileLang", _templates(compilers != {"c++"}))
    patches.add(inputs)
    for name in now:
        if name.startswith(("TILELANG_", "TL_")) and now[name] and not _HARMLESS.fullmatch(name):
            inputs.variable(name)
    if "nvrtc" in compilers:
        inputs.value("compiler nvrtc", Inputs().nvrtc() or _nvrtc_version())
    if "nvcc" in compilers:
        inputs.program(f"{CUDA_HOME}/bin/nvcc")
    if compilers != {"nvrtc"}:
        # TileLang keeps its first choice, and TVM looks each time.
        names = [cc.get_cplus_compiler() or "g++", now.get("CXX") or now.get("CC") or "g++"]
        inputs.program(*names, name="for C++")
        inputs.value("host", os.uname().machine)


def refuse_plugins() -> None:
    """These tables start empty, so the search for monkeypatches takes them for caches."""
    if tools := sys.modules.get("tilelang.instrumentation.session"):
        session = tools.current_compile_pass_instrumentation()
        if tools._tool_factories or (session and session.tools):
            raise Uncacheable("a pass instrumentation tool takes part in the compile", quiet=True)
    if getattr(sys.modules.get("tilelang.jit.adapter.tvm_ffi"), "COMPILE_ARGS", None):
        raise Uncacheable("the program has filled TileLang's COMPILE_ARGS")


@functools.cache
def _templates(is_cuda: bool) -> str:
    """Tells installations apart. The manifest follows later edits to those that a kernel uses."""
    found = Inputs()
    states = [found.file(f"{CUTLASS}/cutlass/version.h")] if is_cuda else []
    for name in ("cuda",) if is_cuda else ("cpp", "cpu"):
        states.append(found.tree(f"{TEMPLATES}/tl_templates/{name}"))
    return digest(states)[:32]


def _nvrtc_version() -> str:
    """For one that lies where only the loader looks."""
    from tilelang.contrib.nvrtc import get_nvrtc_version

    return str(get_nvrtc_version())
