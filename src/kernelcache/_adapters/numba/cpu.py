"""`@njit`, `@vectorize`, `@guvectorize` and `@cfunc`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from numba.core import base, bytecode, ccallback, compiler, dispatcher, environment, sigutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack
from numba.np.ufunc import parallel, ufuncbuilder, wrappers

from kernelcache._adapters.numba import extensions, machine_code, outside_sources, pickles
from kernelcache._adapters.numba.overloads import Overload, history_of, is_wanted
from kernelcache._adapters.numba.sources import Source, Sources, kind_of
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Policy,
    Uncacheable,
    cached,
    copies,
    is_on,
    require,
    wrap,
)

NAME = "numba"
# A callee that does not set one of these options gets it from its first caller.
_INHERITED = ("nrt", "fastmath", "error_model", "forceinline")
# These show what only a real compile leaves behind.
_INSPECTIONS = (
    *("inspect_llvm", "inspect_asm", "inspect_types", "inspect_cfg", "inspect_disasm_cfg"),
    *("get_annotation_info", "get_metadata", "parallel_diagnostics"),
)
_OF_A_HELPER = ("fastmath", "enable_boundscheck", "enable_debuginfo", "enable_nrt")
_TABLES = "_kernelcache_tables"
_STORED, _LOADED = "_kernelcache_stored", "_kernelcache_loaded"


def check(numba: Any) -> None:
    require(dispatcher, "Dispatcher.compile", ["sig"])
    require(ufuncbuilder, "UFuncDispatcher._compile_core", ["sig", "flags", "locals"])
    require(ccallback, "CFunc.compile")
    require(base, "BaseContext.compile_subroutine")
    require(compiler, "CompileResult._rebuild", ["libdata", "reload_init", "referenced_envs"])
    require(bytecode, "FunctionIdentity._unique_ids")
    require(ufuncbuilder, "build_ufunc_wrapper", ["library", "context", "signature", "cres"])
    require(ufuncbuilder, "build_gufunc_wrapper", ["cres", "sin", "sout", "cache", "is_parfors"])
    require(parallel, "build_gufunc_kernel", ["library", "ctx"])


def install(numba: Any) -> None:
    bytecode.FunctionIdentity._unique_ids = machine_code.unique_numbers()
    wrap(dispatcher.Dispatcher, "compile", _function)
    wrap(ufuncbuilder.UFuncDispatcher, "_compile_core", _ufunc)
    wrap(ccallback.CFunc, "compile", _callback)
    wrap(ufuncbuilder, "build_ufunc_wrapper", _ufunc_loop, binds=True)
    wrap(ufuncbuilder, "build_gufunc_wrapper", _gufunc_loop)
    wrap(parallel, "build_gufunc_kernel", _parallel_loop)
    for name in _INSPECTIONS:
        wrap(dispatcher.Dispatcher, name, _inspect)
    wrap(base.BaseContext, "compile_subroutine", _subroutine)
    wrap(llvmlite.binding, "set_option", _set_option)
    if _llvm_came_first() and outside_sources.may_name("llvmlite.binding", "set_option"):
        extensions.llvm_options.append("options may have been set before kernelcache was enabled")


def _llvm_came_first() -> bool:
    """Our hook on `set_option` is in place from the end of numba's import, if we saw that."""
    first = next(name for name in list(sys.modules) if name.startswith(("numba.", "llvmlite.")))
    return first.startswith("llvmlite.") or "numba" not in copies.seen


def _set_option(original: Any, name: str, option: str) -> Any:
    extensions.llvm_options.append(f"option {option} is set")
    return original(name, option)


