"""Compares the parts of a key with this environment. It imports no compiler."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelcache._host import imports, releases, target
from kernelcache._host.profiles import Profile
from kernelcache._host.settings.config import settings
from kernelcache._inputs.files import executables, packages
from kernelcache._inputs.inputs import Inputs
from kernelcache._inputs.kinds import HOST
from kernelcache._model.entry import Header
from kernelcache._model.errors import Uncacheable
from kernelcache._model.key import RULES, to_json

COMPILER = "compiler "
ARCHITECTURE = re.compile(r"sm_\d+[af]?|gfx[0-9a-f]+")
VERSION = re.compile(r"\d+\.[\w.+]+")
NO_GPU = ("no GPU", "none")


class Doubt(NamedTuple):
    """Why an entry will miss or, unless `is_miss`, what of it could not be checked."""

    text: str
    is_miss: bool = True


def unchecked(what: str) -> Doubt:
    return Doubt(what, is_miss=False)


def _compared(name: str, then: str, now: str) -> list[Doubt]:
    return [] if then == now else [Doubt(f"{name} was {then}, now {now}")]


def parts_of(header: Header) -> dict[str, str]:
    """torch and JAX hash some of these into keys of their own, so the entry has them as notes."""
    # With "sources", the notes are those of a cached function around the compile.
    named = ("compiler torch", "GPU model", "target") if "sources" not in header.notes else ()
    return {name: header.notes[name] for name in named if name in header.notes} | header.parts


class Host:
    """`arch` and `device` stand in for the GPU of a host that has none."""

    def __init__(self, arch: str | None = None, device: Profile | None = None) -> None:
        self.arch = arch or (device.arch if device else None)
        self.model = device.name if device else ""
        with contextlib.suppress(RuntimeError, Uncacheable):  # an unknown GPU, or several kinds
            own = target.current()
            if not self.model and self.arch in (None, target.present_arch()):
                self.model = target.gpu_model().removeprefix("none")
            self.arch = self.arch or own
        self._of_compiler = functools.cache(_of_compiler)

    def doubts(self, header: Header) -> Iterator[Doubt]:
        parts = parts_of(header)
        if parts.get("rules") != RULES:
            yield Doubt("another release of kernelcache stored it, under other rules for keys")
            return
        for name, then in parts.items():
            if name.startswith(COMPILER):
                selection = to_json(header.packages.get(name))
                yield from self._of_compiler(name.removeprefix(COMPILER), then, selection)
            elif name == "target":
                yield from self._of_target(then, header)
            elif name == "GPU model":
                yield from self.of_model(then)
            elif name in _OTHERS:
                yield from _OTHERS[name](then)

    def _of_target(self, then: str, header: Header) -> list[Doubt]:
        built_for = ARCHITECTURE.findall(then)
        if header.dsl == "xla":  # as in "8 NVIDIA H100"
            model = then.partition(" ")[2]
            return [] if model == "cpu" else self.of_model(model)
        if then in NO_GPU:
            return _compared("target", then, self.arch or then)
        if not built_for:
            return []
        if self.arch is None:
            return [unchecked("the target, since this host has no GPU (give --target)")]
        # The other compilers choose the suffix by themselves.
        if header.dsl != "cutedsl" and "sources" not in header.parts:
            is_among = self.arch.rstrip("af") in (one.rstrip("af") for one in built_for)
            return [] if is_among else _compared("target", " ".join(built_for), self.arch)
        return _compared("target", then, self.arch)

    def of_model(self, then: str) -> list[Doubt]:
        if self.model:
            return _compared("GPU model", then, self.model)
        if then in NO_GPU and self.arch is None:
            return []
        return [unchecked("the GPU's model (give --device)")]


def _of_python(then: str) -> list[Doubt]:
    """A native build names Python by the tag of its extension modules."""
    if not VERSION.match(then):
        tag = sysconfig.get_config_var("EXT_SUFFIX" if then.startswith(".") else "SOABI")
        return _compared("Python", then, tag)
    now = "{}.{}.{}".format(*sys.version_info)
    return _compared("Python", then.partition(" ")[0], now) or _if_untested("python", now)


def of_cpu(then: str) -> list[Doubt]:
    now = HOST.read("CPU")
    if len(then) != len(now):
        return [unchecked("the CPU, as torch sees it")]
    return [] if then == now else [Doubt("it was built for a CPU with other features")]


_OTHERS: dict[str, Callable[[str], list[Doubt]]] = {
    "python": _of_python,
    "host": lambda then: _compared("the processor", then, os.uname().machine),
    "CPU features": of_cpu,
    "LLVM's CPU features": lambda _: [unchecked("the CPU, as numba sees it")],
    "CPU threads": lambda _: [unchecked("the number of CPU threads that the job gets")],
}


def _if_untested(package: str, version: str) -> list[Doubt]:
    listed = [table[package] for table in releases.TESTED.values() if package in table]
    if not listed or settings().untested or releases.release_of(version, listed[0]):
        return []
    return [Doubt(f"{package} {version} is no tested release (KERNELCACHE_UNTESTED=1 uses it)")]


def _of_compiler(name: str, then: str, selection: str) -> list[Doubt]:
    """`then` is a digest, a version, or both as in "3.8.0 #22600e16e8d0edde"."""
    old = VERSION.match(then)
    now = _compiler_now(name, then, selection)
    if now is None:
        return [unchecked(f"the files of {name}" if old else f"which {name} the job gets")]
    if now == then:
        return _if_untested(name, old[0]) if old else []
    new = VERSION.match(now)
    if not now:
        return [Doubt(f"{name} was {old[0]}, now absent" if old else f"{name} is absent")]
    before, after = then.partition(" #")[0], now.partition(" #")[0]
    if old and new and before != after:
        return _compared(name, before, after)
    return [
        Doubt(f"the files of {name} differ" + (f", though it is still {before}" if old else ""))
    ]


def _compiler_now(name: str, then: str, selection: str) -> str | None:
    """As a key would have it here. Empty if it is absent, and None if only a job can tell."""
    if name in ("nvrtc", "ptxas"):  # a library chooses among several, so any of them will do
        found = list(filter(None, _every_nvrtc() if name == "nvrtc" else _every_ptxas()))
        return then if then in found else found[0] if found and then.isalnum() else None
    if not (re.fullmatch(r"\w+(\.\w+)?", name) and re.match(r"\d+\.|unknown|\w{16}$", then)):
        return None
    # A key that has no digest of a wheel, or a wheel that is no package, counts by its version.
    version = next((one.version for one in importlib.metadata.distributions(name=name)), "")
    if not imports.find_dotted(name) or (version and name != "torch" and VERSION.fullmatch(then)):
        return version
    folder = packages.location(name)
    if name == "cutlass":
        from kernelcache._adapters.cute import toolchain

        return toolchain.compiler()
    if name == "torch" and "#" not in then:
        said = re.search(r"__version__ = '(.*)'", Path(f"{folder}/version.py").read_text())
        return said[1] if said else None
    if selection == "null" or folder is None:
        return packages.identity(name)
    return _part_now(name, folder, selection)


def _part_now(name: str, folder: str, selection: str) -> str | None:
    try:
        chosen = json.loads(selection)
        extra = [os.path.join(os.path.dirname(folder), path) for path in chosen["extra"]]
        return Inputs().package(name, skip=set(chosen["skip"]).__contains__, extra=extra)
    except (LookupError, TypeError, ValueError):  # a later release may say it in another way
        return None


def _every_nvrtc() -> Iterator[str]:
    """All of them together, each by itself, and the one inside Warp."""
    from kernelcache._adapters.native import nvrtc

    yield executables.nvrtc()
    yield from (nvrtc.identity([path]) for path in executables.nvrtc_files())
    if warp := packages.location("warp"):
        yield Inputs().file(f"{warp}/bin/warp.so")


def _every_ptxas() -> Iterator[str]:
    """Triton takes one of its own two or the user's, and Inductor may hand it torch's."""
    own = f"{packages.location('triton')}/backends/nvidia/bin"
    for path in (
        os.environ.get("TRITON_PTXAS_PATH") or f"{own}/ptxas",
        os.environ.get("TRITON_PTXAS_BLACKWELL_PATH") or f"{own}/ptxas-blackwell",
        f"{packages.location('torch')}/bin/ptxas",
    ):
        yield executables.identify(path).digest
