"""Warp's CUDA modules. Warp has an NVRTC of its own, inside its library."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernelcache._adapters.native import nvrtc
from kernelcache.adapter import Inputs, digest, require, wrap, write_file

NAME = "warp"
# The first four count in other ways, and the last does not change the code.
_NOT_SETTINGS = ("cu_path", "output_path", "arch", "extra_include_dirs", "pch_dir")
# Warp's comments on where in the Python code a function or a statement is.
_PLACE = re.compile(r"^ *// (.*:\d+|.*<L \d+>)$", re.MULTILINE)


def check(warp: Any) -> None:
    require(warp, "_src.build.build_cuda", _NOT_SETTINGS)
    require(warp, "_src.context.Module._compile", ["device", "output_dir", "output_arch"])


def install(warp: Any) -> None:
    wrap(warp._src.build, "build_cuda", _build, binds=True)
    wrap(warp._src.context.Module, "_compile", _compile_module, binds=True)


def _is_wanted() -> bool:
    return nvrtc.is_wanted(NAME) and bool(sys.modules[NAME].config.cache_kernels)


def _compile_module(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Warp's own folder comes first, but not for a module with headers, which it would miss."""
    call = inspect.signature(original).bind(module, *args, **kwargs)
    folder, device = call.arguments.get("output_dir"), call.arguments.get("device")
    has_headers = getattr(module.options.get("extra_build_options"), "extra_cuda_include_dirs", ())
    if not (has_headers and folder and _is_wanted()) or (device and device.is_cpu):
        return original(module, *args, **kwargs)
    with tempfile.TemporaryDirectory() as empty:
        call.arguments["output_dir"] = made = f"{empty}/module"
        compiled = original(*call.args, **call.kwargs)
        for path in filter(Path.is_file, Path(made).rglob("*")):
            write_file(Path(folder, path.relative_to(made)), path.read_bytes())
    return compiled


@functools.cache
def _compiler(home: str) -> str:
    return Inputs().file(f"{home}/bin/warp.so")


def _build(original: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if not _is_wanted() or given.get("llvm_cuda") or given.get("compile_time_trace"):
        original(*args, **kwargs)
        return
    output, home = Path(given["output_path"]), os.path.dirname(sys.modules[NAME].__file__ or "")

    def run() -> nvrtc.Result:
        original(*args, **kwargs)
        return nvrtc.Result({"code": output.read_bytes()}, {}, "")

    settings = {f"option {name}": given[name] for name in given if name not in _NOT_SETTINGS}
    for name in ("option ltoirs", "option fatbins"):
        settings[name] = [digest(data) for data in settings.get(name) or ()]
    target = f"sm_{given['arch']}{settings.pop('option arch_suffix', '')}"
    options = [f"-I{folder}" for folder in (f"{home}/native", *given["extra_include_dirs"])]
    source = Path(given["cu_path"]).read_bytes()
    settings |= {"target": target, "format": output.suffix}
    module = re.sub(r"(_[0-9a-f]{7})?\.cu$", "", os.path.basename(given["cu_path"]))
    program = nvrtc.Program(
        _PLACE.sub("", os.fsdecode(source)), options, op=module, caller=original
    )
    result = nvrtc.compile(NAME, program, run, settings, functools.partial(_compiler, home))
    write_file(output, result.outputs["code"])
