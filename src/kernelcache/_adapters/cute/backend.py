"""The hook between CuTe DSL's trace and its back end.

We replace only the step from a traced module to an execution engine. So the DSL builds its
own function object around our engine, on a hit as on a miss.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from kernelcache._adapters.cute import ir_key, operands, ptxas, stages, toolchain
from kernelcache._adapters.cute.engine import MODULE, Engine, lowered_module
from kernelcache._adapters.cute.export import export
from kernelcache._adapters.cute.kernel import EntryMark
from kernelcache.adapter import (
    Artifact,
    Cause,
    Compile,
    Frame,
    Inputs,
    Output,
    Reason,
    Unsupported,
    cached,
    cause,
    enclosing,
    mark_as_hook,
    name_of,
    require,
    setting,
    step_aside,
    tolerated,
    wrap,
    write_file,
)


class _Traced:
    """One compile, from the outer hook to the inner one."""

    def __init__(self, frame: Frame, given: dict[str, Any]) -> None:
        self.frame = frame
        self.family = getattr(given.get("funcBody"), "__qualname__", "")
        self.display_name = given.get("original_function_name")
        self.converted: Any = None
        self.entry = ""


_traced: ContextVar[_Traced | None] = ContextVar("cute_traced", default=None)


def install() -> None:
    if not _hook.cache_info().currsize:
        with toolchain.lock:
            _hook()


@functools.cache
def _hook() -> None:
    cutlass = sys.modules["cutlass"]
    base = cutlass.cutlass_dsl.cutlass.CutlassBaseDSL
    signature = inspect.signature(base.compile_and_cache)
    wrap(base, "compile_and_cache", functools.partial(_compile_and_cache, signature), binds=True)
    wrap(cutlass.base_dsl.dsl.BaseDSL, "compile_and_jit", _compile_and_jit)
    wrap(cutlass.base_dsl.runtime.cuda, "get_compute_capability_major_minor", _asks_gpu)


def _asks_gpu(original: Any, *args: Any, **kwargs: Any) -> Any:
    """With `min_blocks_per_mp`, a trace depends on whether the target's GPU is present."""
    (asked := Inputs()).gpu(query="get_compute_capability_major_minor")
    asked.report()
    return original(*args, **kwargs)


def _compile_and_cache(
    signature: inspect.Signature, original: Any, dsl: Any, *args: Any, **kwargs: Any
) -> Any:
    bound = signature.bind(dsl, *args, **kwargs)
    if (frame := enclosing()) is not None:
        if frame.is_compiling:  # the caller counts this compile
            return original(dsl, *args, **kwargs)
        return _cached(original, dsl, bound, frame)
    function = bound.arguments.get("funcBody")
    if function is None or not toolchain.is_wanted(function):
        return original(dsl, *args, **kwargs)
    with Frame(name_of(function), toolchain.NAME) as frame:
        frame.note_arguments(_arguments_of_direct_call(bound.arguments))
        return _cached(original, dsl, bound, frame)


def _arguments_of_direct_call(given: dict[str, Any]) -> dict[str, str]:
    """Of a `@cute.jit` function that has been traced already, for its event and its reason."""
    values = dict(zip(given["signature"].parameters, given.get("full_args") or (), strict=False))
    values |= given.get("full_kwargs") or {}
    return {name: operands.shown(value) for name, value in values.items()}


def _cached(original: Any, dsl: Any, bound: inspect.BoundArguments, frame: Frame) -> Any:
    given = bound.arguments
    why = ir_key.why_real_compile(dsl, given.get("no_jit_engine", False), not given["no_cache"])
    if not why and dsl.compile_options.enable_tvm_ffi:
        why = hook_tvm_ffi(dsl)
    if why:
        frame.refuse(why, quiet=True)
        with frame.compiling():
            return original(*bound.args, **bound.kwargs)
    if frame.notes.get("target", dsl.envar.arch) != dsl.envar.arch:
        frame.refuse(Reason(Cause.NO_SHORTCUT, f"the DSL chose the target {dsl.envar.arch}"))
    job = _Traced(frame, given)
    # The DSL's own file cache would answer before us, and its key has no argument checks.
    keeps, given["no_cache"] = not given["no_cache"], True
    with setting(_traced, job), _converter_heard(dsl, job):
        function = original(*bound.args, **bound.kwargs)
    if keeps:
        dsl.jit_cache.set(given["module_hash"], function, funcBody=given.get("funcBody"))
    if job.entry:
        vars(function)["_kernelcache"] = EntryMark(
            job.entry, job.converted[1:] if job.converted else None
        )
    return function


def hook_tvm_ffi(dsl: Any) -> str:
    """Returns why it could not."""
    try:
        from cutlass.cute import _tvm_ffi_args_spec_converter as converter
        from cutlass.cutlass_dsl import tvm_ffi_provider

        create = require(tvm_ffi_provider, "TVMFFIJitCompiledFunctionBase._create_tvm_ffi_function")
        if dsl._tvm_ffi_args_spec_converter is None:
            converter.attach_args_spec_converter(dsl)
    except (ImportError, AttributeError, Unsupported) as unsupported:
        step_aside("cute", unsupported)
        return "this version of CuTe DSL is not supported"
    if not hasattr(create, "_kernelcache_hook"):
        wrap(
            tvm_ffi_provider.TVMFFIJitCompiledFunctionBase,
            "_create_tvm_ffi_function",
            _create_function,
        )
    return ""


