"""`cute.compile` outside any cached function. Its shortcut comes from its own arguments."""

from __future__ import annotations

import contextlib
import inspect
import json
import sys
from types import ModuleType
from typing import Any

from kernelcache._adapters.cute import operands, toolchain
from kernelcache.adapter import (
    Artifact,
    Output,
    Tracer,
    Uncacheable,
    decode,
    enclosing,
    fields_of,
    is_compile_only,
    is_on,
    is_plain_object,
    shortcut,
    storable,
    wrap,
)

# These make the DSL return something else, or call the program back.
_NOT_A_PLAIN_COMPILE = {"compile_to_precompiled_mlir", "_return_compile_context", "_compile_device"}
_FOR_THE_COMPILER = (
    "options",
    "pipeline",
    "gpu_module_attrs",
    "no_jit_engine",
    "export_name",
    "extra_link_libs",
    "no_cache",
    "compile_only",
)
_ASSIGNED = "assigned"
_MISSING = object()


def install(cutlass: ModuleType) -> None:
    wrap(cutlass.base_dsl.compiler.CompileCallable, "_compile", _compile)
    base = cutlass.base_dsl.dsl.BaseDSL
    wrap(base, "generate_mlir", _trace, binds=True)


def _trace(original: Any, *args: Any, **kwargs: Any) -> Any:
    """In compile-only mode, a direct call ends after its compile."""
    from kernelcache._adapters.cute import backend

    backend.install()
    if is_compile_only() and is_on("cute"):
        bound = inspect.signature(original).bind(*args, **kwargs)
        if not bound.arguments["compile_only"]:
            bound.arguments["compile_only"] = True
            original(*bound.args, **bound.kwargs)
            return None
    return original(*args, **kwargs)


def _compile(
    original: Any, compiler: Any, function: Any = None, /, *args: Any, **kwargs: Any
) -> Any:
    from cutlass._mlir import ir

    def run() -> Any:
        # The DSL keeps a compile's state in one object, and has its own lock only since 4.9.
        has_lock = "cutlass.base_dsl.dsl_lock" in sys.modules
        with contextlib.nullcontext() if has_lock else toolchain.lock:
            if function is None and "func" in kwargs:
                return original(compiler, **kwargs)
            return original(compiler, function, *args, **kwargs)

    if getattr(function, "__qualname__", "") == "HardwareInfo._host_function":
        from kernelcache._adapters.cute import hardware

        return hardware.compile_probe(function, kwargs, run)
    is_plain = function is not None and _NOT_A_PLAIN_COMPILE.isdisjoint(kwargs)
    if not is_plain or enclosing() is not None or not toolchain.is_wanted(function):
        return run()
    try:
        is_plain = ir.Context.current is None
        request = _BareCompile(compiler, function, args, kwargs, run) if is_plain else None
    except Exception:  # the DSL will say what is wrong with the call
        request = None
    return run() if request is None else shortcut(request)


class _BareCompile(Tracer[Any]):
    """A call of `cute.compile`, with its live tensors replaced by their types.

    A trace often sets attributes on its kernel object, and the program may read them. So a
    shortcut repeats those assignments. If they are not plain data there is no shortcut, except for
    FlashAttention, which drops the object.
    """

    dsl = toolchain.NAME

    def __init__(
        self, compiler: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Any
    ) -> None:
        self._run = run
        self.owner = (
            None if inspect.isfunction(function) else getattr(function, "__self__", function)
        )
        method = (
            function
            if inspect.isfunction(function) or inspect.ismethod(function)
            else function.__call__
        )
        body = inspect.unwrap(getattr(method, "__func__", method))
        self.function = type(function) if method is not function else body
        self.is_flash_attention = toolchain.is_flash_attention(function)
        if kwargs.get("trace_finalize_hooks") is not None:
            self.no_shortcut = "it has a trace hook"
        others = {name: kwargs[name] for name in _FOR_THE_COMPILER if name in kwargs}
        keywords = {
            name: value
            for name, value in kwargs.items()
            if name not in others and name != "trace_finalize_hooks"
        }
        signature = inspect.signature(body)
        bound = signature.bind(*(() if self.owner is None else (self.owner,)), *args, **keywords)
        bound.apply_defaults()
        self.fields = fields_of(self.owner) if is_plain_object(self.owner) else {}
        arguments: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if value is self.owner and self.fields:
                arguments[name] = type(value)
                arguments |= {f"{name}.{field}": item for field, item in self.fields.items()}
            else:
                annotation = operands.annotation_of(signature.parameters[name], body)
                arguments[name] = operands.without_data(value, annotation)
        chosen = compiler._compile_options
        options = {
            kind.__name__: option.value
            for kind, option in chosen.options.items()
            if option.value not in (None, "")
        }
        more = {name: value for name, value in vars(chosen).items() if name != "options"}
        self.code = (body, options, more, sys.modules["cutlass"], list(self.fields))
        self.arguments = arguments | others

    def run(self) -> Any:
        return self._run()

    def save(self, out: Output) -> None:
        if self.is_flash_attention or not is_plain_object(self.owner):
            return
        now, assigned = fields_of(self.owner), {}
        for name in now | self.fields:
            if now.get(name, _MISSING) is not self.fields.get(name, _MISSING):
                try:
                    assigned[name] = storable(now[name])
                except (Uncacheable, KeyError):
                    why = f"the trace sets self.{name}, which is not plain data"
                    raise Uncacheable(why) from None
        out.add(_ASSIGNED, json.dumps(assigned).encode())

    def restore(self, artifact: Artifact) -> None:
        assigned = json.loads(artifact[_ASSIGNED]) if _ASSIGNED in artifact else {}
        values = {name: decode(value) for name, value in assigned.items()}
        for name, value in values.items():
            object.__setattr__(self.owner, name, value)
