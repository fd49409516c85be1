"""The key of one CuTe compile: what the back end is really given."""

from __future__ import annotations

import os
import re
from typing import Any

from kernelcache._adapters.cute import monkeypatches, ptxas, toolchain
from kernelcache._adapters.cute.engine import renamed
from kernelcache.adapter import (
    Inputs,
    digest,
)

_DUMP_OPTIONS = (
    "KeepPTX",
    "KeepCUBIN",
    "KeepSASS",
    "RemarkOutput",
    "RemarkFilter",
    "FlattenLocsOutputJsonPath",
    "CollectCompilerDiagnostics",
    "DeviceTarget",
)
_DUMP_SETTINGS = ("keep_ir", "keep_ir_clean", "print_ir", "remarks")
_DUMP_FLAGS = re.compile(r"dump|print|diagnostic|remark")
# With these, files and lines end up in the code.
_LOCATED_OPTIONS = ("GenerateLineInfo", "EnableAssertions")
_OPTION = re.compile(r"([\w-]+)=('[^']*'|[^\s{}]+)")


def _options(dsl: Any) -> dict[str, Any]:
    return {kind.__name__: option.value for kind, option in dsl.compile_options.options.items()}


def why_real_compile(dsl: Any, no_jit_engine: bool, is_direct: bool) -> str:
    """Why no entry can stand in for this compile, if so."""
    options, settings = _options(dsl), dsl.envar
    # The DSL's own file cache serves only direct calls, so its switch says nothing of others.
    if settings.no_cache or (is_direct and settings.disable_file_caching):
        return "CuTe DSL's cache is switched off"
    options["KeepPTX"] = options.get("KeepPTX") and not ptxas.chosen()
    if (
        any(options.get(name) for name in _DUMP_OPTIONS)
        or any(getattr(settings, name, None) for name in _DUMP_SETTINGS)
        or _DUMP_FLAGS.search(options.get("ExtraCompilerOpts") or "")
    ):
        return "a dump or a diagnostic was asked for"
    if getattr(settings, "compiler_backend", "legacy") != "legacy":
        return f"the back end {settings.compiler_backend} is not supported"
    if no_jit_engine or options.get("HostTarget"):
        return "it is compiled for export only"
    wanted = options.get("GPUArch") or settings.arch
    if dsl.num_kernels and not dsl._runtime_can_run_compiled(settings.arch, wanted):
        return f"it is compiled for {wanted}, not {settings.arch}; set KERNELCACHE_TARGET instead"
    return ""


def add(inputs: Inputs, dsl: Any, module: Any, name: str, pipeline: str, checks: object) -> str:
    """`checks` are tvm-ffi's parameters. Returns the module as text."""
    options, checks_launches = _options(dsl), dsl.compile_options.debug_launch_check
    is_located = bool(any(map(options.get, _LOCATED_OPTIONS)) or checks_launches)
    if is_located:
        inputs.no_shortcut.append("its code holds line numbers")
    if program := ptxas.chosen():
        inputs.program(program, name="ptxas")
        inputs.no_shortcut.append("a ptxas of the user's assembles its PTX")
        pipeline = re.sub(r"dump-[\w-]+=('[^']*'|\S+)", "", pipeline)
    for option, value in _OPTION.findall(pipeline):
        if option != "cubin-chip":
            inputs.value(f"option {option}", value)
    for path in filter(None, (options.get("LinkLibraries") or "").split(",")):
        inputs.file(path)
    text = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=is_located)
    inputs.values(toolchain.variables())
    inputs.value("traced IR", digest(renamed(text, name, "")))
    inputs.value("traced options", digest(f"{pipeline} {checks_launches}"))
    inputs.value("convention", "classic" if checks is None else "tvm-ffi")
    inputs.value("target", options.get("GPUArch") or dsl.envar.arch)
    inputs.value("host", os.uname().machine)
    inputs.value("compiler cutlass", toolchain.compiler())
    for patched, patch in monkeypatches.of_back_end():
        inputs.python(f"monkeypatch of {patched}", patch)
    if checks is not None:
        # The checks are added after tracing: shapes (n, n) and (n, m) trace alike.
        inputs.value("traced argument checks", digest(_described(checks, {})))
        inputs.package("tvm_ffi")
    return str(text)


def _described(value: Any, seen: dict[int, int]) -> object:
    """A variable that two parameters share must be equal in both, so identity counts."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return [_described(item, seen) for item in value]
    if isinstance(value, type):  # a native struct, whose layout is in the IR too
        return [value.__qualname__, repr(getattr(value, "__annotations__", None))]
    if callable(value):
        return [
            value.__module__,
            value.__qualname__,
            getattr(getattr(value, "__code__", None), "co_firstlineno", 0),
        ]
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    return [
        type(value).__name__,
        {name: _described(item, seen) for name, item in sorted(vars(value).items())},
    ]
