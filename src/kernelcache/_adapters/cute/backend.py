"""The hook between CuTe DSL's trace and its back end.

We replace only the step from a traced module to an execution engine. So the DSL builds its
own function object around our engine, on a hit as on a miss.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from kernelcache import _cache
from kernelcache._adapters import hooks
from kernelcache._adapters.cute import hardware, ir_key, toolchain
from kernelcache._adapters.cute.engine import MODULE, Engine, lowered_module
from kernelcache._adapters.cute.export import export
from kernelcache._adapters.cute.kernel import Origin
from kernelcache._config import setting
from kernelcache._core.entry import Entry
from kernelcache._core.key import Address
from kernelcache._lookup import Lookup, current
from kernelcache._runtime import imports
from kernelcache._runtime.messages import cause

# The DSL keeps a compile's state in one object. Since 4.9 it has a lock; this serves before.
lock = threading.RLock()
# Set by `kernelcache.enable()`: makes a lookup for a compile outside any cached function.
lookup_outside: Callable[[dict[str, Any]], Lookup | None] | None = None

_activated = False
_signature: inspect.Signature | None = None


class _Job:
    """One compile, from the outer hook to the inner one."""

    def __init__(self, lookup: Lookup, given: dict[str, Any]) -> None:
        self.lookup = lookup
        self.family = getattr(given.get("funcBody"), "__qualname__", "")
        self.display_name = given.get("original_function_name")
        self.converted: Any = None
        self.address: Address | None = None


_job: ContextVar[_Job | None] = ContextVar("cute_job", default=None)


def activate() -> None:
    global _activated
    with lock if not _activated else contextlib.nullcontext():
        if not _activated:
            imports.when_imported("cutlass", _install)
            _activated = True


def is_installed() -> bool:
    return _signature is not None


def check(cutlass: ModuleType) -> None:
    """Raises Misfit unless the DSL has every private name that we need."""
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
    if _signature is not None:
        return
    try:
        check(cutlass)
    except hooks.Misfit as misfit:
        hooks.step_aside("cute", misfit)
        return
    base = cutlass.cutlass_dsl.cutlass.CutlassBaseDSL
    _signature = inspect.signature(base.compile_and_cache)
    hooks.wrap(base, "compile_and_cache", _compile_and_cache)
    hooks.wrap(cutlass.base_dsl.dsl.BaseDSL, "compile_and_jit", _compile_and_jit)
    if "cutlass.base_dsl.dsl_lock" not in sys.modules:
        hooks.wrap(cutlass.base_dsl.compiler.CompileCallable, "_compile", _alone)
    hooks.wrap(cutlass.base_dsl.compiler.CompileCallable, "_compile", hardware.compile_probe)


def _alone(original: Any, *args: Any, **kwargs: Any) -> Any:
    with lock:
        return original(*args, **kwargs)


def _compile_and_cache(original: Any, dsl: Any, *args: Any, **kwargs: Any) -> Any:
    lookup = current()
    if (lookup is None and lookup_outside is None) or _signature is None:
        return original(dsl, *args, **kwargs)
    bound = _signature.bind(dsl, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        if lookup is None:
            lookup = lookup_outside(bound.arguments) if lookup_outside else None
            if lookup is None:
                return original(dsl, *args, **kwargs)
            stack.enter_context(lookup)
        if lookup.is_compiling:  # the caller counts this compile
            return original(dsl, *args, **kwargs)
        return _cached(original, dsl, bound, lookup)


def _cached(original: Any, dsl: Any, bound: inspect.BoundArguments, lookup: Lookup) -> Any:
    given = bound.arguments
    why = ir_key.why_real_compile(dsl, given.get("no_jit_engine", False))
    if not why and dsl.compile_options.enable_tvm_ffi:
        why = hook_tvm_ffi(dsl)
    if why:
        lookup.uncacheable = why
        with lookup.compiling():
            return original(*bound.args, **bound.kwargs)
    if lookup.notes.get("target", dsl.envar.arch) != dsl.envar.arch:
        lookup.doubts.append(f"the DSL chose the target {dsl.envar.arch}")
    job = _Job(lookup, given)
    # The DSL's own file cache would answer before us, and its key has no argument checks.
    keeps, given["no_cache"] = not given["no_cache"], True
    with setting(_job, job), _converter_heard(dsl, job):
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
    except (ImportError, AttributeError, hooks.Misfit) as misfit:
        hooks.step_aside("cute", misfit)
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


def _converter_heard(dsl: Any, job: _Job) -> contextlib.AbstractContextManager[None]:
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
    job = _job.get()
    if job is None:
        return original(
            dsl, module, pipeline, shared_libs, function_name, return_module=return_module
        )
    lookup, is_tvm_ffi = job.lookup, job.converted is not None

    def compile_plainly() -> tuple[Any, Any]:
        return original(dsl, module, pipeline, shared_libs, function_name, return_module=True)  # type: ignore[no-any-return]

    def load(entry: Entry) -> tuple[Any, Any]:
        engine = Engine.of(entry, shared_libs, function_name, tvm_ffi=is_tvm_ffi)
        lowered = lowered_module(entry.payload(MODULE), (entry.header.meta["name"], function_name))
        job.address = entry.header.address
        return engine, lowered

    def build() -> tuple[tuple[Any, Any], _cache.Record | None]:
        record, failure = None, "the DSL made no object"
        jit = dsl.compiler_provider.jit

        def export_instead(lowered: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal record, failure
            try:
                engine, record = export(lowered, function_name, shared_libs, tvm_ffi=is_tvm_ffi)
            except Exception as error:
                failure = f"its export raised {cause(error)}"
                return jit(lowered, *args, **kwargs)
            return engine

        if lookup.store is None:
            return compile_plainly(), None
        with _replaced(dsl.compiler_provider, "jit", export_instead):
            built = compile_plainly()
        if record is None:
            _cache.cannot_store(lookup, failure)
        else:
            job.address = key.address
        return built, record

    if list(map(os.path.realpath, shared_libs)) != list(
        map(os.path.realpath, toolchain.runtime_libraries())
    ):
        lookup.doubts.append("it links host libraries of its own")
    try:
        checks = [job.display_name, job.converted[0]] if is_tvm_ffi else None
        key = ir_key.key_of(dsl, job.family, module, function_name, pipeline, checks, lookup.doubts)
    except Exception as error:
        _cache.cannot_store(lookup, f"it has no key ({cause(error)})")
        with lookup.compiling():
            built = compile_plainly()
    else:
        built = _cache.fetch(lookup, key, load, build)
    return built if return_module else built[0]


def _new_lock() -> None:
    global lock
    if not lock._is_owned():  # type: ignore[attr-defined]
        lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)