def _create_function(original: Any, function: Any) -> Any:
    engine = function.engine
    return engine.tvm_ffi_function() if isinstance(engine, Engine) else original(function)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    mark_as_hook(value, getattr(owner, name))  # another thread may look for monkeypatches meanwhile
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)


def _converter_heard(dsl: Any, job: _Traced) -> contextlib.AbstractContextManager[None]:
    if not dsl.compile_options.enable_tvm_ffi:
        return contextlib.nullcontext()
    convert = dsl._tvm_ffi_args_spec_converter

    def heard(*args: Any, **kwargs: Any) -> Any:
        job.converted = convert(*args, **kwargs)
        return job.converted

    return _replaced(dsl, "_tvm_ffi_args_spec_converter", heard)


def _compile_and_jit(
    original: Any,
    dsl: Any,
    module: Any,
    pipeline: str,
    shared_libs: Sequence[str],
    function_name: str = "",
    *,
    return_module: bool = False,
) -> Any:
    job = _traced.get()
    if job is None:
        return original(
            dsl, module, pipeline, shared_libs, function_name, return_module=return_module
        )

    def lower(module: Any, pipeline: str = pipeline) -> Any:
        return original(dsl, module, pipeline, shared_libs, function_name, return_module=True)

    compile = (_BackEndWithPtx if ptxas.chosen() else _BackEnd)(
        job, dsl, module, pipeline, shared_libs, function_name, lower
    )
    engine, lowered = cached(compile, frame=job.frame)
    if isinstance(engine, Engine) and job.frame.key:
        job.entry = job.frame.key.address.name
    return (engine, lowered) if return_module else engine


@dataclasses.dataclass
class _BackEnd(Compile[tuple[Any, Any]]):
    """From a traced module to an engine and the lowered module."""

    job: _Traced
    instance: Any  # of the DSL
    module: Any
    pipeline: str
    libraries: Sequence[str]
    name: str
    lower: Callable[..., tuple[Any, Any]]
    text: str = ""  # of the module, before it is lowered in place

    def key(self, inputs: Inputs) -> None:
        job, self.family = self.job, f"{toolchain.NAME} {self.job.family}"
        checks = [job.display_name, job.converted[0]] if job.converted else None
        self.text = ir_key.add(inputs, self.instance, self.module, self.name, self.pipeline, checks)
        usual = toolchain.runtime_libraries()
        if list(map(os.path.realpath, self.libraries)) != list(map(os.path.realpath, usual)):
            inputs.no_shortcut.append("it links host libraries of its own")

    def load(self, artifact: Artifact) -> tuple[Any, Any]:
        engine = Engine.of(artifact, self.libraries, self.name, tvm_ffi=bool(self.job.converted))
        return engine, lowered_module(artifact[MODULE], (artifact.meta["name"], self.name))

    def build(self, out: Output, inputs: Inputs) -> tuple[Any, Any]:
        provider, failure = self.instance.compiler_provider, "the DSL made no object"
        jit, is_tvm_ffi = provider.jit, bool(self.job.converted)

        def export_instead(lowered: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal failure
            try:
                return export(out, lowered, self.name, self.libraries, tvm_ffi=is_tvm_ffi)
            except Exception as error:
                failure = f"its export raised {cause(error)}"
                return jit(lowered, *args, **kwargs)

        if not out.is_wanted:
            return self.lower(self.module)
        with (
            _replaced(provider, "jit", export_instead),
            stages.dumping_ptx(self.pipeline, ptx := bytearray()) as pipeline,
        ):
            built = self.lower(self.module, pipeline)
        if not isinstance(built[0], Engine):
            out.discard(failure)
        elif ptx:
            out.stages["ptx"] = bytes(ptx)
            self._describe(out, built[1])
        return built

    def _describe(self, out: Output, lowered: Any) -> None:
        with tolerated("keep a kernel's IR for `kernelcache show`"):
            out.stages["ir"] = self.text.encode()
            out.meta["shared"] = stages.launch_shared_memory(lowered, self.name)


class _BackEndWithPtx(_BackEnd):
    def load(self, artifact: Artifact) -> tuple[Any, Any]:
        path = self.instance.compile_options.full_ptx_path
        write_file(path, artifact[ptxas.PTX])
        lowered = lowered_module(artifact[MODULE], (artifact.meta["name"], self.name))
        with _replaced(self.instance.compiler_provider, "compile", lambda module, *_, **__: module):
            return self.lower(lowered)

    def build(self, out: Output, inputs: Inputs) -> tuple[Any, Any]:
        built, bytecode = self.lower(self.module), io.BytesIO()
        with contextlib.suppress(FileNotFoundError):  # it has no kernel, and is quick to compile
            out.add(ptxas.PTX, Path(self.instance.compile_options.full_ptx_path).read_bytes())
            built[1].operation.write_bytecode(bytecode)
            out.add(MODULE, bytecode.getvalue(), compress=True)
            out.meta["name"] = self.name
            self._describe(out, built[1])
        return built
