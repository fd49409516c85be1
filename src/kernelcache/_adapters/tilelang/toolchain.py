"""TileLang's own files, the compilers that it starts, and the variables that they read."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable

import tilelang
from tilelang import tvm
from tilelang.contrib import cc

from kernelcache._adapters.compilers import Compilers, identify, names_in, rows_of, while_unchanged
from kernelcache._core.key import digest
from kernelcache._runtime import environment
from kernelcache._sources import files, packages
from kernelcache._sources.ambient import Ambient

NAME = "tilelang"
# The module, which the package hides behind an object of the same name.
_paths = sys.modules["tilelang.env"]
TEMPLATES: str = os.path.normpath(_paths.TILELANG_TEMPLATE_PATH)
CUTLASS: str = os.path.normpath(_paths.CUTLASS_INCLUDE_DIR or "/nonexistent")
CUDA_HOME: str = _paths.CUDA_HOME or "/usr/local/cuda"
CUDA_HEADERS = f"{CUDA_HOME}/include"

# Other vendors, tools, and what only shapes the traced code. Each file costs a first hit 5 µs.
_NOT_COMPILER = {
    *("3rdparty", "src", "lib", "ascend", "metal", "rocm", "webgpu", "pto", "ptodsl", "torch"),
    *("autotuner", "carver", "profiler", "testing", "tools", "autodd.py"),
}
_OF_TVM = ("tirx/transform", "s_tir/transform", "contrib/cc.py", "runtime/module.py")
_GCC_VARIABLES = ("GCC_EXEC_PREFIX", "COMPILER_PATH", "LD_RUN_PATH", "CCC_OVERRIDE_OPTIONS")
_NVCC_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PTXAS_FLAGS", "CUDAFE_FLAGS", "NVVM_FLAGS"),
    *("OCG_FLAGS", "NVLINK_FLAGS", "INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES"),
)
# These do not change the code, or count by what they come to. Any other with a prefix counts.
_HARMLESS = re.compile(
    r"TL_(CUTLASS_PATH|TEMPLATE_PATH|LOWER_TRACE\w*|PERF_\w+|IKET_OUTPUT_DIR)"
    r"|TILELANG_(CACHE_DIR|TMP_DIR|DISABLE_CACHE|KERNEL_CACHE_USE_LIB_STAMP|PRINT_ON_COMPILATION"
    r"|CLEANUP_TEMP_FILES|JIT_DIAGNOSTICS|COMPILE_TIMEOUT_SECONDS|PASS_DIFF\w*|PASS_PROFILE\w*"
    r"|AUTO_TUNING_\w+|DEFAULT_TARGET|EXECUTION_BACKEND|VERBOSE|LAYOUT_COST_MODEL|ENABLE_IR_SPAN"
    r"|EMIT_LINE_DIRECTIVES|CUTEDSL_HOST_LAUNCHER|CUTEDSL_REQUIRE_\w+)"
)


@functools.cache
def compiler() -> str:
    """As this process loaded it."""
    return survey()


def survey() -> str:
    """Raises ChangedWhileLoaded."""
    folder = os.path.dirname(tilelang.__file__)
    native = {tilelang._LIB_PATH, str(sys.modules["tvm_ffi.core"].__file__)}
    places = [*_paths.TL_LIBS, *(tilelang.env.TVM_LIBRARY_PATH or "").split(os.pathsep)]
    for place in {*places, f"{packages.location('tvm_ffi')}/lib"}:
        native |= {f"{place}/{name}" for name in names_in(place) if name.startswith("libtvm")}
    extra = sorted(native, key=os.path.basename)
    for name in _OF_TVM:
        path = f"{os.path.dirname(tvm.__file__)}/{name}"
        extra += [path, *(f"{path}/{inner}" for inner in names_in(path))]
    content = packages.installed_digest(NAME, folder, _NOT_COMPILER.__contains__, extra)
    return f"{tilelang.__version__} #{content[:16]}"


def templates(is_cuda: bool) -> str:
    def ask() -> tuple[str, list[str]]:
        rows = rows_of([f"{CUTLASS}/cutlass/version.h"] * is_cuda)
        for name in ("cuda",) if is_cuda else ("cpp", "cpu"):
            folder = f"{TEMPLATES}/tl_templates/{name}"
            if os.path.isdir(folder):
                rows += [(inner, f"{folder}/{inner}", at) for inner, at in files.below(folder)]
        paths = [path for _, path, _ in rows]
        return packages.listing_digest(rows)[:32], [*paths, *{*map(os.path.dirname, paths)}]

    return while_unchanged(is_cuda, ask)


def cutlass_headers(names: Iterable[str], changed_since: int | None = None) -> str | None:
    """A digest of these files of CUTLASS, or None if one was written after that time."""
    rows = rows_of(f"{CUTLASS}/{name}" for name in names)
    if changed_since and any(state.ctime > changed_since for _, _, state in rows):
        return None
    return packages.listing_digest(rows)


@functools.cache
def system_names() -> tuple[frozenset[str], frozenset[str]]:
    """The headers, and the folders of headers, that the toolchain includes by itself."""
    cuda = {*names_in(CUDA_HEADERS), *names_in(f"{CUDA_HEADERS}/cccl")}
    folders = {*cuda, *names_in(CUTLASS), "tl_templates", "bits", "sys"}
    return frozenset({*cuda, *names_in("/usr/include")}), frozenset(folders)


def variables(uses_nvcc: bool) -> dict[str, str]:
    now = environment.snapshot()
    names = [name for name in now if name.startswith(("TILELANG_", "TL_"))]
    names = [name for name in names if not _HARMLESS.fullmatch(name)]
    names += (*_GCC_VARIABLES, *(_NVCC_VARIABLES if uses_nvcc else ()))
    return {name: now[name] for name in names if now.get(name)}


def folders_in(*names: str) -> list[str]:
    """An empty item stands for the working folder."""
    now = environment.snapshot()
    return [item or "." for name in names if now.get(name) for item in now[name].split(os.pathsep)]


def nvrtc() -> str:
    found = Ambient({"nvrtcCompileProgram"}, set()).facts()["compiler nvrtc"]
    if found == digest(""):  # it lies where only the loader looks
        from tilelang.contrib.nvrtc import get_nvrtc_version

        found = digest(str(get_nvrtc_version()))
    return digest(found + packages.file_digest(f"{CUDA_HEADERS}/cuda_runtime_api.h"))[:32]


def nvcc() -> Compilers:
    return identify(f"{CUDA_HOME}/bin/nvcc")


def host_compiler(uses_nvcc: bool, flags: str) -> Compilers:
    """TileLang keeps its first choice, TVM looks each time, and nvcc has a default of its own."""
    now = environment.snapshot()
    names = [cc.get_cplus_compiler(), now.get("CXX") or now.get("CC") or "g++"]
    if uses_nvcc:
        names += [now.get("NVCC_CCBIN") or "gcc"]
        names += re.findall(r"(?:-ccbin|--compiler-bindir)[=\s]+(\S+)", flags)
    return identify(*filter(None, names))
