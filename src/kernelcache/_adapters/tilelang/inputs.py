"""Everything that a compile depends on, as a key.

A few inputs show only in the compile: a file that a callback reads, a header whose name it
computes, and which of CUTLASS's 800 headers are used. The entry lists those, and a hit checks.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from tilelang import tvm
from tilelang.contrib import nvcc

from kernelcache._adapters.tilelang import callbacks, toolchain
from kernelcache._adapters.tilelang.reads import Read
from kernelcache._adapters.tilelang.request import DEVICE_FLAGS, Request, listed, plain
from kernelcache._adapters.tilelang.surroundings import Surroundings, cutlass_headers
from kernelcache._cache import Miss
from kernelcache._core import explain
from kernelcache._core.key import ARGUMENT, Key, digest, to_json
from kernelcache._sources import ambient, packages

# Layouts and the like are printed as JSON, with the places of their expressions.
_PLACE = re.compile(r'(?:SourceName\\",\s*\\"data|\\"(?:end_)?(?:line|column))\\": [^\n]*')
# The fields of a target that a reason need not show.
_USUAL: dict[str, list[Any]] = {
    "kind": ["cuda"],
    "tag": [""],
    "keys": [["cuda", "gpu"], ["cpu"]],
    "host": [{"kind": "c", "tag": "", "keys": ["cpu"]}],
    "max_num_threads": [1024],
    "thread_warp_size": [32],
}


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

    def discovered(self, source: str, read: Read) -> dict[str, Any]:
        """What the entry must list. Raises Miss if an input changed during the compile."""
        late = self._around.discovered(source) | self._callbacks.discovered(read)
        try:
            toolchain.survey()
        except packages.ChangedWhileLoaded as error:
            raise Miss(str(error)) from None
        now = Inputs(self._request)
        if now.key.address != self.key.address:
            raise Miss(explain.explain(self.key.readable(), now.key.readable()))
        cutlass_headers.cache_clear()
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
