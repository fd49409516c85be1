"""TileLang's own files, the compilers that it starts, and the variables that they read."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection, Iterable

import tilelang
from tilelang import tvm
from tilelang.contrib import cc

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.files import digests, executables, packages, roots
from kernelcache._inputs.programs import flags
from kernelcache._model.patterns import pattern
from kernelcache.adapter import (
    Inputs,
)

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
_HARMLESS = pattern(
    r"TL_(CUTLASS_PATH|TEMPLATE_PATH|LOWER_TRACE\w*|PERF_\w+|IKET_OUTPUT_DIR)"
    r"|TILELANG_(CACHE_DIR|TMP_DIR|DISABLE_CACHE|KERNEL_CACHE_USE_LIB_STAMP|PRINT_ON_COMPILATION"
    r"|CLEANUP_TEMP_FILES|JIT_DIAGNOSTICS|COMPILE_TIMEOUT_SECONDS|PASS_DIFF\w*|PASS_PROFILE\w*"
    r"|AUTO_TUNING_\w+|DEFAULT_TARGET|EXECUTION_BACKEND|VERBOSE|LAYOUT_COST_MODEL|ENABLE_IR_SPAN"
    r"|EMIT_LINE_DIRECTIVES|CUTEDSL_HOST_LAUNCHER|CUTEDSL_REQUIRE_\w+)"
)


@functools.cache
def compiler() -> str:
    """As this process loaded it."""
    return on_disk()


def on_disk() -> str:
    """Raises Uncacheable if its files have changed since."""
    folder = os.path.dirname(tilelang.__file__)
    native = {tilelang._LIB_PATH, str(sys.modules["tvm_ffi.core"].__file__)}
    places = [*_paths.TL_LIBS, *(tilelang.env.TVM_LIBRARY_PATH or "").split(os.pathsep)]
    for place in {*places, f"{packages.location('tvm_ffi')}/lib"}:
        native |= {f"{place}/{name}" for name in files.names_in(place) if name.startswith("libtvm")}
    extra = sorted(native, key=os.path.basename)
    for name in _OF_TVM:
        path = f"{os.path.dirname(tvm.__file__)}/{name}"
        extra += [path, *(f"{path}/{inner}" for inner in files.names_in(path))]
    content = packages.installed_digest(NAME, folder, _NOT_COMPILER.__contains__, extra)
    return f"{tilelang.__version__} #{content[:16]}"


def add(inputs: Inputs, compilers: Collection[str], given: Iterable[str]) -> None:
    """`compilers` are some of "nvcc", "nvrtc" and "c++". Their headers show in the compile."""
    # The working folder comes first, since a recording's paths count from there.
    now, project = environment.snapshot(), {"cwd": os.getcwd()} | roots.of_project(())
    text = flags.with_paths("\n".join(given), lambda p: roots.portable(os.path.abspath(p), project))
    inputs.value("flags", text, shown=text.replace("\n", " ") or "none")
    inputs.value("compiler tilelang", compiler())
    inputs.value("headers of TileLang", _templates(compilers != {"c++"}))
    for name in now:
        if name.startswith(("TILELANG_", "TL_")) and now[name] and not _HARMLESS.fullmatch(name):
            inputs.variable(name)
    if "nvrtc" in compilers:
        inputs.value("compiler nvrtc", executables.nvrtc() or _nvrtc_version())
    if "nvcc" in compilers:
        inputs.program(f"{CUDA_HOME}/bin/nvcc")
    if compilers != {"nvrtc"}:
        # TileLang keeps its first choice, and TVM looks each time.
        names = [cc.get_cplus_compiler() or "g++", now.get("CXX") or now.get("CC") or "g++"]
        inputs.program(*names, name="for C++")
        inputs.value("host", os.uname().machine)


def _templates(is_cuda: bool) -> str:
    def ask() -> tuple[str, list[str]]:
        listing = digests.listing_of([f"{CUTLASS}/cutlass/version.h"] * is_cuda)
        for name in ("cuda",) if is_cuda else ("cpp", "cpu"):
            folder = f"{TEMPLATES}/tl_templates/{name}"
            if os.path.isdir(folder):
                listing += [(inner, f"{folder}/{inner}", at) for inner, at in files.below(folder)]
        paths = [path for _, path, _ in listing]
        return digests.of_listing(listing)[:32], [*paths, *{*map(os.path.dirname, paths)}]

    return files.while_unchanged(is_cuda, ask)


def _nvrtc_version() -> str:
    """For one that lies where only the loader looks."""
    from tilelang.contrib.nvrtc import get_nvrtc_version

    return str(get_nvrtc_version())
