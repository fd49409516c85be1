"""Saves a compiled function's Python side as plain data, and builds the DSL's object from it."""

from __future__ import annotations

import contextlib
import inspect
import json
import sys
import types
import typing
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from kernelcache._adapters.cute import backend, toolchain
from kernelcache._adapters.cute.engine import MODULE, Engine, lowered_module
from kernelcache._adapters.cute.kernel import STATE, EntryMark, Kernel, wrapper_arguments
from kernelcache.adapter import (
    Artifact,
    Output,
    Uncacheable,
    decode,
    reference,
    resolve,
    storable,
)

# The constructors make these. Every other attribute must be plain data.
_REBUILT = {
    *("ir_module", "engine", "capi_func", "execution_args", "artifacts", "host_target"),
    *("jit_module", "_executor_lock", "_default_executor", "_tvm_ffi_function", "num_devices"),
    *("_kwargs_wrapper", "_shared_libs", "_kernelcache", "kernel_info", "jit_time_profiling"),
    *("signature", "original_signature", "_missing", "_meta", "_tls"),
}
_SPECS = ("_pointer_address_arg_specs", "_tvm_ffi_wrapped_arg_specs")


def _plain(what: str, value: object) -> Any:
    try:
        return storable(value)
    except Uncacheable as error:
        raise Uncacheable(f"{what} cannot be stored: {error}") from None


def _attributes(owner: object) -> dict[str, Any]:
    return {
        name: _plain(f"the kernel's attribute {name}", value)
        for name, value in vars(owner).items()
        if name not in _REBUILT
    }


def add_shortcut(result: object, origin: EntryMark, out: Output) -> None:
    if type(result) is not Kernel:
        meta, saved = _save(result, origin.wrapper)
    elif origin.shortcut and vars(result).keys() == {"_kernelcache", "_restored", "_function"}:
        meta, saved = origin.shortcut.meta, origin.shortcut[STATE]
    else:
        raise Uncacheable("it sets attributes on a kernel from another cached function")
    out.meta = {**meta, "entry": origin.entry}
    out.add(STATE, saved)


def _save(function: Any, wrapper: Any) -> tuple[dict[str, Any], bytes]:
    """What a launch needs, and the rest."""
    origin = vars(function)["_kernelcache"]
    arguments = function.execution_args
    parameters = [
        [p.name, int(p.kind), _annotation(p.annotation)]
        + ([_plain(f"the default of {p.name}", p.default)] if p.default is not p.empty else [])
        if p.name in arguments.signature.parameters
        else [
            p.name,
            int(p.kind),
            "cutlass:Constexpr",
            *([None] if p.default is not p.empty else []),
        ]
        for p in arguments.original_signature.parameters.values()
    ]
    call = (
        origin.shortcut.meta["call"] if origin.shortcut else wrapper and _call(arguments, *wrapper)
    )
    saved = {
        "parameters": parameters,
        "kernels": _plain("the kernel's description", OrderedDict(function.kernel_info)),
        "attributes": _attributes(function),
        "arguments": _attributes(arguments),
    }
    meta = {"name": function.function_name, "class": reference(type(function)), "call": call}
    return meta, json.dumps(saved).encode()


def _call(arguments: Any, spec: Any, dataclasses: list[str]) -> dict[str, Any]:
    names = list(arguments.signature.parameters)
    return {
        "names": list(spec.arg_names),
        "defaults": _plain("a default", tuple(spec.arg_defaults)),
        "keywords": list(spec.kwonly_names),
        "keyword_defaults": _plain("a default", dict(spec.kwonly_defaults)),
        "dataclasses": list(dataclasses),
        "converts": [
            [path[0], names[path[0]], path[1:]]
            for attribute in _SPECS
            for path in _marked(getattr(arguments, attribute, []))
        ],
    }


def _marked(spec: Any) -> Iterator[list[int]]:
    if spec is True:
        yield []
    for index, inner in enumerate(spec if isinstance(spec, (list, tuple)) else ()):
        yield from ([index, *path] for path in _marked(inner))


def _annotation(annotation: Any) -> Any:
    """A launch needs only the numeric types. The rest serve the classic `export_to_c`."""
    origin = typing.get_origin(annotation)
    if origin is not None:
        name = "typing:Union" if origin in (typing.Union, types.UnionType) else _annotation(origin)
        return [
            "typing:Tuple" if origin is tuple else name,
            *map(_annotation, typing.get_args(annotation)),
        ]
    return reference(annotation) if isinstance(annotation, type) else None


def _restore_annotation(saved: Any) -> Any:
    # Only `export_to_c` reads these, and the DSL says so itself if one is missing.
    with contextlib.suppress(AttributeError, ImportError, TypeError, Uncacheable):
        if isinstance(saved, list):
            return _restore_annotation(saved[0])[tuple(map(_restore_annotation, saved[1:]))]
        if saved.partition(":")[0] in sys.modules:
            return resolve(saved)
    return inspect.Parameter.empty


def restore(shortcut: Artifact, entry: Artifact, engine: Engine, origin: EntryMark) -> Any:
    import cutlass.cute
    from cutlass._mlir import ir
    from cutlass.base_dsl.jit_executor import JitFunctionArtifacts

    saved, meta = json.loads(shortcut[STATE]), shortcut.meta
    cls, name, call = resolve(meta["class"]), meta["name"], meta["call"]
    signature = inspect.Signature(
        [
            inspect.Parameter(
                parameter,
                kind,
                annotation=_restore_annotation(annotation),
                default=decode(default[0]) if default else inspect.Parameter.empty,
            )
            for parameter, kind, annotation, *default in saved["parameters"]
        ]
    )
    extra: dict[str, Any] = {}
    if call is not None:
        backend.hook_tvm_ffi(cutlass.cutlass_dsl.CuTeDSL._get_dsl())
        base = sys.modules[cls.__module__].TVMFFIJitCompiledFunctionBase
        if "shared_libs" in inspect.signature(base.__init__).parameters:
            extra["shared_libs"] = toolchain.runtime_libraries()
        if cls.__name__.endswith("WithKwargs"):
            spec = wrapper_arguments(call)
            extra["map_dataclass_to_tuple"] = spec.pop("map_dataclass_to_tuple")
            extra["kwargs_wrapper_spec"] = types.SimpleNamespace(**spec)
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = lowered_module(entry[MODULE], (entry.meta["name"], name))
    function = cls(
        module,
        engine,
        engine.lookup(name) if call is None else None,
        signature,
        name,
        decode(saved["kernels"]),
        jit_time_profiling=False,
        jit_function_artifacts=JitFunctionArtifacts(PTX=None, CUBIN=None, SASS=None, MLIR=None),
        dynamic_args=(),
        dynamic_kwargs={},
        **extra,
    )
    for owner, part in ((function, "attributes"), (function.execution_args, "arguments")):
        vars(owner).update({name: decode(value) for name, value in saved[part].items()})
    vars(function)["_kernelcache"] = origin
    return function
