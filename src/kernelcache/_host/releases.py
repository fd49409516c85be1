"""The releases that each adapter, and the bytecode scan, were tested on. On others they step aside.

`doctor`, docs/support.md and the rows of tests/versions follow this table.
"""

from __future__ import annotations

import os
import re
import sys

from kernelcache._host import adapters
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_PYTHON = {"python": ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]}
_CUTE = {"cutlass": ["4.7", "4.8", "4.9"]}
_TRITON = {"triton": ["3.5", "3.6", "3.7", "3.8", "3.9"]}
_TORCH = {"torch": ["2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15"]}
_NUMBA = {"numba": ["0.65", "0.66", "0.67", "0.68"]}

# Adapter -> package -> releases. A release stands for its later patch releases too: "0.6.5" for
# 0.6.6, and "2.9" for 2.9.1. With "==" it does not: TileLang's third number brings features.
TESTED: dict[str, dict[str, list[str]]] = {
    "scan": _PYTHON,
    "bytecode": _PYTHON,
    "cute": _CUTE,
    "quack": {"quack": ["0.6.5"], "torch._vendor.quack": ["0.5", "0.6.4"], **_CUTE},
    "flash_attention": {"flash_attn.cute": ["4.0.0b43"], **_CUTE},
    "cute_jax": _CUTE,
    "triton": _TRITON,
    "inductor": _TORCH,
    "dynamo": {"torch": ["2.11", "2.14"]},
    "xla": {"jax": ["0.8", "0.9", "0.10", "0.11"]},
    "helion": {"helion": ["1.4"], **_TRITON},
    "tilelang": {"tilelang": ["==0.1.12", "==0.1.13", "==0.1.14", "==0.1.15", "==0.1.16"]},
    "torch_extensions": _TORCH,
    "flashinfer": {"flashinfer": ["0.7.8"]},
    "tvm_ffi": {"tvm_ffi": ["0.1.11"]},
    "cupy": {"cupy": ["14.2"]},
    "warp": {"warp": ["1.20"]},
    "nvrtc": {"cuda.bindings": ["13.0", "13.1", "13.2", "13.3", "13.4", "13.5"]},
    "cuda_core": {"cuda.core": ["1.0", "1.1", "1.2", "1.3"]},
    "cutile": {"cuda.tile": ["1.9"]},
    "aoti": {"torch": ["2.11", "2.14"]},
    "vllm": {"vllm": ["0.32"]},
    "numba": _NUMBA,
    "numba_cuda": {"numba.cuda": ["0.30"], **_NUMBA},
}
# The names that pip knows, where they differ from the package's.
PROJECTS = {
    "cutlass": "nvidia-cutlass-dsl",
    "quack": "quack-kernels",
    "flash_attn.cute": "flash-attn-4",
    "flashinfer": "flashinfer-python",
    "tvm_ffi": "apache-tvm-ffi",
    "warp": "warp-lang",
    "cuda.bindings": "cuda-bindings",
    "cuda.core": "cuda-core",
    "cuda.tile": "cuda-tile",
    "numba.cuda": "numba-cuda",
}

WAY_OUT = "Set KERNELCACHE_UNTESTED=1 to try it anyway."


def tested_by(adapter: str) -> Mapping[str, Sequence[str]]:
    found = adapters.table().get(adapter)
    return (found and found.tested) or TESTED.get(adapter, {})


def may_run(adapter: str, hooked: str = "") -> bool:
    """Whether the imported releases were tested with it, or the user wants to try. Else it warns.

    `hooked` is the module that it is about to hook, if it has several. "scan" names the scan.
    """
    if settings().untested:
        return True
    if found := untested(adapter, hooked):
        _warn(adapter, *found)
        if not _other_modules(adapter, hooked):  # another copy of the library may be a tested one
            adapters.stepped_aside.add(adapter)
    return not found and adapter not in adapters.stepped_aside


def _other_modules(adapter: str, hooked: str) -> list[str]:
    found = adapters.table().get(adapter)
    return [name for name in found.after if name != hooked] if found and hooked else []


