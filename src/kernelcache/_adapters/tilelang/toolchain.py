"""TileLang's own files, the compilers that it starts, and the variables that they read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import tilelang
from tilelang import tvm
from tilelang.contrib import cc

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
_OF_NVCC = (
    *("bin/nvcc.profile", "bin/ptxas", "bin/cudafe++", "bin/fatbinary"),
    *("nvvm/bin/cicc", "nvvm/libdevice/libdevice.10.bc", "include/cuda_runtime_api.h"),
)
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
_WORD = re.compile(r"[\w./+-]+")
_COMPILER_NAME = re.compile(r"(^|[/-])(g\+\+|gcc|c\+\+|cc|clang(\+\+)?|nvcc)(-[\d.]+)?$")
# Wrappers are a few lines long.
_MAX_SCRIPT = 1 << 16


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
        native |= {f"{place}/{name}" for name in _listed(place) if name.startswith("libtvm")}
    extra = sorted(native, key=os.path.basename)
    for name in _OF_TVM:
        path = f"{os.path.dirname(tvm.__file__)}/{name}"
        extra += [path, *(f"{path}/{inner}" for inner in _listed(path))]
    content = packages.installed_digest(NAME, folder, _NOT_COMPILER.__contains__, extra)
    return f"{tilelang.__version__} #{content[:16]}"


_Answer = TypeVar("_Answer")
# Question -> the files and folders behind its answer, their states then, and the answer.
_known: dict[object, tuple[list[str], list[tuple[int, int] | None], Any]] = {}


def _while_unchanged(question: object, ask: Callable[[], tuple[_Answer, list[str]]]) -> _Answer:
    """`ask` also returns the paths that it looked at. Checking those is ten times as fast."""
    known = _known.get(question)
    if known is None or known[1] != _changed_at(known[0]):
        settled = time.time_ns() - files.RACY_NS
        answer, paths = ask()
        known = paths, _changed_at(paths), answer
        if all(state is None or state[1] < settled for state in known[1]):
            _known[question] = known
    return cast("_Answer", known[2])


def _changed_at(paths: list[str]) -> list[tuple[int, int] | None]:
    states: list[tuple[int, int] | None] = []
    for path in paths:
        try:
            status = os.stat(path)
            states.append((status.st_ino, status.st_ctime_ns))
        except OSError:
            states.append(None)
    return states


def templates(is_cuda: bool) -> str:
    def ask() -> tuple[str, list[str]]:
        rows = _rows([f"{CUTLASS}/cutlass/version.h"] * is_cuda)
        for name in ("cuda",) if is_cuda else ("cpp", "cpu"):
            folder = f"{TEMPLATES}/tl_templates/{name}"
            if os.path.isdir(folder):
                rows += [(inner, f"{folder}/{inner}", at) for inner, at in files.below(folder)]
        paths = [path for _, path, _ in rows]
        return packages.listing_digest(rows)[:32], [*paths, *{*map(os.path.dirname, paths)}]

    return _while_unchanged(is_cuda, ask)


def cutlass_headers(names: Iterable[str], changed_since: int | None = None) -> str | None:
    """A digest of these files of CUTLASS, or None if one was written after that time."""
    rows = _rows(f"{CUTLASS}/{name}" for name in names)
    if changed_since and any(state.ctime > changed_since for _, _, state in rows):
        return None
    return packages.listing_digest(rows)


def _rows(paths: Iterable[str]) -> list[tuple[str, str, files.Signature]]:
    return [("", path, state) for path in paths if (state := files.signature(path))]


def _listed(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


@functools.cache
def system_names() -> tuple[frozenset[str], frozenset[str]]:
    """The headers, and the folders of headers, that the toolchain includes by itself."""
    cuda = {*_listed(CUDA_HEADERS), *_listed(f"{CUDA_HEADERS}/cccl")}
    folders = {*cuda, *_listed(CUTLASS), "tl_templates", "bits", "sys"}
    return frozenset({*cuda, *_listed("/usr/include")}), frozenset(folders)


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


def nvcc() -> tuple[str, str]:
    return _programs((f"{CUDA_HOME}/bin/nvcc",))


def host_compiler(uses_nvcc: bool, flags: str) -> tuple[str, str]:
    """TileLang keeps its first choice, TVM looks each time, and nvcc has a default of its own."""
    now = environment.snapshot()
    names = [cc.get_cplus_compiler(), now.get("CXX") or now.get("CC") or "g++"]
    if uses_nvcc:
        names += [now.get("NVCC_CCBIN") or "gcc"]
        names += re.findall(r"(?:-ccbin|--compiler-bindir)[=\s]+(\S+)", flags)
    return _programs(tuple(filter(None, names)))


def _programs(names: tuple[str, ...]) -> tuple[str, str]:
    """A digest of the programs and of those that they start, and the text of any wrappers."""
    now = environment.snapshot()

    def ask() -> tuple[tuple[str, str], list[str]]:
        scripts: dict[str, str] = {}
        paths = [*dict.fromkeys(path for name in names for path in _run_by(name, now, scripts))]
        rows = _rows(paths)
        # By the names as given too, so that a link which is pointed elsewhere is noticed.
        given = {path for name in names for path in itertools.islice(_on_path(name, now), 1)}
        answer = packages.listing_digest(rows)[:32], "\n".join(scripts.values())
        return answer, [*given, *(path for _, path, _ in rows)]

    return _while_unchanged((names, now.get("PATH")), ask)


def _on_path(name: str, now: Mapping[str, str]) -> Iterator[str]:
    folders = [""] if "/" in name else now.get("PATH", os.defpath).split(os.pathsep)
    paths = (os.path.join(folder, name) for folder in folders)
    return (path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path))


def _run_by(name: str, now: Mapping[str, str], scripts: dict[str, str]) -> Iterator[str]:
    found = next(_on_path(f"{name}/gcc" if os.path.isdir(name) else name, now), None)
    if found is None or (path := os.path.realpath(found)) in scripts:
        return
    yield path
    program = os.path.basename(path)
    if program in ("ccache", "sccache", "distcc", "icecc"):  # it runs the next of that name
        for other in _on_path(os.path.basename(found), now):
            if os.path.realpath(other) != path:
                yield from _run_by(other, now, scripts)
                break
    elif script := _script(path):
        scripts[path] = script
        for word in filter(_COMPILER_NAME.search, _WORD.findall(script)):
            yield from _run_by(word, now, scripts)
    else:
        home = os.path.dirname(os.path.dirname(path))
        if program == "nvcc":
            yield from (f"{home}/{helper}" for helper in _OF_NVCC)
        for base in (f"{home}/lib/gcc", f"{home}/libexec/gcc") if program != "nvcc" else ():
            for machine in _listed(base):
                for version in _listed(f"{base}/{machine}"):
                    if program.endswith(f"-{version}") or not program[-1].isdigit():
                        yield f"{base}/{machine}/{version}/cc1plus"


def _script(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            return file.read(_MAX_SCRIPT).decode(errors="replace")
    return ""
