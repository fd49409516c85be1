"""The compilers, flags, variables and headers that generated source code meets."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from kernelcache._adapters.tilelang import flags, headers, toolchain
from kernelcache._cache import Miss
from kernelcache._core import explain
from kernelcache._core.key import digest
from kernelcache._core.redact import shown_variable
from kernelcache._runtime import target
from kernelcache._sources import ambient, packages

_SYSTEM_HEADERS = (toolchain.CUDA_HEADERS, headers.LOCAL, "/usr/include")
_FOR_THIS_HOST = re.compile(r"\bnative\b|-xHost")


class Surroundings:
    """`parts` and `shown` are a key's.

    `compilers` are some of "nvcc", "nvrtc" and "c++". `texts` may hold #include lines.
    """

    def __init__(self, compilers: set[str], given: list[str], texts: Iterable[str]) -> None:
        self._started = time.time_ns()
        self._is_cuda = compilers != {"c++"}
        self.parts = {"headers of TileLang": toolchain.templates(self._is_cuda)}
        self.shown: dict[str, str] = {}
        variables = toolchain.variables("nvcc" in compilers)
        text = "\n".join([*given, *variables.values()])
        self._add_compilers(compilers, text)
        if given:
            self.parts["flags"] = flags.without_paths("\n".join(given))
            self.shown["flags"] = flags.without_paths(" ".join(given))
        for name, value in variables.items():
            self.parts[f"variable {name}"] = exact = flags.without_paths(value)
            self.shown[f"variable {name}"] = shown_variable(name, exact)
        self._add_files(text, texts)

    def _add_compilers(self, compilers: set[str], text: str) -> None:
        scripts = ["", ""]
        if "nvrtc" in compilers:
            self.parts["compiler nvrtc"] = toolchain.nvrtc()
        if "nvcc" in compilers:
            self.parts["compiler nvcc"], scripts[0] = toolchain.nvcc()
        if compilers != {"nvrtc"}:
            self.parts["host"] = os.uname().machine
            found = toolchain.host_compiler("nvcc" in compilers, text)
            self.parts["compiler for C++"], scripts[1] = found
        self._scripts = "\n".join(scripts)
        if _FOR_THIS_HOST.search(text + self._scripts):
            self.parts["CPU features"] = ambient.cpu_features()
            if self._is_cuda:
                self.parts["GPU of this host"] = target.present_arch() or "none"

    def _add_files(self, text: str, texts: Iterable[str]) -> None:
        named = flags.Flags(f"{text}\n{self._scripts}", toolchain.folders_in("LIBRARY_PATH"))
        folders = named.folders + toolchain.folders_in("CPATH", "CPLUS_INCLUDE_PATH")
        self._folders = [
            folder
            for folder in dict.fromkeys(map(os.path.abspath, folders))
            if os.path.realpath(folder) not in _bundled()
        ]
        self._search = search = headers.Search(self._folders, _SYSTEM_HEADERS)
        search.add(named.headers)
        if self._folders:
            search.add_shadows(*toolchain.system_names())
        for source in texts:
            search.add_text(source, named.text)
        self.parts |= search.facts()
        for path in named.inputs:
            name = f"file {os.path.basename(path)}"
            self.parts[name] = digest(self.parts.get(name, "") + packages.file_digest(path))[:32]

    def discovered(self, source: str) -> dict[str, Any]:
        """What the generated source includes beyond the key. Raises Miss if that has changed."""
        late: dict[str, Any] = {}
        names = [name for name in headers.included(source) if name not in self._search.names]
        if found := self._headers(names):
            late["includes"] = [names, found]
        if self._is_cuda:
            roots = [*names, *self._search.names, "tl_templates/cuda/common.h"]
            used = headers.reached(roots, toolchain.TEMPLATES, toolchain.CUTLASS)
            content = toolchain.cutlass_headers(used, self._started)
            if content is None:
                raise Miss("a header of CUTLASS changed")
            late["cutlass"] = [" ".join(used), content]
        return late

    def verify(self, late: Mapping[str, Any]) -> None:
        """Raises Miss unless what `discovered` found is still so."""
        if "includes" in late:
            names, found = late["includes"]
            if (now := self._headers(names)) != found:
                raise Miss(explain.explain(found, now))
        if "cutlass" in late and cutlass_headers(late["cutlass"][0]) != late["cutlass"][1]:
            cutlass_headers.cache_clear()
            raise Miss("a header of CUTLASS changed")

    def _headers(self, names: list[str]) -> dict[str, str]:
        search = headers.Search(self._folders, [headers.LOCAL])
        search.add(names)
        return search.facts()


@functools.cache
def _bundled() -> set[str]:
    """Folders that count with the toolchain, even where a flag names them."""
    cuda = (f"{toolchain.CUDA_HEADERS}/{name}" for name in ("", "cccl", "cuda/std"))
    return set(map(os.path.realpath, (toolchain.TEMPLATES, toolchain.CUTLASS, *cuda)))


@functools.cache  # a hundred files, and nearly the same for every kernel
def cutlass_headers(names: str) -> str | None:
    return toolchain.cutlass_headers(names.split())
