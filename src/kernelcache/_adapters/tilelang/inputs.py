"""Everything that a compile depends on, as a key.

A few inputs show only in the compile: a file that a callback reads, a header whose name it
computes, and which of CUTLASS's 800 headers are used. The entry lists those, and a hit checks.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tilelang import tvm
from tilelang.contrib import nvcc

from kernelcache._adapters.tilelang import callbacks, flags, headers, toolchain
from kernelcache._adapters.tilelang.request import DEVICE_FLAGS, Request, listed, plain
from kernelcache._cache import Miss
from kernelcache._core import explain
from kernelcache._core.key import ARGUMENT, Key, digest, to_json
from kernelcache._core.redact import shown_variable
from kernelcache._runtime import target
from kernelcache._sources import ambient, packages

_SYSTEM_HEADERS = (toolchain.CUDA_HEADERS, headers.LOCAL, "/usr/include")
# Layouts and the like are printed as JSON, with the places of their expressions.
_PLACE = re.compile(r'(?:SourceName\\",\s*\\"data|\\"(?:end_)?(?:line|column))\\": [^\n]*')
_FOR_THIS_HOST = re.compile(r"\bnative\b|-xHost")
# The fields of a target that a reason need not show.
_USUAL: dict[str, list[Any]] = {
    "kind": ["cuda"],
    "tag": [""],
    "keys": [["cuda", "gpu"], ["cpu"]],
    "host": [{"kind": "c", "tag": "", "keys": ["cpu"]}],
    "max_num_threads": [1024],
    "thread_warp_size": [32],
}


class Surroundings:
    """What source code meets on its way through a compiler. `parts` and `shown` are a key's.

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
        if "cutlass" in late and _cutlass_headers(late["cutlass"][0]) != late["cutlass"][1]:
            _cutlass_headers.cache_clear()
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
def _cutlass_headers(names: str) -> str | None:
    return toolchain.cutlass_headers(names.split())


def traced(func: Any) -> tuple[str, str]:
    """The function's IR as text without source locations, and a digest."""
    text = func.script(show_meta=True)
    if "SourceName" in text:
        text = _PLACE.sub("", text)
    structure = ""
    with contextlib.suppress(Exception):  # it sees what the printer leaves out
        structure = str(tvm.ir.structural_hash(func, map_free_vars=True))
    return text, digest(text + structure)[:32]


class Inputs:
    """Of one request, now. Raises if they cannot be told."""

    def __init__(self, request: Request) -> None:
        self._request, context = request, request.context
        configs = plain(request.pass_configs)
        text, code = traced(request.func)
        self._callbacks = called = callbacks.Registered(request)
        given = listed(configs.pop(DEVICE_FLAGS, None))
        self._around = around = Surroundings(
            _compilers(request), [*given, *listed(request.compile_flags)], [text, *called.strings]
        )
        out_idx = plain(request.out_idx)
        parts = {ARGUMENT + name: shown for name, shown in request.arguments.items()} | {
            "traced code": code,
            "outputs": to_json([out_idx] if isinstance(out_idx, int) else out_idx or []),
            "back end": request.backend,
            "target": str(context.target),
            "compiler tilelang": toolchain.compiler(),
            **{f"option {name}": to_json(value) for name, value in configs.items()},
        }
        if given:  # some back ends take these, and all take the other kind
            parts[f"option {DEVICE_FLAGS}"] = f"the first {len(given)} flags"
        if configs.get("tl.emit_line_directives"):
            parts["source lines"] = digest(tvm.ir.save_json(request.func))[:32]
        if "native" in parts["target"]:
            parts["CPU features"] = ambient.cpu_features()
        if request.backend == "nvrtc":  # it compiles for the GPU at hand, whatever it was told
            parts["GPU of this host"] = nvcc.get_target_arch_and_code()[0]
        self.key = Key(
            f"tilelang {request.symbol}({', '.join(request.arguments)})",
            called.parts | parts | around.parts,
            called.shown | around.shown | {"target": _shown_target(parts["target"])},
        )

    def discovered(self, source: str, read: callbacks.Read) -> dict[str, Any]:
        """What the entry must list. Raises Miss if an input changed during the compile."""
        late = self._around.discovered(source) | self._callbacks.discovered(read)
        try:
            toolchain.survey()
        except packages.ChangedWhileLoaded as error:
            raise Miss(str(error)) from None
        now = Inputs(self._request)
        if now.key.address != self.key.address:
            raise Miss(explain.explain(self.key.readable(), now.key.readable()))
        _cutlass_headers.cache_clear()
        now.verify(late)
        return late

    def verify(self, late: Mapping[str, Any]) -> None:
        self._around.verify(late)
        self._callbacks.verify(late)


def _compilers(request: Request) -> set[str]:
    if request.context.module.name == "cpu":
        return {"c++"}
    if request.backend == "nvrtc":
        return {"nvrtc"}
    is_nvrtc = request.pass_configs.get("tl.cuda_compiler") == "nvrtc"
    return {"c++", "nvrtc" if is_nvrtc and request.backend == "tvm_ffi" else "nvcc"}


@functools.cache
def _shown_target(text: str) -> str:
    fields = {name: v for name, v in json.loads(text).items() if v not in _USUAL.get(name, ())}
    first = fields.pop("arch", None) or fields.pop("kind", "")
    return " ".join([first, *(f"{name}={to_json(value)}" for name, value in fields.items())])
