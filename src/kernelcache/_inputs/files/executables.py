"""A compiler's identity: its content, and that of the programs and files that it runs or loads."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from typing import NamedTuple

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.files import digests
from kernelcache._model import pattern
from kernelcache._model.key import digest

C_COMPILER = pattern(r"(?:^|[/-])(g\+\+|gcc|c\+\+|cc|clang(?:\+\+)?|nvcc|hipcc)(?:-[\d.]+)?$")
# These run the next program of the name by which they were called.
LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
# Their own caches are stale at times, as after a new header has hidden another. We store only what
# we saw compiled, so these make them compile.
FORCE_LAUNCHERS = {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"}
FOR_THIS_HOST = pattern(r"=native\b|-xHost")
# What a compiler runs or loads by itself, as patterns below the folder above its own.
_OF_GCC = (
    *("lib*/gcc/*/{}/cc1", "lib*/gcc/*/{}/cc1plus", "lib*/gcc/*/{}/crt*.o"),
    *("lib*/gcc/*/{}/libstdc++.so", "lib*/gcc/*/{}/specs", "bin/as", "bin/ld"),
)
_OF_CLANG = ("lib*/libclang-cpp.so*", "lib*/libLLVM*.so*")
_HELPERS = {
    "nvcc": (
        *("bin/nvcc.profile", "bin/ptxas", "bin/cudafe++", "bin/fatbinary", "bin/nvlink"),
        *("nvvm/bin/cicc", "nvvm/libdevice/libdevice*.bc", "include/cuda_runtime_api.h"),
        "lib64/libcudart_static.a",
    ),
    "hipcc": ("llvm/bin/clang", "llvm/bin/lld", "amdgcn/bitcode/*.bc"),
    "tileiras": ("bin/ptxas", "lib/libnvvm.so.*", "nvvm/lib64/libnvvm.so", "nvvm/libdevice/*.bc"),
    "clang": _OF_CLANG,
    "clang++": _OF_CLANG,
}
STAND_IN = "kernelcache-nvcc"
# Private: the nvcc that the user gave DeepGEMM, before `kernelcache run` put ours in its place.
CHOSEN_NVCC = "_KERNELCACHE_NVCC"
_WORD = pattern(r"[\w./+-]{2,}")
# Wrappers are a few lines long.
_MAX_SCRIPT = 1 << 16
_LARGE = 8 << 20


class Executable(NamedTuple):
    """`digest` is empty if there is no such program."""

    digest: str
    compilers: list[str]  # the C and CUDA compilers that it is, or that it wraps
    scripts: str  # the text of any wrappers, which may add flags


def identify(*names: str, search: str | None = None) -> Executable:
    """Each name is a path, or is looked up on `search`, which is PATH by default."""
    folders = search or environment.snapshot().get("PATH", os.defpath)

    def ask() -> tuple[Executable, list[str]]:
        scripts: dict[str, str] = {}
        paths = list(dict.fromkeys(p for name in names for p in _run_by(name, folders, scripts)))
        # The large files have a digest of their own, since gcc and g++ share them.
        listing = digests.listing_of(paths)
        sizes = ([one for one in listing if (one[2].size > _LARGE) is big] for big in (False, True))
        content = digest(" ".join(map(digests.of_listing, sizes)))[:32] if paths else ""
        compilers = [path for path in paths if C_COMPILER.search(path) and path not in scripts]
        # Also where it looked, so that a new program or a changed link there is noticed.
        places = [os.path.join(f, name) for name in names for f in ("", *folders.split(":"))]
        return Executable(content, compilers, "\n".join(scripts.values())), [*paths, *set(places)]

    return files.while_unchanged((names, folders), ask)


def _run_by(name: str, folders: str, scripts: dict[str, str]) -> Iterator[str]:
    found = shutil.which(
        f"{name}/gcc" if "/" in name and os.path.isdir(name) else name, path=folders
    )
    if found is None or (path := os.path.realpath(found)) in scripts:
        return
    if os.path.basename(path) == STAND_IN:
        yield from _run_by(real_nvcc(), folders, scripts)
        return
    yield path
    if os.path.basename(path) in LAUNCHERS and os.path.basename(found) not in LAUNCHERS:
        others = [f for f in folders.split(":") if os.path.realpath(f"{f}/{name}") != path]
        yield from _run_by(os.path.basename(found), ":".join(others), scripts)
    elif script := script_of(path):
        scripts[path] = script
        for word in _WORD.findall(script.partition("\n")[2]):
            if C_COMPILER.search(word) or (word[0] == "/" and os.path.isfile(word)):
                yield from _run_by(word, folders, scripts)
    if compiler := C_COMPILER.search(path) or re.search("/(tileiras)$", path):
        home = glob.escape(os.path.dirname(os.path.dirname(path)))
        version = path.rpartition("-")[2] if path[-1].isdigit() else "*"
        for helper in _HELPERS.get(compiler[1], _OF_GCC):
            yield from sorted(glob.glob(f"{home}/{helper.format(version)}"))


def stand_in() -> str | None:
    """The path of kernelcache-nvcc, which is installed beside the `kernelcache` command."""
    beside = map(os.path.dirname, (sys.argv[0], sys.executable))
    found = shutil.which(STAND_IN, path=":".join([*beside, os.environ.get("PATH", os.defpath)]))
    return found and os.path.abspath(found)


def real_nvcc() -> str:
    """The one that kernelcache-nvcc runs, found as DeepGEMM finds it. It may be absent."""
    now = environment.snapshot()
    home = now.get("CUDA_HOME") or now.get("CUDA_PATH")
    named = [now.get(CHOSEN_NVCC), home and f"{home}/bin/nvcc"]
    on_path = (shutil.which("nvcc", path=f) for f in now.get("PATH", os.defpath).split(":"))
    for path in filter(None, itertools.chain(named, on_path)):
        if os.path.basename(os.path.realpath(path)) != STAND_IN:
            return path
    return "/usr/local/cuda/bin/nvcc"


def script_of(path: str) -> str:
    """Empty unless the file starts with #!."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.read(_MAX_SCRIPT))
    return ""


@functools.cache
def nvrtc() -> str:
    """Of every NVRTC that could be loaded: asking the library itself would cost a hit 50 ms."""
    paths = nvrtc_files()
    return digest("".join(sorted(set(map(digests.of_file, paths))))) if paths else ""


def nvrtc_files() -> set[str]:
    variables = environment.snapshot()
    folders = variables.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += [f"{site}/nvidia/{name}/lib" for site in sys.path for name in ("cuda_nvrtc", "cu13")]
    folders += [f"{variables[home]}/lib" for home in ("CONDA_PREFIX",) if home in variables]
    homes = [variables.get("CUDA_HOME"), variables.get("CUDA_PATH"), "/usr/local/cuda"]
    return {
        os.path.realpath(f"{folder}/{name}")
        for folder in filter(None, (*folders, *(f"{home}/lib64" for home in homes if home)))
        for name in files.names_in(folder)
        if name.startswith("libnvrtc.so")
    }