def _subroutine(original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
    """numba gives every caller the helper that it compiled for the first, with that one's options.

    An entry would carry that to other jobs, so each set of options gets a table of its own.
    """
    if not is_on(NAME):
        return original(context, *args, **kwargs)
    options = _options(context, _OF_A_HELPER)
    usual = context.cached_internal_func
    tables = usual.setdefault(_TABLES, {})
    context.cached_internal_func = tables.setdefault(options, {_TABLES: tables})
    try:
        return original(context, *args, **kwargs)
    finally:
        context.cached_internal_func = usual


def _flags(builder: Any) -> Any:
    """What one of numba's `_FunctionCompiler`s would compile with now."""
    flags = compiler.Flags()
    builder.targetdescr.options.parse_as_flags(flags, builder.targetoptions)
    return builder._customize_flags(flags)


def _inherited(flags: Any) -> str:
    return _options(flags, _INHERITED)


def _options(owner: Any, names: tuple[str, ...]) -> str:
    values = (getattr(owner, name) for name in names)
    return str([sorted(one.flags) if hasattr(one, "flags") else one for one in values])


def _handed_down(flags: Any) -> Any:
    handed = compiler.Flags()
    for name in _INHERITED:
        setattr(handed, name, getattr(flags, name))
    return handed


class _Function(Overload):
    dsl = NAME

    def __init__(self, owner: Any, signature: Any, run: Callable[[], Any], flags: Any) -> None:
        super().__init__(owner, signature, run, CPUDispatcher.targetdescr.target_context)
        self.flags = flags
        self.extra: Any = None
        # What numba compiled for it: pickles of a dispatcher, a signature and inherited options.
        self.callees: list[bytes] = []

    def options(self) -> Any:
        return self.flags.values(), self.extra

    def inherited(self) -> str:
        return _inherited(self.flags)

    def has_lines(self) -> bool:
        return bool(self.flags.debuginfo)

    def add_target(self, inputs: Inputs) -> None:
        if self.flags.force_pyobject or inspect.isgeneratorfunction(self.function):
            what = "runs in object mode" if self.flags.force_pyobject else "is a generator"
            raise Uncacheable(f"it {what}", quiet=True)
        triple, model, features = self.context.codegen().magic_tuple()
        inputs.values({"target": f"{triple} {model}", "LLVM's CPU features": features.encode()})

    def add_history(self, inputs: Inputs, called: list[Source]) -> None:
        """Where all share their options and compile on demand, the order of calls is no input."""
        lazy = [one.node for one in called if getattr(one.node, "_can_compile", False)]
        with ConfigStack().enter(self.flags):
            kinds = {_inherited(_flags(one._compiler)) for one in lazy}
        kinds |= {
            one.declared + one.inherited for node in lazy for one in history_of(node).values()
        }
        for place, source in enumerate(called):
            if source.node not in lazy or kinds - {self.inherited()}:
                results = source.node.overloads.values()
                history = history_of(source.node)
                found = [
                    (one.signature, history[tuple(one.signature.args)].inherited) for one in results
                ]
                state = Source((found, source.node in lazy)).state
                inputs.value(f"the earlier compiles of {source.name} ({place})", state)

    def pack(self, result: Any, out: Output, reach: Sources) -> None:
        if result.objectmode or result.lifted:
            raise Uncacheable("it runs in object mode", quiet=True)
        out.meta |= machine_code.describe(result.library)
        library = result.library.serialize_using_object_code()
        names = (one.name for one in result.library._final_module.global_variables)
        environments = list(filter(None, map(environment.lookup_environment, names)))
        described = copy.copy(result.fndesc)
        described.typemap = described.calltypes = described.global_dict = None
        parts = library, described, result.environment, result.signature, False, (), ""
        data = pickles.dumps((*parts, result.reload_init, environments), reach.objects)
        out.meta["classes"] = pickles.copied_classes(data, reach.objects)
        out.add("result", data)
        out.add("callees", pickles.dumps(self.callees, ()))

    def unpack(self, artifact: Artifact, reach: Sources) -> Any:
        machine_code.prepare(self.context, artifact.meta["symbols"])
        pickles.adopt_classes(artifact.meta["classes"], reach.objects)
        parts = pickles.loads(artifact["result"], reach.objects)
        self.callees = pickles.loads(artifact["callees"], ())
        result = compiler.CompileResult._rebuild(self.context, *parts)
        result.library._reload_init.update(result.reload_init)
        setattr(result.library, _LOADED, _handed_down(self.flags))
        return result

    def finish(self, result: Any, *, is_loaded: bool) -> None:
        if is_loaded:
            self._load_callees()
        super().finish(result, is_loaded=is_loaded)
        setattr(result.library, _STORED, self.is_stored)
        caller = self.running[-1] if self.running else None
        if (
            self.is_stored
            and isinstance(caller, _Function)
            and caller.reach
            and not caller.is_stored
        ):
            call = self.owner, self.signature, _handed_down(self.flags)
            try:
                caller.callees.append(pickles.dumps(call, caller.reach.objects))
            except Uncacheable:
                return

    def _load_callees(self) -> None:
        """A compile leaves its callees compiled, with their globals frozen. So does a hit."""
        assert self.reach is not None
        objects = self.reach.objects
        with self.compiling():
            for data in self.callees:
                callee, (args, return_type), flags = pickles.loads(data, objects)
                ufuncs = (one for one in objects if kind_of(one) == "DUFunc")
                ufunc = next((one for one in ufuncs if one._dispatcher is callee), None)
                with ConfigStack().enter(flags):
                    if args in history_of(callee) and callee.overloads:
                        continue
                    if ufunc is not None:
                        ufunc._compile_for_argtys(args, return_type)
                    elif callee._can_compile:
                        callee.compile(args if return_type is None else return_type(*args))

    def is_from_numbas_cache(self) -> bool:
        return self.result().metadata is None

    def result(self) -> Any:
        return next(reversed(self.owner.overloads.values()))


class _UFunc(_Function):
    cache_name = "cache"

    def result(self) -> Any:
        return self.returned


class _CFunction(_Function):
    def is_from_numbas_cache(self) -> bool:
        return bool(self.holder.cache_hits)


def _function(original: Any, owner: Any, sig: Any) -> Any:
    if type(owner) is not CPUDispatcher or not owner._can_compile or not is_wanted(NAME):
        return original(owner, sig)
    with global_compiler_lock:
        if tuple(sigutils.normalize_signature(sig)[0]) in owner.overloads:
            return original(owner, sig)
        run = functools.partial(original, owner, sig)
        return _Function(owner, sig, run, _flags(owner._compiler)).get()


def _ufunc(original: Any, owner: Any, sig: Any, flags: Any, locals: Any) -> Any:
    run = functools.partial(original, owner, sig, flags, locals)
    if type(owner) is not ufuncbuilder.UFuncDispatcher or not is_wanted(NAME):
        return run()
    with global_compiler_lock:
        function = _UFunc(owner, sig, run, flags)
        function.extra = locals
        return function.get()


def _callback(original: Any, callback: Any) -> Any:
    run = functools.partial(original, callback)
    if type(callback) is not ccallback.CFunc or not is_wanted(NAME):
        return run()
    with global_compiler_lock:
        builder = callback._compiler
        function = _CFunction(callback._pyfunc, callback._sig, run, _flags(builder))
        function.holder, function.extra = callback, (builder.locals, builder.pipeline_class)
        return function.get()


def _inspect(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Compiles what was loaded, and shows that."""
    with global_compiler_lock:
        own = owner.overloads
        fresh = type(own)(own)
        for types, result in own.items():
            if (flags := getattr(getattr(result, "library", None), _LOADED, None)) is not None:
                with ConfigStack().enter(flags):
                    fresh[types] = owner._compiler.compile(types, result.signature.return_type)
        owner.overloads = fresh
        try:
            return original(owner, *args, **kwargs)
        finally:
            owner.overloads = own


class _Loop(Compile[Any]):
    """The loop that NumPy calls, around a stored kernel. The kernel's name identifies it."""

    op, dsl = "ufunc loop", NAME

    def __init__(self, kernel: Any, shape: str, run: Callable[[], Any]) -> None:
        self._kernel, self._shape, self._run = kernel, shape, run
        self.family = f"numba loop {kernel.fndesc.mangled_name}"

    def key(self, inputs: Inputs) -> None:
        inputs.value("shape", self._shape)

    def build(self, out: Output, inputs: Inputs) -> Any:
        self._kernel.target_context.refresh()
        loop = self._run()
        if not loop.library._object_caching_enabled:
            loop.library.enable_object_caching()
        loop.library.get_pointer_to_function(loop.name)
        out.meta |= machine_code.describe(loop.library) | {"name": loop.name}
        out.add("library", pickles.dumps(loop.library.serialize_using_object_code(), ()))
        return loop

    def load(self, artifact: Artifact) -> Any:
        context = self._kernel.target_context
        machine_code.prepare(context, artifact.meta["symbols"])
        library = context.codegen().unserialize_library(pickles.loads(artifact["library"], ()))
        return wrappers._wrapper_info(library, self._kernel.environment, artifact.meta["name"])


def _loop(kernel: Any, shape: str, run: Callable[[], Any]) -> Any:
    if not getattr(kernel.library, _STORED, False):
        return run()
    policy = Policy(work="other", wait=False, report=False, helper=True)
    return cached(_Loop(kernel, shape, run), policy)


def _ufunc_loop(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    return _loop(given["cres"], str(given["signature"]), lambda: original(*args, **kwargs))


def _gufunc_loop(
    original: Any, py_func: Any, cres: Any, sin: Any, sout: Any, cache: Any, is_parfors: Any
) -> Any:
    # A loop in numba's own cache is for a kernel from there, which has another name.
    cache = cache and not hasattr(cres.library, _STORED)
    return _loop(
        cres, f"{sin} {sout}", lambda: original(py_func, cres, sin, sout, cache, is_parfors)
    )


def _parallel_loop(original: Any, library: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(library, _LOADED):
        ctx.refresh()
    return original(library, ctx, *args, **kwargs)
