"""The hook between CuTe DSL's trace and its back end.

We replace only the step from a traced module to an execution engine. So the DSL builds its
own function object around our engine, on a hit as on a miss.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache._adapters.cute import hardware, ir_key, ptxas, stages, toolchain
from kernelcache._adapters.cute.engine import MODULE, Engine, lowered_module
from kernelcache._adapters.cute.export import export
from kernelcache._adapters.cute.origin import Origin
from kernelcache._engine import hooks
from kernelcache._host import imports, releases
from kernelcache._host.settings.config import setting
from kernelcache._inputs.kinds import HOST
from kernelcache._inputs.manifest import Manifest, report
from kernelcache._model.errors import cause
from kernelcache._model.key import Address
from kernelcache._store.local import extract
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
    enclosing,
)

# The DSL keeps a compile's state in one object. Since 4.9 it has a lock; this serves before.
lock = threading.RLock()
# Set by `kernelcache.enable()`: makes a frame for a compile outside any cached function.
frame_outside: Callable[[dict[str, Any]], Frame | None] | None = None

_activated = False
_signature: inspect.Signature | None = None


class _Traced:
    """One compile, from the outer hook to the inner one."""

    def __init__(self, frame: Frame, given: dict[str, Any]) -> None:
        self.frame = frame
        self.family = getattr(given.get("funcBody"), "__qualname__", "")
        self.display_name = given.get("original_function_name")
        self.converted: Any = None
        self.address: Address | None = None


_traced: ContextVar[_Traced | None] = ContextVar("cute_traced", default=None)


def activate() -> None:
    global _activated
    with lock if not _activated else contextlib.nullcontext():
        if not _activated:
            imports.when_imported("cutlass", _install)
            _activated = True


def is_installed() -> bool:
    return _signature is not None


def check(cutlass: ModuleType) -> None:
    """Raises Unsupported unless the DSL has every private name that we need."""
    dsl = hooks.require(cutlass, "cutlass_dsl.CuTeDSL")
    hooks.require(
        cutlass,
        "cutlass_dsl.cutlass.CutlassBaseDSL.compile_and_cache",
        ("module_hash", "no_cache", "no_jit_engine", "funcBody"),
    )
    hooks.require(
        cutlass,
        "base_dsl.dsl.BaseDSL.compile_and_jit",
        ("pipeline", "shared_libs", "function_name", "return_module"),
    )
    hooks.require(cutlass, "base_dsl.compiler.CompileCallable._compile")
    hooks.require(cutlass, "base_dsl.compiler.Compiler.jit", ("module",))
    hooks.require(cutlass, "base_dsl.compiler.CompileOptions.debug_launch_check")
    hooks.require(dsl, "_runtime_can_run_compiled")


def _install(cutlass: ModuleType) -> None:
    global _signature
    if _signature is not None or not releases.may_run("cute"):
        return
    try:
        check(cutlass)
    except Unsupported as unsupported:
        hooks.step_aside("cute", unsupported)
        return
    base = cutlass.cutlass_dsl.cutlass.CutlassBaseDSL
    _signature = inspect.signature(base.compile_and_cache)
    hooks.wrap(base, "compile_and_cache", _compile_and_cache)
    hooks.wrap(cutlass.base_dsl.dsl.BaseDSL, "compile_and_jit", _compile_and_jit)
    if "cutlass.base_dsl.dsl_lock" not in sys.modules:
        hooks.wrap(cutlass.base_dsl.compiler.CompileCallable, "_compile", _alone)
    hooks.wrap(cutlass.base_dsl.compiler.CompileCallable, "_compile", hardware.compile_probe)
    hooks.wrap(cutlass.base_dsl.runtime.cuda, "get_compute_capability_major_minor", _asks_gpu)


def _asks_gpu(original: Any, *args: Any, **kwargs: Any) -> Any:
    """With `min_blocks_per_mp`, a trace depends on whether the target's GPU is present."""
    (asked := Manifest()).add(HOST, "get_compute_capability_major_minor", "GPU model")
    report(asked)
    return original(*args, **kwargs)


def _alone(original: Any, *args: Any, **kwargs: Any) -> Any:
    with lock:
        return original(*args, **kwargs)


def _compile_and_cache(original: Any, dsl: Any, *args: Any, **kwargs: Any) -> Any:
    frame = enclosing()
    if (frame is None and frame_outside is None) or _signature is None:
        return original(dsl, *args, **kwargs)
    bound = _signature.bind(dsl, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        if frame is None:
            frame = frame_outside(bound.arguments) if frame_outside else None
            if frame is None:
                return original(dsl, *args, **kwargs)
            stack.enter_context(frame)
        if frame.is_compiling:  # the caller counts this compile
            return original(dsl, *args, **kwargs)
        return _cached(original, dsl, bound, frame)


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
    if job.address is not None:
        vars(function)["_kernelcache"] = Origin(
            job.address, job.converted[1:] if job.converted else None
        )
    return function


def hook_tvm_ffi(dsl: Any) -> str:
    """Returns why it could not."""
    try:
        from cutlass.cute import _tvm_ffi_args_spec_converter as converter
        from cutlass.cutlass_dsl import tvm_ffi_provider

        create = hooks.require(
            tvm_ffi_provider, "TVMFFIJitCompiledFunctionBase._create_tvm_ffi_function"
        )
        if dsl._tvm_ffi_args_spec_converter is None:
            converter.attach_args_spec_converter(dsl)
    except (ImportError, AttributeError, Unsupported) as unsupported:
        hooks.step_aside("cute", unsupported)
        return "this version of CuTe DSL is not supported"
    if not hasattr(create, "_kernelcache_hook"):
        hooks.wrap(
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
        job.address = job.frame.key.address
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
        with contextlib.suppress(Exception):  # only `kernelcache show` would miss these
            out.stages["ir"] = self.text.encode()
            out.meta["shared"] = stages.launch_shared_memory(lowered, self.name)


class _BackEndWithPtx(_BackEnd):
    def load(self, artifact: Artifact) -> tuple[Any, Any]:
        path = self.instance.compile_options.full_ptx_path
        extract.write(os.path.dirname(path) or ".", os.path.basename(path), artifact[ptxas.PTX])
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


def _new_lock() -> None:
    global lock
    if not lock._is_owned():  # type: ignore[attr-defined]
        lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)