def _warn(adapter: str, library: str, why: str) -> None:
    """One warning for a library, however many adapters need it."""
    if adapter == "dynamo":  # the job's compiles are cached all the same
        return
    effect = "its compiles are not cached"
    if tested_by(adapter) is _PYTHON:
        effect = "whatever depends on Python code is traced or compiled each time"
    warn_once(("untested", library), f"{library} {why}, so {effect}. {WAY_OUT}")


def untested(adapter: str, hooked: str = "") -> tuple[str, str] | None:
    """The first imported library that was not tested, with its version, and what is wrong."""
    others = _other_modules(adapter, hooked)
    for package, listed in tested_by(adapter).items():
        is_elsewhere = not _holds(package, hooked) and any(_holds(package, one) for one in others)
        if is_elsewhere or not (package == "python" or sys.modules.get(package)):
            continue
        version = version_of(package)
        library = f"{PROJECTS.get(package, package)} {version or 'of an unknown version'}"
        release = release_of(version, listed)
        is_own_build = is_makers_build(version, release or "")
        if release is None or (not is_own_build and (package == "python" or adapter == "dynamo")):
            return library, f"is not among the tested releases ({in_words(listed)})"
        if not is_own_build:
            from kernelcache._host import signatures

            def differs(why: str, library: str = library) -> None:
                adapters.stepped_aside.add(adapter)
                _warn(adapter, library, why)

            if why := signatures.compare(adapter, package, release, differs):
                return library, why
    return None


def _holds(package: str, module: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _split(version: str) -> tuple[tuple[int, ...], str]:
    """Its first three numbers, and what follows its numbers."""
    rest = version.lstrip("0123456789.")
    numbers = [int(part) for part in version.removesuffix(rest).split(".") if part]
    return (*numbers, 0, 0)[:3] if numbers else (), rest


def _stage(rest: str) -> tuple[str, int]:
    """Sorts "a1", "b43" and "rc1" before the release itself."""
    found = rest and re.match(r"(a|b|rc)(\d+)", rest)
    return (found[1], int(found[2])) if found else ("z", 0)


def release_of(version: str, listed: Sequence[str]) -> str | None:
    """The listed release that this version is, is a later patch release of, or is a build of."""
    have, rest = _split(version)
    for release in reversed(listed):
        want, stage = _split(release.removeprefix("=="))
        # NVIDIA's 2.10.0a0 is a build of 2.10, but beta 42 is no build of beta 43.
        is_early = stage and _stage(rest) < _stage(stage)
        is_patch = not release.startswith("==") and have[:2] == want[:2] and have > want
        if (have == want and not is_early) or is_patch:
            return release
    return None


def is_makers_build(version: str, release: str) -> bool:
    """Whether it was released as it is. "+cu130" and "+cpu" only say which back ends it has."""
    rest = _split(version)[1]
    return not rest or version == release or bool(re.fullmatch(r"(post\d+)?(\+cu\d+|\+cpu)?", rest))


def version_of(package: str) -> str:
    """Of an imported package, or "" if unknown. importlib.metadata would take 30 ms to import."""
    if package == "python":
        name = sys.implementation.name
        return sys.version.split()[0].rstrip("+") + ("" if name == "cpython" else f"+{name}")
    # We may run while the package is still being imported, before it has set its own.
    for name in (package, f"{package}._version", f"{package}.version"):
        version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        if version and not str(version).startswith("0.0.0"):
            return str(version)
    start = PROJECTS.get(package, package).replace("-", "_").replace(".", "_").lower() + "-"
    for folder in sys.path:
        for name in os.listdir(folder or ".") if os.access(f"{folder or '.'}/", os.R_OK) else ():
            if name.lower().startswith(start) and name.endswith(".dist-info"):
                return name[len(start) : -len(".dist-info")]
    return ""


def in_words(listed: Sequence[str]) -> str:
    """Such as "3.5 to 3.9". A list with a gap is spelled out."""
    names = [release.removeprefix("==") for release in listed]
    parts = [name.rpartition(".") for name in names]
    first = int(parts[0][2]) if parts and parts[0][2].isdecimal() else 0
    is_run = names == [f"{parts[0][0]}.{first + step}" for step in range(len(names))]
    return f"{names[0]} to {names[-1]}" if is_run and len(names) > 2 else ", ".join(names)
