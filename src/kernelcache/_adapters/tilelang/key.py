"""The key of a TileLang kernel."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from typing import Any

from tilelang import tvm
from tilelang.contrib import nvcc

from kernelcache._adapters.tilelang import callbacks, operators, toolchain
from kernelcache._adapters.tilelang.request import DEVICE_FLAGS, Request, listed, plain
from kernelcache.adapter import Inputs, digest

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


def traced(func: Any) -> str:
    """A digest of the function's IR without source locations."""
    text = func.script(show_meta=True)
    if "SourceName" in text:
        text = _PLACE.sub("", text)
    structure = ""  # it sees what the printer leaves out
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # for a node that has no hash
        structure = str(tvm.ir.structural_hash(func, map_free_vars=True))
    return digest(text + structure)[:32]


def family_of(request: Request) -> str:
    return f"tilelang {request.symbol}({', '.join(request.arguments)})"


def add(inputs: Inputs, request: Request) -> None:
    configs, out_idx = plain(request.pass_configs), plain(request.out_idx)
    given, target = listed(configs.pop(DEVICE_FLAGS, None)), str(request.back_end.target)
    for name, shown in request.arguments.items():
        inputs.argument(name, shown)
    callbacks.add(inputs, request)
    operators.add(inputs)
    toolchain.refuse_plugins()
    inputs.value("traced code", traced(request.func))
    inputs.value("outputs", [out_idx] if isinstance(out_idx, int) else out_idx or [])
    inputs.value("back end", request.back_end.name)
    inputs.value("target", target, shown=_shown_target(target))
    if request.back_end.context is None:  # otherwise it is a part of the target
        inputs.value("host target", str(request.back_end.target_host))
    inputs.values({f"option {name}": as_json(value) for name, value in configs.items()})
    if given:  # some back ends take these, and all take the other kind
        inputs.value(f"option {DEVICE_FLAGS}", f"the first {len(given)} flags")
    if configs.get("tl.emit_line_directives"):
        inputs.value("source lines", digest(tvm.ir.save_json(request.func))[:32])
    if "native" in target:
        inputs.cpu()
    if request.back_end.name == "nvrtc":  # it compiles for the GPU at hand, whatever it was told
        inputs.value("GPU of this host", nvcc.get_target_arch_and_code()[0])
    toolchain.add(inputs, _compilers(request), [*given, *listed(request.compile_flags)])


def key_of(request: Request) -> Any:
    add(inputs := Inputs(), request)
    return inputs.as_key(family_of(request))


def _compilers(request: Request) -> set[str]:
    if request.back_end.device == "cpu":
        return {"c++"}
    if request.back_end.name == "nvrtc":
        return {"nvrtc"}
    is_nvrtc = request.pass_configs.get("tl.cuda_compiler") == "nvrtc"
    return {"c++", "nvrtc" if is_nvrtc and request.back_end.name == "tvm_ffi" else "nvcc"}


@functools.cache
def _shown_target(text: str) -> str:
    fields = {name: v for name, v in json.loads(text).items() if v not in _USUAL.get(name, ())}
    first = fields.pop("arch", None) or fields.pop("kind", "")
    return " ".join([first, *(f"{name}={as_json(value)}" for name, value in fields.items())])


def as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
